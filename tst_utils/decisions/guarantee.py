"""Set the thresholds that keep a promise, and say where it cannot be kept. Every job comes through here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tst_utils.config.promise import Promise
from tst_utils.decisions.abstention import Ladder, images_to_prove
from tst_utils.decisions.held_out import FAMILIARITY, HeldOut
from tst_utils.decisions.sample_size import risk_of, too_few, usable_share
from tst_utils.decisions.shortlists import images_to_cover, shortlist_threshold, true_class_scores
from tst_utils.decisions.statements import percent
from tst_utils.decisions.thresholds import ALL_CLASSES, NEVER, TOP_CLASS_ONLY, ByClass, Thresholds, just_below
from tst_utils.errors import some
from tst_utils.metrics.array_ops import as_float32
from tst_utils.system.console import Note

NAMED_CLASSES = 20
WHY_NO_PROOF = {
    "shared": "No images were held out of the fit. Give the promise to `tst calibrate` or to `fit`.",
    "resampled": "Its held-out images cannot stand for its new class shares. Calibrate on new labelled images.",
}
WITHOUT_PROMISE = "Its probabilities are still calibrated, and --error-rate none answers without a promise."


@dataclass(frozen=True)
class ThresholdSetter:
    promise: Promise
    held_out: HeldOut
    classes: Sequence[str]
    note: Note

    def applied_to(self, earlier: Thresholds) -> Thresholds:
        """The OOD threshold and the class biases stay."""
        thresholds = replace(
            earlier,
            promise=self.promise,
            abstain_below=self._abstention(earlier) if self.promise.error_rate else 0.0,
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

    def _ladders(self, eligible: np.ndarray) -> list[Ladder]:
        outputs = self.held_out.outputs
        confidence, correct = as_float32(outputs.confidence), self.held_out.correct
        masks = (mask & eligible for mask in self._masks(outputs.predicted))
        return [Ladder.of(confidence[mask], correct[mask]) for mask in masks]

    def _abstention(self, earlier: Thresholds) -> ByClass:
        rate, risk, held_out = self.promise.error_rate, risk_of(self.promise, len(self.classes)), self.held_out
        assert rate is not None
        familiar = np.ones(len(held_out), bool)
        if FAMILIARITY in held_out.signals:  # The promise is about answers, and a rejected image gets none.
            familiar = ~earlier.cutoffs(held_out.classes).is_ood(held_out.signals[FAMILIARITY])
        ladders = self._ladders(familiar)
        if reason := self._why_no_proof(ladders, rate, risk):
            self.note(f"The model answers nothing. {reason} {WITHOUT_PROMISE}")
            return NEVER
        thresholds = [ladder.proved(rate, risk) for ladder in ladders]
        self._note_out_of_reach(rate, risk, thresholds, ladders)
        cleared = [
            NEVER if threshold == NEVER else just_below(threshold, ladder.thresholds)
            for threshold, ladder in zip(thresholds, ladders, strict=True)
        ]
        return self._stored(cleared)

    def _why_no_proof(self, ladders: list[Ladder], rate: float, risk: float) -> str | None:
        held_out, classes, fewest = self.held_out, len(self.classes), images_to_prove(rate, risk)
        usable = usable_share(rejects=FAMILIARITY in held_out.signals)
        if held_out.role == "shared" and held_out.pool // 2 < fewest:
            return too_few(self.promise, classes, held_out.pool, usable / 2)
        if held_out.role != "set-aside":
            return WHY_NO_PROOF[held_out.role]
        if any(ladder.images >= fewest for ladder in ladders):
            return None
        familiar = max(1, sum(ladder.images for ladder in ladders))
        usable = min(usable * len(held_out), familiar) / held_out.pool
        reason = too_few(self.promise, classes, held_out.pool, usable, of_a_run=held_out.pool == len(held_out))
        if self.promise.per_class or ladders[0].next_provable_rate(rate, risk) is None:
            return reason
        return f"{reason} These can promise {self._offer(ladders[0], rate, risk, 0)}."

    def _note_out_of_reach(self, rate: float, risk: float, thresholds: list[float], ladders: list[Ladder]) -> None:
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
            offers = [
                f"{self._offer(ladders[label], rate, risk, label)} for '{self.classes[label]}'"
                for label in failed[:NAMED_CLASSES]
            ]
            self.note(
                f"An error rate of {percent(rate)} cannot be promised for {len(failed)} of the classes, so those go to "
                f"review. The next rates that can be promised are {', '.join(offers)}. {remedy}"
            )
        elif failed:
            self.note(
                f"An error rate of {percent(rate)} cannot be promised, so the model answers nothing. "
                f"The next rate that can be promised is {self._offer(ladders[0], rate, risk, 0)}. {remedy} "
                f"{WITHOUT_PROMISE}"
            )

    def _offer(self, ladder: Ladder, above: float, risk: float, label: int) -> str:
        if (rate := ladder.next_provable_rate(above, risk)) is None:
            return "100%"
        predicted = self.held_out.outputs.predicted
        images = np.sum(predicted == label) if self.promise.per_class else len(predicted)
        return f"{percent(rate)} (answering {ladder.answered_at(ladder.proved(rate, risk)) / images:.0%})"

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
