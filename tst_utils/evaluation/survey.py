"""One pass over a model's verdicts on new images, in memory that does not grow with their number."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tst_utils.config.stage_settings import DEFAULT_BINS
from tst_utils.data.appearance import appearance
from tst_utils.data.groups import one_of_each
from tst_utils.data.images import fingerprints_of
from tst_utils.decisions.held_out import CONFIDENCE, FAMILIARITY, output_signals, outputs_of
from tst_utils.metrics.calibration_error import Tally
from tst_utils.metrics.outcomes import bin_of, likeliest
from tst_utils.serving.decider import ANSWER, DECISIONS, Prediction, Verdicts
from tst_utils.serving.shipped import Shipped
from tst_utils.storage.digests import derive_seed

SAMPLE_IMAGES, SAMPLE_VALUES = 50_000, 10_000_000
UNUSUAL_IMAGES, MISTAKES = 24, 12
UNLABELLED, OTHER_CLASS = -1, -2
SEEN_BITS, PROBES = 27, 4  # 16 MB. Of a million different images, less than one passes for a copy.


@dataclass(frozen=True)
class Batch:
    verdicts: Verdicts
    labels: np.ndarray
    """Positions among the model's classes, UNLABELLED, or OTHER_CLASS for one that the model lacks."""
    name: Callable[[int], str]
    """Of a row of this batch."""
    pixels: np.ndarray | None = None
    rows: np.ndarray | None = None
    """In the whole data. None where no batch leaves any out."""


class Example(NamedTuple):
    """An image that a report shows."""

    name: str
    prediction: Prediction
    pixels: np.ndarray | None
    truth: str | None


class Extremes:
    """The images with the highest scores so far. Of equals, the earliest."""

    def __init__(self, most: int, classes: Sequence[str]) -> None:
        self._most, self._classes, self._seen = most, classes, 0
        self._heap: list[tuple[float, int, Example]] = []

    @property
    def examples(self) -> list[Example]:
        return [entry for *_, entry in sorted(self._heap, reverse=True)]

    def add(self, batch: Batch, scores: np.ndarray) -> None:
        """An image with a score of -inf is never kept."""
        for row in np.argsort(-scores, kind="stable")[: self._most].tolist():
            is_full = len(self._heap) == self._most
            if scores[row] <= (self._heap[0][0] if is_full else -np.inf):
                break
            push = heapq.heappushpop if is_full else heapq.heappush
            push(self._heap, (float(scores[row]), -(self._seen + row), self._example(batch, row)))
        self._seen += len(scores)

    def _example(self, batch: Batch, row: int) -> Example:
        pixels = None if batch.pixels is None else np.array(batch.pixels[row])
        label = int(batch.labels[row])
        truth = self._classes[label] if label >= 0 else {UNLABELLED: None, OTHER_CLASS: "another class"}[label]
        return Example(batch.name(row), batch.verdicts.prediction(row, self._classes), pixels, truth)


def confidence_of_mistakes(batch: Batch) -> np.ndarray:
    """Scores for `Extremes`."""
    probabilities = batch.verdicts.probabilities
    is_wrong = (batch.labels != UNLABELLED) & (likeliest(probabilities) != batch.labels)
    return np.where(is_wrong, probabilities.max(1), -np.inf)


class LabelledSums:
    """Each array has a count for each class."""

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.images, self.right, self.covered = np.zeros((3, classes), np.int64)
        """By the true class."""
        self.answered, self.wrong = np.zeros((2, classes), np.int64)
        """By the predicted class."""
        self.of_other_classes = 0
        self._tally = Tally(*np.zeros((5, classes * DEFAULT_BINS)))

    def add(self, batch: Batch, counted: np.ndarray | bool = True) -> None:
        rows = np.flatnonzero((batch.labels != UNLABELLED) & counted)
        labels, probabilities = batch.labels[rows], batch.verdicts.probabilities[rows]
        predicted, answered = likeliest(probabilities), batch.verdicts.decision[rows] == ANSWER
        known = labels != OTHER_CLASS
        labels = np.where(known, labels, (predicted + 1) % self.classes)  # Any wrong one.
        self.of_other_classes += int(np.sum(~known))
        np.add.at(self.images, labels, known)
        np.add.at(self.right, labels, predicted == labels)
        np.add.at(self.covered, labels, known & batch.verdicts.shortlist[rows, labels])
        np.add.at(self.answered, predicted, answered)
        np.add.at(self.wrong, predicted, answered & (predicted != labels))
        outcomes = outputs_of(probabilities).outcomes(labels)
        slots = predicted * DEFAULT_BINS + bin_of(outcomes.confidence, DEFAULT_BINS)
        self._tally += Tally.of(outcomes, self.classes * DEFAULT_BINS, slots)

    def count(self, label: int | slice) -> int:
        """Of the images of one class, or of all, with those that the model has no class for."""
        return int(self.images[label].sum()) + (self.of_other_classes if isinstance(label, slice) else 0)

    def tally(self, predicted: int | slice) -> Tally:
        """Of the images that were predicted as these classes."""
        by_class = (sums.reshape(self.classes, DEFAULT_BINS)[predicted] for sums in vars(self._tally).values())
        return Tally(*(sums.reshape(-1, DEFAULT_BINS).sum(0) for sums in by_class))


