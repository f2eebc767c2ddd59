"""The accuracy on unlabelled images."""

import numpy as np

from tst_utils.decisions.held_out import NEGATIVE_ENTROPY, HeldOut, output_signals


def thresholded_confidence(probabilities: np.ndarray, held_out: HeldOut) -> float:
    """Garg et al. (2022): the share of new images above the negative entropy whose pass rate was the accuracy.

    Images that lie on that threshold count in part.
    """
    old, new = held_out.signals[NEGATIVE_ENTROPY], output_signals(probabilities)[NEGATIVE_ENTROPY]
    right = int(held_out.correct.sum())
    threshold = np.sort(old)[-max(1, right)]
    part = (right - np.sum(old > threshold)) / np.sum(old == threshold)
    return float(np.mean(new > threshold) + part * np.mean(new == threshold))


def estimated_accuracy(probabilities: np.ndarray, held_out: HeldOut, knows_shift: bool) -> float:
    """A calibrator that `knows_shift` has lowered its confidence already, and a threshold would count that twice."""
    return float(probabilities.max(1).mean()) if knows_shift else thresholded_confidence(probabilities, held_out)
