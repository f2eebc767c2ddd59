"""The one way to fit a calibrator, for evaluate.py, `calibrate`, `fit` and `export` alike."""

import inspect
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tst_utils.calibrators.classifier import (
    CalibratedClassifier,
    Classifier,
    KeptLogits,
    LastLayer,
    code_digests_of,
    given_logits,
    inputs_for,
)
from tst_utils.calibrators.interface import NEEDS, Calibrator, FitData
from tst_utils.data.feature_set import FeatureSet
from tst_utils.errors import TstError, some
from tst_utils.registry import CALIBRATORS
from tst_utils.system.console import Note, ignore
from tst_utils.system.user_code import PROBE_IMAGES, blaming, takes

if TYPE_CHECKING:
    from tst_utils.models.heads.stack import HeadStack

MADE_UP_IMAGES_A_CLASS = 20


@dataclass(frozen=True)
class Material:
    """All that a job can offer. What costs a pass of the backbone is a function, called only if it is needed."""

    data: FeatureSet
    classes: int
    classifier: Classifier | None
    device: str = "cpu"
    reference: Callable[[], np.ndarray] | None = None
    distorted: Callable[[], list[np.ndarray]] | None = None
    head: "HeadStack | None" = None
    channels: tuple[int, ...] = ()
    """Of the backbone's taps, if the data and its distorted views have their statistics."""
    out_of_fold: Classifier | None = None
    """Stands in for a classifier that has learnt from these very images. It takes all their rows at once."""

    @property
    def offers(self) -> set[str]:
        further: dict[str, object] = {"reference": self.reference, "distorted": self.distorted, "head": self.head}
        further["statistics"] = self.channels or None
        return inputs_offered(self.classifier) | {need for need, given in further.items() if given is not None}


def inputs_offered(classifier: Classifier | None) -> set[str]:
    if classifier is given_logits or isinstance(classifier, KeptLogits):
        return {"logits"}
    return {"features", "logits"} if classifier else {"features"}


@contextmanager
def _seeded_globals(seed: int) -> Iterator[None]:
    """So that a fit which draws random numbers is the same in each process and command. They are put back after."""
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
        raise TstError(f"The calibrator {name} needs `{lacking[0]}`, and here there is only: {some(sorted(offers))}.")


def fit_calibrator(name: str, material: Material, note: Note) -> CalibratedClassifier:
    check_offered(name, material.offers)
    kind = calibrator_class(name)
    data = _fit_data(set(kind.needs), material, note)
    with blaming(name), _seeded_globals(0):
        calibrator = kind.fit(data)
    if not isinstance(calibrator, kind):
        raise TstError(f"`fit` of the calibrator {name} must return cls(...), not {type(calibrator).__name__}.")
    base_logits = material.classifier if "logits" in kind.needs else None
    fitted = CalibratedClassifier(name, calibrator, base_logits, code_digests_of(name, calibrator), material.channels)
    probe = fitted(material.data.values[:PROBE_IMAGES])
    if probe.shape[1] != material.classes:
        raise TstError(
            f"The calibrator {name} must give one column a class, {material.classes} here, not {probe.shape[1]}."
        )
    if CALIBRATORS.reference(name) and probe.min() >= 0 and np.allclose(probe.sum(1), 1):
        raise TstError(f"The calibrator {name} gives probabilities. Return their logarithms.")
    return fitted


def _fit_data(needs: set[str], material: Material, note: Note) -> FitData:
    classifier, channels = material.out_of_fold or material.classifier, material.channels
    clean = inputs_for(needs, material.data.values, classifier, channels)
    views = material.distorted() if material.distorted and "distorted" in needs else []
    return FitData(
        clean.logits,
        clean.features,
        material.data.labels.copy(),
        note,
        material.device,
        reference=material.reference() if material.reference and "reference" in needs else None,
        distorted=[inputs_for(needs, view, classifier, channels) for view in views],
        head=material.head if "head" in needs else None,
        channels=channels,
        statistics=clean.statistics,
    )


def try_calibrator(name: str, features: int, classes: int) -> None:
    """Fit a user's calibrator on made-up features, so that a mistake in it shows before a long training."""
    generator = np.random.default_rng(0)
    weight = generator.standard_normal((classes, features), np.float32) / np.float32(np.sqrt(features))
    labels = np.arange(MADE_UP_IMAGES_A_CLASS * classes) % classes
    values = generator.standard_normal((len(labels), features), np.float32) + 2 * weight[labels]
    classifier = LastLayer(weight, np.zeros(classes, np.float32))
    material = Material(FeatureSet(values, labels), classes, classifier, "cpu", lambda: values, lambda: [values])
    if {"head", "statistics"}.isdisjoint(calibrator_class(name).needs):
        fit_calibrator(name, material, ignore)
