"""What a calibrator is, how one is fitted, and the classifier that it makes."""

import dataclasses
import inspect
import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from tst_utils.console import Note, ignore
from tst_utils.data.feature_set import FeatureSet
from tst_utils.errors import TstError, some
from tst_utils.metrics.outcomes import Array, ModelOutputs, Outcomes, joined
from tst_utils.plugins import PROBE_IMAGES, blaming, code_digest, is_reference, takes
from tst_utils.registry import CALIBRATORS

if TYPE_CHECKING:
    from tst_utils.models.heads import HeadStack


NEEDS = ("logits", "features", "statistics", "reference", "training", "distorted", "head")
MADE_UP_IMAGES_A_CLASS = 20
WHY_LACKING = {
    "statistics": "`tst calibrate --shift-aware` serves the built-in one.",
    "training": "It reads a run's training images, so try it with evaluate.py, and serve it with `tst export RUN`.",
    "head": "`tst calibrate --latent-dims` tries heads and their ensembles.",
}


@dataclass(frozen=True)
class Inputs:
    """A batch of images. What the calibrator does not need is None."""

    logits: Array
    """(images, classes). From given predictions, these are log-probabilities."""
    features: Array
    """(images, D)"""
    statistics: Array = field(default=None, kw_only=True)
    """(images, 2 C): the means of C channels of early layers over the image, and then their mean squares."""


@dataclass(frozen=True)
class FitData(Inputs):
    """What a calibrator's `fit` is given: the inputs of labelled images, and whatever else it `needs`."""

    labels: np.ndarray
    note: Note
    """Takes a caveat for the report."""
    device: str = "cpu"
    """Where a network should train."""
    reference: np.ndarray | None = None
    """Features of other in-distribution images."""
    distorted: Sequence[Inputs] = ()
    """Views of the same images, each under random distortions."""
    head: "HeadStack | None" = None
    """A trained head, with all its seeds."""
    channels: tuple[int, ...] = ()
    """How many of the C channels each layer has, from the earliest on."""
    training: Iterable[Inputs] = ()
    """The images that the model was trained on, in batches, for one pass."""


class Calibrator(ABC):
    """A map to calibrated probabilities, which is fitted on labelled images.

    Subclass it as a dataclass whose fields are numbers or arrays, and write `fit` and `log_probabilities`. A built-in
    also gets an entry in `registry.CALIBRATORS`.
    """

    needs: ClassVar[Collection[str]] = ("logits",)
    """What it reads: some of logits, features, statistics, reference, training, distorted and head."""
    meaning: ClassVar[str] = ""
    """A few plain words that a report puts after its name."""

    @classmethod
    @abstractmethod
    def fit(cls, data: FitData) -> Self: ...

    @abstractmethod
    def log_probabilities(self, inputs: Inputs) -> Array:
        """An array of (images, classes). A constant for each image is free, so logits will do.

        An ONNX export calls this on tensors, with a state of tensors.
        """

    def state(self) -> dict[str, np.ndarray]:
        names = [field.name for field in dataclasses.fields(self)] if dataclasses.is_dataclass(self) else vars(self)
        return {name: np.asarray(getattr(self, name)) for name in names}

    def layout(self) -> dict[str, Any]:
        """Plain values that `from_state` needs beside the state."""
        return {}

    @classmethod
    def from_state(cls, state: dict[str, Array], layout: dict[str, Any]) -> Self:
        return cls(**state)

    def findings(self) -> dict[str, Any]:
        """Plain values to show in the report."""
        return {}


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
class BestLinear:
    """The best linear candidate, which is stored beside a served calibrator that is not linear."""

    method: str
    layer: LastLayer
    nll: float
    served_nll: float
    images: int
    """The number of test images behind both figures."""


@dataclass(frozen=True)
class KeptLogits:
    """The classifier of a network whose features were not found, and whose logits stand in for them."""

    outputs: Array

    def __call__(self, logits: Array) -> Array:
        return logits[:, self.outputs]


