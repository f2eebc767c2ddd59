"""How unusual an image's layer statistics are among clean images, at each depth."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tst_utils.decisions.mahalanobis import shrunk_covariance, whitening_of
from tst_utils.metrics.array_ops import Array, namespace

FLOOR_SHARE = 1e-4  # Of a depth's typical mean square, so that the logarithm of a silent channel is finite.
SPREAD_SHARE = 0.1  # Of a depth's typical spread, so that a channel that hardly varies does not count for much.
ODDNESS_SHARE = 0.3


def _means_and_logs(statistics: Array, floor: Array) -> Array:
    """In logarithms, a change of contrast moves all channels alike. Means can be negative, and stay as they are."""
    xp, channels = namespace(statistics), len(floor)
    return xp.concatenate([statistics[:, :channels], xp.log(statistics[:, channels:] + floor)], axis=1)


def _mean_of_group(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return (np.bincount(groups, values) / np.bincount(groups))[groups]


@dataclass(frozen=True)
class LayerDistances:
    """At each depth, the log of the squared Mahalanobis distance of its statistics, given those of earlier depths.

    A clean image can be merely odd, as a drawing is, and is then far at every depth. So each log distance has a share
    of the first one taken off.
    """

    floor: Array
    centre: Array
    whitening: Array
    mean_by_depth: Array
    """(statistics, depths)"""

    @classmethod
    def of(cls, statistics: np.ndarray, channels: Sequence[int]) -> Self:
        """`channels` counts those of each depth."""
        depth = np.repeat(np.arange(len(channels)), channels)
        floor = FLOOR_SHARE * _mean_of_group(statistics[:, len(depth) :].mean(0), depth) + 1e-12
        values = _means_and_logs(statistics, floor)
        centre, spread = values.mean(0), values.std(0)
        spread += SPREAD_SHARE * _mean_of_group(spread, np.concatenate([depth, depth + len(channels)])) + 1e-6
        order = np.tile(depth, 2).argsort(kind="stable")
        whitening = np.empty((len(order), len(order)))
        whitening[order] = whitening_of(shrunk_covariance([((values - centre) / spread)[:, order]]))
        is_of_depth = np.eye(len(channels))[depth.repeat(2)]
        parts = floor, centre, whitening / spread[:, None], is_of_depth / is_of_depth.sum(0)
        return cls(*(part.astype(np.float32) for part in parts))

    def __call__(self, statistics: Array) -> Array:
        whitened = (_means_and_logs(statistics, self.floor) - self.centre) @ self.whitening
        logs = namespace(statistics).log((whitened * whitened) @ self.mean_by_depth + 1e-6)
        return logs - ODDNESS_SHARE * logs[:, :1]
