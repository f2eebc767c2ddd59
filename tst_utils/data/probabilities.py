"""Whether predictions are logits, probabilities or percentages, and the logits that they stand for."""

from collections.abc import Callable

import numpy as np

from tst_utils.data.feature_set import chunk_rows
from tst_utils.errors import TstError

PROBABILITY_FLOOR = 1e-12
LEAST_SUM_TOLERANCE = 0.01  # Enough for float16 and bfloat16.
ABOUT_ONE = 1.001  # Rounding can take a probability past 1.
ENOUGH_ROWS = 20  # What so many rows have in common, such as values between 0 and 1, is hardly chance.


def to_logits(
    values: np.ndarray, kind: str, place: Callable[[int], str], floor: float = PROBABILITY_FLOOR
) -> tuple[np.ndarray, str]:
    """Finite logits of (images, classes) whose largest is 0, and what the values were taken for.

    A single column is the second of two classes. A probability of 0 counts as `floor`.
    """
    logits, taken_for = _logits_of(values, kind, place, floor)
    logits -= logits.max(1, keepdims=True)  # In float64, so that a large common offset costs no precision.
    return logits.clip(-1e30, out=logits), taken_for


def _logits_of(values: np.ndarray, kind: str, place: Callable[[int], str], floor: float) -> tuple[np.ndarray, str]:
    in_unit_range = (values >= -1e-6).all(1) & (values <= ABOUT_ONE).all(1)
    if values.shape[1] == 1:
        if kind == "logits" or (kind == "auto" and not in_unit_range.all()):
            return np.hstack([np.zeros_like(values), values]), "logits"
        if not in_unit_range.all():
            bad = int(np.flatnonzero(~in_unit_range)[0])
            raise TstError(
                f"{place(bad)} is no probability: {values[bad, 0]:g}. Pass --kind logits if these are logits."
            )
        values = np.hstack([1 - values, values])
    if kind != "logits":
        if values.min() >= 0 and sums_to(values, 100).all():
            return _log_of_shares(values, floor), "percentages"
        valid = in_unit_range & sums_to(values, 1)
        if valid.all():
            return _log_of_shares(values, floor), "probabilities"
        # Logits that all lie between 0 and 1, or that mostly sum to 1, are far less likely than faulty probabilities.
        if kind == "probs" or in_unit_range.all() or valid.mean() > 0.5:
            bad = int(np.flatnonzero(~valid)[0])
            raise TstError(
                f"{place(bad)} is no set of probabilities: it runs from {values[bad].min():g} to {values[bad].max():g} "
                f"and sums to {values[bad].sum():g}. Mend it, or pass --kind logits if these are logits."
            )
    impossible = values.max(1, keepdims=True) + np.log(floor)
    return np.where(np.isneginf(values), impossible, values), "logits"


def _log_of_shares(values: np.ndarray, floor: float) -> np.ndarray:
    shares = values / values.sum(1, keepdims=True).clip(floor)
    return np.log(shares.clip(floor, out=shares), out=shares)


def floor_for_zeros(values: np.ndarray, logits: np.ndarray, taken_for: str) -> float:
    """What a probability that was rounded to 0 counts as in a fit. As 1e-12, a few of them would decide it.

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
        return len(values) >= ENOUGH_ROWS
    # One row of logits may well sum to about 1.
    return bool(sums_to(values, 1).all() if len(values) > 2 else np.allclose(values.sum(1), 1, rtol=0, atol=1e-5))


def likeliest_classes(values: np.ndarray) -> np.ndarray:
    """Each row's likeliest class, by its logits or probabilities. A single column is the second of two classes."""
    if values.shape[1] > 1:
        return values.argmax(1)
    return (values[:, 0] > (0 if np.any((values < 0) | (values > ABOUT_ONE)) else 0.5)).astype(np.int64)


def sums_to(values: np.ndarray, total: float) -> np.ndarray:
    """Whether each row sums to `total`, as nearly as values can that were rounded or floored, to decimals or 8 bits."""
    columns, excess = values.shape[1], values.sum(1) - total
    decimals = (10.0**-places for places in range(0 if total > 1 else 1, 5))
    step = next((step for step in decimals if _all_multiples(values, step)), 0)
    most_above = min(max(columns * step / 2 + 1e-6, LEAST_SUM_TOLERANCE * total), total / 2)
    most_below = max(most_above, min(columns * step, total / 2)) if step < total / 50 else most_above
    if total == 1 and any(_all_multiples(values, 1 / levels, 6e-5) for levels in (256, 255)):
        most_above, most_below = max(most_above, min(columns / 510, 0.5)), max(most_below, columns / 255)
    return (excess <= most_above) & (-excess <= most_below)


def is_multiple(values: np.ndarray, step: float | np.ndarray, rtol: float = 1e-7, atol: float = 0) -> np.ndarray:
    return np.isclose(values, (values / step).round() * step, rtol, atol)


def _all_multiples(values: np.ndarray, step: float, atol: float = 0) -> bool:
    parts = (values[rows] for rows in (slice(10), *chunk_rows(len(values))))  # The first rows usually settle it.
    return all(is_multiple(part, step, 1e-6, atol).all() for part in parts)


def bounded(values: np.ndarray) -> np.ndarray:
    """The values with 0 for NaN and infinity, and small enough that their statistics cannot overflow."""
    return np.nan_to_num(values, posinf=0, neginf=0).clip(-1e30, 1e30)