@dataclass
class Sample:
    """The images that are compared with the held-out ones: all, or of very many a random part."""

    probabilities: np.ndarray
    labels: np.ndarray
    signals: dict[str, np.ndarray] = field(default_factory=dict)

    def put(
        self, rows: np.ndarray, probabilities: np.ndarray, labels: np.ndarray, signals: dict[str, np.ndarray]
    ) -> None:
        self.probabilities[rows], self.labels[rows] = probabilities, labels
        for name, values in signals.items():
            if name not in self.signals:
                self.signals[name] = np.empty(len(self.labels))
            self.signals[name][rows] = values

    def first(self, count: int) -> "Sample":
        signals = {name: values[:count] for name, values in self.signals.items()}
        return Sample(self.probabilities[:count], self.labels[:count], signals)


class SeenImages:
    """A Bloom filter of fingerprints."""

    def __init__(self) -> None:
        self._bits = np.zeros(2**SEEN_BITS // 8, np.uint8)

    def add(self, fingerprints: np.ndarray) -> np.ndarray:
        """Returns the positions of the first of each that is new."""
        distinct, first = np.unique(fingerprints, return_index=True)
        slots = distinct[:, None] * np.arange(1, 2 * PROBES, 2, dtype=np.uint64) >> np.uint64(64 - SEEN_BITS)
        places, masks = slots // 8, (1 << slots % 8).astype(np.uint8)
        is_new = ~(self._bits[places] & masks).all(1)
        np.bitwise_or.at(self._bits, places, masks)
        return first[is_new]


class Survey:
    """The decisions are counted on all images. The rest is of the `independent` ones.

    Those are a random image of each group, and one of identical images. Images that calibrated the model would flatter
    it and hide a drift: their labels never count, and they count for drift only while there are no others.
    """

    def __init__(self, model: Shipped, most_images: int, groups: np.ndarray | None = None) -> None:
        self.model, classes = model, len(model.classes)
        self.images = self.independent = self.listed = self.from_calibration = 0
        self.decisions = np.zeros(len(DECISIONS), np.int64)
        self.predicted = np.zeros(classes, np.int64)
        self.labelled = LabelledSums(classes)
        self._drawn = None if groups is None else np.bincount(one_of_each(groups), minlength=most_images) > 0
        size = min(most_images, SAMPLE_IMAGES, SAMPLE_VALUES // classes)
        self._sample = Sample(np.empty((size, classes)), np.empty(size, np.int64))
        self._generator = np.random.default_rng(derive_seed("check"))
        self.unusual = Extremes(UNUSUAL_IMAGES, model.classes)
        """The least familiar. Of predictions, the least confident."""
        self.mistakes = Extremes(MISTAKES, model.classes)

    @property
    def sample(self) -> Sample:
        return self._sample.first(self.independent)

    @cached_property
    def _seen(self) -> SeenImages:
        return SeenImages()

    def add(self, batch: Batch) -> None:
        verdicts, (counted, known) = batch.verdicts, self._independent_in(batch)
        batch = replace(batch, labels=np.where(known, UNLABELLED, batch.labels))
        self._add_to_sample(batch, np.flatnonzero(counted))
        self.unusual.add(batch, -(verdicts.probabilities.max(1) if verdicts.ood_score is None else verdicts.ood_score))
        self.images += len(batch.labels)
        self.independent += int(counted.sum())
        self.listed += int(verdicts.shortlist.sum())
        np.add.at(self.decisions, verdicts.decision, 1)
        np.add.at(self.predicted, likeliest(verdicts.probabilities), counted)
        if (batch.labels[counted] != UNLABELLED).any():
            self.labelled.add(batch, counted)
        self.mistakes.add(batch, confidence_of_mistakes(batch))

    def _independent_in(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """A mask of them, and one of the calibration images."""
        rows = self.images + np.arange(len(batch.labels)) if batch.rows is None else batch.rows
        counted = np.ones(len(rows), bool) if self._drawn is None else self._drawn[rows]
        if batch.pixels is None:
            return counted, np.zeros(len(rows), bool)
        fingerprints, held_out = fingerprints_of(batch.pixels), self.model.held_out
        known = held_out.knows(fingerprints) if held_out else np.zeros(len(rows), bool)
        if self.from_calibration == self.images and not known.all():
            self.independent = self.predicted[:] = 0
        self.from_calibration += int(known.sum())
        if self.from_calibration < self.images + len(rows):
            counted &= ~known
        first = np.flatnonzero(counted)[self._seen.add(fingerprints[counted])]
        return np.bincount(first, minlength=len(rows)) > 0, known

    def _add_to_sample(self, batch: Batch, counted: np.ndarray) -> None:
        # A reservoir (Vitter, 1985), since copies and damaged images leave the number of images open until the end.
        seen, size = self.independent + np.arange(len(counted)), len(self._sample.labels)
        slots = np.where(seen < size, seen, self._generator.integers(seen + 1))
        rows, slots = counted[slots < size], slots[slots < size]
        if not len(rows):
            return
        probabilities = batch.verdicts.probabilities[rows]
        signals = {CONFIDENCE: output_signals(probabilities)[CONFIDENCE]}
        if batch.verdicts.ood_score is not None:
            signals[FAMILIARITY] = batch.verdicts.ood_score[rows]
        if batch.pixels is not None:
            signals |= appearance(batch.pixels[rows])
        self._sample.put(slots, probabilities, batch.labels[rows], signals)
