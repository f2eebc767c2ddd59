"""The thresholds that make decisions, the held-out images behind them, and their promise in words."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from tst_utils.config.commands import NO_PROMISE, Promise
from tst_utils.errors import some
from tst_utils.metrics.outcomes import Array, ModelOutputs, as_float32, namespace

NEVER = 2.0  # A confidence that no image reaches.
TOP_CLASS_ONLY, ALL_CLASSES = 0.0, -math.inf  # Log-probabilities.
OOD_ACCEPTANCE = 0.95
ROUNDING = 2e-5  # More than a probability or a similarity differs between batch sizes, or between runtimes.

ByClass = float | list[float]
"""One value for all classes, or one for each."""

CONFIDENCE, OOD_SCORE, NEGATIVE_ENTROPY = "confidence", "familiarity", "negative entropy"
SHIFT_SCORE = "shift score"
PROBABILITY_FLOOR = 1e-30  # An ONNX model's float32 probabilities reach this far.
CHUNK_LOGITS = 1 << 20  # Working out the signals takes ten times the logits' memory.
CONDITION = "on new images that are drawn like the calibration images"


class Cutoffs(NamedTuple):
    """The thresholds as float32 arrays. An ONNX model keeps each as a constant of this name."""

    class_bias: Array
    abstain_below: Array
    shortlist_from: Array
    ood_below: Array
    unusual_rule: Array
    """`unusual_above`, `margin_offset` and `margin_slope`. The first is infinite where the rule does not apply."""

    def abstains(self, outputs: ModelOutputs) -> Array:
        return as_float32(outputs.confidence) < self.abstain_below[outputs.predicted]

    def shortlists(self, outputs: ModelOutputs) -> Array:
        classes = namespace(outputs.logits).arange(len(self.shortlist_from))
        return (outputs.log_probabilities >= self.shortlist_from) | (classes == outputs.predicted[:, None])

    def is_ood(self, score: Array) -> Array:
        return score < self.ood_below

    def is_unusual(self, outputs: ModelOutputs, shift_score: Array) -> Array:
        above, offset, slope = (self.unusual_rule[position] for position in range(3))
        return (shift_score > above) & (outputs.margin < offset + slope * shift_score)


@dataclass(frozen=True)
class Thresholds:
    """All that turns calibrated logits into decisions. It can be set anew without images."""

    promise: Promise = NO_PROMISE
    guaranteed: bool = False
    """Whether the promise is proved. If not, the model answers nothing, unless an earlier release stored it."""
    abstain_below: ByClass = 0.0
    """Of the confidence, by the predicted class."""
    shortlist_from: ByClass = TOP_CLASS_ONLY
    """Of a class's log-probability."""
    ood_acceptance: float | None = None
    """None where there are no features to judge by."""
    ood_below: float | None = None
    """Of the OOD score."""
    class_bias: ByClass = 0.0
    """Added to the calibrated logits, where the model was adjusted to other class shares."""
    unusual_above: float | None = None
    """Of the shift score. Above it, an answer needs a margin of `margin_offset` + `margin_slope` times the score."""
    margin_offset: float = 0.0
    margin_slope: float = 0.0

    @property
    def reviews_unusual(self) -> bool:
        """Without an error rate, every image that is not rejected is answered."""
        return self.unusual_above is not None and self.promise.error_rate is not None

    @property
    def answers_nothing(self) -> bool:
        return bool(np.min(self.abstain_below) >= NEVER)

    def cutoffs(self, classes: int) -> Cutoffs:
        above = self.unusual_above if self.reviews_unusual else math.inf
        return Cutoffs(
            np.full(classes, self.class_bias, np.float32),
            np.full(classes, self.abstain_below, np.float32),
            np.full(classes, self.shortlist_from, np.float32),
            np.full(1, -math.inf if self.ood_below is None else self.ood_below, np.float32),
            np.array([above, self.margin_offset, self.margin_slope], np.float32),
        )

    def to_dict(self) -> dict[str, Any]:
        values = asdict(self)
        return values.pop("promise") | values

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        values = dict(stored)
        promise = Promise(**{field.name: values.pop(field.name) for field in fields(Promise)})
        return cls(promise, **values)


def just_below(threshold: float, scores: np.ndarray, margin: float = ROUNDING) -> float:
    """A threshold that passes the same scores, but lies on none. An image on it would be judged by rounding."""
    next_lower = scores[scores < threshold].max(initial=-math.inf)
    lowered = np.float32(max(threshold - margin, (threshold + float(next_lower)) / 2))
    return float(lowered) if lowered > next_lower else threshold


Role = Literal["set-aside", "shared", "resampled"]


def outputs_of(probabilities: np.ndarray) -> ModelOutputs:
    """Outputs from probabilities. Every backend gives those, so a check reads old and new images through them."""
    return ModelOutputs(np.log(np.maximum(probabilities, PROBABILITY_FLOOR)))


def output_signals(probabilities: np.ndarray) -> dict[str, np.ndarray]:
    """The signals of a check that probabilities give. The confidence is in log-odds."""
    scores = outputs_of(probabilities).ood_scores()
    return {CONFIDENCE: scores["msp"], NEGATIVE_ENTROPY: scores["entropy"]}


