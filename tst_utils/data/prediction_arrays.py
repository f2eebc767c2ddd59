"""Check an array of predictions, and work out whether it holds logits or probabilities."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tst_utils.errors import TstError

PROBABILITY_FLOOR = 1e-12
LEAST_SUM_TOLERANCE = 0.01  # Enough for float16 and bfloat16.


def as_array(values: Any, name: str) -> np.ndarray:
    if hasattr(values, "detach"):  # A torch tensor: perhaps on a GPU, or in a type that NumPy lacks.
        values = values.detach().cpu().double()
    try:
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError):
        raise TstError(f"The {name} must be a rectangular array of numbers.") from None


def check(values: np.ndarray, labels: np.ndarray, row: Callable[[int], str]) -> tuple[np.ndarray, np.ndarray]:
    """Predictions of (images, columns) and integer labels."""
    values = values[:, None] if values.ndim == 1 else values
    labels = labels[:, 0] if labels.ndim == 2 and labels.shape[1] == 1 else labels
    if not values.size:
        raise TstError("There are no predictions.")
    if values.ndim != 2 or labels.shape != values.shape[:1]:
        raise TstError(
            f"Expected predictions of (images, classes) and labels of (images,), not {values.shape} and {labels.shape}."
        )
    if len(bad := np.flatnonzero((np.isnan(values) | np.isposinf(values)).any(1) | np.isneginf(values).all(1))):
        raise TstError(f"{row(bad[0])} has a NaN or an infinite prediction ({len(bad)} such in all).")
    classes = max(2, values.shape[1])
    if len(bad := np.flatnonzero(~np.isin(labels, np.arange(classes)))):
        raise TstError(
            f"{row(bad[0])} has the label {labels[bad[0]]:g}, and labels must be whole numbers from 0 to {classes - 1}."
        )
    return values, labels.astype(np.int64)


def sums_to(values: np.ndarray, total: float) -> np.ndarray:
    """For each row, whether it does so as nearly as the values' rounding allows."""
    places = next(
        (places for places in range(1 - (total > 1), 5) if np.allclose(values, values.round(places), 1e-6, 0)), None
    )
    rounding = 0 if places is None else values.shape[1] * 0.5 * 10.0**-places
    return np.abs(values.sum(1) - total) <= min(max(rounding + 1e-6, LEAST_SUM_TOLERANCE * total), total / 2)


def to_logits(values: np.ndarray, kind: str, row: Callable[[int], str]) -> tuple[np.ndarray, str]:
    """Finite logits of (images, classes), and what the values were taken for."""
    in_unit_range = (values >= -1e-6).all(1) & (values <= 1 + 1e-6).all(1)
    if values.shape[1] == 1:
        if kind == "logits" or (kind == "auto" and not in_unit_range.all()):
            return np.hstack([np.zeros_like(values), values]), "logits"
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
    return np.log(np.maximum(values / values.sum(1, keepdims=True), PROBABILITY_FLOOR))
