"""`tst predict`: an answer for each image, or for each row of given predictions."""

import csv
import itertools
import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from tst_utils.commands.served_model import (
    files_behind,
    open_calibrator,
    open_for_many_images,
    show_beside,
    warn_if_it_answers_nothing,
    with_local_folder,
)
from tst_utils.commands.startup import start_runtime
from tst_utils.config.commands import PredictConfig
from tst_utils.config.inputs import ScoreSettings
from tst_utils.console import counted, is_main_process, reader_left, say, show, tab_separated
from tst_utils.data.pixels import FirstImageWarnings, each_image, report_damaged
from tst_utils.data.tables import ARRAY_SUFFIXES, TABLE_SUFFIXES, format_suffix
from tst_utils.data.user_data import is_archive
from tst_utils.errors import TstError
from tst_utils.parallel import ALONE
from tst_utils.serving.folder import takes_predictions
from tst_utils.serving.log import ANSWER_COLUMNS, CHECK_COLUMNS, as_row
from tst_utils.serving.model import CalibratedModel, ImageResult
from tst_utils.storage.files import write_csv
from tst_utils.storage.migrations import Record
from tst_utils.storage.ownership import check_output

PREDICTION_SUFFIXES = (*ARRAY_SUFFIXES, *TABLE_SUFFIXES)
OOD_WORDS = {True: "ood", False: "in-distribution", None: "ood-unknown"}


def main(config: PredictConfig, needs_reader: bool = True) -> None:
    """With `needs_reader`, the command ends once nobody reads its output."""
    config = with_local_folder(config)
    if config.csv:
        inputs = itertools.chain(files_behind(config.folder), *map(_images_in, config.images))
        check_output(config.csv, "predict", _is_our_table, config.overwrite, inputs)
    problems: list[str] = []
    answers = _answer_rows(config) if takes_predictions(config.folder) else _answer_images(config, problems)
    if config.csv and is_main_process():
        write_csv(config.csv, _csv_rows(answers))
        show_beside(config.csv, f"Wrote {config.csv}.")
    else:  # Under a launcher, the other processes print nothing.
        _print_answers(answers, config.json, needs_reader)
    report_damaged(problems, config.skip_damaged)


def _answer_images(config: PredictConfig, problems: list[str]) -> Iterator[Record]:
    """Every process gets every answer. `problems` gains a line for each image that cannot be read."""
    if not config.folder.exists():
        raise TstError(f"{config.folder} is neither a calibrated model nor a run: it does not exist.")
    ScoreSettings.refuse(config, f"applies to predictions, and {config.folder} takes images")
    count = sum(map(_count_images, config.images))
    is_launched = int(os.environ.get("WORLD_SIZE") or 1) > 1  # One process needs no runtime, and so no torch.
    processes = start_runtime(repeatable=True) if is_launched else ALONE
    model = open_for_many_images(config.folder, config, config.device)
    warn_if_it_answers_nothing(model, config)
    stream = partial(model.stream, traced=bool(config.json or config.csv))
    results = processes.stream(stream, itertools.chain.from_iterable(map(_images_in, config.images)))
    # On a terminal, the lines themselves show the progress, and a bar would tear them.
    shows_progress = bool(config.csv) or not sys.stdout.isatty()
    return _records(model, counted(results, "predicting", count) if shows_progress else results, problems)


def _records(model: CalibratedModel, results: Iterable[ImageResult], problems: list[str]) -> Iterator[Record]:
    remarks = FirstImageWarnings()
    for result in results:
        remarks.warn(result.name, result.remarks)
        if result.traces:
            yield model.record_of(result, result.name, None)
        elif result.prediction:
            yield {"path": result.name, **vars(result.prediction)}
        else:
            problems.append(str(result.problem))


def _answer_rows(config: PredictConfig) -> Iterator[Record]:
    """Every file is read before the first answer, so that a faulty one leaves no partial output."""
    calibrator = open_calibrator(config.folder, config)
    warn_if_it_answers_nothing(calibrator, config)
    files = [calibrator.read(path, config) for path in config.images]
    outputs = [calibrator.run(given) for given in files]
    return (
        {"path": given.image(row), **vars(output.prediction(row, calibrator.classes))}
        for given, output in zip(files, outputs, strict=True)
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


def _print_answers(answers: Iterator[Record], as_json: bool, needs_reader: bool) -> None:
    if not as_json:
        say("path\tlabel\tconfidence\taccept or abstain\tin-distribution or ood")
    decisions: Counter[str] = Counter()
    for answer in answers:
        decisions[answer["decision"]] += 1
        if as_json:
            show(json.dumps(answer))
        else:
            words = "accept" if answer["decision"] == "answer" else "abstain", OOD_WORDS[answer["ood"]]
            show(tab_separated(answer["path"], answer["label"], f"{answer['confidence']:.4f}", *words))
        if needs_reader and reader_left():
            raise BrokenPipeError
    if decisions and not as_json:
        say(f"Decisions: {', '.join(f'{name} {count:,}' for name, count in sorted(decisions.items()))}.")


def _csv_rows(answers: Iterator[Record]) -> Iterator[list[object]]:
    rows = map(as_row, answers)
    first = list(itertools.islice(rows, 1))
    yield list(first[0]) if first else ["path", *ANSWER_COLUMNS]
    yield from (list(row.values()) for row in itertools.chain(first, rows))


def _is_our_table(path: Path) -> bool:
    """Whether its columns are ours and no others. One to which a user has added their labels is theirs."""
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        if file.read(len(start := ",".join(["path", *ANSWER_COLUMNS[:-1]]))) != start:  # Earlier releases lack one.
            return False
        rest = next(csv.reader(file), [])
        return not any(rest[:1]) and all(
            name.startswith("p_") or name in (ANSWER_COLUMNS[-1], *CHECK_COLUMNS) for name in rest[1:]
        )
