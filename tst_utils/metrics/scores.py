"""Accuracy, proper scores, calibration errors and OOD detection, and at the end the list of all metrics.

Accuracy and the calibration errors are in percent.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal

import numpy as np

from tst_utils.metrics.outcomes import Outcomes, bin_of, sum_by_bin


@dataclass(frozen=True)
class Tally:
    """Sums by confidence bin, of (..., bins). Tallies add, so any amount of data can stream through them."""

    count: np.ndarray
    confidence: np.ndarray
    correct: np.ndarray
    nll: np.ndarray
    brier: np.ndarray

    @classmethod
    def of(cls, outcomes: Outcomes, bins: int, index: np.ndarray | None = None) -> "Tally":
        index = bin_of(outcomes.confidence, bins) if index is None else index
        columns = None, outcomes.confidence, outcomes.correct, outcomes.nll, outcomes.brier
        return cls(*(sum_by_bin(index, column, bins) for column in columns))

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    @property
    def gaps(self) -> np.ndarray:
        """|accuracy - confidence| in each bin; 0 in an empty one."""
        return np.abs(self.correct - self.confidence) / np.maximum(self.count, 1)

    @property
    def images_behind_mce(self) -> np.ndarray:
        return np.take_along_axis(self.count, self.gaps.argmax(-1)[..., None], -1)[..., 0]

    def per_image(self, sums: np.ndarray) -> np.ndarray:
        return sums.sum(-1) / self.count.sum(-1)


@dataclass(frozen=True)
class FullOutcomes:
    """Every image's outcomes, for the metrics that need more than a tally keeps."""

    outcomes: Outcomes
    classwise_gaps: np.ndarray
    """The sum of `ModelOutputs.classwise_gaps` over all images."""
    bins: int

    @cached_property
    def tally(self) -> Tally:
        return Tally.of(self.outcomes, self.bins)


def accuracy(tally: Tally) -> np.ndarray:
    return 100 * tally.correct.sum(-1) / tally.count.sum(-1)


def ece_of_gaps(gaps: np.ndarray) -> np.ndarray:
    """The ECE from each bin's summed (confidence - correct), of (..., bins), in the scale that those have."""
    return np.abs(gaps).sum(-1)


def expected_error(tally: Tally) -> np.ndarray:
    """ECE: the sum over bins of (the bin's share of images) * |accuracy - confidence|."""
    return ece_of_gaps(100 * (tally.confidence - tally.correct)) / tally.count.sum(-1)


def maximum_error(tally: Tally) -> np.ndarray:
    """MCE: the largest |accuracy - confidence| of any bin."""
    return 100 * tally.gaps.max(-1)


def mean_nll(tally: Tally) -> np.ndarray:
    """The mean of -log p(label)."""
    return tally.per_image(tally.nll)


def mean_brier(tally: Tally) -> np.ndarray:
    """The mean of |p - one_hot(label)|^2."""
    return tally.per_image(tally.brier)


