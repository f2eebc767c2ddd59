"""From what is stored of an image to its calibrated logits. Reports, answers and exports all run this."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from tst_utils.calibrators.interface import Calibrator, Inputs
from tst_utils.data.feature_set import FeatureSet
from tst_utils.errors import TstError
from tst_utils.metrics.array_ops import Array
from tst_utils.metrics.outcomes import ModelOutputs, Outcomes, joined
from tst_utils.system.user_code import blaming, code_digest, is_reference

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


@dataclass(frozen=True)
class KeptLogits:
    """The classifier of a network whose features were not found, and whose logits stand in for them."""

    outputs: Array

    def __call__(self, logits: Array) -> Array:
        return logits[:, self.outputs]


def classifier_of(backbone: Any, outputs: list[int] | None = None) -> LastLayer | KeptLogits:
    """For all of its outputs, or for these."""
    outputs = outputs or list(range(backbone.classes))
    return LastLayer.of(backbone.classifier, outputs) if backbone.has_features else KeptLogits(np.array(outputs))


def given_logits(logits: np.ndarray) -> np.ndarray:
    """The classifier of another framework's predictions. It copies, since a user's calibrator may work in place."""
    return logits.copy()


def _read_only(values: Array) -> Array:
    """Other calibrators read the same features."""
    return np.broadcast_to(values, values.shape) if isinstance(values, np.ndarray) else values


def features_in(values: Array, channels: tuple[int, ...]) -> Array:
    """Without the statistics that follow them, where a backbone has taps with these `channels`."""
    return values[:, : -2 * sum(channels)] if channels else values


def without_statistics(images: FeatureSet, channels: tuple[int, ...]) -> FeatureSet:
    return replace(images, values=features_in(images.values, channels))


def inputs_for(
    needs: Collection[str], values: Array, base_logits: Classifier | None, channels: tuple[int, ...]
) -> Inputs:
    features = features_in(values, channels)
    return Inputs(
        logits=base_logits(features) if base_logits and "logits" in needs else None,
        features=_read_only(features) if "features" in needs else None,
        statistics=_read_only(values[:, features.shape[1] :]) if "statistics" in needs else None,
    )


def check_finite(logits: np.ndarray, source: str) -> None:
    if not np.isfinite(logits).all():
        raise TstError(f"The logits of {source} are not finite. Weights are damaged, or a fit or training diverged.")


def outcomes_of(model: Classifier, data: FeatureSet) -> Outcomes:
    parts = [ModelOutputs(model(chunk.values)).outcomes(chunk.labels) for chunk in data.chunks()]
    return joined(parts, -1)


@dataclass(frozen=True)
class CalibratedClassifier:
    kind: str
    """The calibrator's name in the registry, or the reference to a user's."""
    calibrator: Calibrator
    base_logits: Classifier | None
    """None if the calibrator needs no logits."""
    code: Mapping[str, str] = field(default_factory=dict)
    """By reference, the digest of each piece of the user's code in it, as that was when it ran."""
    channels: tuple[int, ...] = ()
    """Of the backbone's taps, whose statistics it takes after the features."""

    def __call__(self, values: Array) -> Array:
        inputs = inputs_for(self.calibrator.needs, values, self.base_logits, self.channels)
        with blaming(self.kind):
            logits = self.calibrator.log_probabilities(inputs)
        if not isinstance(values, np.ndarray):
            return logits
        if not isinstance(logits, np.ndarray) or logits.ndim != 2 or len(logits) != len(values):
            found = logits.shape if isinstance(logits, np.ndarray) else type(logits).__name__
            raise TstError(f"The calibrator {self.kind} must give a NumPy array of (images, classes), not {found}.")
        check_finite(logits, f"the calibrator {self.kind}")
        return logits

    def findings(self) -> dict[str, Any]:
        with blaming(self.kind):
            return {name: np.asarray(value).tolist() for name, value in self.calibrator.findings().items()}

    def state(self) -> dict[str, np.ndarray]:
        with blaming(self.kind):
            state = self.calibrator.state()
            if others := [name for name, values in state.items() if values.dtype.kind not in "biuf"]:
                raise TstError(
                    f"The calibrator {self.kind} cannot be stored: `{others[0]}` is no number or array. "
                    "Keep its fitted values as arrays."
                )
        return {name: values.copy() for name, values in state.items()}

    def rebuilt(self, convert: Callable[[np.ndarray], Array] = np.asarray) -> "CalibratedClassifier":
        """Anew from its state, on the CPU, with each array converted."""
        state = {name: convert(values) for name, values in self.state().items()}
        with blaming(self.kind):
            calibrator = type(self.calibrator).from_state(state, self.calibrator.layout())
        classifier = self.base_logits
        if isinstance(classifier, LastLayer | KeptLogits):
            classifier = replace(classifier, **{name: convert(values) for name, values in vars(classifier).items()})
        return replace(self, calibrator=calibrator, base_logits=classifier)

    def check_storable(self, probe: np.ndarray) -> None:
        if not np.allclose(self.rebuilt()(probe), self(probe), rtol=1e-3, atol=1e-3):
            raise TstError(
                f"The calibrator {self.kind} cannot be stored: it answers otherwise once its fields are arrays. "
                "Keep all that it learns in fields that are numbers or NumPy arrays."
            )


def description(kind: str, calibrator: Calibrator) -> dict[str, Any]:
    """What a record says of it."""
    return {"kind": kind, **calibrator.layout()}


def references_in(described: Mapping[str, Any]) -> dict[str, str]:
    return {key: value for key, value in described.items() if isinstance(value, str) and is_reference(value)}


def code_digests_of(kind: str, calibrator: Calibrator) -> dict[str, str]:
    references = references_in(description(kind, calibrator)).values()
    return {reference: str(code_digest(reference)) for reference in references}
