"""A temperature that reads the early layers, and rises for an image whose statistics there are unusual."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np

from tst_utils.calibrators.interface import Calibrator, FitData, Inputs
from tst_utils.calibrators.layer_distances import LayerDistances
from tst_utils.calibrators.softening import CAPACITIES, Examples, Objective, Softening
from tst_utils.data.distortions import kinds_in_view
from tst_utils.errors import unknown_name
from tst_utils.metrics.array_ops import Array, largest, namespace
from tst_utils.metrics.paired import Gain
from tst_utils.storage.formats import checked_field

ALARM_FROM, ALARM_TO = 1.0, 4.0  # In standard deviations of the clean images' distances.
FEWEST_IMAGES = 50


def _logit_signals(logits: Array) -> Array:
    xp = namespace(logits)
    centred = logits - logits.mean(axis=1, keepdims=True)
    return xp.concatenate([largest(centred, 2), xp.log((centred * centred).mean(axis=1, keepdims=True) + 1e-6)], axis=1)


@dataclass(frozen=True)
class Scales:
    """Bring the signals to fixed ranges, so that an image far from all others cannot take T to an extreme."""

    alarm_start: Array
    alarm_span: Array
    logit_mean: Array
    logit_spread: Array

    @classmethod
    def of(cls, distances: np.ndarray, logits: np.ndarray) -> Self:
        spread, signals = distances.std(0) + 1e-6, _logit_signals(logits)
        start, span = distances.mean(0) + ALARM_FROM * spread, (ALARM_TO - ALARM_FROM) * spread
        return cls(start, span, signals.mean(0), signals.std(0) + 1e-6)

    def alarms(self, distances: Array) -> Array:
        """0 for most clean images, and 1 for very unusual ones."""
        return ((distances - self.alarm_start) / self.alarm_span).clip(0, 1)

    def logit_signals(self, logits: Array) -> Array:
        return ((_logit_signals(logits) - self.logit_mean) / self.logit_spread).clip(-3, 3)


class Evidence(NamedTuple):
    """Against the plain temperature, in cross-validated NLL."""

    clean_cost: float
    clean_noise: float
    distorted_gain: float


@dataclass(frozen=True)
class ShiftTemperature(Calibrator):
    """p = softmax(logits / T), with a T for each image, so the predicted class never changes.

    T rises with an alarm for each depth of `LayerDistances`. In the richest form, the two top logits and the logits'
    spread scale that rise. The fit sees clean images and distorted views of them.
    """

    needs = ("logits", "statistics", "distorted")

    distances: LayerDistances
    scales: Scales
    softening: Softening
    capacity: str
    evidence: Evidence | None = None
    """None if there were too few images to cross-validate, and once it is stored."""

    @classmethod
    def fit(cls, data: FitData) -> Self:
        views, images = [data, *data.distorted], len(data.labels)
        kinds = [kinds_in_view(view, images) for view in range(len(data.distorted))]
        # An image's fold is its first view's kind, so that a fold holds out images and a kind at once.
        folds = np.tile(kinds[0], len(views))
        statistics, logits = (np.concatenate([vars(view)[name] for view in views]) for name in ("statistics", "logits"))
        is_clean = np.arange(len(logits)) < images
        distances = _distances_out_of_fold(statistics, is_clean, folds, data.channels)
        scales = Scales.of(distances[is_clean], data.logits)
        labels = np.tile(data.labels, len(views))
        examples = Examples(logits, labels, scales.alarms(distances), scales.logit_signals(logits), is_clean)
        capacity, evidence = "plain", None
        if images >= FEWEST_IMAGES:
            capacity, evidence = _choose_capacity(examples, folds, np.concatenate([kinds[0], *kinds]))
        if capacity == "plain":
            reason = "the early layers did not help on unseen distortions" if evidence else f"it needs {FEWEST_IMAGES}"
            data.note(f"The shift-aware temperature is a plain one: it was fitted on {images:,} images, and {reason}.")
        softening = Objective(examples).best(capacity)
        return cls(LayerDistances.of(data.statistics, data.channels), scales, softening, capacity, evidence)

    def log_probabilities(self, inputs: Inputs) -> Array:
        alarms = self.scales.alarms(self.distances(inputs.statistics))
        signals = self.scales.logit_signals(inputs.logits) if self.capacity == "logit-aware" else None
        return inputs.logits / namespace(alarms).exp(self.softening(alarms, signals))[:, None]

    def state(self) -> dict[str, np.ndarray]:
        return {
            name: values
            for part in (self.distances, self.scales, self.softening)
            for name, values in vars(part).items()
        }

    def layout(self) -> dict[str, Any]:
        return {"capacity": self.capacity}

    @classmethod
    def from_state(cls, state: dict[str, Array], layout: dict[str, Any]) -> Self:
        if (capacity := checked_field(layout, "capacity", str)) not in CAPACITIES:
            raise unknown_name("capacity", capacity, CAPACITIES)
        return cls(_part(LayerDistances, state), _part(Scales, state), _part(Softening, state), capacity)

    def findings(self) -> dict[str, Any]:
        return self.layout() | (self.evidence._asdict() if self.evidence else {})


def knows_shift(calibrator: Calibrator) -> bool:
    return isinstance(calibrator, ShiftTemperature) and calibrator.capacity != "plain"


def _part(kind: Any, state: dict[str, Array]) -> Any:
    return kind(*(state[field.name] for field in fields(kind)))


def _distances_out_of_fold(
    statistics: np.ndarray, is_clean: np.ndarray, folds: np.ndarray, channels: tuple[int, ...]
) -> np.ndarray:
    """An image lies closer to a reference that holds it than a new image would."""
    distances = np.empty((len(statistics), len(channels)), np.float32)
    for fold in np.unique(folds):
        reference = statistics[is_clean & (folds != fold)]
        of_others = LayerDistances.of(reference if len(reference) else statistics[is_clean], channels)
        distances[folds == fold] = of_others(statistics[folds == fold])
    return distances


def _choose_capacity(examples: Examples, folds: np.ndarray, kinds: np.ndarray) -> tuple[str, Evidence]:
    """Each is judged on images, and on a kind of distortion, that its fit did not see."""
    nll = {capacity: np.zeros(len(folds)) for capacity in CAPACITIES}
    is_judged = folds == kinds
    for fold in np.unique(folds):
        objective, rows = Objective(examples.subset((folds != fold) & (kinds != fold))), is_judged & (folds == fold)
        for capacity in CAPACITIES:
            nll[capacity][rows] = examples.subset(rows).under(objective.best(capacity))[0]
    # By fold, since noise here is how much the kinds of distortion disagree, and more images do not lessen that.
    shares, judged_folds = examples.subset(is_judged).shares, np.unique(folds[is_judged], return_inverse=True)[1]
    plain, linear, rich = (np.bincount(judged_folds, nll[capacity][is_judged] * shares) for capacity in CAPACITIES)
    capacity = "log-linear" if linear.sum() < plain.sum() else "plain"
    if Gain.of(rich, over=linear if capacity == "log-linear" else plain).is_beyond_noise:
        capacity = "logit-aware"
    clean, distorted = (
        Gain.of(nll[capacity][rows], over=nll["plain"][rows])
        for rows in (examples.is_clean, is_judged & ~examples.is_clean)
    )
    return capacity, Evidence(-clean.value, clean.noise, distorted.value)