def equal_mass_ece(full: FullOutcomes) -> np.ndarray:
    """ECE over bins of equal count. Images of equal confidence share a bin, so their order cannot matter."""
    confidence = full.outcomes.confidence
    images = confidence.shape[-1]
    rank = np.stack([np.searchsorted(np.sort(row), row) for row in confidence.reshape(-1, images)])
    return expected_error(Tally.of(full.outcomes, full.bins, rank.reshape(confidence.shape) * full.bins // images))


def classwise_ece(full: FullOutcomes) -> np.ndarray:
    """The mean over classes of the ECE of each class's probability."""
    return 100 * ece_of_gaps(full.classwise_gaps).mean(-1) / full.outcomes.confidence.shape[-1]


def debiased_error(full: FullOutcomes) -> np.ndarray:
    """The root mean square gap, with each bin's sampling variance taken out (Kumar, Liang and Ma, 2019)."""
    tally = full.tally
    share_right = tally.correct / np.maximum(tally.count, 1)
    squared = tally.gaps**2 - share_right * (1 - share_right) / np.maximum(tally.count - 1, 1)
    return 100 * np.sqrt(tally.per_image(np.where(tally.count > 1, squared, 0) * tally.count).clip(0))


def risk_coverage_area(full: FullOutcomes) -> np.ndarray:
    """The error rate among the k most confident images, averaged over k. Ties count in expectation."""
    *seeds, images = full.outcomes.confidence.shape
    confidences, corrects = full.outcomes.confidence.reshape(-1, images), full.outcomes.correct.reshape(-1, images)
    areas = []
    for confidence, correct in zip(confidences, corrects, strict=True):
        _, level, tied = np.unique(-confidence, return_inverse=True, return_counts=True)
        errors = np.repeat(np.bincount(level, 1 - correct) / tied, tied)
        areas.append((errors.cumsum() / np.arange(1, images + 1)).mean())
    return np.reshape(areas, seeds)


# Out-of-distribution detection. In-distribution is the positive class, and scores higher.


def auroc(inside: np.ndarray, outside: np.ndarray) -> float:
    """The chance that an in-distribution image outscores an OOD image, with ties counted half."""
    ordered = np.sort(outside)
    below = np.searchsorted(ordered, inside, "left") + np.searchsorted(ordered, inside, "right")
    return float(below.mean() / (2 * len(outside)))


def acceptance_threshold(inside: np.ndarray, share: float) -> float:
    """The highest threshold that at least `share` of the scores reach."""
    return float(np.sort(inside)[-max(1, math.ceil(round(share * len(inside), 9)))])


def fpr95(inside: np.ndarray, outside: np.ndarray) -> float:
    """The share of OOD images accepted at the threshold that accepts 95% of the in-distribution ones."""
    return float((outside >= acceptance_threshold(inside, 0.95)).mean())


def roc_curve(inside: np.ndarray, outside: np.ndarray, points: int = 101) -> np.ndarray:
    """False-positive rates at evenly spaced true-positive rates from 0 to 1."""
    thresholds = np.quantile(inside, np.linspace(1, 0, points), method="lower")
    return 1 - np.searchsorted(np.sort(outside), thresholds, "left") / len(outside)


# Every metric, as one record. A record here reaches results.csv and the report's tables.


Unit = Literal["percent", "share", ""]
"""A share is stored as a fraction, and a page shows it in percent."""


@dataclass(frozen=True)
class Metric:
    """A metric's name in results.csv, and how a table shows it."""

    name: str
    title: str
    digits: int
    function: Callable[..., Any]
    higher_is_better: bool = False
    unit: Unit = ""

    def badness(self, value: float) -> float:
        """The value with a sign such that lower is better."""
        return -value if self.higher_is_better else value


# These take a `Tally`, so every labelled set has them.
TALLY_METRICS = (
    Metric("accuracy", "Accuracy", 2, accuracy, higher_is_better=True, unit="percent"),
    Metric("ece", "ECE", 3, expected_error, unit="percent"),
    Metric("mce", "MCE", 2, maximum_error, unit="percent"),
    Metric("nll", "NLL", 4, mean_nll),
    Metric("brier", "Brier", 4, mean_brier),
)
# These take `FullOutcomes`, which only the test set keeps.
TEST_METRICS = (
    Metric("ece_equal_mass", "Equal-mass ECE", 3, equal_mass_ece, unit="percent"),
    Metric("ece_classwise", "Classwise ECE", 3, classwise_ece, unit="percent"),
    Metric("ce_debiased", "Debiased RMS error", 3, debiased_error, unit="percent"),
    Metric("aurc", "Risk-coverage area", 4, risk_coverage_area, unit="share"),
)
# These take the scores of the test images and those of the OOD images.
OOD_METRICS = (
    Metric("auroc", "AUROC", 4, auroc, higher_is_better=True),
    Metric("fpr95", "FPR95", 3, fpr95, unit="share"),
)
NEED_ALL_PROBABILITIES = ("nll", "brier", "ece_classwise")
"""The metrics that need every class's probability. The others need only the top class and its confidence."""
TRIFLE_POINTS, TRIFLE_SCORE = 0.1, 0.001
"""No gain of up to this is claimed: of a figure in percent, and of any other."""
METRICS = {metric.name: metric for metric in (*TALLY_METRICS, *TEST_METRICS, *OOD_METRICS)}


def metric_named(name: str) -> Metric:
    """The metric behind a name in the results, which for OOD may end in a score's name, as in `auroc_energy`."""
    return METRICS.get(name) or METRICS[name.partition("_")[0]]


def tally_figures(tally: Tally) -> dict[str, np.ndarray]:
    return {metric.name: metric.function(tally) for metric in TALLY_METRICS}


def all_figures(full: FullOutcomes) -> dict[str, np.ndarray]:
    return tally_figures(full.tally) | {metric.name: metric.function(full) for metric in TEST_METRICS}
