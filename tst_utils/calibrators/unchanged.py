"""The calibrator that changes nothing."""

from dataclasses import dataclass
from typing import Self

from tst_utils.calibrators.interface import Calibrator, FitData, Inputs
from tst_utils.metrics.array_ops import Array


@dataclass(frozen=True)
class Unchanged(Calibrator):
    """p = softmax(logits)"""

    @classmethod
    def fit(cls, data: FitData) -> Self:
        return cls()

    def log_probabilities(self, inputs: Inputs) -> Array:
        return inputs.logits
