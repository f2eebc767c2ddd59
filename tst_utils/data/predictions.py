"""Predictions as they were given, checked and turned into logits."""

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
    class_key,
    column_order,
    match_labels,
    numbered_classes,
    numbered_families,
    numbers_of_columns,
)
from tst_utils.data.columns import NUMBER, Column
from tst_utils.data.feature_set import chunk_rows
from tst_utils.data.groups import group_columns, grouping_of, merged
from tst_utils.data.labels import IGNORED, hot_positions, labels_in
from tst_utils.data.vocabulary import CONFIDENCE_WORDS, distinct_names, words_of
from tst_utils.errors import TstError, some
from tst_utils.metrics.outcomes import log_softmax

# Which rows of predictions are not independent: those of one group, those with one id, and repeated ones.


EDGE = 1e-3  # Nearer to 0 or 1, many probabilities can share a float32.
SAMPLE_VALUES = 200_000
CELLS_FOR_EACH_ROW = 1000  # Rows with so many possible values do not tie by chance.
FEW_TIES = 0.02  # Chance gives no more on a grid that is too fine to show.


def grouping_by_id(ids: Sequence[str], classes: np.ndarray) -> np.ndarray | None:
    """Rows with one id are one image. None if the ids name a class, or start again in each folder or batch."""
    first = grouping_of(ids)
    repeats = first != np.arange(len(first))
    if not any(ids):
        return None
    if not repeats.any():
        return first
    shares = np.unique(classes, return_counts=True)[1] / len(classes)
    differ, by_chance = np.mean(classes[repeats] != classes[first[repeats]]), 1 - np.sum(shares**2)
    return first if differ <= by_chance / 2 and np.sum(~repeats) > len(shares) else None


def _first_equal(values: np.ndarray) -> np.ndarray:
    firsts: dict[int, int] = {}
    return np.array([firsts.setdefault(hash(row.tobytes()), at) for at, row in enumerate(np.ascontiguousarray(values))])


