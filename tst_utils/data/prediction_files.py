"""Predictions from a file, with their labels matched to their classes, and a description of that reading."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tst_utils.config.input_settings import PredictionSettings
from tst_utils.data.class_columns import (
    Matched,
    are_numbers,
    class_in_header,
    class_key,
    column_order,
    match_labels,
    numbered_classes,
    positions_in,
)
from tst_utils.data.class_order import contradicts_order, guesses_contradict_order
from tst_utils.data.columns import Column, names_of
from tst_utils.data.groups import NO_GROUPS
from tst_utils.data.guesses import Guesses, confidence_of, guessed_keys, is_confidence, of_two_classes
from tst_utils.data.prediction_arrays import (
    GivenPredictions,
    PredictionForm,
    Reading,
    groups_note,
    groups_of,
    ignored_rows_note,
)
from tst_utils.data.prediction_table import PredictionTable, Scores
from tst_utils.data.reading_checks import (
    check_kind,
    check_not_ranked,
    check_not_the_guess,
    check_plainly_named,
    checked_order,
    tell_of_order,
    top_classes,
)
from tst_utils.data.truth import IGNORED, labels_in, missing_labels, refuse_unlabelled
from tst_utils.data.vocabulary import CONFIDENCE_WORDS, words_of
from tst_utils.errors import TstError, some
from tst_utils.system.console import Description, warn


def read_predictions(path: Path, settings: PredictionSettings) -> GivenPredictions | Guesses:
    """With their labels."""
    file = PredictionTable.read(path, settings).unranked()
    truth, taken = file.truth()
    if truth is None:
        raise TstError(
            f"{path} has no column or array named label, only: {some(file.table.header, 12) or 'nothing'}. "
            "Name the true classes with --label-column, or give a file of them with --labels."
        )
    written, marks = _labels(file, truth)
    scores = file.scores(taken, set(written) - marks)
    _check_lengths(scores, truth)
    written = _without_marks(file, truth, written, marks, scores.values.shape[1])
    groups, grouped_by = file.groups([*taken, *scores.columns], np.array(written))
    if file.ranks and not file.ranks.is_whole:
        return _from_guesses(file, truth, scores.columns[0], written, groups)
    if len(scores.columns) == scores.values.shape[1] == 1 and settings.positive_class is None:
        [score], keys = scores.columns, {class_key(label) for label in set(written) if label}
        if class_in_header(score.name, keys) is None and is_confidence(score, file.guess, len(keys), str(path)):
            return _from_guesses(file, truth, score, written, groups)
    check_kind(str(path), scores)
    matched, description = _match(file, scores, written, truth), _description(file, truth, taken, scores, grouped_by)
    if np.array_equal(top_classes(scores.values), matched.labels):
        check_not_the_guess(file, truth, scores.columns)
    is_array = len(scores.columns) < scores.values.shape[1]
    check_not_ranked(str(path), scores, by_values=is_array or truth.numbers is not None or bool(settings.class_names))
    if matched.rests_on_order and not is_array and not (settings.score_columns and len(scores.columns) > 1):
        description += checked_order(str(path), scores, matched)
    elif contradicts_order(scores.values, matched.labels):
        is_listed = len(settings.score_columns) > 1 and matched.rests_on_order
        tell_of_order(str(path), is_listed or bool(settings.class_names) or settings.positive_class is not None)
    reading = file.reading(scores, settings)
    return GivenPredictions(
        scores.values, matched.labels, scores.kind, matched.classes, truth.place, None, description, groups, reading
    )


def _labels(file: PredictionTable, truth: Column) -> tuple[list[str], set[str]]:
    """As they are written, and those that mean no label."""
    if not len(truth):
        raise TstError(f"{file.table.name} has no predictions. It needs plain numeric arrays, none of them pickled.")
    written = labels_in(truth)
    marks = missing_labels(written, {class_key(name) for name in file.table.header} - {""})
    if any(header.endswith(("_-1", "(-1)")) for header in file.table.header):
        marks.discard("-1")
    if set(written) <= marks:
        raise TstError(f"{file.table.name} has no row with a label in {truth.name}.")
    return written, marks


def _without_marks(
    file: PredictionTable, truth: Column, written: list[str], marks: Collection[str], columns: int
) -> list[str]:
    """Rows without a label get an empty one. Beside the last class's number, -1 cannot be the first class."""
    sure = {str(IGNORED), "-1"} if {"0", str(max(1, columns - 1))} <= set(written) else {str(IGNORED)}
    if not file.settings.skip_unlabelled:
        refuse_unlabelled(truth, written, set(marks) - sure)
    return ["" if label in marks else label for label in written]


