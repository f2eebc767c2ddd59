"""How unusual an image looks to a network's early layers, and the rule that sends unusual images to review.

The last features hardly notice noise or blur, so such an image is answered, and too often wrongly. The statistics of
the early layers do notice. The shift-aware temperature and `tst check` read the same ones.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from tst_utils.config.commands import DEFAULT_ERROR_RATE
from tst_utils.decisions.ood import shrunk_covariance, whitening_of
from tst_utils.decisions.thresholds import Thresholds
from tst_utils.metrics.outcomes import Array, ModelOutputs, namespace

FLOOR_SHARE = 1e-4  # Of a depth's typical mean square, so that the logarithm of a silent channel is finite.
SPREAD_SHARE = 0.1  # Of a depth's typical spread, so that a channel that hardly varies does not count for much.
ROUNDING = 1e-4
ODDNESS_SHARE = 0.3
FOLDS = 10
FEWEST_FOR_A_RULE = 30
ORDINARY_SHARE = 0.7  # Of the clean images: those with the lowest scores, which the rule never touches.
MARGIN_SLOPE = 0.5  # Standard deviations of the margin that one of the score calls for.
MOST_COST, MOST_FLAGGED = 0.035, 0.08  # Shares of the clean images.


def _means_and_logs(statistics: Array, floor: Array) -> Array:
    """The means, and the logarithms of the mean squares, in which a change of contrast moves all channels alike."""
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
        """Fit on clean images' statistics, with so many `channels` at each depth."""
        depth = np.repeat(np.arange(len(channels)), channels)
        mean_square = _mean_of_group(statistics[:, len(depth) :].mean(0), depth)
        floor = FLOOR_SHARE * mean_square + 1e-12
        values = _means_and_logs(statistics, floor)
        centre, spread = values.mean(0), values.std(0)
        typical = _mean_of_group(spread, np.concatenate([depth, depth + len(channels)]))
        # A layer norm can fix a whole depth's statistics. Their rounding, which differs by runtime, must not count.
        is_fixed = typical < ROUNDING * np.concatenate([np.sqrt(mean_square), np.ones(len(floor))])
        spread = np.where(is_fixed, np.inf, spread + SPREAD_SHARE * typical + 1e-6)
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


def distances_out_of_fold(
    statistics: np.ndarray, is_clean: np.ndarray, folds: np.ndarray, channels: tuple[int, ...]
) -> np.ndarray:
    """Each row's distances from the other folds. An image lies too close to a reference that holds it."""
    distances = np.empty((len(statistics), len(channels)), np.float32)
    for fold in np.unique(folds):
        reference = statistics[is_clean & (folds != fold)]
        of_others = LayerDistances.of(reference if len(reference) else statistics[is_clean], channels)
        distances[folds == fold] = of_others(statistics[folds == fold])
    return distances


@dataclass(frozen=True)
class ShiftScore:
    """The mean of the depths' standardised distances. On clean images it has a mean of 0 and a deviation of 1."""

    distances: LayerDistances
    weight: Array
    bias: Array

    @classmethod
    def fit(cls, statistics: np.ndarray, channels: tuple[int, ...], groups: np.ndarray) -> tuple[Self, np.ndarray]:
        """The score, and its value for each of these clean images as if that image's group were new."""
        folds = np.unique(groups, return_inverse=True)[1] % FOLDS
        distances = distances_out_of_fold(statistics, np.ones(len(folds), bool), folds, channels)
        weight = 1 / distances.std(0).clip(0.03)
        weight /= (distances @ weight).std().clip(0.5)
        bias = -(distances @ weight).mean(keepdims=True)
        return cls(LayerDistances.of(statistics, channels), weight, bias), distances @ weight + bias

    def __call__(self, statistics: Array) -> Array:
        return self.distances(statistics) @ self.weight + self.bias

    def arrays(self) -> dict[str, np.ndarray]:
        return vars(self.distances) | {"weight": self.weight, "bias": self.bias}

    @classmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray], convert: Callable[[np.ndarray], Array] = np.asarray) -> Self:
        distances = LayerDistances(*(convert(stored[field.name]) for field in fields(LayerDistances)))
        return cls(distances, convert(stored["weight"]), convert(stored["bias"]))


def with_unusual_rule(
    thresholds: Thresholds, scores: np.ndarray, outputs: ModelOutputs, familiar: np.ndarray, independent: int
) -> Thresholds:
    """The thresholds with the strictest rule that clean images can afford. It reads no label and no error rate.

    The more unusual an image is, the wider a margin it needs. The cost is the fall in the share that the default rate
    would answer, less a standard error for so many `independent` images.
    """
    above, slope = float(np.quantile(scores, ORDINARY_SHARE)), MARGIN_SLOPE * float(outputs.margin.std())
    offsets = outputs.margin - slope * scores
    exposed = np.flatnonzero(familiar & (scores > above))
    order = exposed[offsets[exposed].argsort(kind="stable")][: int(MOST_FLAGGED * len(scores)) + 1]
    if not len(order):
        return thresholds
    doubt = 1 - outputs.confidence

    def answered(flagged: int) -> float:
        doubts = np.sort(doubt[np.setdiff1d(np.flatnonzero(familiar), order[:flagged])])
        return float(np.sum(doubts.cumsum() <= DEFAULT_ERROR_RATE * np.arange(1, len(doubts) + 1)) / len(scores))

    least = answered(0) - (MOST_COST - math.sqrt(MOST_COST / independent))
    flagged = next((count for count in range(len(order) - 1) if answered(count + 1) < least), len(order) - 1)
    return replace(thresholds, unusual_above=above, margin_offset=float(offsets[order[flagged]]), margin_slope=slope)
