"""All that follows the backbone: from features or given logits to probabilities and decisions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tst_utils.calibrators.base import BestLinear, CalibratedClassifier, KeptLogits, features_in
from tst_utils.data.predictions import calibrator_input
from tst_utils.decisions.ood import OodScore
from tst_utils.decisions.thresholds import Cutoffs, Thresholds
from tst_utils.decisions.unusual import ShiftScore
from tst_utils.metrics.outcomes import Array, ModelOutputs, likeliest, namespace
from tst_utils.plugins import PROBE_IMAGES

DECISIONS = ("answer", "review", "reject")
ANSWER, REVIEW, REJECT = range(3)


@dataclass(frozen=True)
class Prediction:
    label: str
    confidence: float
    abstain: bool
    """The confidence is too low for the chosen error rate, or for so unusual an image."""
    ood: bool | None
    """The image is less like the reference images than 95% of in-distribution ones are. None from logits alone."""
    ood_score: float | None
    """Higher is more like them."""
    probabilities: dict[str, float]
    shortlist: list[str] = field(default_factory=list)
    """The likeliest first. Without a coverage, the label alone."""
    decision: str = DECISIONS[REVIEW]
    """reject if it is OOD, else review if the model abstains, else answer."""
    unusual: bool | None = None
    """It looks too unusual to the early layers for its confidence, so the model abstains. None without that rule."""


class BatchOutput(NamedTuple):
    """The probabilities and decisions of a batch. These are also the ONNX model's outputs, in this order."""

    probabilities: Array
    abstain: Array
    ood_score: Array
    ood: Array
    decision: Array
    """A position in DECISIONS."""
    shortlist: Array
    """A mask of (images, classes)."""
    shift_score: Array = None
    unusual: Array = None
    """Only a model that reads its early layers has these two."""

    def prediction(self, row: int, classes: Sequence[str]) -> Prediction:
        probabilities = self.probabilities[row]
        by_class = dict(zip(classes, probabilities.tolist(), strict=True))
        label = classes[int(likeliest(probabilities))]
        ood, ood_score = (None, None) if self.ood is None else (bool(self.ood[row]), float(self.ood_score[row]))
        listed = [classes[position] for position in np.flatnonzero(self.shortlist[row]).tolist()]
        shortlist = sorted(listed, key=lambda name: -by_class[name])
        abstain, decision = bool(self.abstain[row]), DECISIONS[self.decision[row]]
        unusual = None if self.unusual is None else bool(self.unusual[row])
        return Prediction(label, by_class[label], abstain, ood, ood_score, by_class, shortlist, decision, unusual)

    def first(self, count: int) -> "BatchOutput":
        return BatchOutput(*(None if field is None else field[:count] for field in self))

    @classmethod
    def joined(cls, parts: Iterable["BatchOutput"]) -> "BatchOutput":
        return cls(*(None if field[0] is None else np.concatenate(field) for field in zip(*parts, strict=True)))


def filled_to(batch: int, pixels: np.ndarray) -> np.ndarray:
    """The batch, made up to this size by repeating its own images."""
    return pixels if len(pixels) >= batch else pixels[np.arange(batch) % len(pixels)]


def decision_of(abstain: Array, ood: Array) -> Array:
    xp = namespace(abstain)
    decision = xp.where(abstain, REVIEW, ANSWER)
    return decision if ood is None else xp.where(ood, REJECT, decision)


def decide(logits: Array, ood_score: Array, shift_score: Array, cutoffs: Cutoffs) -> BatchOutput:
    """Apply the thresholds to calibrated logits. A score is None where the model has none."""
    outputs = ModelOutputs(logits + cutoffs.class_bias)
    ood = None if ood_score is None else cutoffs.is_ood(ood_score)
    unusual = None if shift_score is None else cutoffs.is_unusual(outputs, shift_score)
    abstain = cutoffs.abstains(outputs) if unusual is None else cutoffs.abstains(outputs) | unusual
    decision, shortlist = decision_of(abstain, ood), cutoffs.shortlists(outputs)
    return BatchOutput(outputs.probabilities, abstain, ood_score, ood, decision, shortlist, shift_score, unusual)


@dataclass(frozen=True)
class Postprocessor:
    """A calibrator, two scores and thresholds. Reports and PyTorch run it on arrays, and an export traces it."""

    classifier: CalibratedClassifier
    thresholds: Thresholds
    ood: OodScore | None = None
    """None where only logits are given."""
    shift: ShiftScore | None = None
    """It reads the statistics of the classifier's `channels`."""
    linear: BestLinear | None = None
    """It is never served, and takes the classifier's place in a plain checkpoint."""

    def probe(self, classes: int) -> np.ndarray:
        """Made-up input of the right shape: features, or else log-probabilities."""
        if self.ood is not None:
            shape = PROBE_IMAGES, self.ood.width + 2 * sum(self.classifier.channels)
            return np.random.default_rng(0).random(shape, np.float32) / np.float32(self.ood.width**0.5)
        base_logits = self.classifier.base_logits
        width = base_logits.outputs.max() + 1 if isinstance(base_logits, KeptLogits) else classes
        return calibrator_input(3 * np.random.default_rng(0).standard_normal((PROBE_IMAGES, width)))

    def logits(self, values: np.ndarray) -> np.ndarray:
        """The logits behind the probabilities that are served."""
        return self.classifier(values) + np.array(self.thresholds.class_bias, np.float32)

    def __call__(self, values: Array, cutoffs: Cutoffs | None = None) -> BatchOutput:
        """The outputs for a batch. An export passes the thresholds as `cutoffs` of tensors."""
        logits, features = self.classifier(values), features_in(values, self.classifier.channels)
        ood_score = None if self.ood is None else self.ood(features)
        shift_score = None if self.shift is None else self.shift(values[:, features.shape[1] :])
        return decide(logits, ood_score, shift_score, cutoffs or self.thresholds.cutoffs(logits.shape[1]))
