"""A calibration in plain sentences, for the console and the page alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from tst_utils.commands.calibrate.chosen import Choice
from tst_utils.decisions.ood import TITLES
from tst_utils.decisions.thresholds import percent, promise_sentences, unseen_sentences
from tst_utils.evaluation.decision_metrics import DecisionMetrics
from tst_utils.evaluation.results import Evaluation, Row
from tst_utils.registry import BASE_MODEL, SHIFT_TEMPERATURE, TEMPERATURE
from tst_utils.report.tables import REFERENCES, model_name, shift_name
from tst_utils.report.verdict import is_trifle

GROUPS = "Images of one group, such as a patient, count as one, so the promise is for a random image of a new group."
MEANINGS = {
    TEMPERATURE: "one number that scales all outputs",
    SHIFT_TEMPERATURE: "a temperature that depends on the image",
    "vector-scaling": "a scale and a bias for each class",
    "matrix-scaling*": "a linear map of the outputs",
    "tst-l1": "a new linear classifier on the model's features",
    "tst-l1+ensemble": "the mean of several new linear classifiers",
    "*tst-z*+ensemble": "the mean of several small new networks on the model's features",
    "*tst-z*": "a small new network on the model's features",
}


def explained(row: Row) -> str:
    """A user's own calibrator keeps its bare name."""
    meanings = [meaning for pattern, meaning in MEANINGS.items() if fnmatchcase(row.model, pattern)]
    return f"{model_name(row)} ({meanings[0]})" if meanings else model_name(row)


class Circumstances(NamedTuple):
    """What only a model with images has."""

    dropped_classes: int = 0
    choosing_ood_images: int = 0
    sentences: Sequence[str] = ()


