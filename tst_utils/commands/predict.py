"""`tst predict`: an answer for each image, or for each row of given predictions."""

import csv
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TypeVar

from tst_utils.commands.open_folder import files_behind
from tst_utils.config.commands import PredictConfig
from tst_utils.config.inputs import ScoreSettings
from tst_utils.config.names import holds_a_run
from tst_utils.console import counted, warn
from tst_utils.data.pixels import FirstRemarks, each_image
from tst_utils.data.tables import ARRAY_SUFFIXES, TABLE_SUFFIXES, format_suffix
from tst_utils.data.user_data import is_archive
from tst_utils.errors import TstError
from tst_utils.parallel import Processes
from tst_utils.serving.fitted_calibrator import ServedLogits
from tst_utils.serving.postprocess import Prediction
from tst_utils.serving.served import Served
from tst_utils.serving.shipped import Shipped
from tst_utils.serving.streaming import Reading, answered
from tst_utils.storage.ownership import check_output

PREDICTION_SUFFIXES = (*ARRAY_SUFFIXES, *TABLE_SUFFIXES)
COLUMNS = [field.name for field in fields(Prediction) if field.name != "probabilities"]

S = TypeVar("S", bound=Shipped)
Answered = Iterator[tuple[str, Prediction]]


def _is_our_table(path: Path) -> bool:
    """Whether its columns are ours and no others. One to which a user has added their labels is theirs."""
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        if file.read(len(start := ",".join(["path", *COLUMNS]))) != start:
            return False
        rest = next(csv.reader(file), [])
        return not any(rest[:1]) and all(name.startswith("p_") for name in rest[1:])


def check_csv(config: PredictConfig) -> None:
    if config.csv:
        inputs = itertools.chain(files_behind(config.folder), *map(_images_in, config.images))
        check_output(config.csv, "predict", _is_our_table, config.overwrite, inputs)


def _announced(model: S, config: PredictConfig) -> S:
    has_said_so = config.changes_promise or holds_a_run(config.folder)  # When it set the thresholds.
    if model.thresholds.answers_nothing and not has_said_so:
        warn("This model answers nothing, since its error rate is not proved. `--error-rate none` asks for no promise.")
    return model


def answer_rows(config: PredictConfig) -> Answered:
    """Every file is read before the first answer, so that a faulty one leaves no partial output."""
    calibrator = _announced(ServedLogits.open_with(config.folder, config), config)
    files = [calibrator.read(path, config) for path in config.images]
    verdicts = [calibrator.verdicts(given) for given in files]
    return (
        (given.image(row), of_file.prediction(row, calibrator.classes))
        for given, of_file in zip(files, verdicts, strict=True)
        for row in range(len(given.values))
    )


def _images_in(place: Path) -> Iterable[Path]:
    return each_image(place) if place.is_dir() else [place]


def _count_images(place: Path) -> int:
    if not place.exists():
        raise TstError(f"{place} does not exist.")
    if format_suffix(place) in PREDICTION_SUFFIXES and place.is_file():
        raise TstError(
            f"This model takes images, and {place} is none. Give the images' folder. "
            "For a file of predictions, `tst calibrate --predictions` makes a calibrator."
        )
    if is_archive(place):
        raise TstError(f"{place} is an archive. Unpack it, and give the folder.")
    if not (count := sum(1 for _ in _images_in(place))):
        raise TstError(f"{place} holds no images.")
    return count


def answer_images(
    config: PredictConfig, open_model: Callable[[], Served], processes: Processes, problems: list[str]
) -> Answered:
    """Every process gets every answer. `problems` gains a line for each image that cannot be read."""
    if not config.folder.exists():
        raise TstError(f"{config.folder} is neither a calibrated model nor a run: it does not exist.")
    ScoreSettings.refuse(config, f"applies to predictions, and {config.folder} takes images")
    count = sum(map(_count_images, config.images))
    paths = itertools.chain.from_iterable(map(_images_in, config.images))
    readings = processes.stream(partial(answered, _announced(open_model(), config)), paths)
    # On a terminal, the lines themselves show the progress, and a bar would tear them.
    shows_progress = bool(config.csv) or not sys.stdout.isatty()
    return _predictions(counted(readings, "predicting", count) if shows_progress else readings, problems)


def _predictions(readings: Iterable[Reading], problems: list[str]) -> Answered:
    remarks = FirstRemarks()
    for reading in readings:
        remarks.warn(reading.name, reading.remarks)
        if reading.prediction:
            yield reading.name, reading.prediction
        else:
            problems.append(str(reading.problem))


def csv_rows(answers: Answered) -> Iterator[list[object]]:
    """With a header. A shortlist is a JSON list, and each class's probability has a column."""
    first = list(itertools.islice(answers, 1))
    yield ["path", *COLUMNS, *(f"p_{name}" for _, answer in first for name in answer.probabilities)]
    for path, answer in itertools.chain(first, answers):
        cells = vars(answer) | {"shortlist": json.dumps(answer.shortlist, ensure_ascii=False)}
        yield [path, *(cells[name] for name in COLUMNS), *answer.probabilities.values()]