def grouping_by_values(values: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """Equal rows are one image, unless they are so rounded or saturated that other images would give them too."""
    alone, first = np.arange(len(values)), _first_equal(values)
    if np.array_equal(first, alone):
        return alone
    distinct, which, counts = np.unique(first, return_inverse=True, return_counts=True)
    rows = np.nan_to_num(values[distinct]).clip(-1e30, 1e30)
    are_shares = bool(rows.min() >= 0 and (rows.max() < 1 + EDGE or np.allclose(rows.sum(1), 100, 0.1)))
    rows = rows / 100 if are_shares and rows.max() > 2 else rows
    is_saturated = _are_saturated(rows, are_shares, len(rows))
    copies = (first != alone) & ~is_saturated[which]
    if not copies.any() or _tie_by_chance(rows, are_shares, int(copies.sum())):
        return alone
    classes = np.zeros(len(values), np.int64) if labels is None else _first_equal(labels)
    if np.mean(classes[copies] != classes[first[copies]]) > FEW_TIES:  # The steps of a tree or of an isotonic fit.
        return alone
    # Saturated rows are repeated as often as the others. If they all counted, the mistakes would weigh too little.
    _, kinds, sizes = np.unique(first * len(first) + classes, return_inverse=True, return_counts=True)
    ranks = kinds.argsort(kind="stable").argsort() - (sizes.cumsum() - sizes)[kinds]
    images = ((ranks + 0.5) / counts[~is_saturated].mean()).astype(np.int64)
    return np.unique(np.where(is_saturated[which], (1 + kinds) * len(first) + images, first), return_inverse=True)[1]


def _is_multiple(values: np.ndarray, step: float | np.ndarray) -> np.ndarray:
    return np.isclose(values, (values / step).round() * step, 1e-7, 0)


def _are_saturated(rows: np.ndarray, are_shares: bool, images: int) -> np.ndarray:
    """Those that hold nothing but limits, such as 0, 1, 1e-7 or a float32's last steps below 1."""
    size = np.abs(rows).clip(1e-30)
    is_limit = (size == 1e-30) | _is_multiple(rows, 10 ** np.floor(np.log10(size)))
    if are_shares:
        rest = np.minimum(rows, 1 - rows)
        for step in (1e-6, 1e-8, 2.0**-24, 2.0**-53):
            is_limit |= (rest < min(EDGE, 3 * images * step)) & _is_multiple(rest, step)
    is_one_hot = np.sum(rows > rows.min(1, keepdims=True), 1) <= 1
    return is_limit.all(1) | (is_one_hot & (rows.shape[1] > 2))


def _lie_on_a_grid(values: np.ndarray) -> bool:
    """Whether one distance between neighbours keeps coming back, as rounding of any kind makes it."""
    for count in (1000, 20_000):  # A coarse grid shows in a few values, and a fine one in many.
        gaps = np.diff(np.unique(values[:count]))
        beyond_noise = gaps[gaps > 5e-6]
        counts = np.unique((200 * np.log(beyond_noise)).round(), return_counts=True)[1]
        if counts.max(initial=0) > 3 + 2 * FEW_TIES * len(gaps):
            return True
    return False


def _tie_by_chance(rows: np.ndarray, are_shares: bool, ties: int) -> bool:
    """Of all the distinct `rows` at once, since merging only the unsure ones would hide errors."""
    sample = logits = rows[:: -(-rows.size // SAMPLE_VALUES)]
    if are_shares:
        inner = sample[(sample > EDGE) & (sample < 1 - EDGE)]
        is_rounded = _is_multiple(inner, 1e-4).all() or np.array_equal(inner, inner.astype(np.float16))
        if len(inner) and (is_rounded or _lie_on_a_grid(inner)):
            return True
        logs = np.log((sample if sample.shape[1] > 1 else np.c_[1 - sample, sample]).clip(1e-30))
        logits = logs - logs[:, :1]
    levels = sorted(len(np.unique(column)) for column in logits.round(3).T)
    if np.log(levels if are_shares else levels[:-1]).sum() > np.log(CELLS_FOR_EACH_ROW * len(rows)):
        return False
    return ties <= FEW_TIES * len(rows) or _lie_on_a_grid(logits)


# From predictions as they were given to logits: checks, and whether they are logits or probabilities.


PROBABILITY_FLOOR = 1e-12
LEAST_SUM_TOLERANCE = 0.01  # Enough for float16 and bfloat16.
ABOUT_ONE = 1.001  # Rounding can take a probability past 1.
SURELY_PROBABILITIES = 20  # So many single values between 0 and 1 are hardly logits.


@dataclass(frozen=True)
class Reading:
    """What flags settled about a file."""

    score_columns: Sequence[str] = ()
    label_column: str | None = None
    group_column: str | None = None
    headers: Sequence[str] = ()
    """Those that --class-names or --positive-class overruled, in the order of the classes."""
    kind_of: str | None = None
    """The column or array whose name --kind overruled."""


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
    reading: Reading = Reading()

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
    reading: Reading = Reading()

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "PredictionForm":
        return replace(cls(**stored), reading=Reading(**stored.get("reading", {})))

    def class_names(self, headers: Sequence[str] | None, classes: Sequence[str]) -> tuple[str, ...] | None:
        """The class of each new column, where the headers are those that a flag overruled. Else the headers."""
        known = self.reading.headers
        if not headers or len(headers) != len(known):
            return tuple(headers) if headers else None
        own = list(classes[-len(known) :])  # A single column is the second class.
        if sorted(headers) == sorted(known):
            class_of = dict(zip(known, own, strict=True))
            names = own if list(headers) == list(known) else [class_of[header] for header in headers]
            return tuple(names) if len(names) > 1 else None
        before, now = _column_numbers(known), _column_numbers(headers)
        could_be_classes = are_numbers(own) and (len(own) == 1 or set(now) == set(own))
        misled = before != (own if could_be_classes else sorted(before, key=int))
        if before and misled and now not in ([], own) and sorted(headers) != sorted(set(own) - set(now)):
            raise TstError(
                f"At calibration, the columns {some(known, 8)} stood for {some(own, 8)}, so the numbers in "
                f"{some(headers, 8)} may not be their classes. "
                "Say which they are with --class-names, or for a single column --positive-class."
            )
        return tuple(headers)

    def given(self, values: Any, kind: PredictionKind, classes: Sequence[str], groups: Any = None) -> GivenPredictions:
        """From Python. An array has its columns in the order of the file that was calibrated."""
        given = from_python(values, kind=kind, groups=groups)
        return replace(given, names=self.class_names(given.names, classes))

    def log_probabilities(self, given: GivenPredictions, classes: Sequence[str]) -> np.ndarray:
        return np.concatenate([values for _, values in self.in_parts(given, classes)])

    def in_parts(self, given: GivenPredictions, classes: Sequence[str]) -> Iterator[tuple[slice, np.ndarray]]:
        """Some rows and their log-probabilities at a time, so that a long file is never copied whole."""
        values = checked_values(given)
        if values.shape[1] != self.columns:
            remedy = " For one image, pass a batch of one row." if given.values.ndim == 1 else ""
            remedy = " --score-columns chooses them." if given.description else remedy
            raise TstError(f"The calibrator takes {self.columns} columns, not {values.shape[1]}.{remedy}")
        if (
            given.kind == "auto"
            and self.kind == "logits"
            and not self.like_probabilities
            and are_surely_probabilities(values)
        ):
            raise TstError(
                "The calibrator was fitted on logits, and these look like probabilities. "
                "Say which they are with --kind (in Python, kind=): probs or logits."
            )
        kind = self.kind if given.kind == "auto" else given.kind
        order = column_order(given.names, classes) if given.names else slice(None)
        for rows in chunk_rows(len(values)):
            logits, _ = to_logits(values[rows], kind, partial(counted_from, rows.start, given.row), self.floor)
            yield rows, calibrator_input(logits[:, order])


def _column_numbers(headers: Sequence[str]) -> list[str]:
    """Empty unless they are all numbered alike."""
    if len(headers) == 1:
        return re.findall(r"[0-9]+", headers[0])[-1:]
    return next((list(f.classes.values()) for f in numbered_families(headers) if len(f.classes) == len(headers)), [])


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
    groups = grouping_by_values(checked_values(given), given.labels) if given.groups is None else given.groups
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


def _are_scores(column: np.ndarray) -> bool:
    """A class may be called person too. Ids become floats where one is missing, but they are whole."""
    return column.dtype.kind == "f" and bool((np.nan_to_num(column) % 1).any() or np.isin(column, (0, 1)).all())


def from_python(
    predictions: Any,
    labels: Any = None,
    kind: PredictionKind = "auto",
    classes: Sequence[str] | None = None,
    by_position: bool = False,
    groups: Any = None,
) -> GivenPredictions:
    """With `by_position`, a number as a label is a column's position, unless the columns are named 0, 1, 2..."""
    titles = [title for title in getattr(predictions, "columns", ()) if isinstance(title, str)]
    if {"index_0", "index_1"} <= set(titles):
        raise TstError("The predictions are ranked. Give each class's own column, or save them as a file for `tst`.")
    if own := [title for title in group_columns(titles, None) if not _are_scores(np.asarray(predictions[title]))]:
        groups = merged(*(grouping_of(predictions[title]) for title in own)) if groups is None else groups
        predictions = predictions[[title for title in predictions.columns if title not in own]]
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
    are_numbered = texts is None or all(NUMBER.fullmatch(label) for label in set(texts))
    if are_numbered and (names is None or (by_position and not numbers_of_columns(names))):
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


def labelled_logits(given: GivenPredictions, to_calibrate: bool = True) -> LabelledLogits:
    given, ignored = _without_ignored_rows(given)
    values = checked_values(given)
    labels = checked_labels(given, values.shape)
    logits, taken_for = to_logits(values, given.kind, given.row)
    floor = _floor_for_zeros(values, logits, taken_for) if to_calibrate else PROBABILITY_FLOOR
    if floor > PROBABILITY_FLOOR:
        logits, _ = to_logits(values, given.kind, given.row, floor)
    classes = distinct_names(given.names) if given.names else numbered_classes(logits.shape[1])
    notes: list[str] = [Description(f"{given.description} The predictions were read as {taken_for}.".lstrip())]
    if ignored:
        notes.append(ignored_rows_note(ignored))
    if (groups := groups_of(given)) is not None:
        notes.append(groups_note(groups))
    if values.shape[1] == 1:
        notes.append(Description(f"The single column was read as one of two classes: class {classes[1]}."))
    elif zeros := int((values[np.arange(len(labels)), labels] == (-np.inf if taken_for == "logits" else 0)).sum()):
        notes.append(f"The true class has probability 0 in {zeros} of the rows. The NLL counts that as {floor:g}.")
    is_logits = taken_for == "logits"
    like_probabilities = is_logits and are_surely_probabilities(values)
    form = PredictionForm("logits" if is_logits else "probs", values.shape[1], floor, like_probabilities, given.reading)
    return LabelledLogits(logits, labels, classes, taken_for, form, notes, given.row, groups)


def _floor_for_zeros(values: np.ndarray, logits: np.ndarray, taken_for: str) -> float:
    """Rounding hid these probabilities. As 1e-12, a few of them would decide the whole fit.

    Together, a row's zeros get about half of the least probability that the file shows.
    """
    if not np.any(np.isneginf(values) if taken_for == "logits" else (values == 0) | (values == 1)):
        return PROBABILITY_FLOOR
    is_shown = logits > np.log(PROBABILITY_FLOOR * logits.shape[1])
    least = min(0.01, np.exp(logits.min(where=is_shown, initial=0)))
    return max(PROBABILITY_FLOOR, float(f"{least / (2 * logits.shape[1]):.1e}"))


def are_surely_probabilities(values: np.ndarray) -> bool:
    if values.min() < 0 or values.max() > ABOUT_ONE:
        return False
    if values.shape[1] == 1:
        return len(values) >= SURELY_PROBABILITIES
    # One row of logits may well sum to about 1.
    return bool(sums_to(values, 1).all() if len(values) > 2 else np.allclose(values.sum(1), 1, rtol=0, atol=1e-5))


def _has_step(values: np.ndarray, step: float, slack: float = 0) -> bool:
    parts = (values[rows] for rows in (slice(10), *chunk_rows(len(values))))
    return all(np.allclose(part, (part / step).round() * step, 1e-6, slack) for part in parts)


def sums_to(values: np.ndarray, total: float) -> np.ndarray:
    """For each row, whether it does so as nearly as values allow that were rounded, or floored to a fine step."""
    columns, excess = values.shape[1], values.sum(1) - total
    decimals = (10.0**-places for places in range(0 if total > 1 else 1, 5))
    step = next((step for step in decimals if _has_step(values, step)), 0)
    above = min(max(columns * step / 2 + 1e-6, LEAST_SUM_TOLERANCE * total), total / 2)
    below = max(above, min(columns * step, total / 2)) if step < total / 50 else above
    if total == 1 and any(_has_step(values, 1 / levels, 6e-5) for levels in (256, 255)):
        above, below = max(above, min(columns / 510, 0.5)), max(below, columns / 255)
    return (excess <= above) & (-excess <= below)


def to_logits(
    values: np.ndarray, kind: str, row: Callable[[int], str], floor: float = PROBABILITY_FLOOR
) -> tuple[np.ndarray, str]:
    """Finite logits of (images, classes) whose largest is 0, and what the values were taken for."""
    logits, taken_for = _read_as(values, kind, row, floor)
    # In float64, so that a large common offset costs no precision.
    logits -= logits.max(1, keepdims=True)
    return logits.clip(-1e30, out=logits), taken_for


def _read_as(values: np.ndarray, kind: str, row: Callable[[int], str], floor: float) -> tuple[np.ndarray, str]:
    in_unit_range = (values >= -1e-6).all(1) & (values <= ABOUT_ONE).all(1)
    if values.shape[1] == 1:
        if kind == "logits" or (kind == "auto" and not in_unit_range.all()):
            return np.hstack([np.zeros_like(values), values]), "logits"
        if not in_unit_range.all():
            bad = int(np.flatnonzero(~in_unit_range)[0])
            raise TstError(f"{row(bad)} is no probability: {values[bad, 0]:g}. Pass --kind logits if these are logits.")
        values = np.hstack([1 - values, values])
    if kind != "logits" and values.min() >= 0 and sums_to(values, 100).all():
        return _log(values, floor), "percentages"
    valid = in_unit_range & sums_to(values, 1)
    if kind != "logits" and valid.all():
        return _log(values, floor), "probabilities"
    # Logits that all lie between 0 and 1, or that mostly sum to 1, are far less likely than faulty probabilities.
    if kind == "probs" or (kind == "auto" and (in_unit_range.all() or valid.mean() > 0.5)):
        bad = int(np.flatnonzero(~valid)[0])
        raise TstError(
            f"{row(bad)} is no set of probabilities: it runs from {values[bad].min():g} to {values[bad].max():g} "
            f"and sums to {values[bad].sum():g}. Mend it, or pass --kind logits if these are logits."
        )
    impossible = values.max(1, keepdims=True) + np.log(floor)
    return np.where(np.isneginf(values), impossible, values), "logits"


def _log(values: np.ndarray, floor: float) -> np.ndarray:
    shares = values / values.sum(1, keepdims=True).clip(floor)
    return np.log(shares.clip(floor, out=shares), out=shares)


# Predictions that give only the likeliest class and its probability.


NO_CONFIDENCE_WORDS = frozenset({"true", "gt", "correct", "uncertainty", "entropy"})


@dataclass(frozen=True)
class Guesses:
    """Of the rows that have a label. They give accuracy and the ECE, but no NLL."""

    confidence: np.ndarray
    correct: np.ndarray
    notes: list[str]
    groups: np.ndarray | None


def is_confidence(score: Column, guess: Column | None, classes: int, source: str) -> bool:
    """Whether a single column is the probability of each row's guess, and not that of one class."""
    values = score.checked_numbers().ravel()
    share = values / 100 if values.max() > ABOUT_ONE else values
    could_be = share.max() <= ABOUT_ONE and share.min() >= (0.5 if classes <= 2 else 0)
    words = set(words_of(score.name))
    is_named_so = bool(words & {*CONFIDENCE_WORDS, "max", "top"})
    if words & NO_CONFIDENCE_WORDS:
        raise TstError(
            f"{score.name} in {source} is, by its name, neither a guess's confidence nor one class's probability. "
            "If it is one class's, say whose with --positive-class."
        )
    if guess is None:
        if could_be and (is_named_so or (classes == 2 and len(values) >= SURELY_PROBABILITIES)):
            raise TstError(
                f"{score.name} in {source} looks like the confidence of a guess. Name the guess's column predicted, "
                "or if this is one class's probability, say whose with --positive-class."
            )
        return False
    guesses = np.array(labels_in(guess))
    if classes > 2 or len(set(guesses)) > 2:
        return True
    if could_be:
        return True
    # Else it must be one class's score, and then a threshold on it gives the guess.
    is_second = np.unique(guesses, return_inverse=True)[1]
    if _has_a_threshold(values, is_second):
        return False
    return is_named_so or _has_a_threshold(np.where(is_second, share, 1 - share), is_second)


def _has_a_threshold(values: np.ndarray, is_second: np.ndarray) -> bool:
    return bool(np.count_nonzero(np.diff(is_second[np.lexsort((is_second, values))])) <= 2)


def confidence_of(score: Column) -> np.ndarray:
    values = score.checked_numbers().ravel().astype(np.float64)
    values = values / 100 if np.median(values) > ABOUT_ONE else values
    if len(bad := np.flatnonzero(~((values > 0) & (values <= ABOUT_ONE)))):
        raise score.error(bad[0], f"{score.texts[bad[0]]} in {score.name} is not the probability of a guess")
    return values.clip(max=1)


def guessed_keys(guess: Column, labels: Sequence[str]) -> list[str]:
    guesses = [class_key(label) for label in labels_in(guess)]
    if "" in guesses:
        raise guess.error(guesses.index(""), f"the {guess.name} column is empty")
    if not set(guesses) & {class_key(label) for label in set(labels)}:
        raise TstError(
            f"The guesses in {guess.name} ({some(sorted(set(guesses)))}) are none of the labels "
            f"({some(sorted(set(labels)))}). Write both as names, or both as numbers."
        )
    return guesses


def of_two_classes(confidence: np.ndarray, is_second: np.ndarray) -> np.ndarray:
    """Both classes' probabilities. At 0.5, the guess still wins."""
    own = confidence.clip(0.5 + 1e-6)
    return np.where(is_second[:, None], np.stack([1 - own, own], 1), np.stack([own, 1 - own], 1))
