"""From predictions as they were given to logits: checks, and whether they are logits or probabilities."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tst_utils.config.names import PredictionKind
from tst_utils.config.settings import coerce
from tst_utils.data.class_columns import column_order, match_labels, numbered_classes, numbers_of_columns
from tst_utils.data.columns import NUMBER
from tst_utils.data.feature_set import chunk_rows
from tst_utils.data.groups import grouping_of
from tst_utils.data.prediction_groups import grouping_by_values
from tst_utils.data.truth import IGNORED, hot_positions
from tst_utils.data.vocabulary import distinct_names
from tst_utils.errors import TstError
from tst_utils.metrics.array_ops import log_softmax
from tst_utils.system.console import Description

PROBABILITY_FLOOR = 1e-12
LEAST_SUM_TOLERANCE = 0.01  # Enough for float16 and bfloat16.
SURELY_PROBABILITIES = 20  # So many single values between 0 and 1 are hardly logits.


@dataclass(frozen=True)
class GivenPredictions:
    values: np.ndarray
    labels: np.ndarray | None = None
    kind: PredictionKind = "auto"
    names: tuple[str, ...] | None = None
    """With labels, the classes. Without, the headers of the columns."""
    row: Callable[[int], str] = "Row {}".format
    """Where a row stands, for a message."""
    images: Sequence[str] | None = None
    description: str = ""
    """How a file was read."""
    groups: np.ndarray | None = None
    """As ids and groups state them. None where nothing does, so that `groups_of` goes by the values."""

    def image(self, row: int) -> str:
        return self.images[row] if self.images else self.row(row)


@dataclass(frozen=True)
class PredictionForm:
    """What a calibrator was fitted on. New predictions are read likewise, since a few rows cannot show their kind."""

    kind: PredictionKind
    columns: int

    def log_probabilities(self, given: GivenPredictions, classes: Sequence[str]) -> np.ndarray:
        return np.concatenate([values for _, values in self.in_parts(given, classes)])

    def in_parts(self, given: GivenPredictions, classes: Sequence[str]) -> Iterator[tuple[slice, np.ndarray]]:
        """Some rows and their log-probabilities at a time, so that a long file is never copied whole."""
        values = checked_values(given)
        if values.shape[1] != self.columns:
            remedy = " For one image, pass a batch of one row." if given.values.ndim == 1 else ""
            remedy = " --score-columns chooses them." if given.description else remedy
            raise TstError(f"The calibrator takes {self.columns} columns, not {values.shape[1]}.{remedy}")
        if given.kind == "auto" and self.kind == "logits" and are_surely_probabilities(values):
            raise TstError(
                "The calibrator was fitted on logits, and these look like probabilities. "
                "Say which they are with --kind (in Python, kind=): probs or logits."
            )
        kind = self.kind if given.kind == "auto" else given.kind
        order = column_order(given.names, classes) if given.names else slice(None)
        for rows in chunk_rows(len(values)):
            logits, _ = to_logits(values[rows], kind, partial(counted_from, rows.start, given.row))
            yield rows, calibrator_input(logits[:, order])


def counted_from(start: int, name: Callable[[int], str], row: int) -> str:
    return name(start + row)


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


def groups_of(given: GivenPredictions) -> np.ndarray | None:
    """None where all rows are independent."""
    groups = grouping_by_values(checked_values(given)) if given.groups is None else given.groups
    return groups if len(np.unique(groups)) < len(groups) else None


def groups_note(groups: np.ndarray) -> str:
    count = len(np.unique(groups))
    return Description(
        f"The {len(groups):,} rows count as {count:,} independent image{'s' * (count != 1)}, "
        "since the others share a group, an id or all their values with one of those."
    )


def calibrator_input(logits: np.ndarray) -> np.ndarray:
    """Log-probabilities, so that logits and their probabilities give the same calibrator and the same answers."""
    return log_softmax(logits)


def as_array(values: Any, name: str) -> np.ndarray:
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


def _text_labels(labels: Any) -> list[str] | None:
    """None if they are not text."""
    values = np.asarray(_without_wrappers(labels), dtype=object)
    return list(values.flat) if all(isinstance(label, str) for label in values.flat) else None


def written_labels(labels: Any) -> list[str]:
    """As a table would have them."""
    if texts := _text_labels(labels):
        return texts
    numbers = as_array(labels, "labels")
    if numbers.ndim == 2 and numbers.shape[1] > 1:
        numbers = hot_positions(numbers, GivenPredictions.row)
    if numbers.size != len(np.atleast_1d(numbers)):
        raise TstError(f"Expected labels of (images,), not {numbers.shape}.")
    distinct, which = np.unique(numbers.ravel(), return_inverse=True)
    spelt = ["" if label == IGNORED else f"{label:.15g}" for label in distinct]
    return [spelt[position] for position in which]


def _headers(predictions: Any) -> tuple[str, ...] | None:
    """Of a DataFrame or a Series. The numbers that pandas gives to columns without names say nothing."""
    name = getattr(predictions, "name", None)
    headers = list(getattr(predictions, "columns", [name] if isinstance(name, str) else []))
    return None if headers == list(range(len(headers))) else tuple(map(str, headers))


def from_python(
    predictions: Any,
    labels: Any = None,
    kind: PredictionKind = "auto",
    classes: Sequence[str] | None = None,
    by_position: bool = False,
    groups: Any = None,
) -> GivenPredictions:
    """With `by_position`, a number as a label is a column's position, unless the columns are named 0, 1, 2..."""
    values, kind = as_array(predictions, "predictions"), coerce("kind", kind, PredictionKind)
    names = _headers(predictions)
    if classes is not None:
        headers, names = names, tuple(map(str, classes))
        columns = values.shape[1] if values.ndim == 2 else 1
        if len(names) != max(2, columns):
            raise TstError(f"The predictions have {max(2, columns)} classes, and `classes` has {len(names)} names.")
        if headers and columns > 1:
            values = values[:, column_order(headers, names)]
    if groups is not None:
        ids = np.asarray(groups.tolist() if hasattr(groups, "tolist") else groups, dtype=object)
        if ids.shape not in (values.shape[:1], (*values.shape[:1], 1)):
            raise TstError(f"Expected `groups` with an id for each row of {values.shape}, not of {ids.shape}.")
        groups = grouping_of(ids.ravel())
    if labels is None:
        return GivenPredictions(values, None, kind, names, groups=groups)
    texts = _text_labels(labels)
    are_numbers = texts is None or all(NUMBER.fullmatch(label) for label in set(texts))
    if are_numbers and (names is None or (by_position and not numbers_of_columns(names))):
        return GivenPredictions(values, as_array(labels, "labels"), kind, groups=groups)
    if names is None:
        raise TstError("Labels that are names need the columns' names: pass a DataFrame, or `classes` to `fit`.")
    matched = match_labels(names, written_labels(labels), "The input", GivenPredictions.row)
    return GivenPredictions(values, matched.labels, kind, matched.classes, groups=groups)


