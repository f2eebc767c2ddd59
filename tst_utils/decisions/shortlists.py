"""Shortlists by split conformal prediction, with the score that gives the smallest sets (Sadinle et al., 2019)."""

import math

import numpy as np

from tst_utils.decisions.thresholds import ALL_CLASSES, TOP_CLASS_ONLY, just_below
from tst_utils.metrics.outcomes import ModelOutputs

LOG_ROUNDING = 1e-3


def true_class_scores(outputs: ModelOutputs, labels: np.ndarray) -> np.ndarray:
    """The highest threshold at which each image's shortlist holds its true class.

    The top class is on every list. So only probabilities of up to a half are compared, and their logarithms never
    saturate.
    """
    log_true = outputs.log_probabilities[np.arange(len(labels)), labels]
    return np.where(outputs.predicted == labels, TOP_CLASS_ONLY, log_true)


def conformal_rank(images: int, coverage: float) -> int:
    """So many of the images must be covered."""
    return math.ceil(round((images + 1) * coverage, 9))


def images_to_cover(coverage: float) -> int:
    """With fewer, the rank exceeds their number."""
    return math.ceil(round(coverage / (1 - coverage), 9))


def shortlist_threshold(scores: np.ndarray, coverage: float) -> float:
    rank = conformal_rank(len(scores), coverage)
    if rank > len(scores):
        return ALL_CLASSES
    threshold = float(np.sort(scores)[-rank])
    return threshold if threshold == TOP_CLASS_ONLY else just_below(threshold, scores, LOG_ROUNDING)
