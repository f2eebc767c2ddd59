"""The normalised Mahalanobis OOD score (Müller and Hein, 2025), and the whitening behind any such distance."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import scipy  # Its parts load on first use, which serving never makes.

from tst_utils.decisions.neighbours import unit_length
from tst_utils.metrics.array_ops import Array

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
