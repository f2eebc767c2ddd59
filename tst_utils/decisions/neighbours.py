"""The nearest-neighbour OOD score (Sun et al., 2022): how near an image's features lie to a bank of reference ones."""

from dataclasses import dataclass
from typing import ClassVar

from tst_utils.metrics.array_ops import Array, largest, namespace

NEIGHBOURS = 10


def unit_length(features: Array) -> Array:
    lengths = namespace(features).sqrt((features * features).sum(axis=1, keepdims=True))
    return features / lengths.clip(1e-12, None)


def nearest_similarities(features: Array, bank: Array, skip: int = 0) -> Array:
    """Cosine similarities to the nearest rows of `bank`, which have length 1. An image of the bank skips 1: itself."""
    count = max(1, min(NEIGHBOURS, len(bank) - 1))
    return largest(unit_length(features) @ bank.T, count + skip)[:, skip:]


def familiarity(features: Array, bank: Array, skip: int = 0) -> Array:
    """The score: the similarity to the tenth-nearest."""
    return nearest_similarities(features, bank, skip)[:, -1]


@dataclass(frozen=True)
class Neighbours:
    name: ClassVar[str] = "knn"

    bank: Array
    """Reference features of length 1."""

    @property
    def width(self) -> int:
        return self.bank.shape[1]

    def __call__(self, features: Array) -> Array:
        return familiarity(features, self.bank)
