"""What a calibration's report says to do: whether to ship, which classes to watch, and what more images would buy."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import bdtrc

from tst_utils.decisions.thresholds import Thresholds, percent
from tst_utils.errors import some
from tst_utils.evaluation.decision_metrics import DecisionMetrics
from tst_utils.evaluation.findings import TOO_FEW_ANSWERS
from tst_utils.evaluation.learning_curve import Point
from tst_utils.metrics.intervals import beta_binomial_cdf, share_interval
from tst_utils.report.tables import Cell, Number, Table

FEW_ANSWERS = 0.75  # A share of the images.
FALSE_ALARMS = 0.05  # For all classes together.
ACCURACY_GAP = 0.1
WORTHWHILE = 0.02  # A gain in the accuracy or in the share answered.
NAMED_CLASSES = 5


@dataclass(frozen=True)
class Verdict:
    """It reads the test images, and changes nothing of the model."""

    classes: Sequence[str]
    thresholds: Thresholds
    decisions: DecisionMetrics
    warnings: int
    unseen: Sequence[int]
    """The classes without a held-out image."""

    @property
    def line(self) -> str:
        if obstacle := self._obstacle():
            return f"Not yet: {obstacle}."
        if limits := self._limits():
            return f"Ship with these limits: {'; '.join(limits)}."
        rate = percent(self.thresholds.promise.error_rate or 0)
        return f"Ship: it answers {self._answered:.0%} of the images, and at most {rate} of its answers are wrong."

    @property
    def _answered(self) -> float:
        return self.decisions.test.answered / self.decisions.test.images

    def _obstacle(self) -> str | None:
        rate, test, sums = self.thresholds.promise.error_rate, self.decisions.test, self.decisions.by_class
        predicted = [sums.tally(label).count.sum() for label in range(sums.classes)]
        accuracy = share_interval(sums.right.sum(), test.images)
        assert accuracy is not None
        if rate and self.thresholds.answers_nothing:
            return f"an error rate of {percent(rate)} is not proved, so no image gets an answer"
        if accuracy.low <= 100 * (sums.images @ predicted) / test.images**2:
            return f"its accuracy of {accuracy.value:.0f}% on {test.images:,} images cannot be told from chance"
        if rate and test.error and test.error.low > 100 * rate:
            return f"{test.error.value:.1f}% of its answers to the test images are wrong, against {percent(rate)}"
        return f"it answers only {self._answered:.0%} of the images" if self._answered < TOO_FEW_ANSWERS else None

    def _limits(self) -> list[str]:
        limits = {
            "no error rate is promised": not self.thresholds.promise.error_rate,
            f"it answers only {self._answered:.0%} of the images": self._answered < FEW_ANSWERS,
            f"it does badly on {self._named(list(self._weak))}": self._weak,
            f"it never answers {self._named(self._never_answered)}": self._never_answered,
            f"no promise covers {self._named(self.unseen)}": self.unseen and self.thresholds.guaranteed,
            f"read the {'warning' if self.warnings == 1 else 'warnings'}": self.warnings,
        }
        return [limit for limit, applies in limits.items() if applies]

    def _named(self, labels: Sequence[int]) -> str:
        return some([f"'{self.classes[label]}'" for label in labels], NAMED_CLASSES)

    @cached_property
    def _weak(self) -> dict[int, str]:
        """The classes that do worse than the rest or than the promise beyond noise, the worst first, and how."""
        sums, rate = self.decisions.by_class, self.thresholds.promise.error_rate
        level = FALSE_ALARMS / (2 * len(self.classes))
        recall, overall = sums.right / sums.images.clip(1), sums.right.sum() / sums.images.sum()
        right_others, others = sums.right.sum() - sums.right, sums.images.sum() - sums.images
        is_missed = recall <= right_others / others.clip(1) - ACCURACY_GAP
        for label in np.flatnonzero(is_missed).tolist():  # Fisher's exact test.
            beta = right_others[label], others[label] - right_others[label] + 1
            is_missed[label] = beta_binomial_cdf(sums.right[label], sums.images[label], *beta) < level
        errs = bdtrc(sums.wrong - 1, sums.answered, rate or 1) < level
        weak = {}
        for label in sorted(np.flatnonzero(is_missed | errs).tolist(), key=recall.__getitem__):
            faults = {
                f"{recall[label]:.0%} of its images are recognised, against {overall:.0%} of all": is_missed[label],
                f"{sums.wrong[label]:,} of the {sums.answered[label]:,} answers that name it are wrong": errs[label],
            }
            weak[label] = ", and ".join(fault for fault, applies in faults.items() if applies)
        return weak

    @cached_property
    def _never_answered(self) -> list[int]:
        sums = self.decisions.by_class
        return np.flatnonzero((sums.images > 0) & (sums.answered == 0)).tolist() if sums.answered.any() else []

    def on_classes(self) -> list[str]:
        weak = list(self._weak.items())
        sentences = [f"The class '{self.classes[label]}' does badly: {how}." for label, how in weak[:NAMED_CLASSES]]
        if len(weak) > NAMED_CLASSES:
            sentences.append(f"So do {len(weak) - NAMED_CLASSES:,} more.")
        if never := self._never_answered:
            images = self.decisions.by_class.images[never].sum()
            sentences.append(f"It never answers {self._named(never)}, the label of {images:,} of the images.")
        return sentences or ["No class does badly beyond noise."]


def on_more_images(curve: Sequence[Point], images: int) -> str:
    """What twice as many `images` would buy, or four times as many where only those help."""
    now, *later = (point for point in curve if point.factor >= 1)
    for point in later:
        gains = []
        if point.answered is not None and now.answered is not None and point.answered - now.answered >= WORTHWHILE:
            gains.append(f"answer about {100 * (point.answered - now.answered):.0f} points more of the images")
        if point.accuracy - now.accuracy >= WORTHWHILE / 2:
            gains.append(f"raise its accuracy from {now.accuracy:.0%} to about {point.accuracy:.0%}")
        if gains:
            return (
                f"More photos would help: with {point.factor * images:,.0f} in place of {images:,}, it would on "
                f"average {', and '.join(gains)}. That is a rough projection."
            )
    most = later[-1].factor * images
    return f"More photos would buy little: by the learning curve, even {most:,.0f} would gain under 2 points."


def curve_table(curve: Sequence[Point], images: int) -> Table:
    rows: list[list[Cell]] = [
        [
            f"{point.factor * images:,.0f}",
            *(Number(100 * share, 0, unit="percent") for share in point[1:] if share is not None),
            "projected" if point.factor > 1 else "estimated",
        ]
        for point in curve
    ]
    header = ["Calibration images", "Accuracy", *(["Answered"] if curve[0].answered is not None else []), "Basis"]
    note = (
        "The share answered is the mean of simulated proofs, so it differs from this model's own, which had its luck. "
        "With a few hundred images, a projection of it can be 20 points off."
    )
    table = Table("learning-curve", "What more photos would buy", header, rows, [note] if "Answered" in header else [])
    return table.marking(f"{images:,}", "now")
