"""Temperature and vector scaling. Both are linear in the logits, so they fold into the classifier."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import brentq, minimize
from torch import Tensor, nn

LOWEST, HIGHEST = 1e-4, 1e4
# Vector scaling's Gaussian prior around the plain temperature: the spread of a class's log-scale and of its bias.
SCALE_SPREAD, BIAS_SPREAD = 0.2, 0.5


@dataclass(frozen=True)
class Temperature:
    value: float
    caveat: str | None = None
    """Set when the data has no optimum to find."""


def _blocks(logits: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """float64 a block at a time, so that many images with many classes fit in memory."""
    rows = max(1, 4_000_000 // logits.shape[1])
    for block, own in zip(logits.detach().split(rows), labels.split(rows), strict=True):
        yield block.double(), own.to(block.device)


def fit_temperature(logits: Tensor, labels: Tensor) -> Temperature:
    """The temperature with the lowest NLL. The NLL is convex in 1/T, so this is the root of its slope."""

    def slope(log_inverse: float) -> float:
        total = 0.0
        for block, own in _blocks(logits, labels):
            above_true = block - block.gather(1, own[:, None])
            total += float(((above_true * math.exp(log_inverse)).softmax(1) * above_true).sum())
        return total

    if slope(-math.log(LOWEST)) <= 0:
        return Temperature(
            1.0, "The model makes no mistake on the images for the fit, so no temperature is best: 1 stays."
        )
    if slope(-math.log(HIGHEST)) >= 0:
        return Temperature(
            HIGHEST, f"The model does no better than chance, so the temperature is its limit, {HIGHEST:g}."
        )
    return Temperature(math.exp(-brentq(slope, -math.log(HIGHEST), -math.log(LOWEST), xtol=1e-10)))


@torch.enable_grad()
def fit_truncated_temperature(logits: Tensor, labels: Tensor) -> Temperature:
    """The published fit: 50 L-BFGS steps of rate 0.01 from 1.5. It stops far short, and is for comparison only."""
    temperature = torch.tensor([1.5], device=logits.device, requires_grad=True)
    optimizer = torch.optim.LBFGS([temperature], lr=0.01, max_iter=50)

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy(logits.detach() / temperature, labels.to(logits.device))
        value.backward()
        return value

    optimizer.step(loss)
    if not (value := temperature.item()) > 0:
        return Temperature(1.5, "The published temperature fit left the positive numbers, so its start of 1.5 stays.")
    return Temperature(value)


def fit_vector_scaling(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """A scale and a bias for each class. The prior pulls them to the plain temperature when data is scarce."""
    inverse = 1 / fit_temperature(logits, labels).value

    def unpack(parameters: Tensor) -> tuple[Tensor, Tensor]:
        log_scale, bias = parameters.chunk(2)
        return inverse * (SCALE_SPREAD * log_scale).exp(), BIAS_SPREAD * bias

    @torch.enable_grad()
    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = torch.tensor(values, device=logits.device, requires_grad=True)
        total, gradient = float(values @ values / 2), values.copy()
        for block, own in _blocks(logits, labels):
            scale, bias = unpack(parameters)
            loss = F.cross_entropy(block * scale + bias, own, reduction="sum")
            total += loss.item()
            gradient += torch.autograd.grad(loss, parameters)[0].cpu().numpy()
        return total, gradient

    best = minimize(objective, np.zeros(2 * logits.shape[1]), jac=True, method="L-BFGS-B").x
    return unpack(torch.tensor(best, dtype=torch.float32, device=logits.device))


@torch.no_grad()
def rescaled(classifier: nn.Linear, scale: float | Tensor = 1.0, bias: float | Tensor = 0.0) -> nn.Linear:
    """A float32 copy of the classifier that gives `logits * scale + bias`."""
    weight = classifier.weight
    layer = nn.Linear(classifier.in_features, classifier.out_features, device=weight.device).requires_grad_(False)
    layer.weight.copy_((weight.T * scale).T)
    layer.bias.copy_((weight.new_zeros(len(weight)) if classifier.bias is None else classifier.bias) * scale + bias)
    return layer
