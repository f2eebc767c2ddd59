"""A calibration's report: its verdict, the answers in plain sentences, and the evidence in the order of need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tst_utils.commands.calibrate_fit import CalibrationFeatures, Choice
from tst_utils.commands.calibrate_verdict import Verdict, curve_table, on_more_images
from tst_utils.config.commands import CalibrateConfig
from tst_utils.decisions.ood import TITLES
from tst_utils.decisions.thresholds import (
    NEVER,
    ByClass,
    HeldOut,
    Thresholds,
    percent,
    promise_sentences,
    threshold_text,
    unseen_sentences,
)
from tst_utils.evaluation.decision_metrics import DecisionMetrics
from tst_utils.evaluation.learning_curve import Point
from tst_utils.evaluation.results import Evaluation, Row
from tst_utils.metrics.intervals import Gain, Interval
from tst_utils.metrics.scores import OOD_METRICS
from tst_utils.registry import BASE_MODEL, LINEAR_PROBE, TEMPERATURE
from tst_utils.report.figures import before_and_after, error_chart
from tst_utils.report.html import Page, Topic
from tst_utils.report.pages import classes_topic, evaluation_page, mistakes_topic
from tst_utils.report.tables import REFERENCES, Cell, Number, Table, figure_cell, model_name, shift_name
from tst_utils.report.verdict import is_trifle
from tst_utils.serving.postprocess import Postprocessor

GROUPS = "Images of one group, such as a patient, count as one, so the promise is for a random image of a new group."
MIRRORED = "Every row averages an image's logits with its mirror image's."
TRY_HEADS = "To try TST and V-TST heads too, which take longer and seldom win, pass --full-heads."
NOT_SHOWN = "mce"  # One thin bin sets it, so it would only alarm. results.csv has it.
MEANINGS = {
    LINEAR_PROBE: "a new linear classifier on the model's features",
    "*tst-z*+ensemble": "the mean of several small new networks on the model's features",
    "*tst-z*": "a small new network on the model's features",
}


class ImageFacts(NamedTuple):
    """What the report says only of a model with images."""

    dropped_classes: int = 0
    choosing_ood_images: int = 0
    can_try_heads: bool = False
    correct_with_and_without_mirror: Sequence[np.ndarray] | None = None
    """Of the base model on each test image."""


@dataclass(frozen=True)
class Summary:
    """A calibration in plain sentences, for the console and the page alike."""

    config: CalibrateConfig
    data: CalibrationFeatures
    choice: Choice
    postprocessor: Postprocessor
    held_out: HeldOut
    evaluation: Evaluation
    decisions: DecisionMetrics
    curve: list[Point]
    facts: ImageFacts

    @property
    def classes(self) -> Sequence[str]:
        return self.data.classes

    @property
    def tested(self) -> str:
        """The images behind the figures, as a sentence names them."""
        return "held-out images" if self.data.split.is_test else "test images"

    @property
    def error(self) -> Interval | None:
        """The error among the answers, unless these very images set the threshold, which flatters it."""
        return None if self.data.split.is_test and self.thresholds.promise.error_rate else self.decisions.test.error

    @cached_property
    def verdict(self) -> Verdict:
        unseen = np.flatnonzero(self.held_out.counts == 0).tolist()
        return Verdict(self.classes, self.thresholds, self.decisions, len(self.evaluation.warnings), unseen)

    @property
    def thresholds(self) -> Thresholds:
        return self.postprocessor.thresholds

    @property
    def row(self) -> Row:
        """The served calibrator's figures."""
        row = self.evaluation.row(self.choice.name)
        assert row is not None
        return row

    @property
    def answers(self) -> dict[str, list[str]]:
        """What a reader wants first, under headings."""
        promise = promise_sentences(self.thresholds, self.held_out, self.classes)
        if self.data.split.groups < len(self.data.stored) and self.thresholds.guaranteed:
            promise.append(GROUPS)
        return {
            "Classes to watch": self.verdict.on_classes() + unseen_sentences(self.held_out, self.classes),
            "What more photos would buy": [on_more_images(self.curve, self.held_out.pool)],
            "What is promised": promise or ["Nothing is promised."],
            "How much gets answered": self._answered(),
            "What was chosen, and why": [self._decision(), self._effect()],
        }

    @cached_property
    def sentences(self) -> list[str]:
        """Everything that the console shows, the verdict first."""
        answers = [sentence for sentences in self.answers.values() for sentence in sentences]
        return [self.verdict.line, *answers, *self.on_ood(), *self.on_shift(), *self.on_the_choice()]

    def _decision(self) -> str:
        dropped = self.facts.dropped_classes
        if self.choice.name == BASE_MODEL:
            sentence = "Keep the model's own logits" if dropped else "Change nothing"
            sentence += ": no candidate beat the base model by more than noise, on images that it was not fitted on."
        else:
            sentence = f"The calibrated model uses {self._explained(self.row)}{self._reason()}."
        if dropped:
            classes = "class" if dropped == 1 else f"{dropped} classes"
            sentence += f" The base model here is yours without its {classes} that the data lacks."
        if (first := self.evaluation.rows[0]).model != BASE_MODEL and first is not self.row:
            sentence += f" Your model lacks these classes, so the comparison is with {self._explained(first)}."
        return sentence

    def _explained(self, row: Row) -> str:
        """A row's name, with its meaning if it has one."""
        fitted = self.choice.cv.fitted.get(row.model, self.choice.calibrated)
        by_name = (meaning for pattern, meaning in MEANINGS.items() if fnmatchcase(row.model, pattern))
        meaning = next(by_name, fitted.calibrator.meaning)
        return f"{model_name(row)} ({meaning})" if meaning else model_name(row)

    def _reason(self) -> str:
        name, cv = self.choice.name, self.choice.cv
        if name not in cv.scores:
            return ", as asked"
        if len(cv.scores) == 1:
            return ", since your model lacks these classes"
        if name != cv.baseline:
            rival = REFERENCES.get(cv.baseline, cv.baseline)
            return f": on images that it was not fitted on, it beat {rival} by more than noise"
        if name == next(iter(cv.scores)):
            return ": no other candidate beat it by more than noise"
        return ": it did better on images that it was not fitted on, and nothing beat it by more than noise"

    def _effect(self) -> str:
        before, after = self.evaluation.rows[0], self.row
        ece, accuracy = (f"{after.mean('test', metric):.2f}%" for metric in ("ece", "accuracy"))
        old_ece, old_accuracy = (f"{before.mean('test', metric):.2f}%" for metric in ("ece", "accuracy"))
        sentence = f"On the {self.evaluation.images['test']:,} {self.tested}, the calibration error (ECE) "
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
        test, error, promise = self.decisions.test, self.error, self.thresholds.promise
        sentence = f"Of the {self.tested}, it answers {test.answered / test.images:.1%}"
        if error:
            sentence += f" and errs on {error.value:.1f}% of those"
        elif test.answered and promise.error_rate:
            sentence += f", with a proved error of at most {percent(promise.error_rate)}"
        sentence += f". It sends {test.reviewed / test.images:.1%} to review"
        sentence += (
            f", and rejects {test.rejected / test.images:.1%} as unfamiliar (OOD)." if self.postprocessor.ood else "."
        )
        sentences = [sentence]
        if self.thresholds.reviews_unusual and self.thresholds.guaranteed:
            sentences.append(
                "An unusual image, such as a noisy or blurred one, goes to review unless the model is very sure. That "
                f"lessens the errors on such images, without a promise, and takes {test.unusual / test.images:.1%} of "
                f"the {self.tested}."
            )
        if error and promise.error_rate and error.value > 100 * promise.error_rate:
            meaning = "by more than noise: the test images may differ from the calibration images"
            if error.low <= 100 * promise.error_rate:
                meaning = f"but within the noise of {test.answered:,} answers"
            interval = f"95% interval: {error.low:.1f}% to {error.high:.1f}%"
            sentences.append(f"That error is above {percent(promise.error_rate)}, {meaning} ({interval}).")
        if promise.coverage:
            size, covered = test.listed / test.images, self.decisions.by_class.covered.sum() / test.images
            sentences.append(f"A shortlist has {size:.2f} classes on average, and {covered:.1%} hold the true one.")
        return sentences

    def on_the_choice(self) -> list[str]:
        """The temperature, how the choice fares on the test images, and what else could be tried."""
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
        if fitted := self.choice.shift_aware:
            cv = self.choice.cv
            sentences += shift_advice(
                fitted.findings(), cv.winner, cv.scores[cv.winner].gain.value, self.config.shift_aware
            )
        if self.config.train_data:
            sentences.append(self._on_train_data())
        if self.facts.can_try_heads:
            sentences.append(TRY_HEADS)
        if self.config.mirror:
            sentences.append(self._on_mirror())
        return sentences

    def _on_train_data(self) -> str:
        images = f"The {self.evaluation.images['train-data']:,} images of --train-data"
        if self.choice.calibrated.base_logits is self.data.classifier is not None:
            return f"{images} have no part in what is served, which keeps the model's own classifier."
        return f"{images} trained the served classifier. They have no part in its temperature or its promise."

    def _on_mirror(self) -> str:
        if self.facts.correct_with_and_without_mirror is None:
            return MIRRORED
        mirrored, as_given = self.facts.correct_with_and_without_mirror
        sentence = (
            f"{MIRRORED} That takes the base model's accuracy from {as_given.mean():.2%} to {mirrored.mean():.2%}"
        )
        if len(mirrored) > 1 and Gain.of(mirrored, over=as_given).is_beyond_noise:
            return f"{sentence}, so left and right seem to matter here: drop --mirror."
        return f"{sentence}."

    def on_ood(self) -> list[str]:
        sets, score, choosing = (
            self.decisions.ood.values(),
            self.postprocessor.ood,
            self.facts.choosing_ood_images,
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
        if not (counts := self.decisions.shift):
            return []
        before, ece = self.evaluation.rows[0], self.row.mean("shift", "ece")
        sentence = f"Under {shift_name(self.evaluation)}, the served model's ECE is {ece:.2f}%"
        if before is not self.row:
            sentence += f", against {before.mean('shift', 'ece'):.2f}% for {model_name(before)}"
        sentence += f". It answers {counts.answered / counts.images:.1%} of those images"
        if error := counts.error:
            sentence += f", and {error.value:.1f}% of its answers are wrong"
        return [f"{sentence}. No promise covers shifted images."]


def shift_advice(found: Mapping[str, Any], winner: str, winners_gain: float, is_served: bool) -> list[str]:
    """Whether the shift-aware temperature is worth having. Its cost on clean images is against the `winner`."""
    if "clean_cost" not in found:  # Nothing was measured.
        return []
    cost, helps = found["clean_cost"] + winners_gain, found["distorted_gain"] > 0
    is_free = cost <= found["clean_noise"]
    gain = f"its NLL was {found['distorted_gain']:.4f} below that of" if helps else "it did no better than"
    price = "it cost nothing beyond noise" if is_free else f"its NLL was {cost:.4f} above that of {winner}"
    if is_served:
        opening = f"Its shift-aware temperature is {found['capacity']}"
    elif helps:
        opening = f"--shift-aware is {'recommended' if is_free else 'a trade-off, for images that may degrade'}"
    else:
        opening = "--shift-aware showed no gain"
    return [f"{opening}. On distorted calibration images {gain} a plain temperature, and on clean ones {price}."]


def choice_table(choice: Choice) -> Table:
    """How each candidate did in the cross-validation."""
    cv = choice.cv
    notes = [
        "To replace its rival, a candidate must gain more NLL than noise could (one-sided 95%). The best such wins."
        if len(cv.scores) > 1
        else f"{cv.winner} had no rival."
    ]
    if TEMPERATURE in cv.scores and len(cv.scores) > 1:
        notes.append("A temperature alone needs no such proof, unless its gain is a trifle.")
    if choice.name not in cv.scores:
        notes.append(f"None of these is served: {choice.name} was asked for.")
    rows: list[list[Cell]] = []
    for name, score in cv.scores.items():
        figures = Number(cv.images, 0), Number(score.nll, 4)
        gain = Number(score.gain.value, 4, signed=True), Number(score.gain.noise, 4)
        rows.append([name, "chosen" if name == choice.name else "", *figures, cv.baseline, *gain])
    header = ["Candidate", "Choice", "Images", "NLL", "Rival", "Gain", "Noise"]
    return Table("choice", "The choice, on calibration images outside each fit", header, rows, notes)


def calibration_page(summary: Summary) -> Page:
    curve = curve_table(summary.curve, summary.held_out.pool)
    by_class = classes_topic(summary.decisions.by_class, summary.classes, summary.thresholds)
    if summary.decisions.test.answered and not summary.error:
        by_class.sentences.append("These images set the threshold, so their wrong answers are somewhat too few.")
    topics = [
        by_class,
        Topic(curve.title, tables=[curve]),
        _error_topic(summary),
        mistakes_topic(summary.decisions.mistakes),
        _shift_and_ood_topic(summary),
    ]
    if sentences := summary.on_the_choice():
        topics.append(Topic("More on the choice", sentences))
    chosen, shown = summary.choice.name, summary.evaluation.without(NOT_SHOWN)
    page = evaluation_page(
        shown,
        summary.answers,
        topics,
        next(row for row in shown.rows if row.model == chosen),
        facts=_facts(summary),
        tables=[choice_table(summary.choice).marking(chosen, "")],  # A column says that it was chosen.
        chosen=chosen,
        tested=summary.tested,
    )
    return replace(page, verdict=summary.verdict.line)


def _range(thresholds: ByClass) -> str:
    """Thresholds on a probability, as text."""
    values = np.atleast_1d(thresholds)
    reachable = values[values < NEVER] if values.min() < NEVER else values
    low, high = threshold_text(reachable.min()), threshold_text(reachable.max())
    text = low if low == high else f"{low} to {high}, by class"
    return text if len(reachable) == len(values) else f"{text}; some classes never"


def _facts(summary: Summary) -> dict[str, str]:
    postprocessor, facts = summary.postprocessor, {"Served calibrator": summary.choice.name}
    thresholds, temperature = postprocessor.thresholds, summary.row.settings.get("temperature")
    if isinstance(temperature, float):
        facts["Temperature"] = f"{temperature:.4f}"
    facts["Answers from a confidence of"] = _range(thresholds.abstain_below)
    if thresholds.promise.coverage:
        facts["Lists a class from a probability of"] = _range(np.exp(thresholds.shortlist_from).tolist())
    if postprocessor.ood and thresholds.ood_below is not None:
        facts["Rejects below an OOD score of"] = f"{thresholds.ood_below:.4g}, by {TITLES[postprocessor.ood.name]}"
    return facts


def _error_topic(summary: Summary) -> Topic:
    thresholds, test = summary.thresholds, summary.decisions.test
    sentences = ["A lower threshold on the confidence answers more images, and lets more mistakes through."]
    which = "thresholds" if thresholds.promise.per_class else "threshold"
    served = f"the served {which} ({_range(thresholds.abstain_below)})"
    rate, error = thresholds.promise.error_rate, summary.error
    if error:
        sentences.append(
            f"The dot marks {served}: {test.wrong:,} wrong of {test.answered:,} answered, or {error.value:.1f}% "
            f"(95% interval: {error.low:.1f}% to {error.high:.1f}%). These images had no part in setting it."
        )
    elif test.answered:
        sentences.append(
            f"The dot marks {served} at its proved bound. These images set that threshold, so their own error there "
            "is too low to quote."
        )
    else:
        sentences.append(f"The model answers none of the {summary.tested}, so no threshold is marked.")
    if thresholds.promise.per_class and error:
        sentences.append("The curve is of one threshold for all classes, so the dot need not lie on it.")
    if not summary.decisions.may_answer.all():
        sentences.append("The curve ends short of 100%, since an OOD or unusual image is never answered.")
    chart = error_chart(summary.decisions, rate, is_bound=error is None)
    return Topic("Error against the share answered", sentences, [chart])


def _served_ood_table(summary: Summary, score: str) -> Table:
    rows: list[list[Cell]] = []
    for data, counts in summary.decisions.ood.items():
        shares = (
            Number(100 * count / counts.images, 1, unit="percent") for count in (counts.rejected, counts.answered)
        )
        figures = (figure_cell(summary.evaluation.rows[0], data, f"{metric.name}_{score}") for metric in OOD_METRICS)
        rows.append([data.removeprefix("ood/"), Number(counts.images, 0), *shares, *figures])
    header = ["OOD set", "Images", "Rejected", "Answered", *(metric.title for metric in OOD_METRICS)]
    return Table("served-ood", f"OOD detection as served, by {TITLES[score]}", header, rows)


def _shift_and_ood_topic(summary: Summary) -> Topic:
    topic = Topic("Shift and OOD", [*summary.on_ood(), *summary.on_shift()])
    if summary.decisions.ood and (score := summary.postprocessor.ood):
        topic.tables.append(_served_ood_table(summary, score.name))
    if summary.decisions.shift:
        topic.charts = before_and_after(summary.evaluation.rows[0], summary.row, "shift")
        topic.caption = "On the shifted images."
    if not topic.sentences:
        topic.sentences.append("Neither was measured. With a model and its images, --shift and --ood do that.")
    return topic
