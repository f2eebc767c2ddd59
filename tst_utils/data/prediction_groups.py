"""Which rows of predictions are not independent: those of one group, those with one id, and repeated ones."""

from collections.abc import Sequence

import numpy as np

from tst_utils.data.groups import grouping_of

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
