"""Out-of-distribution detection. In-distribution is the positive class, and scores higher."""

import math

import numpy as np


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