def classifier_of(backbone: Any, outputs: list[int] | None = None) -> LastLayer | KeptLogits:
    """A backbone's own classifier, for all of its outputs or for these."""
    outputs = outputs or list(range(backbone.classes))
    return LastLayer.of(backbone.classifier, outputs) if backbone.has_features else KeptLogits(np.array(outputs))


def weights_of(classifier: Classifier | None) -> np.ndarray | None:
    """The weights of (classes, D), where the classifier is a linear layer."""
    return classifier.weight if isinstance(classifier, LastLayer) else None


def given_logits(logits: np.ndarray) -> np.ndarray:
    """The classifier of another framework's predictions. It copies, since a user's calibrator may work in place."""
    return logits.copy()


def _read_only(values: Array) -> Array:
    """A view that cannot be changed, since other calibrators read the same features."""
    return np.broadcast_to(values, values.shape) if isinstance(values, np.ndarray) else values


def features_in(values: Array, channels: tuple[int, ...]) -> Array:
    """The features, without the statistics that follow them where a backbone has hooks with these `channels`."""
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
    """From an image's stored features to its calibrated logits. Reports, answers and exports all run this."""

    kind: str
    """The calibrator's name in the registry, or the reference to a user's."""
    calibrator: Calibrator
    base_logits: Classifier | None
    """None if the calibrator needs no logits."""
    code: Mapping[str, str] = field(default_factory=dict)
    """By reference, the digest of each piece of the user's code in it, as that was when it ran."""
    channels: tuple[int, ...] = ()
    """Of the backbone's hooks, whose statistics it takes after the features."""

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
        """A copy that is made from its state, on the CPU, with each array converted."""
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
    """A calibrator's entry in a stored record."""
    return {"kind": kind, **calibrator.layout()}


def references_in(described: Mapping[str, Any]) -> dict[str, str]:
    return {key: value for key, value in described.items() if isinstance(value, str) and is_reference(value)}


def code_digests_of(kind: str, calibrator: Calibrator) -> dict[str, str]:
    references = references_in(description(kind, calibrator)).values()
    return {reference: str(code_digest(reference)) for reference in references}


@dataclass(frozen=True)
class FitInputs:
    """All that a command can offer a fit. What costs a pass of the backbone is a function, called only if needed."""

    data: FeatureSet
    classes: int
    classifier: Classifier | None
    device: str = "cpu"
    reference: Callable[[], np.ndarray] | None = None
    distorted: Callable[[], list[np.ndarray]] | None = None
    head: "HeadStack | None" = None
    channels: tuple[int, ...] = ()
    """Of the backbone's hooks, if the data and its distorted views have their statistics."""
    out_of_fold: Classifier | None = None
    """Stands in for a classifier that has learnt from these very images. It takes all their rows at once."""
    training: Callable[[], FeatureSet] | None = None

    @property
    def offers(self) -> set[str]:
        further: dict[str, object] = {"reference": self.reference, "distorted": self.distorted, "head": self.head}
        further |= {"statistics": self.channels or None, "training": self.training}
        return inputs_offered(self.classifier) | {need for need, given in further.items() if given is not None}


def inputs_offered(classifier: Classifier | None) -> set[str]:
    """A model without a `classifier` for the classes gets a linear probe, and so has logits too."""
    return {"logits"} if classifier is given_logits or isinstance(classifier, KeptLogits) else {"features", "logits"}


@contextmanager
def _seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators for a while, so that a random fit is the same in each process and command."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    with ExitStack() as restore:
        restore.callback(random.setstate, python_state)
        restore.callback(np.random.set_state, numpy_state)
        if torch := sys.modules.get("torch"):
            restore.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(seed)
        yield


