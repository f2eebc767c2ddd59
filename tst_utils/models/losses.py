"""The losses. Each takes logits of (..., classes) and their labels, and gives a float32 value for each example."""

import inspect
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from tst_utils.console import warn
from tst_utils.errors import TstError
from tst_utils.plugins import blaming, takes
from tst_utils.registry import LOSSES, OKO

VECTOR_LANES = 16
PROBE_PAIRS = 7  # A user's loss is tried on pairs of one class, since it may compare the images of a class.


class Loss:
    """A built-in loss as both stages use it: its values, and the order of images that it trains on."""

    set_size = 1
    """A batch is made of sets of so many neighbouring images, which must stay together."""
    reads_features = False
    reads_batch = False
    """Whether an image's loss may depend on the others in its batch."""

    def __init__(self, name: str, smoothing: float = 0.0) -> None:
        self._name, self._function, self._smoothing = name, LOSSES.load(name), smoothing

    def __call__(self, logits: Tensor, labels: Tensor, features: Tensor | None = None) -> Tensor:
        return self._function(logits, labels, self._smoothing)

    def for_validation(self) -> "Loss":
        return self

    def draw_order(self, labels: np.ndarray, seed: int) -> Tensor:
        """The images of an epoch."""
        return torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))

    def validation_order(self, images: int) -> np.ndarray:
        """A loss that reads its batch gets a fixed shuffle, since the images may be sorted by class."""
        return np.random.default_rng(0).permutation(images) if self.reads_batch else np.arange(images)

    def in_whole_sets(self, images: int) -> int:
        return max(1, images // self.set_size) * self.set_size


def load_loss(name: str, features: int, classes: int, device: torch.device, smoothing: float = 0.0) -> Loss:
    """The loss of this name. A user's is tried on a made-up batch here, so that a mistake shows before training."""
    if LOSSES.reference(name):
        return _UsersLoss(name, features, classes, device)
    return (_SetLoss if name == OKO else Loss)(name, smoothing)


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


def odd_one_out(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """OKO (Muttenthaler et al., 2023): the cross-entropy of a set's summed logits, for the class of its pair.

    Each three neighbouring images are a set, with the pair first. All three get the set's loss.
    """
    summed = logits.float().unflatten(-2, (-1, _SetLoss.set_size)).sum(-2)
    return cross_entropy(summed, labels[..., :: _SetLoss.set_size], smoothing).repeat_interleave(_SetLoss.set_size, -1)


class _SetLoss(Loss):
    """OKO trains on sets: two images of one class and one of another. It predicts on single images."""

    set_size = 3

    def for_validation(self) -> Loss:
        return Loss("ce", self._smoothing)

    def draw_order(self, labels: np.ndarray, seed: int) -> Tensor:
        """As many images as an ordinary epoch has. Each class is equally likely, however many images it has."""
        generator, sets = np.random.default_rng(seed), self.in_whole_sets(len(labels)) // self.set_size
        by_class = np.argsort(labels, kind="stable")
        _, starts, sizes = np.unique(labels[by_class], return_index=True, return_counts=True)

        def another(than: np.ndarray, among: np.ndarray | int) -> np.ndarray:
            return (than + generator.integers(1, np.maximum(among, 2), sets)) % among

        pair = generator.integers(len(sizes), size=sets)
        odd, first = another(pair, len(sizes)), generator.integers(sizes[pair])
        places = [first, another(first, sizes[pair]), generator.integers(sizes[odd])]
        return torch.from_numpy(by_class[(starts[[pair, pair, odd]] + places).T.ravel()])


class _UsersLoss(Loss):
    """A user's function of one model's batch. It is called for each seed apart, so it cannot mix them."""

    reads_batch = True

    def __init__(self, name: str, features: int, classes: int, device: torch.device) -> None:
        super().__init__(name)
        function = self._function
        if isinstance(function, nn.Module):
            function = function.to(device).forward
            if any(parameter.requires_grad for parameter in self._function.parameters()):
                warn(f"The loss {name} has parameters of its own, and they are not trained.")
        is_function = callable(function) and not isinstance(function, type)
        self.reads_features = is_function and "features" in inspect.signature(function).parameters
        if not (is_function and takes(function, "logits", "labels", **self._keywords(None))):
            raise TstError(
                f"The loss {name} must be a function of (logits, labels) or (logits, labels, features). "
                "Of a class, name an instance."
            )
        generator, labels = torch.Generator().manual_seed(0), torch.arange(2 * PROBE_PAIRS) // 2 % classes
        logits, made_up = (torch.randn(len(labels), width, generator=generator) for width in (classes, features))
        losses = self(logits.to(device).requires_grad_(), labels.to(device), made_up.to(device).requires_grad_())
        if not (losses.requires_grad and losses.isfinite().all()):
            raise TstError(f"The loss {name} must be finite and have a gradient. Compute it from the logits, in torch.")

    def __call__(self, logits: Tensor, labels: Tensor, features: Tensor | None = None) -> Tensor:
        labels = labels.expand(logits.shape[:-1])
        models = np.ndindex(labels.shape[:-1])
        losses = [self._of_batch(logits[at], labels[at], None if features is None else features[at]) for at in models]
        return torch.stack(losses).view(labels.shape)

    def _keywords(self, features: Tensor | None) -> dict[str, Tensor | None]:
        return {"features": None if features is None else features.float()} if self.reads_features else {}

    def _of_batch(self, logits: Tensor, labels: Tensor, features: Tensor | None) -> Tensor:
        """Each image's loss. One number for the batch counts as their mean."""
        with blaming(self._name):
            losses = self._function(logits.float(), labels, **self._keywords(features))
        if not isinstance(losses, Tensor) or losses.shape not in (labels.shape, (), (1,)):
            found = f"the shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise TstError(
                f"The loss {self._name} must give a tensor with one number for the batch, or one for each of its "
                f"{len(labels)} images, and gave {found}."
            )
        return losses.float().expand(labels.shape)
