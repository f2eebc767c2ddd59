"""From logits to the few numbers an image that all metrics need."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

# A probability that lay on a bin's edge is off by up to this after its trip through a float32 logarithm.
EDGE_TOLERANCE = 2e-7


def bin_of(probability: np.ndarray, bins: int) -> np.ndarray:
    """Equal-width bins of the form (low, high]. 0 belongs to the first."""
    return (np.ceil((probability - EDGE_TOLERANCE) * bins).astype(np.int64) - 1).clip(0, bins - 1)


def sum_by_bin(index: np.ndarray, values: np.ndarray | None, bins: int) -> np.ndarray:
    """Sums over the last dimension, kept apart for each leading index."""
    leading = index.shape[:-1]
    groups = int(np.prod(leading))
    flat = (index + np.arange(groups).reshape(*leading, 1) * bins).ravel()
    weights = None if values is None else np.broadcast_to(values, index.shape).ravel()
    return np.bincount(flat, weights, groups * bins).reshape(*leading, bins).astype(np.float64)


@dataclass(frozen=True)
class Outcomes:
    """Arrays of (..., images)."""

    confidence: np.ndarray
    correct: np.ndarray
    nll: np.ndarray
    brier: np.ndarray

    @classmethod
    def join(cls, parts: Sequence["Outcomes"], axis: int) -> "Outcomes":
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts], axis) for field in fields(cls)))


@dataclass(frozen=True)
class Predictions:
    log_probs: Tensor
    """float32, of (..., images, classes)."""
    energy: Tensor
    """The logits' log-sum-exp, which the log-probabilities no longer hold."""

    @classmethod
    def from_logits(cls, logits: Tensor) -> "Predictions":
        return cls(logits.float().log_softmax(-1), logits.float().logsumexp(-1))

    @cached_property
    def _probs(self) -> Tensor:
        return self.log_probs.double().exp()

    def outcomes(self, labels: np.ndarray) -> Outcomes:
        target = torch.as_tensor(labels, device=self.log_probs.device).expand(self.log_probs.shape[:-1])
        top, predicted = self.log_probs.max(-1)
        log_true = self.log_probs.gather(-1, target.unsqueeze(-1)).squeeze(-1).double()
        brier = (torch.linalg.vecdot(self._probs, self._probs) - 2 * log_true.exp() + 1).clamp_min(0)
        columns = top.double().exp(), (predicted == target).double(), -log_true, brier
        return Outcomes(*(column.cpu().numpy() for column in columns))

    def classwise_gaps(self, labels: np.ndarray, bins: int) -> np.ndarray:
        """Summed probability less the count of true examples, of (..., classes, bins). Sums add over images."""
        probs = self._probs.transpose(-1, -2).cpu().numpy()
        is_true = np.arange(probs.shape[-2])[:, None] == labels
        return sum_by_bin(bin_of(probs, bins), probs - is_true, bins)

    def ood_scores(self) -> dict[str, np.ndarray]:
        """Higher means more like the training data."""
        scores = {
            "msp": confidence_log_odds(self.log_probs.double()),
            "entropy": (self._probs * self.log_probs).sum(-1),
            "energy": self.energy.double(),
        }
        return {name: score.cpu().numpy() for name, score in scores.items()}


def confidence_log_odds(log_probs: Tensor) -> Tensor:
    """Ranks images as the largest probability does, but keeps them apart where that rounds to 1."""
    top, predicted = log_probs.max(-1, keepdim=True)
    return top.squeeze(-1) - log_probs.scatter(-1, predicted, -torch.inf).logsumexp(-1)