def _check_lengths(scores: Scores, truth: Column) -> None:
    if len(scores.values) != len(truth):
        raise TstError(
            f"Expected predictions of (images, classes) and labels of (images,), not {scores.values.shape} and "
            f"({len(truth)},), in {names_of(scores.columns)} and {truth.name}."
        )


def _description(
    file: PredictionTable,
    truth: Column | None,
    taken: Collection[Column],
    scores: Scores,
    grouped_by: dict[Column, np.ndarray],
) -> str:
    used = {*taken, *grouped_by, *scores.columns, file.images}
    parts = f"the true classes are in {truth.name}, and " if truth is not None else ""
    text = f"{file.table.name}: {parts}the predictions {'are ' if truth is None else ''}in {names_of(scores.columns)}."
    if file.ranks:
        text += f" Their ranks are undone by {names_of([c for c in file.ranks.taken if c not in file.ranks.scores])}."
    if repeating := [column for column, groups in grouped_by.items() if len(np.unique(groups)) < len(groups)]:
        text += f" Rows with the same {names_of(repeating)} belong together."
    unused = [column for column in file.table.columns if column not in used]
    return text + (f" Not taken for a class: {names_of(unused)}." if unused else "")


def _match(file: PredictionTable, scores: Scores, written: list[str], truth: Column) -> Matched:
    count, seen = scores.values.shape[1], set(written) - {""}
    positive = file.settings.positive_class
    if positive is not None and class_in_header(f"p_{positive}", {*map(class_key, seen), "0", "1"}) is None:
        raise TstError(f"--positive-class is '{positive}', and the labels are {some(sorted(seen), 6)}.")
    numbers = numbered_classes(count)
    # A list of names stands beside labels that are positions in it, as `tst features` writes them.
    listed = file.class_list is not None and (file.class_list.numbers is None or {*file.class_list.texts} == {*numbers})
    listed &= len(scores.columns) < count
    if listed and scores.headers and truth.numbers is not None and seen <= set(numbers):
        return Matched(match_labels(numbers, written, file.table.name, truth.place).labels, (*scores.headers,), False)
    if scores.headers is None and not are_numbers(seen) and not {label.lower() for label in seen} <= {"true", "false"}:
        raise TstError(
            f"The labels in {file.table.name} are names ({some(sorted(seen))}), and nothing says which column of "
            f"{scores.columns[0].name} is which. Give their order with --class-names, or in an array named classes."
        )
    return match_labels(scores.headers or numbers, written, file.table.name, truth.place)


def _from_guesses(
    file: PredictionTable, truth: Column, score: Column, written: list[str], groups: np.ndarray | None
) -> GivenPredictions | Guesses:
    guess = file.guess_among(set(written) - {""})
    confidence, guesses = confidence_of(score), np.array(guessed_keys(guess, written))
    labels = np.array([class_key(label) for label in written])
    if np.array_equal(guesses, labels):
        check_not_the_guess(file, truth, [score])
    if guesses_contradict_order(guesses[labels != ""], labels[labels != ""]):
        tell_of_order(file.table.name, bool(file.settings.class_names))
    description = (
        f"{file.table.name}: the true classes are in {truth.name}, the guesses in {guess.name}, "
        f"and their confidence in {score.name}."
    )
    spelling = dict(zip(guesses, labels_in(guess), strict=True)) | dict(zip(labels, written, strict=True))
    keys = sorted(spelling.keys() - {""})
    if len(keys) == 2 and confidence.min() >= 0.5:
        positions = np.where(labels == "", IGNORED, labels == keys[1]).astype(np.float64)
        values, classes = of_two_classes(confidence, guesses == keys[1]), tuple(spelling[key] for key in keys)
        return GivenPredictions(values, positions, "probs", classes, score.place, None, description, groups)
    kept = labels != ""
    description += " Without the other classes' probabilities, there is no NLL and no Brier score."
    notes: list[str] = [Description(description)]
    notes += [] if kept.all() else [ignored_rows_note(int(np.sum(~kept)))]
    groups = groups_of(
        GivenPredictions(confidence[kept], labels[kept], groups=None if groups is None else groups[kept])
    )
    notes += [] if groups is None else [groups_note(groups)]
    return Guesses(confidence[kept], (guesses == labels)[kept], notes, groups)


def _as_calibrated(file: PredictionTable, reading: Reading) -> PredictionTable:
    """With the columns that flags chose at calibration, where this file has them and no flag chooses anew."""
    settings = file.settings
    if not settings.score_columns and all(map(file.table.matching, reading.score_columns)):
        settings = replace(settings, score_columns=tuple(reading.score_columns))
    if not (settings.label_column or settings.labels) and file.table.matching(reading.label_column or ""):
        settings = replace(settings, label_column=reading.label_column)
    if not settings.group_column and (reading.group_column in (NO_GROUPS, *file.table.header)):
        settings = replace(settings, group_column=reading.group_column)
    return replace(file, settings=settings)


