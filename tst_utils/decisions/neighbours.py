"""The nearest-neighbour OOD score (Sun et al., 2022): how near an image's features lie to a bank of reference ones."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from tst_utils.metrics.array_ops import Array, largest, namespace

NEIGHBOURS = 10


def unit_length(features: Array) -> Array:
    lengths = namespace(features).sqrt((features * features).sum(axis=1, keepdims=True))
    return features / lengths.clip(1e-12, None)


def nearest_similarities(features: Array, bank: Array, count: int = NEIGHBOURS) -> Array:
    """Cosine similarities to the nearest rows of `bank`, which have length 1."""
    return largest(unit_length(features) @ bank.T, max(1, min(count, len(bank) - 1)))


def usual_class_size(counts: np.ndarray) -> float:
    """That of the median image's class."""
    return float(np.median(np.repeat(counts, counts)))


@dataclass(frozen=True)
class Neighbours:
    """The similarity to the neighbour of this `rank`."""

    name: ClassVar[str] = "knn"

    bank: Array
    """Reference features of length 1."""
    rank: int = NEIGHBOURS

    @classmethod
    def of(cls, features: np.ndarray, labels: np.ndarray) -> Self:
        """Small classes get a lower rank, or a familiar image's neighbour would be of another class."""
        return cls(unit_length(features), int(np.clip(usual_class_size(np.bincount(labels)) // 8, 1, NEIGHBOURS)))

    @property
    def width(self) -> int:
        return self.bank.shape[1]

    def __call__(self, features: Array) -> Array:
        return nearest_similarities(features, self.bank, self.rank)[:, -1]

    def left_out(self, groups: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The scores of these rows of the bank among those of other groups. If those are too few, by the farthest."""
        nearest = largest(np.where(groups[rows, None] == groups, -1, self.bank[rows] @ self.bank.T), self.rank)
        return nearest[np.arange(len(rows)), (nearest > -1).sum(1) - 1]
