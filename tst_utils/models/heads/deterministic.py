"""The head of two-stage training (Jordahn and Olmos, 2024)."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from tst_utils.models.heads.stack import HeadShape, HeadStack, seeded_generators
from tst_utils.models.heads.stacked_linear import StackedLinear

LATENT_MULTIPLES = {1: [], 3: [3, 1], 4: [6, 3, 1]}


def encoder_widths(shape: HeadShape) -> list[int]:
    """From the features to z."""
    return [shape.features, *(multiple * shape.latent_dim for multiple in LATENT_MULTIPLES[shape.layers])]


def encoder_parameters(shape: HeadShape) -> int:
    return sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(encoder_widths(shape)))


def new_encoder(shape: HeadShape, generators: Sequence[torch.Generator]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(encoder_widths(shape)):
        layers += [StackedLinear(inputs, outputs, generators), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])  # No activation between z and the classifier.


def weight_generators(seeds: Sequence[int]) -> list[torch.Generator]:
    return seeded_generators(seeds, torch.device("cpu"), "initial weights")


class TstHead(HeadStack):
    """z = MLP(features), and logits = W z + b."""

    def __init__(self, shape: HeadShape, seeds: Sequence[int]) -> None:
        super().__init__(shape, seeds)
        generators = weight_generators(seeds)
        self.mean = new_encoder(shape, generators)
        self.classifier = StackedLinear(encoder_widths(shape)[-1], shape.classes, generators)

    @classmethod
    def count_parameters(cls, shape: HeadShape) -> int:
        return encoder_parameters(shape) + (encoder_widths(shape)[-1] + 1) * shape.classes

    def forward(self, features: Tensor, noise: Iterable[Tensor] = ()) -> Tensor:
        return self.classifier(self.mean(features.expand(len(self.seeds), -1, -1)))
