"""OOD scores that read features: nearest neighbours, Mahalanobis, and a term for rare classes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import scipy  # Its parts load on first use, which serving never makes.

from tst_utils.metrics.outcomes import Array, largest, namespace

# The nearest-neighbour OOD score (Sun et al., 2022): how near an image's features lie to a bank of reference ones.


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


# The normalised Mahalanobis OOD score (Müller and Hein, 2025), and the whitening behind any such distance.


MOST_FEATURES = 4096  # Their covariance is a square.
LEAST_SHRINKAGE = 0.01
BLOCK_IMAGES = 4096


def shrunk_covariance(centred: Iterable[np.ndarray]) -> np.ndarray:
    """Of blocks of rows, pulled towards a multiple of the identity as far as Ledoit and Wolf (2004) advise."""
    products, fourth_powers, count = np.zeros(()), 0.0, 0
    for block in centred:
        rows = block.astype(np.float64)
        products = products + rows.T @ rows
        fourth_powers += ((rows**2).sum(1) ** 2).sum()
        count += len(rows)
    sample = products / count
    target = max(sample.diagonal().mean(), 1e-12) * np.eye(len(sample))
    noise = (fourth_powers / count - (sample**2).sum()) / count
    shrinkage = np.clip(noise / max(((sample - target) ** 2).sum(), 1e-30), LEAST_SHRINKAGE, 1)
    return (1 - shrinkage) * sample + shrinkage * target


def whitening_of(covariance: np.ndarray) -> np.ndarray:
    """W, so that x W has unit covariance. Its entry i is the part of x's entry i that earlier ones leave open."""
    return scipy.linalg.solve_triangular(scipy.linalg.cholesky(covariance), np.eye(len(covariance)))


@dataclass(frozen=True)
class Mahalanobis:
    """1 / (1 + d^2 / D), where d is the distance of the D features, at length 1, to the nearest class's mean.

    The classes share one covariance.
    """

    name: ClassVar[str] = "mahalanobis"

    centre: Array
    whitening: Array
    class_means: Array
    """Centred and whitened."""

    @classmethod
    def of(cls, features: np.ndarray, labels: np.ndarray, kept: np.ndarray | None = None) -> Self:
        """Of all rows, or of those that are `kept`."""
        kept = np.arange(len(labels)) if kept is None else kept
        classes, counts = np.unique(labels[kept], return_counts=True)
        positions, blocks = (
            np.searchsorted(classes, labels),
            np.split(kept, range(BLOCK_IMAGES, len(kept), BLOCK_IMAGES)),
        )
        means = np.zeros((len(classes), features.shape[1]))
        for rows in blocks:
            np.add.at(means, positions[rows], unit_length(features[rows]).astype(np.float64))
        means /= counts[:, None]
        covariance = shrunk_covariance(unit_length(features[rows]) - means[positions[rows]] for rows in blocks)
        centre, whitening = means.mean(0), whitening_of(covariance)
        return cls(
            *(np.ascontiguousarray(part, np.float32) for part in (centre, whitening, (means - centre) @ whitening))
        )

    @property
    def width(self) -> int:
        return len(self.centre)

    def __call__(self, features: Array) -> Array:
        whitened, means = (unit_length(features) - self.centre) @ self.whitening, self.class_means
        nearest = means[((means * means).sum(axis=1) - 2 * whitened @ means.T).argmin(1)]
        return 1 / (1 + ((whitened - nearest) ** 2).mean(axis=1))


# The OOD scores that read features.


Distance = Neighbours | Mahalanobis


@dataclass(frozen=True)
class WithRareClasses:
    """The largest of the distance's score and the rare classes' linear scores."""

    distance: Distance
    rare_weight: Array
    rare_bias: Array
    left_out: Array = None
    """Scores of reference images, each as if its group were new. They are not stored."""

    @property
    def name(self) -> str:
        return self.distance.name

    @property
    def width(self) -> int:
        return self.distance.width

    def __call__(self, features: Array) -> Array:
        xp, by_class = namespace(features), unit_length(features) @ self.rare_weight.T + self.rare_bias
        return xp.maximum(self.distance(features), xp.amax(by_class, axis=1))


OodScore = Distance | WithRareClasses
"""From features to a number an image. Higher is more familiar."""

TITLES = {Neighbours.name: "nearest neighbours", Mahalanobis.name: "Mahalanobis distance"}


def arrays_of(score: OodScore) -> dict[str, np.ndarray]:
    if isinstance(score, WithRareClasses):
        return arrays_of(score.distance) | {"rare_weight": score.rare_weight, "rare_bias": score.rare_bias}
    return {name: np.atleast_1d(values) for name, values in vars(score).items()}


def score_from_arrays(
    stored: Mapping[str, np.ndarray], convert: Callable[[np.ndarray], Array] = np.asarray
) -> OodScore:
    arrays = {name: convert(values) for name, values in stored.items()}
    distance = (
        Mahalanobis(arrays["centre"], arrays["whitening"], arrays["class_means"])
        if "whitening" in arrays
        else Neighbours(arrays["bank"], int(stored["rank"].item()) if "rank" in stored else NEIGHBOURS)
    )
    return (
        WithRareClasses(distance, arrays["rare_weight"], arrays["rare_bias"]) if "rare_weight" in arrays else distance
    )
