"""What a check finds: drift, the figures by any labels, an estimate of the accuracy, and what to do."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from scipy.special import bdtrc, ndtri

from tst_utils.decisions.drift import (
    PREDICTED_CLASSES,
    Change,
    ShareChange,
    change_in_classes,
    change_in_values,
    changes_in_signals,
    drifted,
    estimated_accuracy,
    usual_shares,
)
from tst_utils.decisions.guarantee import conformal_rank
from tst_utils.decisions.thresholds import OOD_SCORE, SHIFT_SCORE, HeldOut, percent
from tst_utils.evaluation.monitor import ALL, UNLABELLED, LabelledSums, StreamingStats
from tst_utils.metrics.intervals import LOW, Interval, beta_binomial_cdf, share_interval
from tst_utils.metrics.outcomes import likeliest
from tst_utils.serving.model import AnyModel
from tst_utils.serving.postprocess import ANSWER, DECISIONS

STRICTER = 10  # Than a drift test, where the error of the estimated shares adds to the noise.
TOO_FEW_ANSWERS = 0.1  # A share of the images.
FEW_IMAGES = 50  # Among fewer, only a large drift shows.
FEWEST_TO_EXPLAIN = 30
PICKED_BELOW = 0.002  # For each of six one-sided tests, so that about 1% of random samples fail one.
POWER = 0.8  # The labels that are asked for show twice the promised error so often.
FOR_AN_ACCURACY = 200  # Without an error rate. So many labels measure an accuracy of 85% to 5 points.


def _chance_of_coverage(covered: int, images: int, held_out: int, coverage: float) -> float:
    """The chance that so few are covered. One calibration's coverage has a beta distribution around the promise."""
    rank = min(conformal_rank(held_out, coverage), held_out)
    return beta_binomial_cdf(covered, images, rank, held_out + 1 - rank) if rank else 1.0


def _are_picked_by_decision(by_decision: np.ndarray) -> bool:
    """Whether some decision has more of the labels, or fewer, than a random sample of the images would give it."""
    from scipy.stats import hypergeom  # Slow to import.

    images, labelled = by_decision[:, 0], by_decision[:, 1]
    if images[ANSWER] and not labelled[ANSWER]:
        return True
    drawn = hypergeom(images.sum(), images, labelled.sum())
    return bool(np.minimum(drawn.cdf(labelled), drawn.sf(labelled - 1)).min() < PICKED_BELOW)


def _contradictions(sums: LabelledSums, model: AnyModel, are_random: bool) -> list[str]:
    """The promises that fail a one-sided test at 2.5%. The classes' own tests share another 2.5%.

    Labels that were picked by decision can test only the error among the answers.
    """
    promise, classes = model.thresholds.promise, len(model.classes)
    held_out = np.bincount(model.held_out.labels if model.held_out else np.empty(0, int), minlength=classes)
    groups: list[tuple[int | slice, str, float]] = [(ALL, "", LOW)]
    if promise.per_class:
        groups += [(label, f" of {name}", LOW / classes) for label, name in enumerate(model.classes)]
    found = []
    for label, of_class, level in groups:
        wrong, answered = sums.wrong[label].sum(), sums.answered[label].sum()
        if promise.error_rate and wrong and bdtrc(wrong - 1, answered, promise.error_rate) < level:
            rate = percent(promise.error_rate)
            found.append(f"{wrong / answered:.1%} of the answers{of_class} are wrong, against {rate}")
        covered, images = sums.covered[label].sum(), sums.count(label)
        if (
            are_random
            and promise.coverage
            and _chance_of_coverage(covered, images, held_out[label].sum(), promise.coverage) < level
        ):
            rate = percent(promise.coverage)
            found.append(f"the shortlists cover {covered / images:.1%} of the images{of_class}, against {rate}")
    return found


