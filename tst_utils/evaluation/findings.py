"""What a check of a shipped model finds."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from tst_utils.decisions.accuracy_estimate import estimated_accuracy
from tst_utils.decisions.class_shares import estimated_shares
from tst_utils.decisions.drift import PREDICTED_CLASSES, Change, change_in_classes, changes_in_signals, drifted
from tst_utils.decisions.held_out import FAMILIARITY, HeldOut
from tst_utils.evaluation.audit import Audit, Figures
from tst_utils.evaluation.survey import Survey


@dataclass(frozen=True)
class Comparison:
    """Of the new images with the held-out ones. No label has a part in it."""

    changes: dict[str, Change]
    estimated_accuracy: float
    estimated_shares: np.ndarray

    @classmethod
    def of(cls, survey: Survey, held_out: HeldOut) -> Self:
        sample, predicted = survey.sample, np.bincount(held_out.outputs.predicted, minlength=held_out.classes)
        changes = changes_in_signals(held_out.signals, sample.signals)
        changes[PREDICTED_CLASSES] = change_in_classes(predicted, survey.predicted)
        accuracy = estimated_accuracy(sample.probabilities, sample.signals.get(FAMILIARITY), held_out)
        return cls(changes, accuracy, estimated_shares(sample.probabilities, held_out))

    @property
    def drifted(self) -> list[str]:
        return drifted(self.changes)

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
        audit = Audit.of(survey.labelled, model) if survey.labelled.images.any() else None
        return cls(survey, comparison, audit, notes)

    @property
    def shares_are_estimated(self) -> bool:
        """Else they are the labels' own."""
        return self.comparison is not None and self.survey.labelled.images.sum() < self.survey.images

    @property
    def class_shares(self) -> np.ndarray:
        if self.comparison and self.shares_are_estimated:
            return self.comparison.estimated_shares
        return self.survey.labelled.images / self.survey.labelled.images.sum()

    def drifted_within_classes(self, held_out: HeldOut) -> list[str]:
        """The signals whose drift the new class shares do not explain."""
        return drifted(changes_in_signals(held_out.resampled(self.class_shares).signals, self.survey.sample.signals))

    @property
    def fails(self) -> bool:
        return bool(self.to_dict()["drift"])

    def to_dict(self) -> dict[str, Any]:
        """Rates are in percent."""
        survey, thresholds = self.survey, self.survey.model.thresholds
        promise = {name: _in_percent(value) for name, value in asdict(thresholds.promise).items()}
        figures: dict[str, Any] = {"n": survey.images, **_comparison_figures(self.comparison)}
        figures["class_shares"] = _by_name(survey.model.classes, self.class_shares)
        figures |= _by_name(("answered", "reviewed", "rejected"), survey.decisions / survey.images)
        figures["shortlist_size"] = survey.listed / survey.images
        figures["promise"] = promise | {"guaranteed": thresholds.guaranteed}
        if audit := self.audit:
            figures = figures | _labelled_figures(audit.overall) | {"answered": figures["answered"]}
            figures["labelled"] = audit.overall.images
            figures["promise_contradicted"] = bool(audit.contradictions)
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
        return dict.fromkeys(("drift", "drift_size", "signals", "estimated_accuracy"))
    return {
        "drift": bool(comparison.drifted),
        "drift_size": 100 * comparison.size,
        "signals": {
            name: asdict(change) | {"size": 100 * change.size, "drift": name in comparison.drifted}
            for name, change in comparison.changes.items()
        },
        "estimated_accuracy": 100 * comparison.estimated_accuracy,
    }


def _labelled_figures(figures: Figures) -> dict[str, Any]:
    values = {name: interval and interval.value for name, interval in figures.intervals.items()}
    ends = {name: interval and [interval.low, interval.high] for name, interval in figures.intervals.items()}
    return values | {"intervals": ends}
