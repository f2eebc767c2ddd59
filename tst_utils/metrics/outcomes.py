"""From logits to the few numbers for each image that all metrics need.

Reports and answers are computed on NumPy arrays, and an ONNX export traces the very same code on torch tensors. So
whatever takes an `Array` takes either.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

Array = Any
"""A NumPy array, or during an export a tensor."""
T = TypeVar("T")

# A probability that lay on a bin's edge is off by up to this after its trip through a float32 logarithm.
EDGE_TOLERANCE = 2e-7


@dataclass(frozen=True)
class Outcomes:
    """How a model fared on each image, as arrays of (..., images)."""

    confidence: np.ndarray
    correct: np.ndarray
    nll: np.ndarray
    brier: np.ndarray


class ModelOutputs:
    """Logits of (..., images, classes), and what follows from them. Reports and served models both go through this."""

    def __init__(self, logits: Array) -> None:
        self.logits = logits
        self.log_probabilities = log_softmax(as_float32(logits))
        self._probs = _exp(self.log_probabilities)

    @property
    def predicted(self) -> Array:
        return likeliest(self.log_probabilities)

    @property
    def probabilities(self) -> Array:
        """The probabilities, normalised again: users' tools want sums of 1, and float32 logarithms miss by 1e-7."""
        return self._probs / self._probs.sum(axis=-1, keepdims=True)

    @property
    def confidence(self) -> Array:
        return _exp(namespace(self.logits).amax(self.log_probabilities, axis=-1))

    @property
    def margin(self) -> Array:
        """The gap between the two largest logits. Unlike the confidence, it never saturates."""
        top = largest(self.log_probabilities, 2)
        return top[..., 0] - top[..., 1]

    def outcomes(self, labels: np.ndarray) -> Outcomes:
        correct = self.predicted == labels
        log_true = self.log_probabilities[..., np.arange(len(labels)), labels].astype(np.float64)
        brier = np.einsum("...c,...c", self._probs, self._probs) - 2 * np.exp(log_true) + 1
        return Outcomes(self.confidence, correct.astype(np.float64), -log_true, brier.clip(0))

    def classwise_gaps(self, labels: np.ndarray, bins: int) -> np.ndarray:
        """Summed probability less the count of true examples, of (..., classes, bins). Sums add over images."""
        probs = self._probs.swapaxes(-1, -2)
        is_true = np.arange(probs.shape[-2])[:, None] == labels
        return sum_by_bin(bin_of(probs, bins), probs - is_true, bins)

    def ood_scores(self) -> dict[str, np.ndarray]:
        """The OOD scores that read logits, each higher for an image that is more like the training data.

        `entropy` is sum(p log p), and `energy` is log(sum(exp(logits))).
        """
        return {
            "msp": _confidence_log_odds(self.log_probabilities),
            "entropy": np.einsum("...c,...c", self._probs, self.log_probabilities),
            "energy": log_sum_exp(as_float32(self.logits)),
        }


def _confidence_log_odds(log_probs: np.ndarray) -> np.ndarray:
    """log(p / (1 - p)) of the largest p. It ranks images as p does, but keeps them apart where p rounds to 1."""
    others = log_probs.astype(np.float64)
    np.put_along_axis(others, log_probs.argmax(-1, keepdims=True), -np.inf, -1)
    return log_probs.max(-1) - log_sum_exp(others)


def bin_of(probability: np.ndarray, bins: int) -> np.ndarray:
    """Each probability's bin, among equal-width bins of the form (low, high]. 0 belongs to the first."""
    return (np.ceil((probability - EDGE_TOLERANCE) * bins).astype(np.int64) - 1).clip(0, bins - 1)


def sum_by_bin(index: np.ndarray, values: np.ndarray | None, bins: int) -> np.ndarray:
    """Each bin's sum of `values`, or without them its count: from (..., images) to (..., bins)."""
    leading = index.shape[:-1]
    groups = int(np.prod(leading))
    flat = (index + np.arange(groups).reshape(*leading, 1) * bins).ravel()
    weights = None if values is None else np.broadcast_to(values, index.shape).ravel()
    return np.bincount(flat, weights, groups * bins).reshape(*leading, bins).astype(np.float64)


def joined(parts: Sequence[T], axis: int) -> T:
    """Dataclasses of arrays, concatenated field by field along the seeds (0) or the images (-1)."""
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    return type(parts[0])(*(np.concatenate(column, axis) for column in columns))


# Operations that take arrays and tensors alike.


def namespace(values: Array) -> Any:
    """The library that these values are from: numpy or torch."""
    return np if isinstance(values, np.ndarray) else sys.modules["torch"]


def as_float32(values: Array) -> Array:
    return values.astype(np.float32, copy=False) if isinstance(values, np.ndarray) else values.float()


def softmax(logits: Array) -> Array:
    xp = namespace(logits)
    weights = xp.exp(logits - xp.amax(logits, axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def log_softmax(logits: Array) -> Array:
    xp = namespace(logits)
    shifted = logits - xp.amax(logits, axis=-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))


def log_sum_exp(logits: Array) -> Array:
    xp = namespace(logits)
    top = xp.amax(logits, axis=-1)
    return top + xp.log(xp.exp(logits - top[..., None]).sum(axis=-1))


def _exp(values: Array) -> Array:
    """The exponential, which for an array is in float64."""
    return np.exp(values, dtype=np.float64) if isinstance(values, np.ndarray) else values.exp()


def largest(values: Array, count: int) -> Array:
    """The `count` largest values of each row, the largest first."""
    if not isinstance(values, np.ndarray):
        return values.topk(count).values
    return np.sort(np.partition(values, -count)[..., -count:])[..., ::-1]


def likeliest(scores: Array) -> Array:
    """The predicted class. Of equals, the first."""
    return scores.argmax(-1)
