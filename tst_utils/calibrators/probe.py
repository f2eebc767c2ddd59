"""The linear probe: a new classifier on a frozen network's features, which spends no image on validation.

It is a ridge regression to one-hot labels, so its leave-one-out predictions are exact and cheap. They choose the
penalty and the temperature, and fit a matrix scaling. All of that folds into one linear layer.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize_scalar

from tst_utils.calibrators.base import LastLayer
from tst_utils.calibrators.scaling import MatrixFit, linear_map
from tst_utils.data.feature_set import FeatureSet, joined_sets
from tst_utils.data.groups import one_of_each, random_order, rows_with
from tst_utils.metrics.outcomes import log_sum_exp

PENALTIES = np.logspace(-5, 2, 22)  # In units of an image's mean squared distance from the centre.
LOG_SCALES = -2, 8  # The range of log(1 / T).
BLOCK_IMAGES = 8192
MAP_STRENGTH = 1.5
RANK_TOLERANCE = 1e-12


@dataclass(frozen=True)
class LinearProbe:
    layer: LastLayer
    left_out: np.ndarray
    """The logits of each image of `data`, from a regression that never saw its group."""

    @classmethod
    def fit(cls, data: FeatureSet, classes: int, further: tuple[FeatureSet, ...] = ()) -> Self:
        """Learn from `data` and the `further` images. Those need not be drawn like new images, so they tune nothing.

        A group's number means the same in all the sets.
        """
        ridge, blocks = Ridge([data, *further], classes), _blocks(data)

        def left_out(rows: np.ndarray) -> LeftOut:
            own = data.subset(rows)
            related = (images.subset(np.flatnonzero(np.isin(images.grouping, own.grouping))) for images in further)
            return LeftOut(ridge, joined_sets([own, *related]), len(own))

        tuning, labels = left_out(blocks[0]), data.labels[blocks[0]]
        (_, scale), penalty = min((_nll_and_scale(tuning(penalty), labels), penalty) for penalty in PENALTIES)
        # One temperature cannot be mild between classes that look alike, and sharp between the others.
        problem = MatrixFit(scale * tuning(penalty), labels, MAP_STRENGTH)
        matrix, offset = problem.weight_and_bias(problem.solve())

        logits = np.empty((len(data), classes), np.float32)
        for rows in blocks:
            logits[rows] = linear_map(scale * left_out(rows)(penalty), matrix, offset)
        weight, bias = ridge.weight_and_bias(penalty)
        weight, bias = linear_map(scale * weight, matrix, 0), linear_map(scale * bias, matrix, offset)
        return cls(LastLayer(np.ascontiguousarray(weight.T, np.float32), bias.astype(np.float32)), logits)


def _blocks(data: FeatureSet) -> list[np.ndarray]:
    """The rows in random blocks of whole groups, of a size that fits in memory."""
    single = one_of_each(data.grouping)
    order, count = single[random_order(len(single), "probe")], min(math.ceil(len(data) / BLOCK_IMAGES), len(single))
    return [rows_with(data.grouping, part) for part in np.array_split(order, count)]


def _nll_and_scale(outputs: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The lowest NLL, and its 1 / T. The labels are smoothed as Platt's are, so that T > 0 also without a mistake."""
    outputs, doubt = outputs.astype(np.float32), 1 / (len(labels) + 2)
    target = (1 - doubt) * outputs[np.arange(len(labels)), labels].mean(dtype=float) + doubt * outputs.mean(dtype=float)

    def nll(log_scale: float) -> float:
        scale = math.exp(log_scale)
        return log_sum_exp(scale * outputs).mean(dtype=float) - scale * target

    best = minimize_scalar(nll, bounds=LOG_SCALES, method="bounded", options={"xatol": 0.01})
    return best.fun, math.exp(best.x)


class Ridge:
    """The regressions for all penalties, from one eigendecomposition. The intercept has no penalty.

    Features are centred but keep their scales: standardising them was worse on every network that was tried.
    """

    def __init__(self, sets: list[FeatureSet], classes: int) -> None:
        self.images = sum(map(len, sets))
        self.centre = np.sum([images.values.sum(0, np.float64) for images in sets], 0) / self.images
        self.shares = np.sum([np.bincount(images.labels, minlength=classes) for images in sets], 0) / self.images
        width = len(self.centre)
        by_class, products = np.zeros((classes, width)), np.zeros(())
        is_wide = self.images < width  # Then the products of the images are fewer than those of the features.
        for chunk in [joined_sets(sets)] if is_wide else (chunk for images in sets for chunk in images.chunks()):
            centred = chunk.values - self.centre
            np.add.at(by_class, chunk.labels, centred)
            products = products + (centred @ centred.T if is_wide else centred.T @ centred)
        variances, axes = np.linalg.eigh(products)
        kept = variances > RANK_TOLERANCE * variances[-1]
        self.variances, self.axes = variances[kept], axes[:, kept]
        if is_wide:
            self.axes = centred.T @ self.axes / np.sqrt(self.variances)
        self.targets = self.axes.T @ by_class.T

    def inverses(self, penalty: float) -> np.ndarray:
        """The eigenvalues of (X'X + penalty I)^-1."""
        return 1 / (self.variances + penalty * self.variances.sum() / self.images)

    def weight_and_bias(self, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """A weight of (features, classes) and a bias, whose outputs sum to 0."""
        weight = self.axes @ (self.inverses(penalty)[:, None] * self.targets)
        return weight, self.shares - 1 / len(self.shares) - self.centre @ weight


class LeftOut:
    """For any penalty, what the regression would give for some of its images without their groups.

    With the hat matrix H and the residuals r of a group, its residuals when it is left out are (I - H)^-1 r.
    """

    def __init__(self, ridge: Ridge, groups: FeatureSet, wanted: int) -> None:
        """`groups` has all images of each of its groups, and its first rows are those that are `wanted`."""
        self.ridge, self.wanted = ridge, wanted
        self.coordinates = (groups.values - ridge.centre) @ ridge.axes
        self.truth = groups.labels[:, None] == np.arange(len(ridge.shares))
        order, counts = groups.grouping.argsort(kind="stable"), np.unique(groups.grouping, return_counts=True)[1]
        self.alone = order[np.repeat(counts == 1, counts)]
        self.together = [rows for rows in np.split(order, counts.cumsum()[:-1]) if len(rows) > 1]

    def __call__(self, penalty: float) -> np.ndarray:
        ridge, inverses = self.ridge, self.ridge.inverses(penalty)
        residuals = self.truth - ridge.shares - self.coordinates @ (inverses[:, None] * ridge.targets)
        leverages = np.einsum("if,if,f->i", self.coordinates, self.coordinates, inverses) + 1 / ridge.images
        residuals[self.alone] /= 1 - leverages[self.alone, None]
        for rows in self.together:
            root = np.c_[self.coordinates[rows] * np.sqrt(inverses), np.full(len(rows), ridge.images**-0.5)]
            if len(rows) <= root.shape[1]:
                residuals[rows] = np.linalg.solve(np.eye(len(rows)) - root @ root.T, residuals[rows])
            else:  # The same by Woodbury's identity, for a group as large as a video's frames.
                inner = np.eye(root.shape[1]) - root.T @ root
                residuals[rows] += root @ np.linalg.solve(inner, root.T @ residuals[rows])
        return (self.truth - residuals)[: self.wanted] - 1 / len(ridge.shares)
