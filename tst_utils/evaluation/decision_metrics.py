"""What the served model decides on the test images, and on shifted and OOD ones. Nothing is chosen from this."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tst_utils.data.feature_set import FeatureSet, chunk_rows
from tst_utils.decisions.guarantee import RiskCoverageCurve
from tst_utils.evaluation.monitor import MISTAKES, Batch, DecisionCounts, Example, Extremes, LabelledSums
from tst_utils.evaluation.scoring import EvaluationSets
from tst_utils.serving.postprocess import REJECT, Postprocessor

FindImage = Callable[[int], tuple[str, np.ndarray | None]]
"""From a row of the test set to its name, and its pixels if there are any."""


def _batches(postprocessor: Postprocessor, images: FeatureSet) -> Iterator[Batch]:
    """The outputs, a chunk at a time. An image's name is its row, so that only those that are shown are read."""
    for rows in chunk_rows(len(images)):
        names = [str(row) for row in range(len(images))[rows]]
        yield Batch(postprocessor(images.values[rows]), images.labels[rows], names.__getitem__)


def _decisions_on(postprocessor: Postprocessor, sets: Iterable[FeatureSet]) -> DecisionCounts:
    counts = DecisionCounts()
    for images in sets:
        for batch in _batches(postprocessor, images):
            counts.add(batch)
    return counts


@dataclass(frozen=True)
class DecisionMetrics:
    """What a served model decides on each set of an evaluation."""

    test: DecisionCounts
    by_class: LabelledSums
    may_answer: np.ndarray
    """A mask of the test images that are neither OOD nor unusual."""
    curve: RiskCoverageCurve
    """Of those."""
    mistakes: list[Example]
    shift: DecisionCounts | None
    ood: dict[str, DecisionCounts]
    """By the sets' names in the results."""

    @classmethod
    def of(
        cls, postprocessor: Postprocessor, sets: EvaluationSets, classes: Sequence[str], find_image: FindImage
    ) -> Self:
        counts, by_class, mistakes = DecisionCounts(), LabelledSums(len(classes)), Extremes(MISTAKES, classes)
        may_answer, confidence, correct = [], [], []
        for batch in _batches(postprocessor, sets.test):
            counts.add(batch)
            by_class.add(batch)
            mistakes.add(batch, batch.confidence_of_mistakes)
            output = batch.output
            may_answer.append((output.decision != REJECT) & (True if output.unusual is None else ~output.unusual))
            confidence.append(output.probabilities.max(1)[may_answer[-1]])
            correct.append((batch.predicted == batch.labels)[may_answer[-1]])
        images = [(example, *find_image(int(example.name))) for example in mistakes.examples]
        return cls(
            counts,
            by_class,
            np.concatenate(may_answer),
            RiskCoverageCurve.of(np.concatenate(confidence), np.concatenate(correct).astype(np.float64)),
            [example._replace(name=name, pixels=pixels) for example, name, pixels in images],
            _decisions_on(postprocessor, sets.shift.values()) if sets.shift else None,
            {data: _decisions_on(postprocessor, [images]) for data, images in sets.ood.items()},
        )
