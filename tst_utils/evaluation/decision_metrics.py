"""What the served model decides on the test images, and on shifted and OOD ones. Nothing is chosen from this."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tst_utils.data.feature_set import FeatureSet, chunk_rows
from tst_utils.decisions.guarantee import RiskCoverageCurve
from tst_utils.evaluation.monitor import MISTAKES, Batch, Example, Extremes, LabelledSums, confidence_of_mistakes
from tst_utils.evaluation.scoring import EvaluationSets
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
    def of(cls, postprocessor: Postprocessor, sets: Iterable[FeatureSet]) -> Self:
        counts = cls()
        for images in sets:
            for batch in _batches(postprocessor, images):
                counts.add(batch)
        return counts

    def add(self, batch: Batch) -> None:
        decision, is_wrong = batch.output.decision, likeliest(batch.output.probabilities) != batch.labels
        self.images += len(decision)
        self.answered += int(np.sum(decision == ANSWER))
        self.reviewed += int(np.sum(decision == REVIEW))
        self.rejected += int(np.sum(decision == REJECT))
        self.wrong += int(np.sum(is_wrong & (decision == ANSWER)))
        self.listed += int(batch.output.shortlist.sum())

    @property
    def error(self) -> Interval | None:
        """The share of the answers that are wrong, in percent."""
        return share_interval(self.wrong, self.answered)


def _batches(postprocessor: Postprocessor, images: FeatureSet) -> Iterator[Batch]:
    """The outputs, a chunk at a time. An image's name is its row, so that only those that are shown are read."""
    for rows in chunk_rows(len(images)):
        names = [str(row) for row in range(len(images))[rows]]
        yield Batch(postprocessor(images.values[rows]), images.labels[rows], names.__getitem__)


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
        cls, postprocessor: Postprocessor, sets: EvaluationSets, classes: Sequence[str], find_image: FindImage
    ) -> Self:
        counts, by_class, mistakes = DecisionCounts(), LabelledSums(len(classes)), Extremes(MISTAKES, classes)
        confidence, correct = [], []
        for batch in _batches(postprocessor, sets.test):
            counts.add(batch)
            by_class.add(batch)
            mistakes.add(batch, confidence_of_mistakes(batch))
            familiar = batch.output.decision != REJECT
            confidence.append(batch.output.probabilities.max(1)[familiar])
            correct.append((likeliest(batch.output.probabilities) == batch.labels)[familiar])
        return cls(
            counts,
            by_class,
            RiskCoverageCurve.of(np.concatenate(confidence), np.concatenate(correct).astype(np.float64)),
            [_with_image(example, find_image) for example in mistakes.examples],
            DecisionCounts.of(postprocessor, sets.shift.values()) if sets.shift else None,
            {data: DecisionCounts.of(postprocessor, [images]) for data, images in sets.ood.items()},
        )
