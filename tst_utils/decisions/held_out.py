"""What a model keeps of the images that set its thresholds. New thresholds and checks start from it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from tst_utils.metrics.outcomes import ModelOutputs

CONFIDENCE, FAMILIARITY, NEGATIVE_ENTROPY = "confidence", "familiarity", "negative entropy"
PROBABILITY_FLOOR = 1e-30  # An ONNX model's float32 probabilities reach this far.

Role = Literal["set-aside", "shared", "resampled"]


def outputs_of(probabilities: np.ndarray) -> ModelOutputs:
    """Every served model gives probabilities, so a check reads the old images and the new ones through them."""
    return ModelOutputs(np.log(np.maximum(probabilities, PROBABILITY_FLOOR)))


def output_signals(probabilities: np.ndarray) -> dict[str, np.ndarray]:
    """The confidence is in log-odds."""
    scores = outputs_of(probabilities).ood_scores()
    return {CONFIDENCE: scores["msp"], NEGATIVE_ENTROPY: scores["entropy"]}


@dataclass(frozen=True)
class HeldOut:
    logits: np.ndarray
    """Calibrated, as float32 of (images, classes)."""
    labels: np.ndarray
    signals: dict[str, np.ndarray]
    """By name, a number for each image that a check compares with the new images'."""
    role: Role
    """Only images that were set aside can prove anything. Shared ones also fitted or chose the calibrator.

    Resampled ones only approach the class shares of a reweighted model.
    """
    pool: int
    """The number of calibration images, these among them."""
    fingerprints: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    """Of the pixels of all calibration images, sorted."""
    knows_shift: bool = False
    """Whether the calibrator lowers its confidence on shifted images."""

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray, role: Role, pool: int) -> Self:
        signals = output_signals(ModelOutputs(logits).probabilities)
        return cls(logits.astype(np.float32), labels, signals, role, pool)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def classes(self) -> int:
        return self.logits.shape[1]

    @property
    def counts(self) -> np.ndarray:
        """Of the images, by label."""
        return np.bincount(self.labels, minlength=self.classes)

    @cached_property
    def outputs(self) -> ModelOutputs:
        return ModelOutputs(self.logits)

    @property
    def correct(self) -> np.ndarray:
        return self.outputs.predicted == self.labels

    def knows(self, fingerprints: np.ndarray) -> np.ndarray:
        left, right = (np.searchsorted(self.fingerprints, fingerprints, side) for side in ("left", "right"))
        return right > left

    def with_signals(self, signals: dict[str, np.ndarray]) -> Self:
        return replace(self, signals=self.signals | signals)

    def with_bias(self, bias: np.ndarray) -> Self:
        biased = replace(self, logits=self.logits + bias.astype(np.float32))
        return biased.with_signals(output_signals(biased.outputs.probabilities))