@dataclass(frozen=True)
class Summary:
    evaluation: Evaluation
    choice: Choice
    decision_metrics: DecisionMetrics
    classes: Sequence[str]
    circumstances: Circumstances

    @property
    def row(self) -> Row:
        """Of the served calibrator."""
        row = self.evaluation.row(self.choice.name)
        assert row is not None
        return row

    @property
    def answers(self) -> dict[str, list[str]]:
        """What a reader wants first, under headings."""
        promise = promise_sentences(self.choice.decider.thresholds, self.choice.held_out, self.classes)
        if self.choice.has_groups and self.choice.decider.thresholds.guaranteed:
            promise.append(GROUPS)
        unseen = unseen_sentences(self.choice.held_out, self.classes)
        return {
            "What was chosen, and why": [self._decision(), self._effect()],
            "What is promised": (promise or ["Nothing is promised."]) + unseen,
            "How much gets answered": self._answered(),
        }

    @property
    def sentences(self) -> list[str]:
        """All of them, the answers first."""
        answers = [sentence for sentences in self.answers.values() for sentence in sentences]
        return [*answers, *self.on_ood(), *self.on_shift(), *self.on_the_choice()]

    def _decision(self) -> str:
        dropped = self.circumstances.dropped_classes
        if self.choice.name == BASE_MODEL:
            sentence = "Keep the model's own logits" if dropped else "Change nothing"
            sentence += ": no candidate beat the base model by more than noise, on images that it was not fitted on."
        else:
            sentence = f"The calibrated model uses {explained(self.row)}{self._reason()}."
        if dropped:
            classes = "class" if dropped == 1 else f"{dropped} classes"
            sentence += f" The base model here is yours without its {classes} that the data lacks."
        if (first := self.evaluation.rows[0]).model != BASE_MODEL and first is not self.row:
            sentence += f" Your model lacks these classes, so the comparison is with {explained(first)}."
        return sentence

    def _reason(self) -> str:
        standings = self.choice.contest.by_name
        if self.choice.name not in standings:
            return ", as asked"
        chosen, first = standings[self.choice.name], self.choice.contest.standings[0]
        if chosen.rival != chosen.name:
            rival = REFERENCES.get(chosen.rival, chosen.rival)
            return f": on images that it was not fitted on, it beat {rival} by more than noise"
        if chosen is first:
            return ": no other candidate beat it by more than noise"
        return ": it did better on images that it was not fitted on, and nothing beat it by more than noise"

    def _effect(self) -> str:
        before, after = self.evaluation.rows[0], self.row
        ece, accuracy = (f"{after.mean('test', metric):.2f}%" for metric in ("ece", "accuracy"))
        old_ece, old_accuracy = (f"{before.mean('test', metric):.2f}%" for metric in ("ece", "accuracy"))
        sentence = f"On the {self.evaluation.images['test']:,} test images, the calibration error (ECE) "
        sentence += f"is {ece}" if ece == old_ece else f"goes from {old_ece} to {ece}"
        if after.noise_floor:
            sentence += f", where a perfectly calibrated model would show about {after.noise_floor.value:.2f}%"
        rise = after.versus.get(before.model, {}).get("ece")
        if rise and rise.value > 0 and ece != old_ece:
            sentence += f". That rise is {'beyond' if rise.excludes_zero else 'within'} noise"
            old_nll, nll = (row.mean("test", "nll") for row in (before, after))
            sentence += f". The choice is by NLL, which goes from {old_nll:.4f} to {nll:.4f}"
        change = f"is {accuracy}" if accuracy == old_accuracy else f"goes from {old_accuracy} to {accuracy}"
        return f"{sentence}. The accuracy {change}."

    def _answered(self) -> list[str]:
        test, decider, error = self.decision_metrics.test, self.choice.decider, self.decision_metrics.test.error
        promise = decider.thresholds.promise
        sentence = f"Of the test images, it answers {test.answered / test.images:.1%}"
        sentence += f" and errs on {error.value:.1f}% of those." if error else "."
        sentence += f" It sends {test.reviewed / test.images:.1%} to review"
        sentence += f", and rejects {test.rejected / test.images:.1%} as unfamiliar (OOD)." if decider.ood else "."
        sentences = [sentence]
        if error and promise.error_rate and error.value > 100 * promise.error_rate:
            meaning = "by more than noise: the test images may differ from the calibration images"
            if error.low <= 100 * promise.error_rate:
                meaning = f"but within the noise of {test.answered:,} answers"
            interval = f"95% interval: {error.low:.1f}% to {error.high:.1f}%"
            sentences.append(f"That error is above {percent(promise.error_rate)}, {meaning} ({interval}).")
        if promise.coverage:
            size, covered = test.listed / test.images, self.decision_metrics.by_class.covered.sum() / test.images
            sentences.append(f"A shortlist has {size:.2f} classes on average, and {covered:.1%} hold the true one.")
        return sentences

    def on_the_choice(self) -> list[str]:
        """Beyond the answers: the temperature, and how the choice fares on the test images."""
        sentences = []
        if scaled := self.evaluation.row(TEMPERATURE):
            use = "" if scaled is self.row else ", though it is not what is served"
            sentences.append(f"The fitted temperature is {scaled.settings['temperature']:.4f}{use}.")
        for model, name in REFERENCES.items():
            if (other := self.evaluation.row(model)) and model in self.row.versus:
                change, judgement = self.row.versus[model]["nll"], "within noise"
                if change.excludes_zero:
                    judgement = f"{'better' if change.value < 0 else 'worse'}, beyond noise"
                    if is_trifle(abs(change.value), "nll", other.mean("test", "nll")):
                        judgement = "the same but for a trifle"
                figures = f"ECE {other.mean('test', 'ece'):.2f}%, NLL {other.mean('test', 'nll'):.4f}"
                nll = self.row.mean("test", "nll")
                sentences.append(f"Against {name} ({figures}), the served test NLL of {nll:.4f} is {judgement}.")
        return [*sentences, *self.circumstances.sentences]

    def on_ood(self) -> list[str]:
        sets, score, choosing = (
            self.decision_metrics.ood.values(),
            self.choice.decider.ood,
            self.circumstances.choosing_ood_images,
        )
        if not sets:
            return []
        images = sum(counts.images for counts in sets)
        answered = sum(counts.answered for counts in sets) / images
        if score is None:
            return [f"No OOD score is served, so it rejects nothing. It answers {answered:.1%} of the OOD images."]
        rejected = sum(counts.rejected for counts in sets) / images
        area = self.evaluation.rows[0].mean("ood", f"auroc_{score.name}")  # Only the first row has these scores.
        how = f"chosen on {choosing:,} OOD images" if choosing else "the default"
        return [
            f"The served model rejects {rejected:.1%} of the OOD images, and answers {answered:.1%}.",
            f"Its OOD score is by {TITLES[score.name]}, {how}. On {images:,} {'other' if choosing else 'OOD'} images "
            f"its AUROC is {area:.4f}.",
        ]

    def on_shift(self) -> list[str]:
        if not (counts := self.decision_metrics.shift):
            return []
        before, ece = self.evaluation.rows[0], self.row.mean("shift", "ece")
        sentence = f"Under {shift_name(self.evaluation)}, the served model's ECE is {ece:.2f}%"
        if before is not self.row:
            sentence += f", against {before.mean('shift', 'ece'):.2f}% for {model_name(before)}"
        sentence += f". It answers {counts.answered / counts.images:.1%} of those images"
        if error := counts.error:
            sentence += f", and {error.value:.1f}% of its answers are wrong"
        return [f"{sentence}. No promise covers shifted images."]
