"""Predictions as they were given, in a file or in Python, and their way to logits.

`labelled_logits` turns those with labels into what is scored or calibrated. Its `PredictionForm` is stored with a
calibrator, and turns new predictions into logits in the same way.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tst_utils.config.names import PredictionKind
from tst_utils.config.options import coerce
from tst_utils.console import Description
from tst_utils.data.class_columns import (
    are_numbers,
    column_order,
    have_class_numbers,
    match_labels,
    numbered_classes,
    numbered_patterns,
)
from tst_utils.data.columns import NUMBER
from tst_utils.data.feature_set import chunk_rows
from tst_utils.data.groups import group_columns, grouping_of, merged
from tst_utils.data.labels import IGNORED, hot_positions
from tst_utils.data.probabilities import PROBABILITY_FLOOR, are_surely_probabilities, floor_for_zeros, to_logits
from tst_utils.data.repeated_rows import grouping_by_values
from tst_utils.data.vocabulary import distinct_names
from tst_utils.errors import TstError, some
from tst_utils.metrics.outcomes import log_softmax


@dataclass(frozen=True)
class RememberedFlags:
    """What flags settled about the file that was calibrated, so that new files need no flags."""

    score_columns: Sequence[str] = ()
    label_column: str | None = None
    group_column: str | None = None
    headers: Sequence[str] = ()
    """The headers that --class-names or --positive-class overruled, in the order of the classes."""
    kind_of: str | None = None
    """The column or array whose name --kind overruled."""


@dataclass(frozen=True)
class GivenPredictions:
    """Logits or probabilities whose columns and labels have been found, and whose values are not yet checked."""

    values: np.ndarray
    labels: np.ndarray | None = None
    kind: PredictionKind = "auto"
    names: tuple[str, ...] | None = None
    """The classes, if labels were matched to them. For new predictions, the headers of the columns."""
    row: Callable[[int], str] = "Row {}".format
    """Where a row stands, for a message."""
    images: Sequence[str] | None = None
    description: str = ""
    """How a file was read."""
    groups: np.ndarray | None = None
    """The grouping that ids and groups state. None where nothing does, so that `groups_of` goes by the values."""
    reading: RememberedFlags = RememberedFlags()

    def image(self, row: int) -> str:
        return self.images[row] if self.images else self.row(row)


@dataclass(frozen=True)
class PredictionForm:
    """What a calibrator was fitted on. New predictions are read likewise, since a few rows cannot show their kind."""

    kind: PredictionKind
    columns: int
    floor: float = PROBABILITY_FLOOR
    """What a probability of 0 counts as."""
    like_probabilities: bool = False
    """Whether its logits looked like probabilities, so that new ones may too."""
    reading: RememberedFlags = RememberedFlags()

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "PredictionForm":
        return replace(cls(**stored), reading=RememberedFlags(**stored.get("reading", {})))

    def given(self, values: Any, kind: PredictionKind, classes: Sequence[str], groups: Any = None) -> GivenPredictions:
        """New predictions from Python. An array has its columns in the order of the file that was calibrated."""
        given = from_python(values, kind=kind, groups=groups)
        return replace(given, names=self.class_names(given.names, classes))

    def class_names(self, headers: Sequence[str] | None, classes: Sequence[str]) -> tuple[str, ...] | None:
        """The headers of new columns, or their classes if a flag overruled these very headers at calibration."""
        overruled = self.reading.headers
        if not headers or len(headers) != len(overruled):
            return tuple(headers) if headers else None
        meant = list(classes[-len(overruled) :])  # A single column is the second class.
        if sorted(headers) != sorted(overruled):
            _check_numbers_are_classes(headers, overruled, meant)
            return tuple(headers)
        class_of = dict(zip(overruled, meant, strict=True))
        names = meant if list(headers) == list(overruled) else [class_of[header] for header in headers]
        return tuple(names) if len(names) > 1 else None

    def log_probabilities(self, given: GivenPredictions, classes: Sequence[str]) -> np.ndarray:
        return np.concatenate([values for _, values in self.in_parts(given, classes)])

    def in_parts(self, given: GivenPredictions, classes: Sequence[str]) -> Iterator[tuple[slice, np.ndarray]]:
        """Some rows and their log-probabilities at a time, so that a long file is never copied whole."""
        values = checked_values(given)
        if values.shape[1] != self.columns:
            remedy = " For one image, pass a batch of one row." if given.values.ndim == 1 else ""
            remedy = " --score-columns chooses them." if given.description else remedy
            raise TstError(f"The calibrator takes {self.columns} columns, not {values.shape[1]}.{remedy}")
        expects_logits = given.kind == "auto" and self.kind == "logits" and not self.like_probabilities
        if expects_logits and are_surely_probabilities(values):
            raise TstError(
                "The calibrator was fitted on logits, and these look like probabilities. "
                "Say which they are with --kind (in Python, kind=): probs or logits."
            )
        kind = self.kind if given.kind == "auto" else given.kind
        order = column_order(given.names, classes) if given.names else slice(None)
        for rows in chunk_rows(len(values)):
            logits, _ = to_logits(values[rows], kind, partial(counted_from, rows.start, given.row), self.floor)
            yield rows, calibrator_input(logits[:, order])


def _check_numbers_are_classes(headers: Sequence[str], overruled: Sequence[str], meant: list[str]) -> None:
    """Refuse new numbered headers if the numbers in the calibrated ones were not the classes that they `meant`."""
    before, now = _numbers_in(overruled), _numbers_in(headers)
    could_be_classes = are_numbers(meant) and (len(meant) == 1 or set(now) == set(meant))
    numbers_misled = before and before != (meant if could_be_classes else sorted(before, key=int))
    if numbers_misled and now not in ([], meant) and sorted(headers) != sorted(set(meant) - set(now)):
        raise TstError(
            f"At calibration, the columns {some(overruled, 8)} stood for {some(meant, 8)}, so the numbers in "
            f"{some(headers, 8)} may not be their classes. "
            "Say which they are with --class-names, or for a single column --positive-class."
        )


def _numbers_in(headers: Sequence[str]) -> list[str]:
    """The number in each header, if they are all numbered alike. Else nothing."""
    if len(headers) == 1:
        return re.findall(r"[0-9]+", headers[0])[-1:]
    return next((list(p.classes.values()) for p in numbered_patterns(headers) if len(p.classes) == len(headers)), [])


def counted_from(start: int, name: Callable[[int], str], row: int) -> str:
    return name(start + row)


def calibrator_input(logits: np.ndarray) -> np.ndarray:
    """Log-probabilities, so that logits and their probabilities give the same calibrator and the same answers."""
    return log_softmax(logits)


# Predictions with labels, to score or to calibrate.


@dataclass(frozen=True)
class LabelledLogits:
    logits: np.ndarray
    """Finite, of (images, classes)."""
    labels: np.ndarray
    classes: tuple[str, ...]
    taken_for: str
    """logits, probabilities or percentages."""
    form: PredictionForm
    notes: list[str]
    row: Callable[[int], str]
    """Where a row stands in what was given."""
    groups: np.ndarray | None
    """Rows with the same number are not independent. None where all are."""


@dataclass(frozen=True)
class LabelledGuesses:
    """Labelled rows that have only their likeliest class and its probability. They give the ECE, but no NLL."""

    confidence: np.ndarray
    correct: np.ndarray
    notes: list[str]
    groups: np.ndarray | None


def labelled_logits(given: GivenPredictions, to_calibrate: bool = True) -> LabelledLogits:
    """The checked logits of the rows that have a label, with notes on how they were read."""
    given, ignored = _without_ignored_rows(given)
    values = checked_values(given)
    labels = checked_labels(given, values.shape)
    logits, taken_for = to_logits(values, given.kind, given.row)
    floor = floor_for_zeros(values, logits, taken_for) if to_calibrate else PROBABILITY_FLOOR
    if floor > PROBABILITY_FLOOR:
        logits, _ = to_logits(values, given.kind, given.row, floor)
    classes = distinct_names(given.names) if given.names else numbered_classes(logits.shape[1])
    groups, is_logits = groups_of(given), taken_for == "logits"

    notes = _notes(f"{given.description} The predictions were read as {taken_for}.".lstrip(), ignored, groups)
    if values.shape[1] == 1:
        notes.append(Description(f"The single column was read as one of two classes: class {classes[1]}."))
    elif zeros := int((values[np.arange(len(labels)), labels] == (-np.inf if is_logits else 0)).sum()):
        notes.append(f"The true class has probability 0 in {zeros} of the rows. The NLL counts that as {floor:g}.")
    like_probabilities = is_logits and are_surely_probabilities(values)
    form = PredictionForm("logits" if is_logits else "probs", values.shape[1], floor, like_probabilities, given.reading)
    return LabelledLogits(logits, labels, classes, taken_for, form, notes, given.row, groups)


def labelled_guesses(
    confidence: np.ndarray, guesses: np.ndarray, labels: np.ndarray, groups: np.ndarray | None, description: str
) -> LabelledGuesses:
    """The guesses of the rows that have a label. Guesses and labels are text, and an empty label is none."""
    kept = labels != ""
    given = GivenPredictions(confidence[kept], labels[kept], groups=None if groups is None else groups[kept])
    description += " Without the other classes' probabilities, there is no NLL and no Brier score."
    groups = groups_of(given)
    return LabelledGuesses(
        given.values, (guesses == labels)[kept], _notes(description, int(np.sum(~kept)), groups), groups
    )


def _notes(description: str, ignored_rows: int, groups: np.ndarray | None) -> list[str]:
    notes: list[str] = [Description(description)]
    if ignored_rows:
        notes.append(f"{ignored_rows:,} rows are left out, since they have no label or the label {IGNORED}.")
    if groups is not None:
        notes.append(groups_note(groups))
    return notes


def _without_ignored_rows(given: GivenPredictions) -> tuple[GivenPredictions, int]:
    """The rows that count, and how many do not. This precedes the checks, since those may hold NaN."""
    if given.labels is None or not _is_one_for_each_row(given.labels, given.values):
        return given, 0
    kept = np.flatnonzero(given.labels.ravel() != IGNORED)
    if len(kept) == given.labels.size:
        return given, 0
    rest = replace(given, values=given.values[kept], labels=given.labels[kept], row=lambda row: given.row(kept[row]))
    return replace(rest, groups=None if given.groups is None else given.groups[kept]), given.labels.size - len(kept)


def _is_one_for_each_row(items: np.ndarray, values: np.ndarray) -> bool:
    return items.shape in (values.shape[:1], (*values.shape[:1], 1))


def checked_values(given: GivenPredictions) -> np.ndarray:
    """The predictions as an array of (images, columns). A logit may be minus infinity."""
    values = given.values[:, None] if given.values.ndim == 1 else given.values
    if not values.size:
        raise TstError("There are no predictions.")
    if values.ndim != 2:
        raise TstError(f"Expected predictions of (images, classes), not {values.shape}.")
    if len(bad := np.flatnonzero((np.isnan(values) | np.isposinf(values)).any(1) | np.isneginf(values).all(1))):
        raise TstError(f"{given.row(bad[0])} has a NaN or an infinite prediction ({len(bad)} such in all).")
    return values


def checked_labels(given: GivenPredictions, shape: tuple[int, ...]) -> np.ndarray:
    """Each row's label as the position of a column in predictions of this shape, or IGNORED."""
    labels, classes = given.labels, max(2, shape[1])
    if labels is None:
        raise TstError("The predictions need their labels.")
    labels = labels[:, 0] if labels.ndim == 2 and labels.shape[1] == 1 else labels
    if labels.shape == (shape[0], classes):
        labels = hot_positions(labels, given.row)
    if classes == 2 and set(np.unique(labels)) - {IGNORED} == {-1, 1}:
        labels = np.where(labels == -1, 0, labels)
    if labels.shape != shape[:1]:
        raise TstError(
            f"Expected predictions of (images, classes) and labels of (images,), not {shape} and {labels.shape}."
        )
    if len(bad := np.flatnonzero(~np.isin(labels, [*range(classes), IGNORED]))):
        raise TstError(
            f"{given.row(bad[0])} has the label {labels[bad[0]]:g}, "
            f"and labels must be whole numbers from 0 to {classes - 1}."
        )
    return labels.astype(np.int64)


