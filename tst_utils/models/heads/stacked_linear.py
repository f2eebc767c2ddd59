"""Many seeds' linear layers as one."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tst_utils.system.machine import processor_name

ONEDNN_FROM_PRODUCTS = 4_000_000  # Below this many multiplications a seed, one batched call beats a call a seed.


@functools.cache
def onednn_is_faster() -> bool:
    """torch.bmm goes through MKL, which leaves AVX-512 unused on AMD's processors; oneDNN is twice as fast there."""
    capable = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return capable and "AMD" in processor_name()


def _products(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.mT + bias, for each seed."""
    wide = x.shape[1] * weight.shape[1:].numel() >= ONEDNN_FROM_PRODUCTS
    if x.is_cpu and wide and onednn_is_faster():
        biases = [None] * len(weight) if bias is None else bias
        seeds = zip(x, weight, biases, strict=True)
        return torch.stack([torch.ops.mkldnn._linear_pointwise(*operands, "none", [], "") for operands in seeds])
    return torch.bmm(x, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), x, weight.mT)


class _Linear(torch.autograd.Function):
    """Autograd's own backward pass gives the weight's gradient transposed, and copying it costs a fifth of a step."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return _products(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        x, weight = context.saved_tensors
        of_input = _products(gradient, weight.mT) if context.needs_input_grad[0] else None
        return of_input, _products(gradient.mT, x.mT), gradient.sum(1)


class StackedLinear(nn.Module):
    """One nn.Linear for each generator, with PyTorch's default initialisation. Weights are (seeds, out, in)."""

    def __init__(self, inputs: int, outputs: int, generators: Sequence[torch.Generator]) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)

        def draw(*shape: int) -> nn.Parameter:
            return nn.Parameter(
                torch.stack([torch.empty(shape).uniform_(-bound, bound, generator=g) for g in generators])
            )

        self.weight = draw(outputs, inputs)
        self.bias = draw(outputs)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # An exported graph must hold only ordinary operators.
            return torch.baddbmm(self.bias.unsqueeze(1), x, self.weight.mT)
        return _Linear.apply(x, self.weight, self.bias)
