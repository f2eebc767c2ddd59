"""The thresholds behind the two verdicts, and the rule for abstaining."""

from dataclasses import dataclass

import numpy as np

from tst_utils.metrics.array_ops import Array, as_float32
from tst_utils.metrics.outcomes import Outcomes
from tst_utils.system.console import Note

NEVER = 2.0  # A confidence that no image reaches.
OOD_ACCEPTANCE = 0.95


@dataclass(frozen=True)
class Thresholds:
    error_rate: float | None = None
    """None where the model never abstains."""
    abstain_below: float = 0.0
    """Of the confidence."""
    ood_acceptance: float | None = None
    """None where there are no features to judge by."""
    ood_below: float | None = None
    """Of the nearest-neighbour score."""

    def abstains(self, confidence: Array) -> Array:
        """In float32, as the ONNX model compares and as `abstaining_at` sets the threshold."""
        return as_float32(confidence) < self.abstain_below


def abstention_threshold(confidence: np.ndarray, correct: np.ndarray, error_rate: float) -> float:
    """The lowest confidence at which, among the images that reach it, (errors + 1) / (images + 1) <= error_rate.

    The added error keeps a short lucky streak from passing for a low rate.
    """
    negated, level, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
    rates = (np.bincount(level, 1 - correct).cumsum() + 1) / (counts.cumsum() + 1)
    allowed = np.flatnonzero(rates <= error_rate)
    return float(-negated[allowed[-1]]) if len(allowed) else NEVER


def abstaining_at(error_rate: float, held_out: Outcomes, note: Note) -> Thresholds:
    abstain_below = abstention_threshold(as_float32(held_out.confidence), held_out.correct, error_rate)
    if abstain_below == NEVER:
        note(
            f"No confidence is high enough for an error rate of {100 * error_rate:g}%, so the model always abstains. "
            "Raise --error-rate, or give more images."
        )
    return Thresholds(error_rate, abstain_below)
