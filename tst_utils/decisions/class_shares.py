"""The classes' shares among unlabelled images, and the biases that adjust a model to them.

By expectation maximisation (Saerens et al., 2002) after a correction of class biases (Alexandari et al., 2020). It
assumes that each class looks as it did, and only the shares changed.
"""

import numpy as np

from tst_utils.decisions.held_out import PROBABILITY_FLOOR, HeldOut

MOST_STEPS, SETTLED = 200, 1e-5
PRIOR_IMAGES = 0.5  # Of each class, so that one that happens to be absent stays possible.


def smoothed_shares(counts: np.ndarray) -> np.ndarray:
    return (counts + PRIOR_IMAGES) / (counts + PRIOR_IMAGES).sum()


def _mean_reweighted(probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The mean prediction, once each is multiplied by `weights` and normalised."""
    return weights * (probabilities.T @ (1 / (probabilities @ weights))) / len(probabilities)


def likelihood_weights(held_out: HeldOut) -> np.ndarray:
    """Times a prediction and the class shares, these give the prediction for those shares, up to its sum."""
    probabilities = np.maximum(held_out.outputs.probabilities, PROBABILITY_FLOOR)
    shares = smoothed_shares(np.bincount(held_out.labels, minlength=held_out.classes))
    weights = np.ones(held_out.classes)
    for _ in range(MOST_STEPS):  # Until the mean prediction equals the labels' shares.
        mean = _mean_reweighted(probabilities, weights)
        if np.abs(mean - shares).max() < SETTLED:
            break
        weights *= shares / mean
    return weights / shares


def estimated_shares(probabilities: np.ndarray, held_out: HeldOut) -> np.ndarray:
    probabilities, weights = np.maximum(probabilities, PROBABILITY_FLOOR), likelihood_weights(held_out)
    shares = np.full(held_out.classes, 1 / held_out.classes)
    for _ in range(MOST_STEPS):
        earlier, shares = shares, _mean_reweighted(probabilities, weights * shares)
        if np.abs(shares - earlier).max() < SETTLED:
            break
    return shares


def bias_for_shares(shares: np.ndarray, held_out: HeldOut) -> np.ndarray:
    """To add to the logits."""
    bias = np.log(likelihood_weights(held_out) * shares)
    return bias - bias.mean()
