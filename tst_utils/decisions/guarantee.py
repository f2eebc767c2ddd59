"""Set the thresholds that keep a promise, and say where it cannot be kept. Every job comes through here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tst_utils.config.promise import Promise
from tst_utils.decisions.abstention import Ladder, images_to_prove
from tst_utils.decisions.held_out import FAMILIARITY, HeldOut
from tst_utils.decisions.shortlists import images_to_cover, shortlist_threshold, true_class_scores
from tst_utils.decisions.statements import percent
from tst_utils.decisions.thresholds import ALL_CLASSES, NEVER, TOP_CLASS_ONLY, ByClass, Thresholds, just_below
from tst_utils.errors import TstError, some
from tst_utils.metrics.array_ops import as_float32
from tst_utils.storage.digests import derive_seed
from tst_utils.system.console import Note

NAMED_CLASSES = 20
ALWAYS_DIVIDED = 118  # From here on, the default promise can be made now or by a later export.
WHY_NO_PROOF = {
    "shared": "The images that set the thresholds also served the fit. `tst calibrate`, or `fit` with an error rate, "
    "sets others aside.",
    "resampled": "The thresholds rest on estimated class shares. For a promise, calibrate on new labelled images.",
}


def _risk(promise: Promise, classes: int) -> float:
    """Classes share it, so that all keep the rate at once. Then the whole does too."""
    return (1 - promise.confidence) / (classes if promise.per_class else 1)


def _too_few(promise: Promise, classes: int, pool: int, usable_share: float = 1) -> str:
    assert promise.error_rate is not None
    needed = math.ceil(2 * images_to_prove(promise.error_rate, _risk(promise, classes)) / usable_share)
    goal = f"an error rate of {percent(promise.error_rate)} at {percent(promise.confidence)} confidence"
    if promise.per_class:
        return f"To promise {goal}, each class needs at least {needed:,} calibration images, and none has so many."
    return (
        f"To promise {goal} takes at least {needed:,} calibration images, and there are {pool:,}: "
        f"give {math.ceil(10 * needed / pool) / 10:g} times as many, and more to answer more."
    )


def _no_guarantee(reason: str) -> TstError:
    return TstError(f"{reason} Without --confidence, the error rate is estimated instead.")


def check_enough_to_prove(promise: Promise, pool: int, classes: int) -> None:
    """As far as the count alone tells, so before any long work."""
    if promise.error_rate and pool // 2 < images_to_prove(promise.error_rate, _risk(promise, classes)):
        raise _no_guarantee(_too_few(promise, classes, pool))


def divide_pool(promise: Promise, pool: int, seed: int, always: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The rows that fit and choose the calibrator, and those that are set aside: half, unless that proves nothing.

    The draw ignores the labels, so that the halves are independent.
    """
    provable = promise.error_rate and pool // 2 >= images_to_prove(promise.error_rate, 1 - promise.confidence)
    divided = always or promise.coverage or provable or (promise.error_rate and pool >= ALWAYS_DIVIDED)
    order = np.random.PCG64(derive_seed("split", seed, "set aside")).random_raw(pool).argsort(kind="stable")
    aside = pool // 2 if divided else 0
    return np.sort(order[aside:]), np.sort(order[:aside])


