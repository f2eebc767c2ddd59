"""Set the thresholds that keep a promise, and say where it cannot be kept. Every command does it by `ThresholdSetter`.

The error rate is proved by Learn then Test (Angelopoulos et al., 2021). Shortlists come from split conformal
prediction, with the score that gives the smallest sets (Sadinle et al., 2019).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy  # Its parts load on first use, which serving never makes.

from tst_utils.config.commands import Promise
from tst_utils.console import Note
from tst_utils.decisions.thresholds import (
    ALL_CLASSES,
    NEVER,
    OOD_SCORE,
    TOP_CLASS_ONLY,
    ByClass,
    HeldOut,
    Thresholds,
    just_below,
    percent,
)
from tst_utils.errors import some
from tst_utils.metrics.outcomes import ModelOutputs, as_float32
from tst_utils.storage.files import derive_seed

STARTS = (1 / 8, 1 / 2)  # Shares of the images. They must not depend on the labels.
ROOM_FOR_STARTS = 4  # With fewer times the fewest answers, sharing the risk costs more than it gains.
MOST_IMAGES = 10**15
RATES = np.arange(1, 1000) / 1000
LOG_ROUNDING = 1e-3
ALWAYS_DIVIDED = 118  # From here on, half is set aside even if it cannot prove this rate. It may prove a later one.
ANSWERABLE_SHARE = 0.85  # About a tenth of the images are OOD or unusual, and among few it can well be more.
NAMED_CLASSES = 20
NO_OFFER = "100%"
WHY_NO_PROOF = {
    "shared": "No images were held out of the fit. Give the promise to `tst calibrate` or to `fit`.",
    "resampled": "Its held-out images cannot stand for its new class shares. Calibrate on new labelled images.",
}
WITHOUT_PROMISE = "Its probabilities are still calibrated, and --error-rate none answers without a promise."


# The error rate


def images_to_prove(error_rate: float, risk: float) -> int:
    """The fewest answers that prove the rate, if none of them is wrong."""
    return math.ceil(min(math.log(risk) / math.log1p(-error_rate), MOST_IMAGES))


def _starts(images: int, error_rate: float, risk: float) -> list[int]:
    """The numbers of answers at which a run of tests begins.

    One start is fragile where a few confident answers are wrong. Each moves back to the fewest answers that allow as
    many errors, where a test is likeliest to pass.
    """
    fewest = images_to_prove(error_rate, risk)
    if images < ROOM_FOR_STARTS * fewest:
        return [fewest]
    level, bdtr, starts, errors = risk / len(STARTS), scipy.special.bdtr, [], -1
    for share in STARTS:
        answers = math.ceil(share * images)
        errors = max(errors + 1, int(np.sum(bdtr(np.arange(answers), answers, error_rate) <= level)) - 1)
        starts.append(errors + 1 + int(np.sum(bdtr(errors, np.arange(errors + 1, images + 1), error_rate) > level)))
    return starts


@dataclass(frozen=True)
class RiskCoverageCurve:
    """Every threshold that some labelled images tell apart, from the strictest down. Equal confidences go together."""

    thresholds: np.ndarray
    answered: np.ndarray
    errors: np.ndarray

    @classmethod
    def of(cls, confidence: np.ndarray, correct: np.ndarray) -> Self:
        negated, level, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
        errors = np.bincount(level, 1 - correct, len(counts)).cumsum().astype(np.int64)
        return cls(-negated, counts.cumsum(), errors)

    @property
    def images(self) -> int:
        return int(self.answered.max(initial=0))

    def _first_steps(self, error_rate: float, risk: float) -> np.ndarray:
        return np.searchsorted(self.answered, _starts(self.images, error_rate, risk))

    def proved(self, error_rate: float, risk: float) -> float:
        """A threshold whose true error exceeds the rate with a chance of at most `risk`.

        A threshold's p-value is the chance of so few errors if the true rate were `error_rate`. From each start, the
        thresholds are tested downwards until one fails. The starts share the risk, and a run of tests that reaches
        the next start hands its share on (the fallback procedure of Wiens, 2003).
        """
        p_values = scipy.special.bdtr(self.errors, self.answered, error_rate)
        starts = self._first_steps(error_rate, risk)
        loosest, level = NEVER, 0.0
        for start, end in zip(starts, [*starts[1:], len(p_values)], strict=True):
            level += risk / len(starts)
            failures = np.flatnonzero(p_values[start:end] > level)
            passed = failures[0] if len(failures) else end - start
            if passed:
                loosest = float(self.thresholds[start + passed - 1])
            if len(failures):
                level = 0.0
        return loosest

    def next_provable_rate(self, above: float, risk: float) -> float | None:
        """The lowest rate that can be proved, to 0.1%. Each is tried, since a looser one can fail at its own starts."""
        for rate in RATES[above < RATES].tolist():
            steps = self._first_steps(rate, risk)
            steps = steps[steps < len(self.answered)]
            may_start = (scipy.special.bdtr(self.errors[steps], self.answered[steps], rate) <= risk).any()
            if may_start and self.proved(rate, risk) != NEVER:
                return rate
        return None

    def answered_at(self, threshold: float) -> int:
        return int(self.answered[self.thresholds >= threshold].max(initial=0))


# The shortlists


def true_class_scores(outputs: ModelOutputs, labels: np.ndarray) -> np.ndarray:
    """The highest threshold at which each image's shortlist holds its true class.

    The top class is on every list. So only probabilities of up to a half are compared, and their logarithms never
    saturate.
    """
    log_true = outputs.log_probabilities[np.arange(len(labels)), labels]
    return np.where(outputs.predicted == labels, TOP_CLASS_ONLY, log_true)


def conformal_rank(images: int, coverage: float) -> int:
    """How many of the images must be covered."""
    return math.ceil(round((images + 1) * coverage, 9))


def images_to_cover(coverage: float) -> int:
    """The fewest images that can prove this coverage."""
    return math.ceil(round(coverage / (1 - coverage), 9))


def shortlist_threshold(scores: np.ndarray, coverage: float) -> float:
    rank = conformal_rank(len(scores), coverage)
    if rank > len(scores):
        return ALL_CLASSES
    threshold = float(np.sort(scores)[-rank])
    return threshold if threshold == TOP_CLASS_ONLY else just_below(threshold, scores, LOG_ROUNDING)


# The images that a promise takes


def risk_of(promise: Promise, classes: int) -> float:
    """The chance that one proof may fail. Classes share it, so that all keep the rate at once."""
    return (1 - promise.confidence) / (classes if promise.per_class else 1)


def too_few(promise: Promise, classes: int, pool: int, usable: float, of_a_run: bool = False) -> str:
    """A sentence on how many images the promise takes. The `usable` share of the `pool` counts in a proof."""
    assert promise.error_rate is not None
    needed = math.ceil(round(images_to_prove(promise.error_rate, risk_of(promise, classes)) / usable, 6))
    goal = f"an error rate of {percent(promise.error_rate)} at {percent(promise.confidence)} confidence"
    images = f"{needed:,} independent {'test images' if of_a_run else 'calibration images'}"
    if promise.per_class:
        return f"To promise {goal}, each class needs {images}, and none has so many."
    times = math.ceil(10 * needed / pool) / 10
    return f"To promise {goal} takes {images}, and there are {pool:,}. Give at least {times:,.1f} times as many."


def divide_pool(promise: Promise, may_prove: np.ndarray, seed: int, least: float = 0) -> tuple[np.ndarray, ...]:
    """The rows that fit, and those that are set aside: half, or the `least` share where half proves nothing.

    Only those that `may_prove` are set aside. The draw ignores the labels, so that the parts are independent.
    """
    pool = len(may_prove)
    provable = promise.error_rate and pool // 2 >= images_to_prove(promise.error_rate, 1 - promise.confidence)
    halved = promise.coverage or provable or (promise.error_rate and pool >= ALWAYS_DIVIDED)
    order = np.random.PCG64(derive_seed("split", seed, "set aside")).random_raw(pool).argsort(kind="stable")
    aside = np.sort(order[may_prove[order]][: int(pool * (0.5 if halved else least))])
    return np.setdiff1d(order, aside), aside


# All thresholds of a promise


@dataclass(frozen=True)
class ThresholdSetter:
    """Sets a promise's thresholds on held-out images. `note` hears what cannot be promised, and what could."""

    promise: Promise
    held_out: HeldOut
    classes: Sequence[str]
    note: Note

    def applied_to(self, earlier: Thresholds) -> Thresholds:
        """The new thresholds. The `earlier` OOD threshold, rule for unusual images and class biases stay."""
        thresholds = replace(earlier, promise=self.promise)
        thresholds = replace(
            thresholds,
            abstain_below=self._abstention(thresholds) if self.promise.error_rate else 0.0,
            shortlist_from=self._shortlists() if self.promise.coverage else TOP_CLASS_ONLY,
        )
        proved = self.held_out.role == "set-aside" and not thresholds.answers_nothing
        return replace(thresholds, guaranteed=proved and not self.promise.is_empty)

    def _masks(self, class_of_image: np.ndarray) -> list[np.ndarray]:
        """A mask for each set of images that has a threshold of its own."""
        if self.promise.per_class:
            return [class_of_image == label for label in range(len(self.classes))]
        return [np.ones(len(class_of_image), bool)]

    def _stored(self, thresholds: list[float]) -> ByClass:
        return thresholds if self.promise.per_class else thresholds[0]

    def _named(self, labels: Sequence[int]) -> str:
        return some([self.classes[label] for label in labels], NAMED_CLASSES)

    def _curves(self, eligible: np.ndarray) -> list[RiskCoverageCurve]:
        outputs = self.held_out.outputs
        confidence, correct = as_float32(outputs.confidence), self.held_out.correct
        masks = (mask & eligible for mask in self._masks(outputs.predicted))
        return [RiskCoverageCurve.of(confidence[mask], correct[mask]) for mask in masks]

    def _abstention(self, others: Thresholds) -> ByClass:
        rate, risk = self.promise.error_rate, risk_of(self.promise, len(self.classes))
        assert rate is not None
        curves = self._curves(self.held_out.may_answer(others))  # The promise is about answers.
        if reason := self._why_no_proof(curves, rate, risk):
            self.note(f"The model answers nothing. {reason} {WITHOUT_PROMISE}")
            return NEVER
        thresholds = [curve.proved(rate, risk) for curve in curves]
        self._note_out_of_reach(rate, risk, thresholds, curves)
        cleared = [
            NEVER if threshold == NEVER else just_below(threshold, curve.thresholds)
            for threshold, curve in zip(thresholds, curves, strict=True)
        ]
        return self._stored(cleared)

    def _why_no_proof(self, curves: list[RiskCoverageCurve], rate: float, risk: float) -> str | None:
        held_out, classes, fewest = self.held_out, len(self.classes), images_to_prove(rate, risk)
        usable = ANSWERABLE_SHARE if OOD_SCORE in held_out.signals else 1.0
        if held_out.role == "shared" and held_out.pool // 2 < fewest:
            return too_few(self.promise, classes, held_out.pool, usable / 2)
        if held_out.role != "set-aside":
            return WHY_NO_PROOF[held_out.role]
        if any(curve.images >= fewest for curve in curves):
            return None
        familiar = max(1, sum(curve.images for curve in curves))
        usable = min(usable * len(held_out), familiar) / held_out.pool
        reason = too_few(self.promise, classes, held_out.pool, usable, of_a_run=held_out.pool == len(held_out))
        offer = NO_OFFER if self.promise.per_class else self._offer(curves[0], rate, risk, 0)
        return reason if offer == NO_OFFER else f"{reason} These can promise {offer}."

    def _note_out_of_reach(
        self, rate: float, risk: float, thresholds: list[float], curves: list[RiskCoverageCurve]
    ) -> None:
        fewest = images_to_prove(rate, risk)
        scarce = [label for label, curve in enumerate(curves) if curve.images < fewest]
        failed = [label for label, threshold in enumerate(thresholds) if threshold == NEVER and label not in scarce]
        remedy = "`tst export DIR --error-rate R --out NEW` sets another rate, and more images lower what is possible."
        if scarce:
            self.note(
                f"Too few images to promise the error rate for {self._named(scarce)}, so those go to review. "
                f"A class needs at least {2 * fewest:,} calibration images."
            )
        if failed and self.promise.per_class:
            offers = [
                f"{self._offer(curves[label], rate, risk, label)} for '{self.classes[label]}'"
                for label in failed[:NAMED_CLASSES]
            ]
            self.note(
                f"An error rate of {percent(rate)} cannot be promised for {len(failed)} of the classes, so those go to "
                f"review. The next rates that can be promised are {', '.join(offers)}. {remedy}"
            )
        elif failed:
            self.note(
                f"An error rate of {percent(rate)} cannot be promised, so the model answers nothing. "
                f"The next rate that can be promised is {self._offer(curves[0], rate, risk, 0)}. {remedy} "
                f"{WITHOUT_PROMISE}"
            )

    def _offer(self, curve: RiskCoverageCurve, above: float, risk: float, label: int) -> str:
        """The next rate that can be promised, and how much would then be answered."""
        if (rate := curve.next_provable_rate(above, risk)) is None:
            return NO_OFFER
        predicted = self.held_out.outputs.predicted
        images = np.sum(predicted == label) if self.promise.per_class else len(predicted)
        return f"{percent(rate)} (answering {curve.answered_at(curve.proved(rate, risk)) / images:.0%})"

    def _shortlists(self) -> ByClass:
        coverage, held_out = self.promise.coverage, self.held_out
        assert coverage is not None
        if held_out.role != "set-aside":
            self.note(f"Every shortlist holds all classes. {WHY_NO_PROOF[held_out.role]}")
            return ALL_CLASSES
        scores = true_class_scores(held_out.outputs, held_out.labels)
        thresholds = [shortlist_threshold(scores[mask], coverage) for mask in self._masks(held_out.labels)]
        if scarce := [label for label, threshold in enumerate(thresholds) if threshold == ALL_CLASSES]:
            needed = f"at least {2 * images_to_cover(coverage):,} calibration images"
            self.note(
                f"Too few images for a coverage of {percent(coverage)} of {self._named(scarce)}, so those are on every "
                f"shortlist. A class needs {needed}."
                if self.promise.per_class
                else f"A coverage of {percent(coverage)} takes {needed}, so every shortlist holds all classes."
            )
        return self._stored(thresholds)