@dataclass(frozen=True)
class Comparison:
    """The new images against the held-out ones. No label has a part in it."""

    changes: dict[str, Change]
    classes: dict[str, tuple[float, float, Change]]
    """The predicted classes that drifted: each one's old share, its new one, and the change."""

    @classmethod
    def of(cls, stats: StreamingStats, held_out: HeldOut) -> Self:
        sample, new = stats.sample, stats.predicted
        old = np.bincount(held_out.outputs.predicted, minlength=held_out.classes)
        changes = changes_in_signals(held_out.signals, sample.signals)
        if stats.from_calibration == stats.images:  # Half of them are that score's own reference.
            changes.pop(SHIFT_SCORE, None)
        changes[PREDICTED_CLASSES], by_label = change_in_classes(old, new)
        classes = {
            stats.model.classes[label]: (float(old[label] / old.sum()), float(new[label] / new.sum()), change)
            for label, change in by_label.items()
        }
        return cls(changes, classes)

    @property
    def drifted(self) -> list[str]:
        names = drifted(self.changes)
        return [*names, PREDICTED_CLASSES] if self.classes and PREDICTED_CLASSES not in names else names

    @property
    def size(self) -> float:
        """The largest change that is a drift, or without one the largest of all."""
        return max(self.changes[name].size for name in self.drifted or self.changes)


class Advice(NamedTuple):
    action: Literal["carry on", "label", "calibrate again"]
    reason: str
    images: int | None = None
    """How many random images to label."""

    @property
    def line(self) -> str:
        action = f"label {self.images:,} random images" if self.images else self.action
        return f"{action.capitalize()}: {self.reason}."


def _answers_to_test(rate: float) -> float:
    """The labelled answers that would show twice this error rate, by the test of `_contradictions`."""
    worse = min(2 * rate, (1 + rate) / 2)
    spreads = ndtri(1 - LOW) * math.sqrt(rate * (1 - rate)) + ndtri(POWER) * math.sqrt(worse * (1 - worse))
    return float(spreads / (worse - rate)) ** 2