@dataclass(frozen=True)
class HeldOut:
    """What a model keeps of the images that set its thresholds. New thresholds and checks start from it."""

    logits: np.ndarray
    """Calibrated, as float32 of (images, classes)."""
    labels: np.ndarray
    signals: dict[str, np.ndarray]
    """By name, a number for each image that a check compares with the new images'."""
    role: Role
    """Only images that were set aside can prove anything. Shared ones also fitted or chose the calibrator.

    Resampled ones only approach the class shares of a reweighted model.
    """
    pool: int
    """The number of calibration images, these among them."""
    fingerprints: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    """Of the pixels of all calibration images, sorted."""
    knows_shift: bool = False
    """Whether the calibrator lowers its confidence on shifted images."""

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray, role: Role, pool: int) -> Self:
        chunks = np.array_split(logits, 1 + logits.size // CHUNK_LOGITS)
        parts = [output_signals(ModelOutputs(chunk).probabilities) for chunk in chunks]
        signals = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return cls(logits.astype(np.float32), labels, signals, role, pool)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def classes(self) -> int:
        return self.logits.shape[1]

    @property
    def counts(self) -> np.ndarray:
        """The number of images of each class."""
        return np.bincount(self.labels, minlength=self.classes)

    @cached_property
    def outputs(self) -> ModelOutputs:
        return ModelOutputs(self.logits)

    @property
    def correct(self) -> np.ndarray:
        return self.outputs.predicted == self.labels

    def may_answer(self, thresholds: Thresholds) -> np.ndarray:
        """A mask of the images that are neither OOD nor unusual, so that their confidence decides."""
        cutoffs, barred = thresholds.cutoffs(self.classes), np.zeros(len(self), bool)
        if OOD_SCORE in self.signals:
            barred |= cutoffs.is_ood(self.signals[OOD_SCORE])
        if SHIFT_SCORE in self.signals:
            barred |= cutoffs.is_unusual(self.outputs, self.signals[SHIFT_SCORE])
        return ~barred

    def answered(self, thresholds: Thresholds) -> np.ndarray:
        """A mask of the images that get an answer."""
        return self.may_answer(thresholds) & ~thresholds.cutoffs(self.classes).abstains(self.outputs)

    def knows(self, fingerprints: np.ndarray) -> np.ndarray:
        left, right = (np.searchsorted(self.fingerprints, fingerprints, side) for side in ("left", "right"))
        return right > left

    def with_signals(self, signals: dict[str, np.ndarray]) -> Self:
        return replace(self, signals=self.signals | signals)

    def with_bias(self, bias: np.ndarray) -> Self:
        biased = replace(self, logits=self.logits + bias.astype(np.float32))
        return biased.with_signals(output_signals(biased.outputs.probabilities))


def percent(rate: float) -> str:
    return f"{100 * rate:.10g}%"


def threshold_text(probability: float) -> str:
    """A threshold in percent, with the digits that keep it apart from 0% and 100%."""
    if probability >= NEVER:
        return "never"
    distance = min(probability, 1 - probability)
    digits = 1 if distance <= 0 else max(1, -math.floor(math.log10(100 * distance)) + 1)
    return f"{probability:.{min(digits, 6)}%}"


def promise_sentences(thresholds: Thresholds, held_out: HeldOut | None, classes: Sequence[str]) -> list[str]:
    """The model's promise in plain words."""
    promise, sentences = thresholds.promise, []
    never = [
        classes[label] for label in np.flatnonzero(thresholds.cutoffs(len(classes)).abstain_below >= NEVER).tolist()
    ]
    condition = f"{CONDITION}, with the new class shares" if np.any(thresholds.class_bias) else CONDITION
    if promise.error_rate and thresholds.answers_nothing:
        sentences.append(
            f"The model answers nothing, since an error rate of {percent(promise.error_rate)} is not proved."
        )
    elif promise.error_rate:
        answers = "the answers of each class" if promise.per_class else "the answers"
        claim = f"{condition}, at most {percent(promise.error_rate)} of {answers} are wrong"
        if thresholds.guaranteed:
            sentences.append(f"Promised with {percent(promise.confidence)} confidence: {claim}.")
        else:  # As an earlier release stored it.
            sentences.append(f"Estimated, not promised: {claim}.")
        if never:
            names = some([f"'{name}'" for name in never], 10)
            sentences.append(f"Images that it takes for {names} always go to review.")
    if promise.coverage and np.max(thresholds.shortlist_from) == ALL_CLASSES:
        sentences.append(
            f"Every shortlist holds all classes, since a coverage of {percent(promise.coverage)} is not proved."
        )
    elif promise.coverage:
        images = "each class's images" if promise.per_class else "them"
        status = "Promised on average" if held_out and held_out.role == "set-aside" else "Estimated, not promised"
        sentences.append(
            f"{status}: {condition}, the shortlist holds the true class for at least {percent(promise.coverage)} of "
            f"{images}."
        )
    return sentences


def unseen_sentences(held_out: HeldOut, classes: Sequence[str]) -> list[str]:
    """A sentence on the classes that no held-out image has, if there are any."""
    if not (names := [f"'{classes[label]}'" for label in np.setdiff1d(range(len(classes)), held_out.labels).tolist()]):
        return []
    which = "that class" if len(names) == 1 else "those classes"
    return [f"No held-out image is of the class {some(names, 10)}, so no promise covers {which}."]
