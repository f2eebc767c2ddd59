"""What the served model decides on the test images, and on shifted and OOD ones. Nothing is chosen from this."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tst_utils.data.feature_set import FeatureSet, chunk_rows
from tst_utils.decisions.guarantee import RiskCoverageCurve
from tst_utils.evaluation.monitor import MISTAKES, Batch, Example, Extremes, LabelledSums, confidence_of_mistakes
from tst_utils.evaluation.rows import EvaluationFeatures
from tst_utils.metrics.intervals import Interval, share_interval
from tst_utils.metrics.outcomes import likeliest
from tst_utils.serving.postprocess import ANSWER, REJECT, REVIEW, Postprocessor

FindImage = Callable[[int], tuple[str, np.ndarray | None]]
"""From a row of the test set to its name, and its pixels if there are any."""


@dataclass
class DecisionCounts:
    images: int = 0
    answered: int = 0
    reviewed: int = 0
    rejected: int = 0
    wrong: int = 0
    """Of the answers. It means nothing for OOD images, whose labels are not the model's."""
    listed: int = 0
    """The classes on all shortlists together."""

    @classmethod
    def of(cls, decider: Postprocessor, sets: Sequence[FeatureSet]) -> Self:
        counts = cls()
        for images in sets:
            for batch in _batches(decider, images):
                counts.add(batch)
        return counts

    def add(self, batch: Batch) -> None:
        decision, is_wrong = batch.verdicts.decision, likeliest(batch.verdicts.probabilities) != batch.labels
        self.images += len(decision)
        self.answered += int(np.sum(decision == ANSWER))
        self.reviewed += int(np.sum(decision == REVIEW))
        self.rejected += int(np.sum(decision == REJECT))
        self.wrong += int(np.sum(is_wrong & (decision == ANSWER)))
        self.listed += int(batch.verdicts.shortlist.sum())

    @property
    def error(self) -> Interval | None:
        """Among the answers, in percent."""
        return share_interval(self.wrong, self.answered)


def _batches(decider: Postprocessor, images: FeatureSet) -> Iterator[Batch]:
    """An image's name is its row, so that only the few that are shown need to be read."""
    for rows in chunk_rows(len(images)):
        names = [str(row) for row in range(len(images))[rows]]
        yield Batch(decider(images.values[rows]), images.labels[rows], names.__getitem__)


def _with_image(example: Example, find_image: FindImage) -> Example:
    name, pixels = find_image(int(example.name))
    return example._replace(name=name, pixels=pixels)


@dataclass(frozen=True)
class DecisionMetrics:
    test: DecisionCounts
    by_class: LabelledSums
    curve: RiskCoverageCurve
    """Of the test images that are not rejected."""
    mistakes: list[Example]
    shift: DecisionCounts | None
    ood: dict[str, DecisionCounts]
    """By the sets' names in the results."""

    @classmethod
    def of(
        cls, decider: Postprocessor, features: EvaluationFeatures, classes: Sequence[str], find_image: FindImage
    ) -> Self:
        counts, by_class, mistakes = DecisionCounts(), LabelledSums(len(classes)), Extremes(MISTAKES, classes)
        confidence, correct = [], []
        for batch in _batches(decider, features.test):
            counts.add(batch)
            by_class.add(batch)
            mistakes.add(batch, confidence_of_mistakes(batch))
            familiar = batch.verdicts.decision != REJECT
            confidence.append(batch.verdicts.probabilities.max(1)[familiar])
            correct.append((likeliest(batch.verdicts.probabilities) == batch.labels)[familiar])
        shifted = [images for data, sets in features.tallied.items() if data.startswith("shift/") for images in sets]
        return cls(
            counts,
            by_class,
            RiskCoverageCurve.of(np.concatenate(confidence), np.concatenate(correct).astype(np.float64)),
            [_with_image(example, find_image) for example in mistakes.examples],
            DecisionCounts.of(decider, shifted) if shifted else None,
            {data: DecisionCounts.of(decider, [images]) for data, images in features.ood.items()},
        )
