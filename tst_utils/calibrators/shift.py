"""A temperature that reads the early layers, and rises for an image whose statistics there are unusual.

`ShiftTemperature` chains three parts: statistics -> `LayerDistances` -> `Scales`, which give a shift score from 0 to 1
for each depth -> `Softening`, which gives log T.
"""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.optimize import minimize

from tst_utils.calibrators.base import Calibrator, FitData, Inputs
from tst_utils.calibrators.scaling import best_temperature, float64_blocks
from tst_utils.data.corruptions import kinds_in_view
from tst_utils.decisions.unusual import LayerDistances, distances_out_of_fold
from tst_utils.errors import unknown_name
from tst_utils.metrics.intervals import Gain
from tst_utils.metrics.outcomes import Array, largest, namespace
from tst_utils.storage.formats import checked_field

CAPACITIES = ("plain", "log-linear", "logit-aware")
CLEAN_SHARE = 0.5  # Of the loss. The distorted views have the rest.
ANCHOR, ANCHOR_BINS = 0.6, 10
RIDGE = 0.3
SCORE_FROM, SCORE_TO = 1.0, 4.0  # In standard deviations of the clean images' distances.
FEWEST_IMAGES = 50


@dataclass(frozen=True)
class Softening:
    """How far to soften an image's logits.

    log T = log_temperature + (shift_scores . by_depth) * exp(logit_signals . by_logit)
    """

    log_temperature: Array
    by_depth: Array
    """None is negative, so a shift score never makes the model surer."""
    by_logit: Array

    def __call__(self, shift_scores: Array, logit_signals: Array | None) -> Array:
        rise = shift_scores @ self.by_depth
        if logit_signals is not None:
            rise = rise * namespace(shift_scores).exp(logit_signals @ self.by_logit)
        return self.log_temperature + rise


@dataclass(frozen=True)
class Examples:
    """Clean images and distorted views of them, a row each."""

    logits: np.ndarray
    labels: np.ndarray
    shift_scores: np.ndarray
    logit_signals: np.ndarray
    is_clean: np.ndarray

    def subset(self, rows: np.ndarray) -> Self:
        return type(self)(*(values[rows] for values in vars(self).values()))

    @property
    def shares(self) -> np.ndarray:
        """Each row's part in the loss."""
        counts = np.where(self.is_clean, self.is_clean.sum(), (~self.is_clean).sum())
        return np.where(self.is_clean, CLEAN_SHARE, 1 - CLEAN_SHARE) / counts

    def under(self, softening: Softening) -> np.ndarray:
        """Four values for each row: its NLL and its confidence, and then their slopes by log T."""
        inverse, parts, start = np.exp(-softening(self.shift_scores, self.logit_signals)), [], 0
        for block, truth in float64_blocks(self.logits, self.labels):
            scaled = (block - block.max(1, keepdims=True)) * inverse[start : start + len(block), None]
            weights, of_truth = np.exp(scaled), scaled[np.arange(len(truth)), truth]
            confidence = 1 / weights.sum(1)
            expected = confidence * np.einsum("ic,ic->i", weights, scaled)
            parts.append([-np.log(confidence) - of_truth, confidence, of_truth - expected, confidence * expected])
            start += len(block)
        return np.concatenate(parts, axis=1)


def _anchor(confidence: np.ndarray, plain: np.ndarray) -> tuple[float, np.ndarray]:
    """A smooth ECE with the plain temperature's confidences for the truth, so free of the labels' noise.

    Each image is shared between the two nearest bins. Returns the gradient too.
    """
    offsets = ANCHOR_BINS * confidence[:, None] - np.arange(ANCHOR_BINS + 1)
    membership, excess = (1 - np.abs(offsets)).clip(0), (confidence - plain) / len(plain)
    gaps = excess @ membership
    sizes = np.sqrt(gaps**2 + 1e-7)
    slopes = membership / len(plain) - ANCHOR_BINS * np.sign(offsets) * (membership > 0) * excess[:, None]
    return float(sizes.sum()), slopes @ (gaps / sizes)


