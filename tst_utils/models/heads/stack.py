"""TST and V-TST heads. Every tensor's first dimension is the seed, so all seeds run as one model."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tst_utils.models.heads.stacked_linear import StackedLinear
from tst_utils.storage.files import derive_seed


def seeded_generators(seeds: Sequence[int], device: torch.device, *purpose: str | int) -> list[torch.Generator]:
    return [torch.Generator(device).manual_seed(derive_seed(seed, *purpose)) for seed in seeds]


@dataclass(frozen=True)
class HeadShape:
    features: int
    classes: int
    latent_dim: int
    layers: int
    variational: bool

    @property
    def widths(self) -> list[int]:
        """From the features to the classifier's input."""
        multiples = {1: [], 3: [3, 1], 4: [6, 3, 1]}[self.layers]
        return [self.features, *(multiple * self.latent_dim for multiple in multiples)]

    @property
    def parameters(self) -> int:
        encoder = sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(self.widths))
        return encoder * (1 + self.variational) + (self.widths[-1] + 1) * self.classes


class HeadStack(nn.Module):
    def __init__(self, shape: HeadShape, seeds: Sequence[int]) -> None:
        super().__init__()
        self.shape, self.seeds = shape, tuple(seeds)
        generators = seeded_generators(seeds, torch.device("cpu"), "initial weights")

        def encoder() -> nn.Sequential:
            layers: list[nn.Module] = []
            for inputs, outputs in itertools.pairwise(shape.widths):
                layers += [StackedLinear(inputs, outputs, generators), nn.ReLU(inplace=True)]
            return nn.Sequential(*layers[:-1])  # No activation between z and the classifier.

        self.mean = encoder()
        self.variance = encoder() if shape.variational else None
        self.classifier = StackedLinear(shape.widths[-1], shape.classes, generators)

    def first_seed(self) -> "HeadStack":
        single = HeadStack(self.shape, self.seeds[:1])
        single.load_state_dict({name: tensor[:1] for name, tensor in self.state_dict().items()})
        return single

    def encode(self, features: Tensor) -> tuple[Tensor, Tensor | None]:
        """The mean and log-variance of z, for features of (seeds, images, D) or shared ones of (images, D)."""
        features = features.expand(len(self.seeds), -1, -1)
        log_variance = None if self.variance is None else F.logsigmoid(self.variance(features))
        return self.mean(features), log_variance

    def draw_noise(self, generators: Sequence[torch.Generator], samples: int, images: int) -> Tensor:
        """(seeds, samples, images, Z), each seed's from its own generator."""
        noise = self.classifier.bias.new_empty(len(generators), samples, images, self.shape.latent_dim)
        for own, generator in zip(noise, generators, strict=True):
            own.normal_(generator=generator)
        return noise

    def classify(self, mean: Tensor, log_variance: Tensor | None, noise: Tensor | None) -> Tensor:
        """Logits of (seeds, samples, images, classes). Without noise there is one sample: the mean."""
        if log_variance is None or noise is None:
            return self.classifier(mean).unsqueeze(1)
        z = torch.addcmul(mean.unsqueeze(1), (0.5 * log_variance).exp().unsqueeze(1), noise)
        return self.classifier(z.flatten(1, 2)).unflatten(1, (z.shape[1], -1))


def average_samples(logits: Tensor, dim: int) -> Tensor:
    """Logits whose softmax is the mean of the samples' softmax outputs, and whose energy is their mean energy."""
    energy = logits.logsumexp(-1, keepdim=True)
    return (logits - energy).logsumexp(dim) - math.log(logits.shape[dim]) + energy.mean(dim)
