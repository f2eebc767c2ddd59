"""A head's seeds as one predictor that always gives an image the same answer."""

import torch
from torch import Tensor, nn

from tst_utils.models.heads.stack import HeadStack, average_samples, seeded_generators

FIXED_SAMPLES = 32


class HeadEnsemble(nn.Module):
    """The mean softmax output of the stack's seeds, under a temperature.

    V-TST's samples are drawn once, in opposite pairs, and stored with the weights.
    """

    noise: Tensor | None
    temperature: Tensor

    def __init__(self, stack: HeadStack) -> None:
        super().__init__()
        self.stack = stack.cpu().requires_grad_(False)
        noise = None
        if stack.shape.variational:
            half = stack.draw_noise(seeded_generators(stack.seeds, torch.device("cpu"), "fixed"), FIXED_SAMPLES // 2, 1)
            noise = torch.cat([half, -half], 1)
        self.register_buffer("noise", noise)
        self.register_buffer("temperature", torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        logits = self.stack.classify(*self.stack.encode(features), self.noise)
        return average_samples(logits.flatten(0, 1), 0) / self.temperature