class Objective:
    """The NLL of the examples, plus a penalty for leaving the plain temperature's calibration on clean images."""

    def __init__(self, examples: Examples) -> None:
        self.examples, clean = examples, examples.subset(examples.is_clean)
        self.depths, self.signals = examples.shift_scores.shape[1], examples.logit_signals.shape[1]
        self.plain_log_temperature = np.log(best_temperature(clean.logits, clean.labels))
        self.start = np.zeros(1 + self.depths + self.signals)
        self.plain_confidence = clean.under(self.softening(self.start))[1]

    def softening(self, parameters: np.ndarray) -> Softening:
        offset, by_depth, by_logit = np.split(parameters, [1, 1 + self.depths])
        return Softening(self.plain_log_temperature + offset, by_depth, by_logit)

    def __call__(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss and its gradient."""
        examples, softening = self.examples, self.softening(parameters)
        clean, shares, ridge = examples.is_clean, examples.shares, RIDGE / len(self.plain_confidence)
        nll, confidence, nll_slope, confidence_slope = examples.under(softening)
        gap, by_confidence = _anchor(confidence[clean], self.plain_confidence)
        slope = shares * nll_slope
        slope[clean] += ANCHOR * by_confidence * confidence_slope[clean]
        by_rise = slope * np.exp(examples.logit_signals @ softening.by_logit)
        by_logit = (by_rise * (examples.shift_scores @ softening.by_depth)) @ examples.logit_signals
        gradient = np.concatenate([[slope.sum()], by_rise @ examples.shift_scores, by_logit])
        return shares @ nll + ANCHOR * gap + ridge * parameters @ parameters, gradient + 2 * ridge * parameters

    def best(self, capacity: str) -> Softening:
        if capacity == "plain":
            return self.softening(self.start)
        reach = 0.5 if capacity == "logit-aware" else 0
        bounds = [(-1, 1), *[(0, 3)] * self.depths, *[(-reach, reach)] * self.signals]
        return self.softening(minimize(self, self.start, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-8).x)


def _logit_signals(logits: Array) -> Array:
    xp = namespace(logits)
    centred = logits - logits.mean(axis=1, keepdims=True)
    return xp.concatenate([largest(centred, 2), xp.log((centred * centred).mean(axis=1, keepdims=True) + 1e-6)], axis=1)


@dataclass(frozen=True)
class Scales:
    """Bring the signals to fixed ranges, so that an image far from all others cannot take T to an extreme."""

    alarm_start: Array
    """The distance at which a depth's shift score leaves 0. Stored models know the fields by these names."""
    alarm_span: Array
    logit_mean: Array
    logit_spread: Array

    @classmethod
    def of(cls, distances: np.ndarray, logits: np.ndarray) -> Self:
        spread, signals = distances.std(0) + 1e-6, _logit_signals(logits)
        start, span = distances.mean(0) + SCORE_FROM * spread, (SCORE_TO - SCORE_FROM) * spread
        return cls(start, span, signals.mean(0), signals.std(0) + 1e-6)

    def shift_scores(self, distances: Array) -> Array:
        """A score for each depth: 0 for most clean images, and 1 for very unusual ones."""
        return ((distances - self.alarm_start) / self.alarm_span).clip(0, 1)

    def logit_signals(self, logits: Array) -> Array:
        return ((_logit_signals(logits) - self.logit_mean) / self.logit_spread).clip(-3, 3)


class Evidence(NamedTuple):
    """How it compares with the plain temperature, in cross-validated NLL."""

    clean_cost: float
    clean_noise: float
    distorted_gain: float


@dataclass(frozen=True)
class ShiftTemperature(Calibrator):
    """p = softmax(logits / T), with a T for each image, so the predicted class never changes.

    T rises with a shift score for each depth of `LayerDistances`. In the richest form, the two top logits and the
    logits' spread scale that rise. The fit sees clean images and distorted views of them.
    """

    needs = ("logits", "statistics", "distorted")
    meaning = "a temperature that depends on the image"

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
        distances = distances_out_of_fold(statistics, is_clean, folds, data.channels)
        scales = Scales.of(distances[is_clean], data.logits)
        labels = np.tile(data.labels, len(views))
        examples = Examples(logits, labels, scales.shift_scores(distances), scales.logit_signals(logits), is_clean)
        capacity, evidence = "plain", None
        if images >= FEWEST_IMAGES:
            capacity, evidence = _choose_capacity(examples, folds, np.concatenate([kinds[0], *kinds]))
        if capacity == "plain":
            reason = "the early layers did not help on unseen distortions" if evidence else f"it needs {FEWEST_IMAGES}"
            data.note(f"The shift-aware temperature is a plain one: it was fitted on {images:,} images, and {reason}.")
        softening = Objective(examples).best(capacity)
        return cls(LayerDistances.of(data.statistics, data.channels), scales, softening, capacity, evidence)

    def log_probabilities(self, inputs: Inputs) -> Array:
        shift_scores = self.scales.shift_scores(self.distances(inputs.statistics))
        signals = self.scales.logit_signals(inputs.logits) if self.capacity == "logit-aware" else None
        return inputs.logits / namespace(shift_scores).exp(self.softening(shift_scores, signals))[:, None]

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


def _choose_capacity(examples: Examples, folds: np.ndarray, kinds: np.ndarray) -> tuple[str, Evidence]:
    """The best form. Each is judged on images, and on a kind of distortion, that its fit did not see."""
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
