"""Calibrators that scale the logits: a temperature, a vector or a matrix."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from scipy.optimize import brentq, minimize

from tst_utils.calibrators.base import Calibrator, FitData, Inputs
from tst_utils.console import Note, ignore
from tst_utils.data.feature_set import in_chunks
from tst_utils.metrics.outcomes import Array, log_sum_exp, namespace, softmax

LOWEST, HIGHEST = 1e-4, 1e4  # Temperatures.
USUAL = 0.5, 4
BLOCK_VALUES = 100_000
SCALE_SPREAD, BIAS_SPREAD = 0.2, 0.5
MOST_CLASSES_FOR_A_MATRIX = 128  # The penalty holds a larger one at 0 anyway, off its diagonal.


@dataclass(frozen=True)
class Unchanged(Calibrator):
    """The model as it is: p = softmax(logits)."""

    @classmethod
    def fit(cls, data: FitData) -> Self:
        return cls()

    def log_probabilities(self, inputs: Inputs) -> Array:
        return inputs.logits


def float64_blocks(logits: np.ndarray, labels: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The logits and labels a block at a time, so that many images with many classes fit in memory."""
    rows = max(1, BLOCK_VALUES // logits.shape[1])
    for start in range(0, len(labels), rows):
        yield logits[start : start + rows].astype(np.float64), labels[start : start + rows]


def without_unseen(labels: np.ndarray, classes: int) -> np.ndarray:
    """A bias that takes the classes without examples out of a fit, which would learn never to name them."""
    return np.where(np.bincount(labels, minlength=classes), 0, -np.inf)


def nll_and_residual(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """The summed NLL, and its gradient by the logits."""
    at_truth = np.arange(len(labels)), labels
    shifted = logits - logits.max(1, keepdims=True)
    residual = np.exp(shifted)
    sums = residual.sum(1)
    residual /= sums[:, None]
    residual[at_truth] -= 1
    return float(np.log(sums).sum() - shifted[at_truth].sum()), residual


def best_temperature(logits: np.ndarray, labels: np.ndarray, note: Note = ignore) -> float:
    """The temperature with the lowest NLL. The NLL is convex in 1/T, so this is the root of its slope."""

    @functools.cache
    def slope(log_inverse: float) -> float:
        total = 0.0
        for block, truth in float64_blocks(logits, labels):
            above_true = block - np.take_along_axis(block, truth[:, None], 1)
            total += float((softmax(above_true * math.exp(log_inverse)) * above_true).sum())
        return total

    # Far from the root, exponentials underflow and are slow, so the usual range is tried first.
    for lowest, highest in (USUAL, (LOWEST, HIGHEST)):
        if slope(-math.log(highest)) < 0 < slope(-math.log(lowest)):
            return math.exp(-brentq(slope, -math.log(highest), -math.log(lowest), xtol=1e-10))
    if slope(-math.log(LOWEST)) <= 0:
        note("The model makes no mistake on the images for the fit, so no temperature is best: 1 stays.")
        return 1.0
    note(f"The model does no better than chance, so the temperature is its limit, {HIGHEST:g}.")
    return HIGHEST


@dataclass(frozen=True)
class Temperature(Calibrator):
    """Temperature scaling (Guo et al., 2017): p = softmax(logits / T), with the T that minimises the NLL."""

    meaning = "one number that scales all outputs"

    temperature: Array

    @classmethod
    def fit(cls, data: FitData) -> Self:
        return cls(np.array(best_temperature(data.logits, data.labels, data.note)))

    def log_probabilities(self, inputs: Inputs) -> Array:
        return inputs.logits / self.temperature

    def findings(self) -> dict[str, Any]:
        return {"temperature": float(self.temperature)}


@dataclass(frozen=True)
class VectorScaling(Calibrator):
    """Vector scaling (Guo et al., 2017), with a prior that pulls it to the plain temperature when data is scarce.

    p = softmax(scale * logits + bias), where scale = exp(0.2 u) / T and bias = 0.5 v, with a u and a v a class.
    T is the plain temperature. The fit minimises the summed NLL plus (|u|^2 + |v|^2) / 2. A class without examples
    keeps u = v = 0.
    """

    meaning = "a scale and a bias for each class"

    scale: Array
    bias: Array

    @classmethod
    def fit(cls, data: FitData) -> Self:
        temperature = best_temperature(data.logits, data.labels)
        start = np.zeros(2 * data.logits.shape[1])
        best = minimize(vector_objective, start, (temperature, data.logits, data.labels), jac=True, method="L-BFGS-B")
        return cls(*_scale_and_bias(best.x, temperature))

    def log_probabilities(self, inputs: Inputs) -> Array:
        return inputs.logits * self.scale + self.bias


def _scale_and_bias(parameters: np.ndarray, temperature: float) -> tuple[np.ndarray, np.ndarray]:
    u, v = np.split(parameters, 2)
    return np.exp(SCALE_SPREAD * u) / temperature, BIAS_SPREAD * v


def vector_objective(
    parameters: np.ndarray, temperature: float, logits: np.ndarray, labels: np.ndarray
) -> tuple[float, np.ndarray]:
    """The penalised NLL and its gradient."""
    scale, bias = _scale_and_bias(parameters, temperature)
    bias = bias + without_unseen(labels, len(bias))
    total, gradient = float(parameters @ parameters / 2), parameters.copy()
    for block, truth in float64_blocks(logits, labels):
        nll, residual = nll_and_residual(block * scale + bias, truth)
        total += nll
        gradient += np.concatenate([SCALE_SPREAD * scale * (residual * block).sum(0), BIAS_SPREAD * residual.sum(0)])
    return total, gradient


@dataclass(frozen=True)
class MatrixScaling(Calibrator):
    """Structured matrix scaling (Berta et al., 2025).

    p = softmax(x + x W + b), where x = log(softmax(logits / T) + floor), and T is the plain temperature.
    With n images and k classes, the floor is 1 / (n k). The fit minimises the summed NLL, plus k times the squares of
    b and of W's diagonal, plus k (k - 1) times the squares of the rest of W.

    A class without examples keeps its probability under T, and the map divides the rest.
    """

    meaning = "a linear map of the outputs"
    strength: ClassVar[float] = 1.0
    """The factor of the penalty."""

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
        problem = MatrixFit(smoothed, data.labels, cls.strength)
        unseen = problem.unseen if problem.unseen.any() else np.zeros(0)
        return cls(np.array(temperature), np.array(floor), *problem.weight_and_bias(problem.solve()), unseen)

    def log_probabilities(self, inputs: Inputs) -> Array:
        smoothed = _smoothed(inputs.logits, self.temperature, self.floor)
        mapped = linear_map(smoothed, self.weight, self.bias)
        if not len(self.unseen):
            return mapped
        excess = log_sum_exp(mapped + self.unseen) - log_sum_exp(smoothed + self.unseen)
        return namespace(mapped).where(self.unseen < 0, smoothed, mapped - excess[:, None])


class LooseMatrixScaling(MatrixScaling):
    """Matrix scaling with a tenth of the penalty, for a model that confuses certain classes systematically."""

    strength = 0.1


def _smoothed(logits: Array, temperature: Array, floor: Array) -> Array:
    return namespace(logits).log(softmax(logits / temperature) + floor)


def linear_map(values: Array, weight: Array, bias: Array) -> Array:
    """x + x W + b, where `weight` is W or its diagonal."""
    return values + (values @ weight if weight.ndim == 2 else values * weight) + bias


class MatrixFit:
    """The fit of a matrix scaling. Its parameters are one vector: the entries of W, and then b."""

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
        """The penalised NLL and its gradient."""
        weight, bias = self.weight_and_bias(parameters)
        bias = bias + self.unseen
        total, gradient = float(self.penalty @ parameters**2), 2 * self.penalty * parameters
        for block, truth in float64_blocks(self.smoothed, self.labels):
            nll, residual = nll_and_residual(linear_map(block, weight, bias), truth)
            total += nll
            gradient += self._by_parameter(block, residual)
        return total, gradient

    def _by_parameter(self, inputs: np.ndarray, by_output: np.ndarray) -> np.ndarray:
        of_weight = inputs.T @ by_output if self.is_full else (inputs * by_output).sum(0)
        return np.concatenate([of_weight.ravel(), by_output.sum(0)])

    def solve(self) -> np.ndarray:
        """The best parameters. L-BFGS takes far fewer steps in units in which each one's first curvature is 1."""
        curvature = 2 * self.penalty
        for block, _ in float64_blocks(self.smoothed, self.labels):
            probabilities = softmax(block)
            curvature += self._by_parameter(block**2, probabilities * (1 - probabilities))
        unit = curvature**-0.5

        def in_units(steps: np.ndarray) -> tuple[float, np.ndarray]:
            total, gradient = self.objective(steps * unit)
            return total, gradient * unit

        return unit * minimize(in_units, np.zeros(len(unit)), jac=True, method="L-BFGS-B", tol=1e-8).x