def checked_values(given: GivenPredictions) -> np.ndarray:
    """Of (images, columns)."""
    values = given.values[:, None] if given.values.ndim == 1 else given.values
    if not values.size:
        raise TstError("There are no predictions.")
    if values.ndim != 2:
        raise TstError(f"Expected predictions of (images, classes), not {values.shape}.")
    if len(bad := np.flatnonzero((np.isnan(values) | np.isposinf(values)).any(1) | np.isneginf(values).all(1))):
        raise TstError(f"{given.row(bad[0])} has a NaN or an infinite prediction ({len(bad)} such in all).")
    return values


def checked_labels(given: GivenPredictions, shape: tuple[int, ...]) -> np.ndarray:
    """Positions of columns, or IGNORED."""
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


def ignored_rows_note(count: int) -> str:
    return f"{count:,} rows are left out, since they have no label or the label {IGNORED}."


def _without_ignored_rows(given: GivenPredictions) -> tuple[GivenPredictions, int]:
    """Their predictions need not be numbers."""
    if given.labels is None or given.labels.shape not in (given.values.shape[:1], (*given.values.shape[:1], 1)):
        return given, 0
    kept = np.flatnonzero(given.labels.ravel() != IGNORED)
    if len(kept) == given.labels.size:
        return given, 0
    rest = replace(given, values=given.values[kept], labels=given.labels[kept], row=lambda row: given.row(kept[row]))
    return replace(rest, groups=None if given.groups is None else given.groups[kept]), given.labels.size - len(kept)