def groups_of(given: GivenPredictions) -> np.ndarray | None:
    """The grouping of the rows, as it was stated or else by equal values. None where all rows are independent."""
    groups = grouping_by_values(checked_values(given), given.labels) if given.groups is None else given.groups
    return groups if len(np.unique(groups)) < len(groups) else None


def groups_note(groups: np.ndarray) -> str:
    count = len(np.unique(groups))
    return Description(
        f"The {len(groups):,} rows count as {count:,} independent image{'s' * (count != 1)}, "
        "since the others share a group, an id or all their values with one of those."
    )


# Predictions from Python: lists, arrays, tensors and pandas.


def from_python(
    predictions: Any,
    labels: Any = None,
    kind: PredictionKind = "auto",
    classes: Sequence[str] | None = None,
    by_position: bool = False,
    groups: Any = None,
) -> GivenPredictions:
    """The arguments of a public function, with any labels matched to the columns.

    With `by_position`, a number as a label is a column's position, unless the columns are named 0, 1, 2...
    """
    predictions, own_groups = _without_group_columns(predictions)
    values, kind = _as_array(predictions, "predictions"), coerce("kind", kind, PredictionKind)
    names = _headers(predictions)
    if classes is not None:
        headers, names = names, tuple(map(str, classes))
        columns = values.shape[1] if values.ndim == 2 else 1
        if len(names) != max(2, columns):
            raise TstError(f"The predictions have {max(2, columns)} classes, and `classes` has {len(names)} names.")
        if headers and columns > 1:
            values = values[:, column_order(headers, names)]
    groups = _grouping(own_groups if groups is None else groups, values)
    if labels is None:
        return GivenPredictions(values, None, kind, names, groups=groups)
    texts = _text_labels(labels)
    are_numbered = texts is None or all(NUMBER.fullmatch(label) for label in set(texts))
    if are_numbered and (names is None or (by_position and not have_class_numbers(names))):
        return GivenPredictions(values, _as_array(labels, "labels"), kind, groups=groups)
    if names is None:
        raise TstError("Labels that are names need the columns' names: pass a DataFrame, or `classes` to `fit`.")
    matched = match_labels(names, written_labels(labels), "The input", GivenPredictions.row)
    return GivenPredictions(values, matched.labels, kind, matched.classes, groups=groups)


