"""Structured matrix scaling (Berta et al., 2025)."""

from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np
from scipy.optimize import minimize

from tst_utils.calibrators.interface import Calibrator, FitData, Inputs
from tst_utils.calibrators.temperature import best_temperature, float64_blocks, nll_and_residual, without_unseen
from tst_utils.data.feature_set import in_chunks
from tst_utils.metrics.array_ops import Array, log_sum_exp, namespace, softmax

MOST_CLASSES_FOR_A_MATRIX = 128  # The penalty holds a larger one at 0 anyway, off its diagonal.


@dataclass(frozen=True)
class MatrixScaling(Calibrator):
    """p = softmax(x + x W + b), where x = log(softmax(logits / T) + floor), and T is the plain temperature.

    With n images and k classes, the floor is 1 / (n k). The fit minimises the summed NLL, plus k times the squares of
    b and of W's diagonal, plus k (k - 1) times the squares of the rest of W.

    A class without examples keeps its probability under T, and the map divides the rest.
    """

    strength: ClassVar[float] = 1.0
    """Of the penalty."""

    temperature: Array
    floor: Array
    weight: Array
    """W, or with many classes its diagonal."""
    bias: Array
    unseen: Array = field(default_factory=lambda: np.zeros(0))
    """A bias that bars the classes without examples. Empty where there are none."""

    @classmethod
    def fit(cls, data: FitData) -> Self:
        temperature, floor = best_temperature(data.logits, data.labels), 1 / data.logits.size
        smoothed = in_chunks(lambda logits: _smoothed(logits, temperature, floor), data.logits)
        problem = Problem(smoothed, data.labels, cls.strength)
        unseen = problem.unseen if problem.unseen.any() else np.zeros(0)
        return cls(np.array(temperature), np.array(floor), *problem.weight_and_bias(problem.solve()), unseen)

    def log_probabilities(self, inputs: Inputs) -> Array:
        smoothed = _smoothed(inputs.logits, self.temperature, self.floor)
        mapped = _mapped(smoothed, self.weight, self.bias)
        if not len(self.unseen):
            return mapped
        excess = log_sum_exp(mapped + self.unseen) - log_sum_exp(smoothed + self.unseen)
        return namespace(mapped).where(self.unseen < 0, smoothed, mapped - excess[:, None])


class LooseMatrixScaling(MatrixScaling):
    """With a tenth of the penalty, for a model that confuses certain classes systematically."""

    strength = 0.1


def _smoothed(logits: Array, temperature: Array, floor: Array) -> Array:
    return namespace(logits).log(softmax(logits / temperature) + floor)


def _mapped(smoothed: Array, weight: Array, bias: Array) -> Array:
    return smoothed + (smoothed @ weight if weight.ndim == 2 else smoothed * weight) + bias


class Problem:
    """Its parameters are one vector: the entries of W, and then b."""

    def __init__(self, smoothed: np.ndarray, labels: np.ndarray, strength: float) -> None:
        self.smoothed, self.labels = smoothed, labels
        self.classes = classes = smoothed.shape[1]
        self.unseen = without_unseen(labels, classes)
        self.is_full = classes <= MOST_CLASSES_FOR_A_MATRIX
        of_weight = np.where(np.eye(classes), 1, classes - 1).ravel() if self.is_full else np.ones(classes)
        self.penalty = strength * classes * np.concatenate([of_weight, np.ones(classes)])

    def weight_and_bias(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weight, bias = np.split(parameters, [-self.classes])
        return (weight.reshape(self.classes, -1) if self.is_full else weight), bias

    def objective(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Its value and its gradient."""
        weight, bias = self.weight_and_bias(parameters)
        bias = bias + self.unseen
        total, gradient = float(self.penalty @ parameters**2), 2 * self.penalty * parameters
        for block, truth in float64_blocks(self.smoothed, self.labels):
            nll, residual = nll_and_residual(_mapped(block, weight, bias), truth)
            total += nll
            gradient += self._by_parameter(block, residual)
        return total, gradient

    def _by_parameter(self, inputs: np.ndarray, by_output: np.ndarray) -> np.ndarray:
        of_weight = inputs.T @ by_output if self.is_full else (inputs * by_output).sum(0)
        return np.concatenate([of_weight.ravel(), by_output.sum(0)])

    def solve(self) -> np.ndarray:
        """L-BFGS takes far fewer steps in units in which each parameter's curvature is 1 at the start."""
        curvature = 2 * self.penalty
        for block, _ in float64_blocks(self.smoothed, self.labels):
            probabilities = softmax(block)
            curvature += self._by_parameter(block**2, probabilities * (1 - probabilities))
        unit = curvature**-0.5

        def in_units(steps: np.ndarray) -> tuple[float, np.ndarray]:
            total, gradient = self.objective(steps * unit)
            return total, gradient * unit

        return unit * minimize(in_units, np.zeros(len(unit)), jac=True, method="L-BFGS-B", tol=1e-8).x