def labelled_logits(given: GivenPredictions) -> LabelledLogits:
    given, ignored = _without_ignored_rows(given)
    values = checked_values(given)
    labels = checked_labels(given, values.shape)
    logits, taken_for = to_logits(values, given.kind, given.row)
    classes = distinct_names(given.names) if given.names else numbered_classes(logits.shape[1])
    notes: list[str] = [Description(f"{given.description} The predictions were read as {taken_for}.".lstrip())]
    if ignored:
        notes.append(ignored_rows_note(ignored))
    if (groups := groups_of(given)) is not None:
        notes.append(groups_note(groups))
    if values.shape[1] == 1:
        notes.append(Description(f"The single column was read as one of two classes: class {classes[1]}."))
    elif zeros := int((values[np.arange(len(labels)), labels] == (-np.inf if taken_for == "logits" else 0)).sum()):
        notes.append(
            f"The true class has probability 0 in {zeros} of the rows. The NLL counts that as {PROBABILITY_FLOOR:g}."
        )
    form = PredictionForm("logits" if taken_for == "logits" else "probs", values.shape[1])
    return LabelledLogits(logits, labels, classes, taken_for, form, notes, given.row, groups)


def are_surely_probabilities(values: np.ndarray) -> bool:
    if values.min() < 0 or values.max() > 1:
        return False
    if values.shape[1] == 1:
        return len(values) >= SURELY_PROBABILITIES
    # One row of logits may well sum to about 1.
    return bool(sums_to(values, 1).all() if len(values) > 2 else np.allclose(values.sum(1), 1, rtol=0, atol=1e-5))


def _is_rounded(values: np.ndarray, places: int) -> bool:
    return all(np.allclose(values[rows], values[rows].round(places), 1e-6, 0) for rows in chunk_rows(len(values)))


def sums_to(values: np.ndarray, total: float) -> np.ndarray:
    """For each row, whether it does so as nearly as the values' rounding allows."""
    tried = range(0 if total > 1 else 1, 5)
    places = next(
        (places for places in tried if _is_rounded(values[:10], places) and _is_rounded(values, places)), None
    )
    rounding = 0 if places is None else values.shape[1] * 0.5 * 10.0**-places
    return np.abs(values.sum(1) - total) <= min(max(rounding + 1e-6, LEAST_SUM_TOLERANCE * total), total / 2)


def to_logits(values: np.ndarray, kind: str, row: Callable[[int], str]) -> tuple[np.ndarray, str]:
    """Finite logits of (images, classes) whose largest is 0, and what the values were taken for."""
    logits, taken_for = _read_as(values, kind, row)
    # In float64, so that a large common offset costs no precision.
    logits -= logits.max(1, keepdims=True)
    return logits.clip(-1e30, out=logits), taken_for


def _read_as(values: np.ndarray, kind: str, row: Callable[[int], str]) -> tuple[np.ndarray, str]:
    in_unit_range = (values >= -1e-6).all(1) & (values <= 1 + 1e-6).all(1)
    if values.shape[1] == 1:
        if kind == "logits" or (kind == "auto" and not in_unit_range.all()):
            return np.hstack([np.zeros_like(values), values]), "logits"
        if not in_unit_range.all():
            bad = int(np.flatnonzero(~in_unit_range)[0])
            raise TstError(f"{row(bad)} is no probability: {values[bad, 0]:g}. Pass --kind logits if these are logits.")
        values = np.hstack([1 - values, values])
    if kind != "logits" and values.min() >= 0 and sums_to(values, 100).all():
        return _log(values), "percentages"
    valid = in_unit_range & sums_to(values, 1)
    if kind != "logits" and valid.all():
        return _log(values), "probabilities"
    # Logits that all lie between 0 and 1, or that mostly sum to 1, are far less likely than faulty probabilities.
    if kind == "probs" or (kind == "auto" and (in_unit_range.all() or valid.mean() > 0.5)):
        bad = int(np.flatnonzero(~valid)[0])
        raise TstError(
            f"{row(bad)} is no set of probabilities: it runs from {values[bad].min():g} to {values[bad].max():g} "
            f"and sums to {values[bad].sum():g}. Mend it, or pass --kind logits if these are logits."
        )
    impossible = values.max(1, keepdims=True) + np.log(PROBABILITY_FLOOR)
    return np.where(np.isneginf(values), impossible, values), "logits"


def _log(values: np.ndarray) -> np.ndarray:
    shares = values / values.sum(1, keepdims=True)
    return np.log(shares.clip(PROBABILITY_FLOOR, out=shares), out=shares)
