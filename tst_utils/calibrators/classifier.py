"""From what is stored of an image to its calibrated logits. Reports, answers and exports all run this."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tst_utils.calibrators.interface import Calibrator, Inputs
from tst_utils.data.feature_set import FeatureSet
from tst_utils.errors import TstError
from tst_utils.metrics.array_ops import Array
from tst_utils.metrics.outcomes import Outcomes, Predictions
from tst_utils.system.user_code import blaming

Classifier = Callable[[Array], Array]
"""From a `FeatureSet`'s values to the model's own logits."""


@dataclass(frozen=True)
class LastLayer:
    """logits = W features + b"""

    weight: Array
    bias: Array

    @classmethod
    def of(cls, linear: Any, outputs: list[int] | slice = slice(None)) -> Self:
        """A copy of an nn.Linear, or of some of its outputs."""
        weight = linear.weight.detach().float().cpu().numpy()
        bias = np.zeros(len(weight), np.float32) if linear.bias is None else linear.bias.detach().float().cpu().numpy()
        return cls(weight[outputs].copy(), bias[outputs].copy())

    def __call__(self, features: Array) -> Array:
        return features @ self.weight.T + self.bias


def given_logits(logits: np.ndarray) -> np.ndarray:
    """The classifier of another framework's predictions. It copies, since a user's calibrator may work in place."""
    return logits.copy()


def inputs_for(needs: Collection[str], values: Array, classifier: Classifier | None) -> Inputs:
    return Inputs(
        logits=classifier(values) if classifier and "logits" in needs else None,
        features=values if "features" in needs else None,
    )


def outcomes_of(model: Classifier, data: FeatureSet) -> Outcomes:
    parts = [Predictions(model(chunk.values)).outcomes(chunk.labels) for chunk in data.chunks()]
    return Outcomes.join(parts, -1)


@dataclass(frozen=True)
class CalibratedClassifier:
    kind: str
    """The calibrator's name in the registry, or the reference to a user's."""
    calibrator: Calibrator
    classifier: Classifier | None
    """None if the calibrator needs no logits."""

    def __call__(self, values: Array) -> Array:
        inputs = inputs_for(self.calibrator.needs, values, self.classifier)
        with blaming(self.kind):
            logits = self.calibrator.log_probabilities(inputs)
        if not isinstance(values, np.ndarray):
            return logits
        if not isinstance(logits, np.ndarray) or logits.ndim != 2 or len(logits) != len(values):
            found = logits.shape if isinstance(logits, np.ndarray) else type(logits).__name__
            raise TstError(f"The calibrator {self.kind} must give a NumPy array of (images, classes), not {found}.")
        if not np.isfinite(logits).all():
            raise TstError(f"The calibrator {self.kind} gave logits that are not finite, or was given such.")
        return logits

    def state(self) -> dict[str, np.ndarray]:
        with blaming(self.kind):
            state = self.calibrator.state()
            if others := [name for name, values in state.items() if values.dtype.kind not in "biuf"]:
                raise TstError(f"The calibrator {self.kind} cannot be stored: `{others[0]}` is no array of numbers.")
        return {name: values.copy() for name, values in state.items()}

    def rebuilt(self, convert: Callable[[np.ndarray], Array] = np.asarray) -> "CalibratedClassifier":
        """Anew from its state, on the CPU, with each array converted."""
        state = {name: convert(values) for name, values in self.state().items()}
        with blaming(self.kind):
            calibrator = type(self.calibrator).from_state(state, self.calibrator.layout())
        classifier = self.classifier
        if isinstance(classifier, LastLayer):
            classifier = LastLayer(convert(classifier.weight), convert(classifier.bias))
        return CalibratedClassifier(self.kind, calibrator, classifier)
