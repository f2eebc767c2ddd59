"""Temperature scaling (Guo et al., 2017)."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.optimize import brentq

from tst_utils.calibrators.interface import Calibrator, FitData, Inputs
from tst_utils.metrics.array_ops import Array, softmax
from tst_utils.system.console import Note, ignore

LOWEST, HIGHEST = 1e-4, 1e4
USUAL = 0.5, 4
BLOCK_VALUES = 100_000


def float64_blocks(logits: np.ndarray, labels: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A block at a time, so that many images with many classes fit in memory."""
    rows = max(1, BLOCK_VALUES // logits.shape[1])
    for start in range(0, len(labels), rows):
        yield logits[start : start + rows].astype(np.float64), labels[start : start + rows]


def without_unseen(labels: np.ndarray, classes: int) -> np.ndarray:
    """A bias that takes the classes without examples out of a fit, which would learn never to name them."""
    return np.where(np.bincount(labels, minlength=classes), 0, -np.inf)


def nll_and_residual(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """The summed NLL, and its gradient by the logits."""
    at_truth = np.arange(len(labels)), labels
    shifted = logits - logits.max(1, keepdims=True)
    residual = np.exp(shifted)
    sums = residual.sum(1)
    residual /= sums[:, None]
    residual[at_truth] -= 1
    return float(np.log(sums).sum() - shifted[at_truth].sum()), residual


def best_temperature(logits: np.ndarray, labels: np.ndarray, note: Note = ignore) -> float:
    """The one with the lowest NLL. The NLL is convex in 1/T, so this is the root of its slope."""

    @functools.cache
    def slope(log_inverse: float) -> float:
        total = 0.0
        for block, truth in float64_blocks(logits, labels):
            above_true = block - np.take_along_axis(block, truth[:, None], 1)
            total += float((softmax(above_true * math.exp(log_inverse)) * above_true).sum())
        return total

    # Far from the root, exponentials underflow and are slow, so the usual range is tried first.
    for lowest, highest in (USUAL, (LOWEST, HIGHEST)):
        if slope(-math.log(highest)) < 0 < slope(-math.log(lowest)):
            return math.exp(-brentq(slope, -math.log(highest), -math.log(lowest), xtol=1e-10))
    if slope(-math.log(LOWEST)) <= 0:
        note("The model makes no mistake on the images for the fit, so no temperature is best: 1 stays.")
        return 1.0
    note(f"The model does no better than chance, so the temperature is its limit, {HIGHEST:g}.")
    return HIGHEST


@dataclass(frozen=True)
class Temperature(Calibrator):
    """p = softmax(logits / T), with the T that minimises the NLL."""

    temperature: Array

    @classmethod
    def fit(cls, data: FitData) -> Self:
        return cls(np.array(best_temperature(data.logits, data.labels, data.note)))

    def log_probabilities(self, inputs: Inputs) -> Array:
        return inputs.logits / self.temperature

    def findings(self) -> dict[str, Any]:
        return {"temperature": float(self.temperature)}
