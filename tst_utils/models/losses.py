"""The losses. Each takes logits of (..., classes) and their labels, and gives a float32 value for each example."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tst_utils.errors import TstError
from tst_utils.plugins import PROBE_IMAGES, blaming, takes
from tst_utils.registry import LOSSES

VECTOR_LANES = 16

Loss = Callable[[Tensor, Tensor], Tensor]


def load_loss(name: str, classes: int, device: torch.device, smoothing: float = 0.0) -> Loss:
    """The loss of this name. A user's is tried on a made-up batch here, so that a mistake shows before training."""
    if LOSSES.reference(name):
        return _UsersLoss(name, classes, device)
    return functools.partial(LOSSES.load(name), smoothing=smoothing)


def log_probabilities(logits: Tensor) -> Tensor:
    """A float32 log-softmax over the last dimension."""
    if logits.is_cpu and logits.shape[-1] < VECTOR_LANES:
        # Rows shorter than a vector register run scalar code, so let the images fill the lanes.
        return logits.float().mT.log_softmax(-2).mT
    return logits.float().log_softmax(-1)


def of_true_class(values: Tensor, labels: Tensor) -> Tensor:
    return values.gather(-1, labels.expand(values.shape[:-1]).unsqueeze(-1)).squeeze(-1)


def _smoothed(cost: Callable[[Tensor], Tensor], logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """(1 - s) cost(log p of the label) + s mean(cost(log p of each class))"""
    log_probs = log_probabilities(logits)
    loss = cost(of_true_class(log_probs, labels))
    if smoothing:
        return (1 - smoothing) * loss + smoothing * cost(log_probs).mean(-1)
    return loss


def focal_cost(log_p: Tensor, gamma: float | Tensor = 3.0) -> Tensor:
    # The floor keeps the gradient finite at p = 1 when gamma is below 1.
    miss = (-torch.expm1(log_p)).clamp_min(1e-12)
    return -(miss**gamma) * log_p


def _adaptive_cost(log_p: Tensor) -> Tensor:
    return focal_cost(log_p, torch.where(log_p.detach().exp() < 0.2, 5.0, 3.0))


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """-log p, where p is the probability of the label."""
    return _smoothed(torch.neg, logits, labels, smoothing)


def focal_loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """-(1 - p)^3 log p (Lin et al., 2017)."""
    return _smoothed(focal_cost, logits, labels, smoothing)


def adaptive_focal_loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """-(1 - p)^g log p, with g = 5 where p < 0.2 and 3 elsewhere (Mukhoti et al., 2020)."""
    return _smoothed(_adaptive_cost, logits, labels, smoothing)


class _UsersLoss:
    """A user's function of (images, classes) and (images,). It is called for each seed apart, so it cannot mix them."""

    def __init__(self, name: str, classes: int, device: torch.device) -> None:
        self._name, self._function = name, LOSSES.load(name)
        if isinstance(self._function, type) or not takes(self._function, "logits", "labels"):
            raise TstError(f"The loss {name} must be a function of (logits, labels). Of a class, name an instance.")
        if isinstance(self._function, torch.nn.Module):
            self._function.to(device)
        logits = torch.randn(PROBE_IMAGES, classes, generator=torch.Generator().manual_seed(0))
        losses = self._of_batch(logits.to(device).requires_grad_(), torch.arange(PROBE_IMAGES, device=device) % classes)
        if not (losses.requires_grad and losses.isfinite().all()):
            raise TstError(f"The loss {name} must be finite and have a gradient. Compute it from the logits, in torch.")

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        images, classes = logits.shape[-2:]
        labels = labels.expand(logits.shape[:-1])
        batches = zip(logits.float().reshape(-1, images, classes), labels.reshape(-1, images), strict=True)
        return torch.stack([self._of_batch(*batch) for batch in batches]).view(labels.shape)

    def _of_batch(self, logits: Tensor, labels: Tensor) -> Tensor:
        with blaming(self._name):
            losses = self._function(logits, labels)
        if not isinstance(losses, Tensor) or losses.shape != labels.shape:
            found = f"the shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise TstError(
                f"The loss {self._name} must give one value an example, a tensor of {tuple(labels.shape)} here, and "
                f'gave {found}. With torch\'s own losses, pass reduction="none".'
            )
        return losses
