"""Accuracy, proper scores and calibration errors. Accuracy and the calibration errors are in percent."""

from dataclasses import dataclass, fields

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

    @classmethod
    def stack(cls, parts: list["Tally"]) -> "Tally":
        """Join groups of seeds."""
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    @property
    def gaps(self) -> np.ndarray:
        """|accuracy - confidence| in each bin; 0 in an empty one."""
        return np.abs(self.correct - self.confidence) / np.maximum(self.count, 1)

    @property
    def images_behind_mce(self) -> np.ndarray:
        return np.take_along_axis(self.count, self.gaps.argmax(-1)[..., None], -1)[..., 0]

    def figures(self) -> dict[str, np.ndarray]:
        images = self.count.sum(-1)
        return {
            "accuracy": 100 * self.correct.sum(-1) / images,
            "ece": 100 * (self.gaps * self.count).sum(-1) / images,
            "mce": 100 * self.gaps.max(-1),
            "nll": self.nll.sum(-1) / images,
            "brier": self.brier.sum(-1) / images,
        }


def equal_mass_ece(outcomes: Outcomes, bins: int) -> np.ndarray:
    """ECE over bins of equal count. Images of equal confidence share a bin, so their order cannot matter."""
    images = outcomes.confidence.shape[-1]
    rows = outcomes.confidence.reshape(-1, images)
    rank = np.stack([np.searchsorted(np.sort(row), row) for row in rows]).reshape(outcomes.confidence.shape)
    return Tally.of(outcomes, bins, rank * bins // images).figures()["ece"]


def classwise_ece(gaps: np.ndarray, images: int) -> np.ndarray:
    """The mean over classes of the ECE of each class's probability, from `Predictions.classwise_gaps`."""
    return 100 * np.abs(gaps).sum(-1).mean(-1) / images


def debiased_error(tally: Tally) -> np.ndarray:
    """The root mean square gap, with each bin's sampling variance taken out (Kumar, Liang and Ma, 2019)."""
    accuracy = tally.correct / np.maximum(tally.count, 1)
    squared = tally.gaps**2 - accuracy * (1 - accuracy) / np.maximum(tally.count - 1, 1)
    mean_square = (np.where(tally.count > 1, squared, 0) * tally.count).sum(-1) / tally.count.sum(-1)
    return 100 * np.sqrt(mean_square.clip(0))


def risk_coverage_area(outcomes: Outcomes) -> np.ndarray:
    """The error rate among the k most confident images, averaged over k. Ties count in expectation."""
    images = outcomes.confidence.shape[-1]
    areas = []
    for confidence, correct in zip(
        *(a.reshape(-1, images) for a in (outcomes.confidence, outcomes.correct)), strict=True
    ):
        _, level, tied = np.unique(-confidence, return_inverse=True, return_counts=True)
        errors = np.repeat(np.bincount(level, 1 - correct) / tied, tied)
        areas.append((errors.cumsum() / np.arange(1, images + 1)).mean())
    return np.reshape(areas, outcomes.confidence.shape[:-1])


def all_figures(outcomes: Outcomes, classwise_gaps: np.ndarray, bins: int) -> dict[str, np.ndarray]:
    tally = Tally.of(outcomes, bins)
    return tally.figures() | {
        "ece_equal_mass": equal_mass_ece(outcomes, bins),
        "ece_classwise": classwise_ece(classwise_gaps, outcomes.confidence.shape[-1]),
        "ce_debiased": debiased_error(tally),
        "aurc": risk_coverage_area(outcomes),
    }
