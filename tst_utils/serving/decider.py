"""The served computation: pixels in; probabilities and both verdicts out."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from tst_utils.decisions.neighbours import Neighbours
from tst_utils.models.backbones.feature_extractor import Backbone

OUTPUTS = ("probabilities", "abstain", "ood_score", "ood")
NEVER = 2.0  # A confidence that no image reaches.


@dataclass(frozen=True)
class Thresholds:
    error_rate: float
    abstain_below: float
    """Of the confidence."""
    ood_acceptance: float
    ood_below: float
    """Of the cosine similarity to the tenth-nearest reference image."""


class ServedNetwork(nn.Module):
    def __init__(
        self, backbone: Backbone, calibrator: nn.Module, neighbours: Neighbours, thresholds: Thresholds
    ) -> None:
        super().__init__()
        self.backbone, self.calibrator, self.neighbours, self.thresholds = backbone, calibrator, neighbours, thresholds
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.from_features(self.backbone.features(pixels))

    def from_features(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        probabilities = self.calibrator(features).softmax(1)
        similarity = self.neighbours(features)[:, -1]
        abstain = torch.amax(probabilities, 1) < self.thresholds.abstain_below
        return probabilities, abstain, similarity, similarity < self.thresholds.ood_below


def abstention_threshold(confidence: np.ndarray, correct: np.ndarray, error_rate: float) -> float:
    """The lowest confidence at which the images that reach it err at no more than `error_rate`.

    One error is added to the count, so that a short lucky streak does not pass for a low rate.
    """
    negated, level, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
    rates = (np.bincount(level, 1 - correct).cumsum() + 1) / (counts.cumsum() + 1)
    allowed = np.flatnonzero(rates <= error_rate)
    return float(-negated[allowed[-1]]) if len(allowed) else NEVER
