"""The served computation after the backbone: features or given logits in; probabilities and verdicts out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tst_utils.calibrators.classifier import CalibratedClassifier
from tst_utils.decisions.neighbours import familiarity
from tst_utils.decisions.thresholds import Thresholds
from tst_utils.metrics.array_ops import Array
from tst_utils.metrics.outcomes import ModelOutputs, likeliest


@dataclass(frozen=True)
class Prediction:
    label: str
    confidence: float
    abstain: bool
    """The confidence is too low for the chosen error rate."""
    ood: bool | None
    """The image is less like the reference images than 95% of in-distribution ones are. None from logits alone."""
    ood_score: float | None
    """Higher is more like them."""
    probabilities: dict[str, float]


class Verdicts(NamedTuple):
    """For a batch. These are also the ONNX model's outputs, in this order."""

    probabilities: Array
    abstain: Array
    ood_score: Array = None
    ood: Array = None

    def prediction(self, row: int, classes: Sequence[str]) -> Prediction:
        by_class = dict(zip(classes, self.probabilities[row].tolist(), strict=True))
        label = classes[int(likeliest(self.probabilities[row]))]
        ood, ood_score = (None, None) if self.ood is None else (bool(self.ood[row]), float(self.ood_score[row]))
        return Prediction(label, by_class[label], bool(self.abstain[row]), ood, ood_score, by_class)


@dataclass(frozen=True)
class Decider:
    classifier: CalibratedClassifier
    thresholds: Thresholds
    bank: Array = None
    """Reference features of length 1, for the OOD verdict. None where only logits are given."""

    def __call__(self, values: Array) -> Verdicts:
        outputs = ModelOutputs(self.classifier(values))
        probabilities, abstain = outputs.probabilities, self.thresholds.abstains(outputs.confidence)
        if self.bank is None:
            return Verdicts(probabilities, abstain)
        score = familiarity(values, self.bank)
        return Verdicts(probabilities, abstain, score, score < self.thresholds.ood_below)