def read_new(
    path: Path, classes: Sequence[str], form: PredictionForm, settings: PredictionSettings, with_labels: bool
) -> GivenPredictions:
    """For a calibrator of these classes. Any labels are positions in `classes`."""
    flagged = _as_calibrated(PredictionTable.read(path, settings), form.reading)
    file = flagged.unranked()
    truth, taken = file.truth() if with_labels else (None, file.table.matching(file.settings.label_column or ""))
    scores = file.scores(taken, classes, form.reading.kind_of)
    if form.reading.score_columns and not flagged.settings.score_columns:
        check_plainly_named(file, scores, classes, form.reading.score_columns)
    check_not_ranked(str(path), scores, by_values=False)
    headers = scores.headers if file.table.has_header or settings.class_names else None
    if headers and (len(set(headers)) < len(headers)):
        raise TstError(f"The first row of {path} must name each column once, and is {some(file.table.header, 6)}.")
    names = tuple(headers) if headers else None
    is_listed = len(scores.columns) < len(names or ()) and names != tuple(form.reading.headers)
    if not (settings.class_names or is_listed) and settings.positive_class is None:
        names = form.class_names(headers, classes)
    is_renamed = headers is not None and names != tuple(headers)
    scores = replace(scores, headers=list(names) if names else None) if is_renamed else scores
    if scores.values.shape[1] == 1 and not is_renamed and _is_new_guess(file, scores.columns[0], classes):
        scores, names = _of_new_guesses(file, scores.columns[0], classes, form), tuple(classes)
    images = file.images.texts if file.images and len(file.images) == len(scores.values) else None
    if file.table.blank_lines and images is None:  # With one column, that is how a missing value is saved.
        warn(f"{path} has no prediction in line {some(file.table.blank_lines)}, so there are fewer answers than lines.")
    labels = None if truth is None else _new_labels(file, truth, scores, classes)
    # An answer needs no group, so an array of another length must not stop it.
    misfits = [] if with_labels else [column for column in file.table.columns if len(column) != len(scores.values)]
    likeliest = top_classes(scores.values) if labels is None else labels
    groups, grouped_by = file.groups([*taken, *scores.columns, *misfits], likeliest)
    description = _description(file, truth, taken, scores, grouped_by)
    if is_renamed:
        description += f" As at calibration, they stand for {some(names or classes[1:], 6)}."
    elif names is None and len(scores.columns) > 1:
        description += " No header names them, so they count as the calibrator's classes in their order."
    place = scores.columns[0].place
    return GivenPredictions(scores.values, labels, scores.kind, names, place, images, description, groups)


def _is_new_guess(file: PredictionTable, score: Column, classes: Sequence[str]) -> bool:
    """Whether a single column is the confidence of each row's guess."""
    keys, positive = [class_key(name) for name in classes], file.settings.positive_class
    if file.ranks:
        return True
    if positive is not None and class_key(positive) not in keys:
        raise TstError(f"--positive-class is '{positive}', and the calibrator's classes are {some(classes)}.")
    if positive is not None or file.guess is None or class_in_header(score.name, keys):
        return False
    is_telling = len(set(labels_in(file.guess))) > 1 or not CONFIDENCE_WORDS.isdisjoint(words_of(score.name))
    return is_telling and is_confidence(score, file.guess, len(classes), file.table.name)


def _of_new_guesses(file: PredictionTable, score: Column, classes: Sequence[str], form: PredictionForm) -> Scores:
    if form.columns != 2 or (confidence := confidence_of(score)).min() < 0.5:
        raise TstError(
            f"{file.table.name} has only each row's top classes, or the confidence of a guess. The calibrator takes "
            f"each class's probability. If {score.name} is one class's, say whose with --positive-class."
        )
    guess = file.guess_among(classes)
    is_second = positions_in(classes, labels_in(guess), None, guess.place) == 1
    return Scores([score, guess], of_two_classes(confidence, is_second), list(classes), "probs")


def _new_labels(file: PredictionTable, truth: Column, scores: Scores, classes: Sequence[str]) -> np.ndarray:
    """A row without a label is still checked, for all that needs none."""
    _check_lengths(scores, truth)
    written = labels_in(truth)
    marks = missing_labels(written, {class_key(name) for name in classes})
    written = ["" if label in marks else label for label in written]
    is_array = len(scores.columns) < scores.values.shape[1]
    if is_array and scores.headers and truth.numbers is not None and any(written):  # Positions in the file's own list.
        columns = _match(file, scores, written, truth).labels.astype(int)
        return np.where(columns < 0, IGNORED, np.argsort(column_order(scores.headers, classes))[columns.clip(0)])
    return positions_in(
        classes, written, None if is_array or not file.table.has_header else scores.headers, truth.place
    )
