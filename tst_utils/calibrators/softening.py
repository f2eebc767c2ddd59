"""The fit behind the shift-aware temperature: how far to soften an image's logits, given its few signals."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize

from tst_utils.calibrators.temperature import best_temperature, float64_blocks
from tst_utils.metrics.array_ops import Array, namespace

CAPACITIES = ("plain", "log-linear", "logit-aware")
CLEAN_SHARE = 0.5  # Of the loss. The distorted views have the rest.
ANCHOR, ANCHOR_BINS = 0.6, 10
RIDGE = 0.3


@dataclass(frozen=True)
class Softening:
    """log T = log_temperature + (alarms . by_depth) * exp(logit_signals . by_logit)"""

    log_temperature: Array
    by_depth: Array
    """None is negative, so an alarm never makes the model surer."""
    by_logit: Array

    def __call__(self, alarms: Array, logit_signals: Array | None) -> Array:
        rise = alarms @ self.by_depth
        if logit_signals is not None:
            rise = rise * namespace(alarms).exp(logit_signals @ self.by_logit)
        return self.log_temperature + rise


@dataclass(frozen=True)
class Examples:
    """Clean images and distorted views of them, a row each."""

    logits: np.ndarray
    labels: np.ndarray
    alarms: np.ndarray
    logit_signals: np.ndarray
    is_clean: np.ndarray

    def subset(self, rows: np.ndarray) -> Self:
        return type(self)(*(values[rows] for values in vars(self).values()))

    @property
    def shares(self) -> np.ndarray:
        """Each row's part in the loss."""
        counts = np.where(self.is_clean, self.is_clean.sum(), (~self.is_clean).sum())
        return np.where(self.is_clean, CLEAN_SHARE, 1 - CLEAN_SHARE) / counts

    def under(self, softening: Softening) -> np.ndarray:
        """Four values for each row: its NLL and its confidence, and then their slopes by log T."""
        inverse, parts, start = np.exp(-softening(self.alarms, self.logit_signals)), [], 0
        for block, truth in float64_blocks(self.logits, self.labels):
            scaled = (block - block.max(1, keepdims=True)) * inverse[start : start + len(block), None]
            weights, of_truth = np.exp(scaled), scaled[np.arange(len(truth)), truth]
            confidence = 1 / weights.sum(1)
            expected = confidence * np.einsum("ic,ic->i", weights, scaled)
            parts.append([-np.log(confidence) - of_truth, confidence, of_truth - expected, confidence * expected])
            start += len(block)
        return np.concatenate(parts, axis=1)


def _anchor(confidence: np.ndarray, plain: np.ndarray) -> tuple[float, np.ndarray]:
    """A smooth ECE with the plain temperature's confidences for the truth, so free of the labels' noise.

    Each image is shared between the two nearest bins. Returns the gradient too.
    """
    offsets = ANCHOR_BINS * confidence[:, None] - np.arange(ANCHOR_BINS + 1)
    membership, excess = (1 - np.abs(offsets)).clip(0), (confidence - plain) / len(plain)
    gaps = excess @ membership
    sizes = np.sqrt(gaps**2 + 1e-7)
    slopes = membership / len(plain) - ANCHOR_BINS * np.sign(offsets) * (membership > 0) * excess[:, None]
    return float(sizes.sum()), slopes @ (gaps / sizes)


class Objective:
    """The NLL of the examples, plus a penalty for leaving the plain temperature's calibration on clean images."""

    def __init__(self, examples: Examples) -> None:
        self.examples, clean = examples, examples.subset(examples.is_clean)
        self.depths, self.signals = examples.alarms.shape[1], examples.logit_signals.shape[1]
        self.plain_log_temperature = np.log(best_temperature(clean.logits, clean.labels))
        self.start = np.zeros(1 + self.depths + self.signals)
        self.plain_confidence = clean.under(self.softening(self.start))[1]

    def softening(self, parameters: np.ndarray) -> Softening:
        offset, by_depth, by_logit = np.split(parameters, [1, 1 + self.depths])
        return Softening(self.plain_log_temperature + offset, by_depth, by_logit)

    def __call__(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Its value and its gradient."""
        examples, softening = self.examples, self.softening(parameters)
        clean, shares, ridge = examples.is_clean, examples.shares, RIDGE / len(self.plain_confidence)
        nll, confidence, nll_slope, confidence_slope = examples.under(softening)
        gap, by_confidence = _anchor(confidence[clean], self.plain_confidence)
        slope = shares * nll_slope
        slope[clean] += ANCHOR * by_confidence * confidence_slope[clean]
        by_rise = slope * np.exp(examples.logit_signals @ softening.by_logit)
        by_logit = (by_rise * (examples.alarms @ softening.by_depth)) @ examples.logit_signals
        gradient = np.concatenate([[slope.sum()], by_rise @ examples.alarms, by_logit])
        return shares @ nll + ANCHOR * gap + ridge * parameters @ parameters, gradient + 2 * ridge * parameters

    def best(self, capacity: str) -> Softening:
        if capacity == "plain":
            return self.softening(self.start)
        reach = 0.5 if capacity == "logit-aware" else 0
        bounds = [(-1, 1), *[(0, 3)] * self.depths, *[(-reach, reach)] * self.signals]
        return self.softening(minimize(self, self.start, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-8).x)
