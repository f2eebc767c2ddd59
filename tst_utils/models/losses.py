"""Losses for each example, in float32, over any leading dimensions."""

from collections.abc import Callable

import torch
from torch import Tensor

VECTOR_LANES = 16


def _cross_entropy(log_p: Tensor) -> Tensor:
    return -log_p


def focal(log_p: Tensor, gamma: float | Tensor = 3.0) -> Tensor:
    # The floor keeps the gradient finite at p = 1 when gamma is below 1.
    miss = (-torch.expm1(log_p)).clamp_min(1e-12)
    return -(miss**gamma) * log_p


def _adaptive_focal(log_p: Tensor) -> Tensor:
    return focal(log_p, torch.where(log_p.detach().exp() < 0.2, 5.0, 3.0))


# Each maps the log-probability of a target class to its loss.
LOSSES: dict[str, Callable[[Tensor], Tensor]] = {"ce": _cross_entropy, "fl": focal, "fla": _adaptive_focal}


def log_probabilities(logits: Tensor) -> Tensor:
    """A float32 log-softmax over the last dimension."""
    if logits.is_cpu and logits.shape[-1] < VECTOR_LANES:
        # Rows shorter than a vector register run scalar code, so let the images fill the lanes.
        return logits.float().mT.log_softmax(-2).mT
    return logits.float().log_softmax(-1)


def classification_loss(name: str, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """`logits` are (..., classes), and `labels` broadcast against (...)."""
    log_probs = log_probabilities(logits)
    loss = LOSSES[name](log_probs.gather(-1, labels.expand(log_probs.shape[:-1]).unsqueeze(-1)).squeeze(-1))
    if smoothing:
        return (1 - smoothing) * loss + smoothing * LOSSES[name](log_probs).mean(-1)
    return loss


def kl_per_dimension(mean: Tensor, log_variance: Tensor) -> Tensor:
    """KL(N(mean, variance) || N(0, I)) / Z. The undivided sum outweighs the data, and the head collapses."""
    return 0.5 * (torch.addcmul(log_variance.exp() - log_variance, mean, mean).mean(-1) - 1)