@dataclass(frozen=True)
class ThresholdSetter:
    promise: Promise
    held_out: HeldOut
    classes: Sequence[str]
    note: Note
    needs_guarantee: bool = False

    def applied_to(self, earlier: Thresholds) -> Thresholds:
        """The OOD threshold and the class biases stay."""
        abstain_below, proved = self._abstention(earlier) if self.promise.error_rate else (0.0, True)
        shortlist_from = self._shortlists() if self.promise.coverage else TOP_CLASS_ONLY
        guaranteed = proved and self.held_out.role == "set-aside" and not self.promise.is_empty
        return replace(
            earlier,
            promise=self.promise,
            guaranteed=guaranteed,
            abstain_below=abstain_below,
            shortlist_from=shortlist_from,
        )

    def _groups(self, class_of_image: np.ndarray) -> list[np.ndarray]:
        """A mask for each set of images that has a threshold of its own."""
        if self.promise.per_class:
            return [class_of_image == label for label in range(len(self.classes))]
        return [np.ones(len(class_of_image), bool)]

    def _stored(self, thresholds: list[float]) -> ByClass:
        return thresholds if self.promise.per_class else thresholds[0]

    def _named(self, labels: Sequence[int]) -> str:
        return some([self.classes[label] for label in labels], NAMED_CLASSES)

    def _ladders(self, eligible: np.ndarray) -> list[Ladder]:
        outputs = self.held_out.outputs
        confidence, correct = as_float32(outputs.confidence), self.held_out.correct
        masks = (group & eligible for group in self._groups(outputs.predicted))
        return [Ladder.of(confidence[mask], correct[mask]) for mask in masks]

    def _abstention(self, earlier: Thresholds) -> tuple[ByClass, bool]:
        """The thresholds, and whether they are proved."""
        rate, risk, held_out = self.promise.error_rate, _risk(self.promise, len(self.classes)), self.held_out
        assert rate is not None
        familiar = np.ones(len(held_out), bool)
        if FAMILIARITY in held_out.signals:  # The promise is about answers, and a rejected image gets none.
            familiar = ~earlier.cutoffs(held_out.classes).is_ood(held_out.signals[FAMILIARITY])
        ladders = self._ladders(familiar)
        if reason := self._why_no_proof(ladders, images_to_prove(rate, risk)):
            if self.needs_guarantee:
                raise _no_guarantee(reason)
            self.note(f"The error rate is an estimate, not a promise. {reason}")
            ladders = self._ladders(np.ones(len(held_out), bool))
            thresholds = [ladder.estimated(rate) for ladder in ladders]
            self._note_estimates_out_of_reach(rate, thresholds)
        else:
            thresholds = [ladder.proved(rate, risk) for ladder in ladders]
            self._note_proofs_out_of_reach(rate, risk, thresholds, ladders)
        cleared = [
            NEVER if threshold == NEVER else just_below(threshold, ladder.thresholds)
            for threshold, ladder in zip(thresholds, ladders, strict=True)
        ]
        return self._stored(cleared), reason is None

    def _why_no_proof(self, ladders: list[Ladder], fewest: int) -> str | None:
        """No label has a say here: falling back on an estimate after a failed proof would break the promise."""
        held_out, classes = self.held_out, len(self.classes)
        if held_out.role != "resampled" and held_out.pool // 2 < fewest:
            return _too_few(self.promise, classes, held_out.pool)
        if held_out.role != "set-aside":
            return WHY_NO_PROOF[held_out.role]
        if all(ladder.images < fewest for ladder in ladders):
            usable = max(1, sum(ladder.images for ladder in ladders))
            return _too_few(self.promise, classes, held_out.pool, usable / len(held_out))
        return None

    def _note_estimates_out_of_reach(self, rate: float, thresholds: list[float]) -> None:
        if never := [label for label, threshold in enumerate(thresholds) if threshold == NEVER]:
            result = f"it never answers {self._named(never)}" if self.promise.per_class else "the model always abstains"
            self.note(
                f"No confidence is high enough for an error rate of {percent(rate)}, so {result}. "
                "Raise --error-rate, or give more images."
            )

    def _note_proofs_out_of_reach(
        self, rate: float, risk: float, thresholds: list[float], ladders: list[Ladder]
    ) -> None:
        fewest = images_to_prove(rate, risk)
        scarce = [label for label, ladder in enumerate(ladders) if ladder.images < fewest]
        failed = [label for label, threshold in enumerate(thresholds) if threshold == NEVER and label not in scarce]
        remedy = "`tst export DIR --error-rate R --out NEW` sets another rate, and more images lower what is possible."
        if scarce:
            self.note(
                f"Too few images to promise the error rate for {self._named(scarce)}, so those go to review. "
                f"A class needs at least {2 * fewest:,} calibration images."
            )
        if failed and self.promise.per_class:
            offers = [f"{self.classes[label]} {self._offer(ladders[label], risk, label)}" for label in failed]
            self.note(
                f"An error rate of {percent(rate)} cannot be promised for {len(failed)} of the classes, so those go to "
                f"review. The lowest rates that can be: {some(offers, NAMED_CLASSES)}. {remedy}"
            )
        elif failed:
            self.note(
                f"An error rate of {percent(rate)} cannot be promised, so the model answers nothing. "
                f"The lowest rate that can be is {self._offer(ladders[0], risk, 0)}. {remedy}"
            )

    def _offer(self, ladder: Ladder, risk: float, group: int) -> str:
        if (rate := ladder.lowest_provable_rate(risk)) is None:
            return "100%"
        predicted = self.held_out.outputs.predicted
        images = np.sum(predicted == group) if self.promise.per_class else len(predicted)
        return f"{percent(rate)} (answering {ladder.answered_at(ladder.proved(rate, risk)) / images:.0%})"

    def _shortlists(self) -> ByClass:
        coverage, held_out = self.promise.coverage, self.held_out
        assert coverage is not None
        scores = true_class_scores(held_out.outputs, held_out.labels)
        thresholds = [shortlist_threshold(scores[group], coverage) for group in self._groups(held_out.labels)]
        if held_out.role != "set-aside" and not self.promise.error_rate:  # Else that warning was given.
            self.note(f"The coverage is an estimate, not a promise. {WHY_NO_PROOF[held_out.role]}")
        if scarce := [label for label, threshold in enumerate(thresholds) if threshold == ALL_CLASSES]:
            needed = f"at least {2 * images_to_cover(coverage):,} calibration images"
            self.note(
                f"Too few images for a coverage of {percent(coverage)} of {self._named(scarce)}, so those are on every "
                f"shortlist. A class needs {needed}."
                if self.promise.per_class
                else f"A coverage of {percent(coverage)} takes {needed}, so every shortlist holds all classes."
            )
        return self._stored(thresholds)
