"""`tst predict`: an answer for each image, or for each row of given predictions."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tst_utils.config.job_settings import PredictConfig
from tst_utils.data.decoding import DamagedImage
from tst_utils.data.folders import image_files, is_image
from tst_utils.data.prediction_files import read_unlabelled
from tst_utils.data.splits import report_damaged
from tst_utils.errors import TstError
from tst_utils.serving.decider import Prediction
from tst_utils.serving.fitted_calibrator import ServedLogits

if TYPE_CHECKING:
    from tst_utils.serving.calibrated_model import CalibratedModel
    from tst_utils.training.runtime import Runtime

PREDICTION_SUFFIXES = (".npz", ".csv", ".tsv")

Answered = Iterator[tuple[str, Prediction]]


def answer_rows(config: PredictConfig) -> Answered:
    """Every file is read before the first answer, so that a faulty one leaves no partial output."""
    config.check_none_for_a_run(config.folder)
    calibrator = ServedLogits.open(config.folder, config.trust)
    if images := [path for path in config.images if path.is_dir() or is_image(path)]:
        raise TstError(f"{config.folder} was calibrated from predictions, so it takes a file of them, not {images[0]}.")
    files = [read_unlabelled(path, calibrator.classes, calibrator.form.columns, config.kind) for path in config.images]
    verdicts = [calibrator.verdicts(given) for given in files]
    return (
        (given.image(row), of_file.prediction(row, calibrator.classes))
        for given, of_file in zip(files, verdicts, strict=True)
        for row in range(len(given.values))
    )


def images_to_predict(places: Iterable[Path]) -> Iterator[Path]:
    for place in places:
        if not place.exists():
            raise TstError(f"{place} does not exist.")
        if place.suffix.lower() in PREDICTION_SUFFIXES and place.is_file():
            raise TstError(
                f"This model takes images, and {place} is none. `tst calibrate --predictions` makes one for it."
            )
        if not (files := image_files(place) if place.is_dir() else [place]):
            raise TstError(f"{place} holds no images.")
        yield from files


def answer_images(config: PredictConfig, start_runtime: Callable[[], "Runtime"]) -> Answered:
    from tst_utils.jobs.open_folder import open_model

    if not config.folder.exists():
        raise TstError(f"{config.folder} is neither a calibrated model nor a run: it does not exist.")
    if config.kind != "auto":
        raise TstError(f"--kind applies to predictions, and {config.folder} takes images.")
    paths = list(images_to_predict(config.images))
    return _each_image(open_model(config.folder, config, config.trust, start_runtime), paths, config.skip_damaged)


def _each_image(model: "CalibratedModel", paths: list[Path], skip_damaged: bool) -> Answered:
    problems = []
    for path in paths:
        try:
            yield str(path), model.predict(path)
        except DamagedImage as error:
            problems.append(str(error))
    report_damaged(problems, skip_damaged)