@dataclass(frozen=True)
class Findings:
    """All that a check finds."""

    stats: StreamingStats
    comparison: Comparison | None
    """None for a model that was stored without held-out figures."""
    overall: dict[str, Interval | None]
    """The figures by the labels. Empty, as is the next, without labels that are a random sample."""
    per_class: list[dict[str, Interval | None]]
    contradictions: list[str]
    notes: list[str]

    @classmethod
    def of(cls, stats: StreamingStats, notes: list[str]) -> Self:
        model, sums = stats.model, stats.labelled
        comparison = Comparison.of(stats, model.held_out) if model.held_out else None
        if not sums.count(ALL):
            return cls(stats, comparison, {}, [], [], notes)
        if sums.count(ALL) < stats.independent and _are_picked_by_decision(stats.by_decision):
            return cls(stats, comparison, {}, [], _contradictions(sums, model, False), notes)
        per_class = [sums.figures(label) for label in range(sums.classes)]
        return cls(stats, comparison, sums.figures(ALL), per_class, _contradictions(sums, model, True), notes)

    @property
    def by_decision(self) -> dict[str, tuple[int, int, Interval | None]]:
        """For each decision: its images, its labelled ones, and the accuracy on those. Empty without labels."""
        rows = zip(DECISIONS, self.stats.by_decision.tolist(), strict=True)
        found = {name: (images, labelled, share_interval(right, labelled)) for name, (images, labelled, right) in rows}
        return found if self.stats.labelled.count(ALL) else {}

    @property
    def error_among_answered(self) -> Interval | None:
        return share_interval(self.stats.labelled.wrong.sum(), self.stats.labelled.answered.sum())

    @property
    def shares_are_estimated(self) -> bool:
        """Whether the new class shares are estimated, and not counted from labels."""
        return self.comparison is not None and self.stats.labelled.count(ALL) < self.stats.independent

    @cached_property
    def share_change(self) -> ShareChange | None:
        """The change of the class shares, if it is significant."""
        stats, held_out = self.stats, self.stats.model.held_out
        if held_out is None or self.comparison is None:
            return None
        counts = None if self.shares_are_estimated else stats.labelled.images
        changed = PREDICTED_CLASSES in self.comparison.drifted
        if counts is not None:
            if not counts.any():
                return None
            overall, classes = change_in_classes(held_out.counts, counts)
            changed = overall.is_drift(1) or bool(classes)
        return ShareChange.of(held_out, stats.sample.probabilities, counts) if changed else None

    @property
    def class_shares(self) -> np.ndarray:
        held_out, labelled = self.stats.model.held_out, self.stats.labelled
        if held_out is None or not self.shares_are_estimated:
            return labelled.images / labelled.count(ALL)
        return self.share_change.shares if self.share_change else usual_shares(held_out)

    def drifted_within_classes(self, held_out: HeldOut) -> list[str]:
        """The signals whose drift the new class shares do not explain. With labels, the accuracy is one."""
        sample, weights = self.stats.sample, self.share_change.growth[held_out.labels] if self.share_change else None
        changes = changes_in_signals(held_out.signals, sample.signals, weights)
        if self.overall and (labelled := sample.labels != UNLABELLED).any():
            correct = (likeliest(sample.probabilities) == sample.labels)[labelled]
            changes["accuracy"] = change_in_values(1.0 * held_out.correct, 1.0 * correct, weights)
        return [name for name, change in changes.items() if change.is_drift(STRICTER * len(changes))]

    @cached_property
    def estimated_accuracy(self) -> Interval | None:
        """None without held-out figures, or where it cannot be trusted."""
        sample, held_out = self.stats.sample, self.stats.model.held_out
        if held_out is None or self.comparison is None:
            return None
        moved = self.comparison.changes[PREDICTED_CLASSES].size
        if self.share_change and not self.drifted_within_classes(held_out):
            weights = self.share_change.growth[held_out.labels]
            # That test has no power where a class with few held-out images has grown.
            moved = 0 if weights.sum() ** 2 >= FEWEST_TO_EXPLAIN * (weights @ weights) else moved
        return estimated_accuracy(sample.probabilities, sample.signals.get(OOD_SCORE), held_out, moved)

    @property
    def advice(self) -> Advice:
        stats, thresholds, held_out = self.stats, self.stats.model.thresholds, self.stats.model.held_out
        rate, answered = thresholds.promise.error_rate, stats.decisions.answered / stats.images
        if self.breaks_promise:
            return Advice("calibrate again", "the promise is broken")
        if thresholds.answers_nothing:
            return Advice("calibrate again", "the model answers nothing")
        needed = _answers_to_test(rate) / max(answered, TOO_FEW_ANSWERS) if rate else FOR_AN_ACCURACY
        random_labels = stats.labelled.count(ALL) if self.overall else 0
        to_label = 10 * math.ceil(max(needed - random_labels, needed / 4) / 10)
        if stats.from_calibration == stats.images:
            return Advice("label", "these ones calibrated the model, so only new ones can test it", to_label)
        accuracy = self.overall.get("accuracy", self.estimated_accuracy)
        usual = held_out and share_interval(held_out.correct.sum(), len(held_out))
        has_fallen, error = accuracy and usual and accuracy.high < usual.low, self.error_among_answered
        if self.comparison and not self.comparison.drifted:
            if self.overall and has_fallen:
                return Advice("calibrate again", "no drift was found, but the labels show that the accuracy has fallen")
            if stats.independent < FEW_IMAGES:
                return Advice("label", "these are too few to show a drift", to_label)
            return Advice("carry on", f"no drift was found{', and the labels show no fault' if self.overall else ''}")

        change = "the images have drifted" if self.comparison else "drift cannot be tested"
        if answered < TOO_FEW_ANSWERS:
            return Advice("calibrate again", f"{change}, and the model answers only {answered:.0%} of them")
        if rate and error and error.high <= 2 * 100 * rate:
            return Advice("carry on", f"{change}, but the labels show at most {error.high:.1f}% of the answers wrong")
        if accuracy is None:
            return Advice("calibrate again", f"{change} too far for an estimate of the accuracy")
        if has_fallen:
            return Advice(
                "calibrate again", f"{change}, and the {'' if self.overall else 'estimated '}accuracy has fallen"
            )
        if not rate and random_labels >= needed:
            return Advice("carry on", f"{change}, but the labels show no fall in the accuracy")
        doubt = "whether the promise still holds" if rate else "the accuracy"
        return Advice("label", f"{change}, and it takes {'more ' * bool(self.overall)}labels to tell {doubt}", to_label)

    @property
    def breaks_promise(self) -> bool:
        return bool(self.contradictions)

    @property
    def fails(self) -> bool:
        return self.breaks_promise or bool(self.comparison and self.comparison.drifted)

    def to_dict(self) -> dict[str, Any]:
        """What `tst check --json` prints. Rates are in percent."""
        stats, counts, sums, model = self.stats, self.stats.decisions, self.stats.labelled, self.stats.model
        promise = {
            name: round(100 * value, 10) if isinstance(value, float) else value
            for name, value in asdict(model.thresholds.promise).items()
        }
        advice, estimate = self.advice, self.estimated_accuracy
        figures = {
            "n": stats.images,  # A later check knows its own file by this first key.
            "independent": stats.independent,
            "advice": advice.action,
            "images_to_label": advice.images,
            **_comparison_figures(self.comparison),
            "estimated_accuracy": estimate and estimate.value,
            "estimated_accuracy_interval": estimate and [estimate.low, estimate.high],
            "class_shares": dict(zip(model.classes, (100 * self.class_shares).tolist(), strict=True)),
            **{name: 100 * (vars(counts)[name] / stats.images) for name in ("answered", "reviewed", "rejected")},
            "unusual": 100 * counts.unusual / stats.images if model.thresholds.reviews_unusual else None,
            "shortlist_size": counts.listed / stats.images,
            "promise": promise | {"guaranteed": model.thresholds.guaranteed},
        }
        if self.by_decision:
            labelled = self.overall or dict.fromkeys(sums.figures(ALL)) | {
                "error_among_answered": self.error_among_answered
            }
            figures |= _labelled_figures(labelled) | {"answered": figures["answered"], "labelled": sums.count(ALL)}
            figures |= {"promise_contradicted": self.breaks_promise, "contradictions": self.contradictions}
            figures["labels_are_random"] = bool(self.overall)
            figures["by_decision"] = {
                name: {"n": images, "labelled": known} | _labelled_figures({"accuracy": accuracy})
                for name, (images, known, accuracy) in self.by_decision.items()
            }
        if self.overall:
            figures["per_class"] = {
                name: {"n": sums.count(label), "predicted": int(sums.tally(label).count.sum())}
                | _labelled_figures(self.per_class[label])
                for label, name in enumerate(model.classes)
            }
        return figures | {"notes": self.notes}


def _comparison_figures(comparison: Comparison | None) -> dict[str, Any]:
    if comparison is None:
        return dict.fromkeys(("drift", "drift_size", "signals", "drifted_classes"))
    return {
        "drift": bool(comparison.drifted),
        "drift_size": 100 * comparison.size,
        "signals": {
            name: asdict(change) | {"size": 100 * change.size, "drift": name in comparison.drifted}
            for name, change in comparison.changes.items()
        },
        "drifted_classes": {
            name: asdict(change) | {"size": 100 * change.size, "held_out": 100 * old, "new": 100 * new}
            for name, (old, new, change) in comparison.classes.items()
        },
    }


def _labelled_figures(figures: dict[str, Interval | None]) -> dict[str, Any]:
    values = {name: interval and interval.value for name, interval in figures.items()}
    ends = {name: interval and [interval.low, interval.high] for name, interval in figures.items()}
    return values | {"intervals": ends}