def _without_group_columns(predictions: Any) -> tuple[Any, np.ndarray | None]:
    """A DataFrame without columns such as patient_id, and the grouping that those give."""
    titles = [title for title in getattr(predictions, "columns", ()) if isinstance(title, str)]
    if {"index_0", "index_1"} <= set(titles):
        raise TstError("The predictions are ranked. Give each class's own column, or save them as a file for `tst`.")
    # A class may be called person, too.
    of_groups = [title for title in group_columns(titles, None) if not _are_scores(np.asarray(predictions[title]))]
    if not of_groups:
        return predictions, None
    others = [title for title in predictions.columns if title not in of_groups]
    return predictions[others], merged(*(grouping_of(predictions[title]) for title in of_groups))


def _are_scores(column: np.ndarray) -> bool:
    """Whether a column holds scores, and not ids. Those become floats where one is missing, but they stay whole."""
    return column.dtype.kind == "f" and bool((np.nan_to_num(column) % 1).any() or np.isin(column, (0, 1)).all())


def _grouping(groups: Any, values: np.ndarray) -> np.ndarray | None:
    if groups is None:
        return None
    ids = np.asarray(groups.tolist() if hasattr(groups, "tolist") else groups, dtype=object)
    if not _is_one_for_each_row(ids, values):
        raise TstError(f"Expected `groups` with an id for each row of {values.shape}, not of {ids.shape}.")
    return grouping_of(ids.ravel())


