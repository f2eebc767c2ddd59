"""What every head is: several seeds that run as one model. The first dimension of each output is the seed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from tst_utils.config.settings import flag
from tst_utils.config.stage_settings import HeadConfig
from tst_utils.errors import TstError
from tst_utils.models.losses import Loss
from tst_utils.registry import HEADS
from tst_utils.storage.digests import derive_seed
from tst_utils.storage.tensors import Tensors, load_weights

SAMPLING_SETTINGS = ("train_samples", "kl_weight")
GROUP_SEEDS = 10
GROUP_PARAMETERS = 25_000_000  # With gradients, Adam's moments and the best copy, half a gigabyte.


def seeded_generators(seeds: Sequence[int], device: torch.device, *purpose: str | int) -> list[torch.Generator]:
    return [torch.Generator(device).manual_seed(derive_seed(seed, *purpose)) for seed in seeds]


def log_summed_softmax(logits: Tensor, dim: int) -> Tensor:
    return logits.log_softmax(-1).logsumexp(dim)


def average_softmax(logits: Tensor, dim: int) -> Tensor:
    """Logits whose softmax is the mean of the softmax outputs along `dim`, and whose energy is their mean energy."""
    energy = logits.logsumexp(-1, keepdim=True)
    return log_summed_softmax(logits, dim) - math.log(logits.shape[dim]) + energy.mean(dim)


@dataclass(frozen=True)
class HeadShape:
    method: str
    features: int
    classes: int
    latent_dim: int
    layers: int

    @classmethod
    def of(cls, config: HeadConfig, features: int, classes: int) -> Self:
        return cls(config.method, features, classes, config.latent_dim, config.layers)

    def build(self, seeds: Sequence[int]) -> "HeadStack":
        return head_class(self.method)(self, seeds)

    @property
    def parameters(self) -> int:
        """Of one seed."""
        return head_class(self.method).count_parameters(self)

    @property
    def group_size(self) -> int:
        """How many seeds run as one model."""
        if not head_class(self.method).TRAINS_SEEDS_TOGETHER:
            return 1
        return max(1, min(GROUP_SEEDS, GROUP_PARAMETERS // self.parameters))


@dataclass(frozen=True)
class Objective:
    loss: Tensor
    """(seeds, images)"""
    logits: Tensor
    """(seeds, images, classes)"""
    logged: dict[str, Tensor] = field(default_factory=dict)
    """More values of (seeds, images), for TensorBoard."""

    def detached(self) -> "Objective":
        logged = {name: values.detach() for name, values in self.logged.items()}
        return Objective(self.loss.detach(), self.logits.detach(), logged)


class HeadStack(nn.Module, ABC):
    """A head writes `forward` and `count_parameters`. One that samples also gives its noise and its own objective."""

    TRAINS_SEEDS_TOGETHER: ClassVar[bool] = True

    def __init__(self, shape: HeadShape, seeds: Sequence[int]) -> None:
        super().__init__()
        self.shape, self.seeds = shape, tuple(seeds)

    @abstractmethod
    def forward(self, features: Tensor, noise: Iterable[Tensor] = ()) -> Tensor:
        """Logits of (seeds, images, classes), for features of (seeds, images, D) or shared ones of (images, D)."""

    @classmethod
    @abstractmethod
    def count_parameters(cls, shape: HeadShape) -> int: ...

    @classmethod
    def check_settings(cls, config: HeadConfig) -> None:
        """Refuse what this head cannot do. One that samples overrides it."""
        for name in SAMPLING_SETTINGS:
            if getattr(config, name) != getattr(HeadConfig, name):
                raise TstError(f"{flag(name)} applies to V-TST only: add --method vtst.")

    def draw_noise(self, generators: Sequence[torch.Generator], samples: int, images: int) -> Tensor | None:
        """For `objective`, from each seed's own generator. It is drawn apart, so that the step can be replayed."""
        return None

    def objective(
        self, features: Tensor, labels: Tensor, loss: Loss, config: HeadConfig, noise: Tensor | None
    ) -> Objective:
        logits = self(features)
        return Objective(loss(logits, labels), logits)

    def training_epoch(self, epoch: int) -> AbstractContextManager[None]:
        return nullcontext()

    @classmethod
    def sample_counts(cls, wanted: Sequence[int]) -> Sequence[int | None]:
        """Each m that gets a row of results. None where nothing is sampled."""
        return [None]

    def fresh_noise(self, samples: int, images: int, purpose: str) -> Iterable[Tensor]:
        """For `forward`: other samples for every image, as in the paper."""
        return ()

    def fixed_noise(self) -> Tensor | None:
        """For `forward`: samples that all images share, so that an image always gets the same answer."""
        return None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def stacked_weights(self) -> Tensors:
        """Each tensor's first dimension is the seed."""
        return self.state_dict()

    def load_stacked(self, weights: Tensors, source: Path | str = "the head") -> None:
        load_weights(self, weights, source)

    def first_seed(self) -> "HeadStack":
        single = self.shape.build(self.seeds[:1])
        single.load_stacked({name: tensor[:1] for name, tensor in self.stacked_weights().items()})
        return single


def head_class(method: str) -> type[HeadStack]:
    if HEADS.reference(method):
        from tst_utils.models.heads.plain_module import PlainHead  # It is a subclass, so it imports this file.

        return PlainHead
    return HEADS.load(method)
