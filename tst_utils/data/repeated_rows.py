"""Which rows of predictions are the same image, by their ids or by their values. Such rows count once in a proof.

A grouping is an integer for each row, and rows with the same integer belong together.
"""

from collections.abc import Sequence

import numpy as np

from tst_utils.data.groups import grouping_of
from tst_utils.data.probabilities import is_multiple

EDGE = 1e-3  # Nearer to 0 or 1, many probabilities can share a float32.
FINEST_STEPS = (1e-6, 1e-8, 2.0**-24, 2.0**-53)  # Of six and eight decimals, and of a float32 and a float64 below 1.
SAMPLE_VALUES = 200_000
POSSIBLE_ROWS_FOR_EACH = 1000  # With so many possible rows for each real one, none tie by chance.
FEW_TIES = 0.02  # Chance gives no larger share on a grid that is too fine to show.


def grouping_by_id(ids: Sequence[str], classes: np.ndarray) -> np.ndarray | None:
    """The grouping by equal ids. None if the ids only name a class, or start again in each folder or batch."""
    if not any(ids):
        return None
    first = grouping_of(ids)
    is_repeat = first != np.arange(len(first))
    if not is_repeat.any():
        return first
    class_shares = np.unique(classes, return_counts=True)[1] / len(classes)
    differ_by_chance = 1 - np.sum(class_shares**2)
    keep_their_class = _share_in_another_class(is_repeat, first, classes) <= differ_by_chance / 2
    return first if keep_their_class and np.sum(~is_repeat) > len(class_shares) else None


def grouping_by_values(values: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """The grouping by equal rows, unless they are so rounded or saturated that other images would give them too."""
    each_alone, first = np.arange(len(values)), _first_equal_row(values)
    is_repeat = first != each_alone
    if not is_repeat.any():
        return each_alone
    first_rows, distinct_of_row, counts = np.unique(first, return_inverse=True, return_counts=True)
    distinct, are_probabilities = _without_percentages(values[first_rows])
    is_saturated = _are_saturated(distinct, are_probabilities)
    row_is_saturated = is_saturated[distinct_of_row]

    is_copy = is_repeat & ~row_is_saturated
    if not is_copy.any() or _could_tie_by_chance(distinct, are_probabilities, int(is_copy.sum())):
        return each_alone
    classes = np.zeros(len(values), np.int64) if labels is None else _first_equal_row(labels)
    if _share_in_another_class(is_copy, first, classes) > FEW_TIES:  # The steps of a tree or of an isotonic fit.
        return each_alone

    # So the file repeats its images, and those with saturated rows as often as the others. If all their rows counted,
    # the model's mistakes would weigh too little.
    saturated_images = _in_runs(first * len(first) + classes, counts[~is_saturated].mean())
    return np.unique(np.where(row_is_saturated, len(first) + saturated_images, first), return_inverse=True)[1]


def _first_equal_row(values: np.ndarray) -> np.ndarray:
    firsts: dict[int, int] = {}
    return np.array([firsts.setdefault(hash(row.tobytes()), at) for at, row in enumerate(np.ascontiguousarray(values))])


def _share_in_another_class(rows: np.ndarray, first: np.ndarray, classes: np.ndarray) -> float:
    """The share of these rows whose class is not that of the `first` row of their group."""
    return float(np.mean(classes[rows] != classes[first[rows]]))


def _in_runs(keys: np.ndarray, length: float) -> np.ndarray:
    """A grouping that divides the rows of each key into groups of this mean length."""
    _, key_of_row, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    place_when_sorted = key_of_row.argsort(kind="stable").argsort()
    place_within_key = place_when_sorted - (sizes.cumsum() - sizes)[key_of_row]
    return key_of_row * len(keys) + ((place_within_key + 0.5) / length).astype(np.int64)


def _without_percentages(rows: np.ndarray) -> tuple[np.ndarray, bool]:
    """Finite rows of probabilities or logits, and whether they are probabilities."""
    rows = np.nan_to_num(rows).clip(-1e30, 1e30)
    are_probabilities = bool(rows.min() >= 0 and (rows.max() < 1 + EDGE or np.allclose(rows.sum(1), 100, 0.1)))
    return rows / 100 if are_probabilities and rows.max() > 2 else rows, are_probabilities


def _are_saturated(rows: np.ndarray, are_probabilities: bool) -> np.ndarray:
    """Whether each row holds nothing but limits, such as 0, 1, 1e-7 or a float32's last steps below 1."""
    size = np.abs(rows).clip(1e-30)
    is_limit = (size == 1e-30) | is_multiple(rows, 10 ** np.floor(np.log10(size)))  # Zero, or a single digit.
    if are_probabilities:
        to_edge = np.minimum(rows, 1 - rows)
        for step in FINEST_STEPS:
            is_limit |= (to_edge < min(EDGE, 3 * len(rows) * step)) & is_multiple(to_edge, step)
    is_one_hot = np.sum(rows > rows.min(1, keepdims=True), 1) <= 1
    return is_limit.all(1) | (is_one_hot & (rows.shape[1] > 2))


def _could_tie_by_chance(distinct: np.ndarray, are_probabilities: bool, ties: int) -> bool:
    """Whether the rows are coarse enough for that. All are judged at once: merging only unsure ones hides errors."""
    sample = logits = distinct[:: -(-distinct.size // SAMPLE_VALUES)]
    if are_probabilities:
        inner = sample[(sample > EDGE) & (sample < 1 - EDGE)]
        is_rounded = is_multiple(inner, 1e-4).all() or np.array_equal(inner, inner.astype(np.float16))
        if len(inner) and (is_rounded or _lie_on_a_grid(inner)):
            return True
        # Exact probabilities may still come from rounded logits.
        logs = np.log((sample if sample.shape[1] > 1 else np.c_[1 - sample, sample]).clip(1e-30))
        logits = logs - logs[:, :1]
    levels = sorted(len(np.unique(column)) for column in logits.round(3).T)
    log_possible_rows = np.log(levels if are_probabilities else levels[:-1]).sum()  # One logit may follow the others.
    if log_possible_rows > np.log(POSSIBLE_ROWS_FOR_EACH * len(distinct)):
        return False
    return ties <= FEW_TIES * len(distinct) or _lie_on_a_grid(logits)


def _lie_on_a_grid(values: np.ndarray) -> bool:
    """Whether one distance between neighbouring values keeps coming back, as rounding of any kind makes it."""
    for count in (1000, 20_000):  # A coarse grid shows in a few values, and a fine one in many.
        gaps = np.diff(np.unique(values[:count]))
        beyond_noise = gaps[gaps > 5e-6]
        equal_gaps = np.unique((200 * np.log(beyond_noise)).round(), return_counts=True)[1]  # Within half a percent.
        if equal_gaps.max(initial=0) > 3 + 2 * FEW_TIES * len(gaps):
            return True
    return False
