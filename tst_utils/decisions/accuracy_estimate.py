"""The accuracy on unlabelled images."""

import numpy as np

from tst_utils.decisions.held_out import FAMILIARITY, NEGATIVE_ENTROPY, HeldOut, output_signals


def estimated_accuracy(probabilities: np.ndarray, familiarity: np.ndarray | None, held_out: HeldOut) -> float:
    """The share of new images that pass a test whose pass rate was the held-out accuracy (Garg et al., 2022).

    The test is a threshold on the negative entropy. A network can be sure of an image that is unlike its data, so the
    least familiar images fail too, and make up half of the held-out failures.

    A calibrator that `knows_shift` has lowered its confidence already, and a threshold would count that twice.
    """
    if held_out.knows_shift:
        return float(probabilities.max(1).mean())
    old, new = held_out.signals[NEGATIVE_ENTROPY], output_signals(probabilities)[NEGATIVE_ENTROPY]
    if familiarity is not None:
        least = np.quantile(held_out.signals[FAMILIARITY], (1 - held_out.correct.mean()) / 2, method="lower")
        old = np.where(held_out.signals[FAMILIARITY] < least, -np.inf, old)
        new = np.where(familiarity < least, -np.inf, new)
    right = int(held_out.correct.sum())
    threshold = np.sort(old)[-max(1, right)]
    part_of_ties = (right - np.sum(old > threshold)) / np.sum(old == threshold)
    return float(np.mean(new > threshold) + part_of_ties * np.mean(new == threshold))
