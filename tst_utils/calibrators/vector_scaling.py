"""Vector scaling (Guo et al., 2017), with a prior that pulls it to the plain temperature when data is scarce."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize

from tst_utils.calibrators.interface import Calibrator, FitData, Inputs
from tst_utils.calibrators.temperature import best_temperature, float64_blocks, nll_and_residual, without_unseen
from tst_utils.metrics.array_ops import Array

SCALE_SPREAD, BIAS_SPREAD = 0.2, 0.5


@dataclass(frozen=True)
class VectorScaling(Calibrator):
    """p = softmax(scale * logits + bias), where scale = exp(0.2 u) / T and bias = 0.5 v, with a u and a v a class.

    T is the plain temperature. The fit minimises the summed NLL plus (|u|^2 + |v|^2) / 2. A class without examples
    keeps u = v = 0.
    """

    scale: Array
    bias: Array

    @classmethod
    def fit(cls, data: FitData) -> Self:
        temperature = best_temperature(data.logits, data.labels)
        start = np.zeros(2 * data.logits.shape[1])
        best = minimize(objective, start, (temperature, data.logits, data.labels), jac=True, method="L-BFGS-B")
        return cls(*_scale_and_bias(best.x, temperature))

    def log_probabilities(self, inputs: Inputs) -> Array:
        return inputs.logits * self.scale + self.bias


def _scale_and_bias(parameters: np.ndarray, temperature: float) -> tuple[np.ndarray, np.ndarray]:
    u, v = np.split(parameters, 2)
    return np.exp(SCALE_SPREAD * u) / temperature, BIAS_SPREAD * v


def objective(
    parameters: np.ndarray, temperature: float, logits: np.ndarray, labels: np.ndarray
) -> tuple[float, np.ndarray]:
    """Its value and its gradient."""
    scale, bias = _scale_and_bias(parameters, temperature)
    bias = bias + without_unseen(labels, len(bias))
    total, gradient = float(parameters @ parameters / 2), parameters.copy()
    for block, truth in float64_blocks(logits, labels):
        nll, residual = nll_and_residual(block * scale + bias, truth)
        total += nll
        gradient += np.concatenate([SCALE_SPREAD * scale * (residual * block).sum(0), BIAS_SPREAD * residual.sum(0)])
    return total, gradient