def calibrator_class(name: str) -> type[Calibrator]:
    found = CALIBRATORS.load(name)
    if not (isinstance(found, type) and issubclass(found, Calibrator)):
        raise TstError(f"The calibrator {name} must be a subclass of tst_utils.Calibrator.")
    if inspect.isabstract(found):
        raise TstError(f"The calibrator {name} lacks {some(sorted(found.__abstractmethods__))}.")
    if not (inspect.ismethod(found.fit) and takes(found.fit, "data")):
        raise TstError(f"The calibrator {name} must have fit(cls, data) as a @classmethod.")
    if not takes(found.log_probabilities, "self", "inputs"):
        raise TstError(f"The calibrator {name} must have log_probabilities(self, inputs).")
    if not set(found.needs) <= set(NEEDS):
        raise TstError(f"`needs` of the calibrator {name} must list some of {', '.join(NEEDS)}, not {found.needs!r}.")
    return found


def reads_layers(name: str) -> bool:
    return "statistics" in calibrator_class(name).needs


def check_offered(name: str, offers: set[str]) -> None:
    if lacking := [need for need in calibrator_class(name).needs if need not in offers]:
        message = f"The calibrator {name} needs `{lacking[0]}`, and here there is only: {some(sorted(offers))}."
        raise TstError(f"{message} {WHY_LACKING.get(lacking[0], '')}".rstrip())


def fit_calibrator(name: str, fit_inputs: FitInputs, note: Note) -> CalibratedClassifier:
    """Fit a built-in or a user's calibrator, and check what it gives. Every command fits through here."""
    check_offered(name, fit_inputs.offers)
    kind = calibrator_class(name)
    data = _fit_data(set(kind.needs), fit_inputs, note)
    with blaming(name), _seeded_globals(0):
        calibrator = kind.fit(data)
    if not isinstance(calibrator, kind):
        raise TstError(f"`fit` of the calibrator {name} must return cls(...), not {type(calibrator).__name__}.")
    base_logits = fit_inputs.classifier if "logits" in kind.needs else None
    fitted = CalibratedClassifier(name, calibrator, base_logits, code_digests_of(name, calibrator), fit_inputs.channels)
    probe = fitted(fit_inputs.data.values[:PROBE_IMAGES])
    if probe.shape[1] != fit_inputs.classes:
        raise TstError(
            f"The calibrator {name} must give one column a class, {fit_inputs.classes} here, not {probe.shape[1]}."
        )
    if probe.min() >= 0 and np.allclose(probe.sum(1), 1):
        raise TstError(f"The calibrator {name} gives probabilities. Return their logarithms.")
    return fitted


def _fit_data(needs: set[str], fit_inputs: FitInputs, note: Note) -> FitData:
    classifier, channels = fit_inputs.out_of_fold or fit_inputs.classifier, fit_inputs.channels
    clean = inputs_for(needs, fit_inputs.data.values, classifier, channels)
    views = fit_inputs.distorted() if fit_inputs.distorted and "distorted" in needs else []
    chunks = fit_inputs.training().chunks() if fit_inputs.training and "training" in needs else ()
    return FitData(
        clean.logits,
        clean.features,
        fit_inputs.data.labels.copy(),
        note,
        fit_inputs.device,
        reference=fit_inputs.reference() if fit_inputs.reference and "reference" in needs else None,
        distorted=[inputs_for(needs, view, classifier, channels) for view in views],
        head=fit_inputs.head if "head" in needs else None,
        channels=channels,
        statistics=clean.statistics,
        training=(inputs_for(needs, chunk.values, classifier, channels) for chunk in chunks),
    )


def try_calibrator(name: str, features: int, classes: int) -> None:
    """Fit a user's calibrator on made-up features, so that a mistake in it shows before a long training."""
    generator = np.random.default_rng(0)
    weight = generator.standard_normal((classes, features), np.float32) / np.float32(np.sqrt(features))
    labels = np.arange(MADE_UP_IMAGES_A_CLASS * classes) % classes
    values = generator.standard_normal((len(labels), features), np.float32) + 2 * weight[labels]
    classifier = LastLayer(weight, np.zeros(classes, np.float32))
    made_up = FeatureSet(values, labels)
    fit_inputs = FitInputs(
        made_up, classes, classifier, "cpu", lambda: values, lambda: [values], training=lambda: made_up
    )
    if {"head", "statistics"}.isdisjoint(calibrator_class(name).needs):
        fit_calibrator(name, fit_inputs, ignore)
