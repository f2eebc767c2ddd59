"""All that follows the calibrator. It can be set anew without images."""

import math
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np

from tst_utils.config.promise import NO_PROMISE, Promise
from tst_utils.metrics.array_ops import Array, as_float32, namespace
from tst_utils.metrics.outcomes import ModelOutputs

NEVER = 2.0  # A confidence that no image reaches.
TOP_CLASS_ONLY, ALL_CLASSES = 0.0, -math.inf  # Log-probabilities.
OOD_ACCEPTANCE = 0.95
ROUNDING = 2e-5  # More than a probability or a similarity differs between batch sizes, or between runtimes.

ByClass = float | list[float]
"""One value for all classes, or one for each."""


class Cutoffs(NamedTuple):
    """The thresholds as float32 arrays. An ONNX model keeps each as a constant of this name."""

    class_bias: Array
    abstain_below: Array
    shortlist_from: Array
    ood_below: Array

    def abstains(self, outputs: ModelOutputs) -> Array:
        return as_float32(outputs.confidence) < self.abstain_below[outputs.predicted]

    def shortlists(self, outputs: ModelOutputs) -> Array:
        classes = namespace(outputs.logits).arange(len(self.shortlist_from))
        return (outputs.log_probabilities >= self.shortlist_from) | (classes == outputs.predicted[:, None])

    def is_ood(self, score: Array) -> Array:
        return score < self.ood_below


@dataclass(frozen=True)
class Thresholds:
    promise: Promise = NO_PROMISE
    guaranteed: bool = False
    """Whether the promise is proved. If not, the model answers nothing, unless an earlier release stored it."""
    abstain_below: ByClass = 0.0
    """Of the confidence, by the predicted class."""
    shortlist_from: ByClass = TOP_CLASS_ONLY
    """Of a class's log-probability."""
    ood_acceptance: float | None = None
    """None where there are no features to judge by."""
    ood_below: float | None = None
    """Of the OOD score."""
    class_bias: ByClass = 0.0
    """Added to the calibrated logits, where the model was adjusted to other class shares."""

    @property
    def answers_nothing(self) -> bool:
        return bool(np.min(self.abstain_below) >= NEVER)

    def cutoffs(self, classes: int) -> Cutoffs:
        return Cutoffs(
            np.full(classes, self.class_bias, np.float32),
            np.full(classes, self.abstain_below, np.float32),
            np.full(classes, self.shortlist_from, np.float32),
            np.full(1, -math.inf if self.ood_below is None else self.ood_below, np.float32),
        )

    def to_dict(self) -> dict[str, Any]:
        values = asdict(self)
        return values.pop("promise") | values

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        values = dict(stored)
        promise = Promise(**{field.name: values.pop(field.name) for field in fields(Promise)})
        return cls(promise, **values)


def just_below(threshold: float, scores: np.ndarray, margin: float = ROUNDING) -> float:
    """A threshold that passes the same scores, but lies on none. An image on it would be judged by rounding."""
    next_lower = scores[scores < threshold].max(initial=-math.inf)
    lowered = np.float32(max(threshold - margin, (threshold + float(next_lower)) / 2))
    return float(lowered) if lowered > next_lower else threshold
