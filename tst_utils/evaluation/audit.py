"""What labels show about a shipped model, and whether they contradict its promise."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import bdtrc

from tst_utils.decisions.shortlists import conformal_rank
from tst_utils.decisions.statements import percent
from tst_utils.evaluation.survey import LabelledSums
from tst_utils.metrics.bootstrap import LOW, Interval
from tst_utils.metrics.proportions import beta_binomial_cdf, ece_interval, share_interval
from tst_utils.serving.shipped import Shipped

ALL = slice(None)


@dataclass(frozen=True)
class Figures:
    """Of all classes or of one. A figure is None where it has no image."""

    images: int
    predicted: int
    intervals: dict[str, Interval | None]

    @classmethod
    def of(cls, sums: LabelledSums, label: int | slice) -> Self:
        tally = sums.tally(label)
        images, predicted, answered = sums.count(label), int(tally.count.sum()), sums.answered[label].sum()
        intervals = {
            "accuracy": share_interval(sums.right[label].sum(), images),
            "ece": ece_interval(tally),
            "answered": share_interval(answered, predicted),
            "error_among_answered": share_interval(sums.wrong[label].sum(), answered),
            "coverage": share_interval(sums.covered[label].sum(), images),
        }
        return cls(images, predicted, intervals)


@dataclass(frozen=True)
class Audit:
    overall: Figures
    per_class: dict[str, Figures]
    contradictions: list[str]

    @classmethod
    def of(cls, sums: LabelledSums, model: Shipped) -> Self:
        per_class = {name: Figures.of(sums, label) for label, name in enumerate(model.classes)}
        return cls(Figures.of(sums, ALL), per_class, _contradictions(sums, model))


def _chance_of_coverage(covered: int, images: int, held_out: int, coverage: float) -> float:
    """Of so few being covered. The promise is a mean over calibrations, around which one's own coverage is a beta."""
    rank = min(conformal_rank(held_out, coverage), held_out)
    return beta_binomial_cdf(covered, images, rank, held_out + 1 - rank) if rank else 1.0


def _contradictions(sums: LabelledSums, model: Shipped) -> list[str]:
    """One-sided tests at 2.5%, as the ends of the intervals are. The classes' own tests share another 2.5%."""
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
        if promise.coverage and _chance_of_coverage(covered, images, held_out[label].sum(), promise.coverage) < level:
            rate = percent(promise.coverage)
            found.append(f"the shortlists cover {covered / images:.1%} of the images{of_class}, against {rate}")
    return found
