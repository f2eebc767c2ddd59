"""Last-layer Laplace (Kristiadi et al., 2020; Daxberger et al., 2021).

The last layer's weights get a Gaussian posterior around their trained values. Its precision is a Kronecker product
from the training images, plus the prior's. The prior's precision is the one with the lowest validation NLL.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tst_utils.calibrators.base import Calibrator, FitData, Inputs
from tst_utils.calibrators.scaling import nll_and_residual
from tst_utils.data.feature_set import chunk_rows
from tst_utils.metrics.outcomes import Array, softmax

# Laplace can only shrink the logits. At the last of these it changes nothing, which suits an underconfident model.
PRIOR_PRECISIONS = np.logspace(-4, 10, 113)


@dataclass(frozen=True)
class Laplace(Calibrator):
    """p = softmax(logits / sqrt(1 + pi / 8 * each logit's posterior variance)), the probit approximation."""

    needs = ("logits", "features", "training")
    meaning = "a Gaussian over the last layer's weights"

    basis: Array
    """The eigenvectors of the features' second moment, of (D, D)."""
    weight_variance: Array
    """Of each class's weights along each of those, of (D, classes)."""
    bias_variance: Array
    prior_precision: Array

    @classmethod
    def fit(cls, data: FitData) -> Self:
        curvature, nll = Curvature.of(data.training), np.zeros(len(PRIOR_PRECISIONS))
        squares = [(rows, (data.features[rows] @ curvature.basis) ** 2) for rows in chunk_rows(len(data.labels))]
        for position, prior_precision in enumerate(PRIOR_PRECISIONS):
            posterior = cls.of(curvature, prior_precision)
            for rows, along_basis in squares:
                logits = posterior._scaled(data.logits[rows], along_basis)
                nll[position] += nll_and_residual(logits, data.labels[rows])[0]
        return cls.of(curvature, PRIOR_PRECISIONS[nll.argmin()])

    @classmethod
    def of(cls, curvature: "Curvature", prior_precision: float) -> Self:
        to_classes = curvature.class_basis.T**2
        of_weights = 1 / (np.outer(curvature.of_features, curvature.of_logits) + prior_precision) @ to_classes
        of_biases = 1 / (curvature.of_logits + prior_precision) @ to_classes
        precision = np.array(prior_precision)
        return cls(curvature.basis, of_weights.astype(np.float32), of_biases.astype(np.float32), precision)

    def log_probabilities(self, inputs: Inputs) -> Array:
        return self._scaled(inputs.logits, (inputs.features @ self.basis) ** 2)

    def _scaled(self, logits: Array, squares_along_basis: Array) -> Array:
        return logits / (1 + math.pi / 8 * (squares_along_basis @ self.weight_variance + self.bias_variance)) ** 0.5

    def findings(self) -> dict[str, Any]:
        return {"prior_precision": float(self.prior_precision)}


@dataclass(frozen=True)
class Curvature:
    """The two Kronecker factors of the Hessian of the training set's NLL, each as eigenvalues and eigenvectors.

    One is the mean of f f' over the features f, and the other the sum of diag(p) - p p' over the probabilities p.
    """

    of_features: np.ndarray
    basis: np.ndarray
    of_logits: np.ndarray
    class_basis: np.ndarray

    @classmethod
    def of(cls, training: Iterable[Inputs]) -> Self:
        images, second_moment, hessian = 0, np.zeros(()), np.zeros(())
        for chunk in training:
            features, probs = chunk.features.astype(np.float64), softmax(chunk.logits.astype(np.float64))
            images += len(features)
            second_moment = second_moment + features.T @ features
            hessian = hessian + np.diag(probs.sum(0)) - probs.T @ probs
        of_features, basis = np.linalg.eigh(second_moment / images)
        of_logits, class_basis = np.linalg.eigh(hessian)
        return cls(of_features.clip(0), basis.astype(np.float32), of_logits.clip(0), class_basis)
