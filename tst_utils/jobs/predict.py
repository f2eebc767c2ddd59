"""`tst predict`: an answer for each image, or for each row of given predictions."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from tst_utils.config.input_settings import ScoreSettings
from tst_utils.config.job_settings import PredictConfig
from tst_utils.data.archives import is_archive
from tst_utils.data.array_files import ARRAY_SUFFIXES
from tst_utils.data.file_contents import format_suffix
from tst_utils.data.image_files import image_files
from tst_utils.data.pixels import DamagedImage
from tst_utils.data.table_files import TABLE_SUFFIXES
from tst_utils.errors import TstError
from tst_utils.serving.decider import Prediction
from tst_utils.serving.fitted_calibrator import ServedLogits

if TYPE_CHECKING:
    from tst_utils.serving.calibrated_model import CalibratedModel
    from tst_utils.training.runtime import Runtime

PREDICTION_SUFFIXES = (*ARRAY_SUFFIXES, *TABLE_SUFFIXES)

Answered = Iterator[tuple[str, Prediction]]


def answer_rows(config: PredictConfig) -> Answered:
    """Every file is read before the first answer, so that a faulty one leaves no partial output."""
    calibrator = ServedLogits.open_with(config.folder, config)
    files = [calibrator.read(path, config) for path in config.images]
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
        if format_suffix(place) in PREDICTION_SUFFIXES and place.is_file():
            raise TstError(
                f"This model takes images, and {place} is none. Give the images' folder. "
                "For a file of predictions, `tst calibrate --predictions` makes a calibrator."
            )
        if is_archive(place):
            raise TstError(f"{place} is an archive. Unpack it, and give the folder.")
        if not (files := image_files(place) if place.is_dir() else [place]):
            raise TstError(f"{place} holds no images.")
        yield from files


def answer_images(config: PredictConfig, start_runtime: Callable[[], "Runtime"], problems: list[str]) -> Answered:
    """`problems` gains a line for each image that cannot be read."""
    from tst_utils.jobs.open_folder import open_served
    from tst_utils.serving.calibrated_model import CalibratedModel

    if not config.folder.exists():
        raise TstError(f"{config.folder} is neither a calibrated model nor a run: it does not exist.")
    ScoreSettings.refuse(config, f"applies to predictions, and {config.folder} takes images")
    paths = list(images_to_predict(config.images))
    model = CalibratedModel(open_served(config.folder, config, config.trust, start_runtime))
    return _each_image(model, paths, problems)


def _each_image(model: "CalibratedModel", paths: list[Path], problems: list[str]) -> Answered:
    for path in paths:
        try:
            yield str(path), model.predict(path)
        except DamagedImage as error:
            problems.append(str(error))


def csv_rows(answers: Answered) -> Iterator[list[object]]:
    """With a header. A shortlist is a JSON list, and each class's probability has a column."""
    columns = [field.name for field in fields(Prediction) if field.name != "probabilities"]
    first = list(itertools.islice(answers, 1))
    yield ["path", *columns, *(f"p_{name}" for _, answer in first for name in answer.probabilities)]
    for path, answer in itertools.chain(first, answers):
        cells = vars(answer) | {"shortlist": json.dumps(answer.shortlist, ensure_ascii=False)}
        yield [path, *(cells[name] for name in columns), *answer.probabilities.values()]