def _headers(predictions: Any) -> tuple[str, ...] | None:
    """The headers of a DataFrame or a Series. The numbers that pandas gives to columns without names are none."""
    name = getattr(predictions, "name", None)
    headers = list(getattr(predictions, "columns", [name] if isinstance(name, str) else []))
    return None if headers == list(range(len(headers))) else tuple(map(str, headers))


def written_labels(labels: Any) -> list[str]:
    """Labels from Python as a table would have them: as text, and empty where a row does not count."""
    if texts := _text_labels(labels):
        return texts
    numbers = _as_array(labels, "labels")
    if numbers.ndim == 2 and numbers.shape[1] > 1:
        numbers = hot_positions(numbers, GivenPredictions.row)
    if numbers.size != len(np.atleast_1d(numbers)):
        raise TstError(f"Expected labels of (images,), not {numbers.shape}.")
    distinct, positions = np.unique(numbers.ravel(), return_inverse=True)
    spelt = ["" if label == IGNORED else f"{label:.15g}" for label in distinct]
    return [spelt[position] for position in positions]


def _text_labels(labels: Any) -> list[str] | None:
    """The labels, if they are all text."""
    values = np.asarray(_without_wrappers(labels), dtype=object)
    return list(values.flat) if all(isinstance(label, str) for label in values.flat) else None


def _as_array(values: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(_without_wrappers(values), dtype=np.float64)
    except (TypeError, ValueError):
        raise TstError(f"The {name} must be a rectangular array of numbers, with no column of text.") from None


def _without_wrappers(values: Any) -> Any:
    if hasattr(values, "detach"):  # A torch tensor: perhaps on a GPU, or in a type that NumPy lacks.
        return values.detach().cpu().double().numpy()
    if getattr(values, "dtype", None) == np.dtype(object):  # Such as a pandas column with a list in each cell.
        values = values.tolist()
    if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        return [_without_wrappers(row) for row in values]
    return values
