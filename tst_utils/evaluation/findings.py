"""What a check of a shipped model finds."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from tst_utils.decisions.accuracy_estimate import estimated_accuracy
from tst_utils.decisions.class_shares import ShareChange, usual_shares
from tst_utils.decisions.drift import (
    PREDICTED_CLASSES,
    Change,
    change_in_classes,
    change_in_values,
    changes_in_signals,
    drifted,
)
from tst_utils.decisions.held_out import FAMILIARITY, HeldOut
from tst_utils.evaluation.audit import ALL, Audit, Figures
from tst_utils.evaluation.survey import UNLABELLED, Survey
from tst_utils.metrics.outcomes import likeliest

STRICTER = 10  # Than a drift test, where the error of the estimated shares adds to the noise.


@dataclass(frozen=True)
class Comparison:
    """Of the new images with the held-out ones. No label has a part in it."""

    changes: dict[str, Change]
    classes: dict[str, tuple[float, float, Change]]
    """The predicted classes that drifted: each one's old share, its new one, and the change."""
    estimated_accuracy: float

    @classmethod
    def of(cls, survey: Survey, held_out: HeldOut) -> Self:
        sample, new = survey.sample, survey.predicted
        old = np.bincount(held_out.outputs.predicted, minlength=held_out.classes)
        changes = changes_in_signals(held_out.signals, sample.signals)
        changes[PREDICTED_CLASSES], by_label = change_in_classes(old, new)
        classes = {
            survey.model.classes[label]: (float(old[label] / old.sum()), float(new[label] / new.sum()), change)
            for label, change in by_label.items()
        }
        return cls(
            changes, classes, estimated_accuracy(sample.probabilities, sample.signals.get(FAMILIARITY), held_out)
        )

    @property
    def drifted(self) -> list[str]:
        names = drifted(self.changes)
        return [*names, PREDICTED_CLASSES] if self.classes and PREDICTED_CLASSES not in names else names

    @property
    def size(self) -> float:
        """The largest change that is a drift, or without one the largest of all."""
        return max(self.changes[name].size for name in self.drifted or self.changes)


@dataclass(frozen=True)
class Findings:
    survey: Survey
    comparison: Comparison | None
    """None for a model that was stored without held-out figures."""
    audit: Audit | None
    """None without labels."""
    notes: list[str]

    @classmethod
    def of(cls, survey: Survey, notes: list[str]) -> Self:
        model = survey.model
        comparison = Comparison.of(survey, model.held_out) if model.held_out else None
        audit = Audit.of(survey.labelled, model) if survey.labelled.count(ALL) else None
        return cls(survey, comparison, audit, notes)

    @property
    def shares_are_estimated(self) -> bool:
        """Else they are the labels' own."""
        return self.comparison is not None and self.survey.labelled.count(ALL) < self.survey.independent

    @cached_property
    def share_change(self) -> ShareChange | None:
        """None without a significant change of the class shares."""
        survey, held_out = self.survey, self.survey.model.held_out
        if held_out is None or self.comparison is None:
            return None
        counts = None if self.shares_are_estimated else survey.labelled.images
        changed = PREDICTED_CLASSES in self.comparison.drifted
        if counts is not None:
            if not counts.any():
                return None
            overall, classes = change_in_classes(held_out.counts, counts)
            changed = overall.is_drift(1) or bool(classes)
        return ShareChange.of(held_out, survey.sample.probabilities, counts) if changed else None

    @property
    def class_shares(self) -> np.ndarray:
        held_out, labelled = self.survey.model.held_out, self.survey.labelled
        if held_out is None or not self.shares_are_estimated:
            return labelled.images / labelled.count(ALL)
        return self.share_change.shares if self.share_change else usual_shares(held_out)

    def drifted_within_classes(self, held_out: HeldOut) -> list[str]:
        """The signals whose drift the new class shares do not explain. With labels, the accuracy is one."""
        sample, weights = self.survey.sample, self.share_change.growth[held_out.labels] if self.share_change else None
        changes = changes_in_signals(held_out.signals, sample.signals, weights)
        if (labelled := sample.labels != UNLABELLED).any():
            correct = (likeliest(sample.probabilities) == sample.labels)[labelled]
            changes["accuracy"] = change_in_values(1.0 * held_out.correct, 1.0 * correct, weights)
        return [name for name, change in changes.items() if change.is_drift(STRICTER * len(changes))]

    @property
    def breaks_promise(self) -> bool:
        return bool(self.audit and self.audit.contradictions)

    @property
    def fails(self) -> bool:
        return self.breaks_promise or bool(self.comparison and self.comparison.drifted)

    def to_dict(self) -> dict[str, Any]:
        """Rates are in percent."""
        survey, thresholds = self.survey, self.survey.model.thresholds
        promise = {name: _in_percent(value) for name, value in asdict(thresholds.promise).items()}
        figures: dict[str, Any] = {"n": survey.images, "independent": survey.independent}
        figures |= _comparison_figures(self.comparison)
        figures["class_shares"] = _by_name(survey.model.classes, self.class_shares)
        figures |= _by_name(("answered", "reviewed", "rejected"), survey.decisions / survey.images)
        figures["shortlist_size"] = survey.listed / survey.images
        figures["promise"] = promise | {"guaranteed": thresholds.guaranteed}
        if audit := self.audit:
            figures = figures | _labelled_figures(audit.overall) | {"answered": figures["answered"]}
            figures["labelled"] = audit.overall.images
            figures["promise_contradicted"] = self.breaks_promise
            figures["contradictions"] = audit.contradictions
            figures["per_class"] = {
                name: {"n": of_class.images, "predicted": of_class.predicted, **_labelled_figures(of_class)}
                for name, of_class in audit.per_class.items()
            }
        return figures | {"notes": self.notes}


def _in_percent(value: Any) -> Any:
    return round(100 * value, 10) if isinstance(value, float) else value


def _by_name(names: Sequence[str], shares: np.ndarray) -> dict[str, float]:
    return dict(zip(names, (100 * shares).tolist(), strict=True))


def _comparison_figures(comparison: Comparison | None) -> dict[str, Any]:
    if comparison is None:
        return dict.fromkeys(("drift", "drift_size", "signals", "drifted_classes", "estimated_accuracy"))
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
        "estimated_accuracy": 100 * comparison.estimated_accuracy,
    }


def _labelled_figures(figures: Figures) -> dict[str, Any]:
    values = {name: interval and interval.value for name, interval in figures.intervals.items()}
    ends = {name: interval and [interval.low, interval.high] for name, interval in figures.intervals.items()}
    return values | {"intervals": ends}
