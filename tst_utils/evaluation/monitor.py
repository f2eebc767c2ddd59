"""What one pass over a model's outputs gathers, in memory that does not grow with the number of images."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tst_utils.config.stages import DEFAULT_BINS
from tst_utils.console import Notes
from tst_utils.data.classes import outputs_of_classes
from tst_utils.data.groups import one_of_each
from tst_utils.data.images import appearance, fingerprints_of
from tst_utils.decisions.thresholds import CONFIDENCE, OOD_SCORE, SHIFT_SCORE, output_signals, outputs_of
from tst_utils.errors import some
from tst_utils.metrics.intervals import Interval, ece_interval, share_interval
from tst_utils.metrics.outcomes import bin_of, likeliest
from tst_utils.metrics.scores import Tally
from tst_utils.serving.log import Logged
from tst_utils.serving.model import AnyModel
from tst_utils.serving.postprocess import ANSWER, DECISIONS, REJECT, REVIEW, BatchOutput, Prediction
from tst_utils.storage.files import derive_seed

SAMPLE_IMAGES, SAMPLE_VALUES = 50_000, 10_000_000
UNUSUAL_IMAGES, MISTAKES = 24, 12
UNLABELLED, OTHER_CLASS = -1, -2
SEEN_BITS, PROBES = 27, 4  # 16 MB. Of a million different images, less than one passes for a copy.
ALL = slice(None)


@dataclass(frozen=True)
class Batch:
    """A model's outputs for some new images."""

    output: BatchOutput
    labels: np.ndarray
    """Positions among the model's classes, UNLABELLED, or OTHER_CLASS for one that the model lacks."""
    name: Callable[[int], str]
    """Gives the name of a row of this batch."""
    pixels: np.ndarray | None = None
    rows: np.ndarray | None = None
    """The images' rows in the whole data. None where no batch leaves any out."""
    logged: Logged | None = None
    """What a log has kept of the pixels."""

    @property
    def fingerprints(self) -> np.ndarray | None:
        if self.logged:
            return self.logged.fingerprints
        return None if self.pixels is None else fingerprints_of(self.pixels)

    def appearance(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        if self.logged:
            return {name: values[rows] for name, values in self.logged.appearance.items()}
        return {} if self.pixels is None else appearance(self.pixels[rows])

    @property
    def predicted(self) -> np.ndarray:
        return likeliest(self.output.probabilities)

    @property
    def confidence_of_mistakes(self) -> np.ndarray:
        """The confidence of each wrong prediction, and -inf for the others."""
        is_wrong = (self.labels != UNLABELLED) & (self.predicted != self.labels)
        return np.where(is_wrong, self.output.probabilities.max(1), -np.inf)


@dataclass(frozen=True)
class NewData:
    count: int
    """The number of rows, with any damaged images."""
    has_labels: bool
    batches: Iterator[Batch]
    """Nothing is computed until this is read."""
    is_rounded: bool = False
    """Whether they are probabilities of which many were saved as 0."""
    groups: np.ndarray | None = None
    """An integer for each row. Rows with the same one are not independent, and count as one image."""


def labels_among(
    classes: tuple[str, ...], labels: np.ndarray, names: tuple[str, ...], notes: Notes, may_be_outputs: bool
) -> np.ndarray:
    """Labels that number the `names`, as a `Batch` has them. A program's numbers `may_be_outputs`, however few."""
    outputs = outputs_of_classes(names, classes, lambda line: notes.warn(f"{line} If not, pass --unlabelled."))
    if may_be_outputs and set(outputs) == {None} and all(own.isdecimal() and int(own) < len(classes) for own in names):
        outputs = list(map(int, names))
    positions = np.array([OTHER_CLASS if output is None else output for output in outputs])[labels]
    unknown = [names[label] for label in np.unique(labels[positions == OTHER_CLASS])]
    if all(output is None for output in outputs):
        notes.warn(f"No label ({some(unknown)}) is named like a class, so the images count as unlabelled.")
        return np.full(len(labels), UNLABELLED)
    if others := np.sum(positions == OTHER_CLASS):
        notes.warn(
            f"The model has no class {some(unknown)}, so {others:,} images count as mistakes. "
            "If that is no class, move them, or pass --unlabelled."
        )
    return positions


class Example(NamedTuple):
    """An image that a report shows."""

    name: str
    prediction: Prediction
    pixels: np.ndarray | None
    truth: str | None


class Extremes:
    """The images with the highest scores so far. Of equals, the earliest."""

    def __init__(self, most: int, classes: Sequence[str]) -> None:
        self._most, self._classes = most, classes
        self._kept: list[tuple[float, Example]] = []

    @property
    def examples(self) -> list[Example]:
        return [example for _, example in self._kept]

    def add(self, batch: Batch, scores: np.ndarray) -> None:
        """Take in a batch. An image with a score of -inf is never kept."""
        to_beat = self._kept[-1][0] if len(self._kept) == self._most else -np.inf
        rows = np.argsort(-scores, kind="stable")[: self._most].tolist()
        self._kept += [(float(scores[row]), self._example(batch, row)) for row in rows if scores[row] > to_beat]
        self._kept = sorted(self._kept, key=lambda kept: -kept[0])[: self._most]

    def _example(self, batch: Batch, row: int) -> Example:
        pixels = None if batch.pixels is None else np.array(batch.pixels[row])
        label = int(batch.labels[row])
        truth = self._classes[label] if label >= 0 else {UNLABELLED: None, OTHER_CLASS: "another class"}[label]
        return Example(batch.name(row), batch.output.prediction(row, self._classes), pixels, truth)


@dataclass
class DecisionCounts:
    """How many images got each decision."""

    images: int = 0
    answered: int = 0
    reviewed: int = 0
    rejected: int = 0
    unusual: int = 0
    """Those of the reviewed images that the rule for unusual ones applies to."""
    wrong: int = 0
    """The answers that differ from their label. It means nothing unless all images have labels of the model's."""
    listed: int = 0
    """The classes on all shortlists together."""

    def add(self, batch: Batch) -> None:
        decision = batch.output.decision
        self.images += len(decision)
        self.answered += int(np.sum(decision == ANSWER))
        self.reviewed += int(np.sum(decision == REVIEW))
        self.rejected += int(np.sum(decision == REJECT))
        if batch.output.unusual is not None:
            self.unusual += int(np.sum(batch.output.unusual & (decision == REVIEW)))
        self.wrong += int(np.sum((decision == ANSWER) & (batch.predicted != batch.labels)))
        self.listed += int(batch.output.shortlist.sum())

    @property
    def error(self) -> Interval | None:
        """The share of the answers that are wrong, in percent."""
        return share_interval(self.wrong, self.answered)


class LabelledSums:
    """Counts of labelled images, for each class."""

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
        labels, probabilities = batch.labels[rows], batch.output.probabilities[rows]
        predicted, answered = likeliest(probabilities), batch.output.decision[rows] == ANSWER
        known = labels != OTHER_CLASS
        labels = np.where(known, labels, (predicted + 1) % self.classes)  # Any wrong one.
        self.of_other_classes += int(np.sum(~known))
        np.add.at(self.images, labels, known)
        np.add.at(self.right, labels, predicted == labels)
        np.add.at(self.covered, labels, known & batch.output.shortlist[rows, labels])
        np.add.at(self.answered, predicted, answered)
        np.add.at(self.wrong, predicted, answered & (predicted != labels))
        outcomes = outputs_of(probabilities).outcomes(labels)
        slots = predicted * DEFAULT_BINS + bin_of(outcomes.confidence, DEFAULT_BINS)
        self._tally += Tally.of(outcomes, self.classes * DEFAULT_BINS, slots)

    def count(self, label: int | slice) -> int:
        """The number of images of one class, or of all, with those that the model has no class for."""
        return int(self.images[label].sum()) + (self.of_other_classes if isinstance(label, slice) else 0)

    def tally(self, predicted: int | slice) -> Tally:
        """The reliability bins of the images that were predicted as these classes."""
        by_class = (sums.reshape(self.classes, DEFAULT_BINS)[predicted] for sums in vars(self._tally).values())
        return Tally(*(sums.reshape(-1, DEFAULT_BINS).sum(0) for sums in by_class))

    def figures(self, label: int | slice) -> dict[str, Interval | None]:
        """The figures of one class or of all, by their names in a check's JSON. One without images is None."""
        tally, images, answered = self.tally(label), self.count(label), self.answered[label].sum()
        return {
            "accuracy": share_interval(self.right[label].sum(), images),
            "ece": ece_interval(tally),
            "answered": share_interval(answered, int(tally.count.sum())),
            "error_among_answered": share_interval(self.wrong[label].sum(), answered),
            "coverage": share_interval(self.covered[label].sum(), images),
        }


class Sample(NamedTuple):
    """The images that are compared with the held-out ones: all, or of very many a random part."""

    probabilities: np.ndarray
    labels: np.ndarray
    signals: dict[str, np.ndarray]


class SeenImages:
    """A Bloom filter of fingerprints."""

    def __init__(self) -> None:
        self._bits = np.zeros(2**SEEN_BITS // 8, np.uint8)

    def add(self, fingerprints: np.ndarray) -> np.ndarray:
        """Add them, and return the position of the first of each that is new."""
        distinct, first = np.unique(fingerprints, return_index=True)
        slots = distinct[:, None] * np.arange(1, 2 * PROBES, 2, dtype=np.uint64) >> np.uint64(64 - SEEN_BITS)
        places, masks = slots // 8, (1 << slots % 8).astype(np.uint8)
        is_new = ~(self._bits[places] & masks).all(1)
        np.bitwise_or.at(self._bits, places, masks)
        return first[is_new]


class StreamingStats:
    """What one pass over a model's outputs gathers: the decisions on all images, and the rest on independent ones.

    Those are a random image of each group, and one of identical images. Images that calibrated the model would flatter
    it and hide a drift: their labels never count, and they count for drift only while there are no others.
    """

    def __init__(self, model: AnyModel, most_images: int, groups: np.ndarray | None = None) -> None:
        self.model, classes = model, len(model.classes)
        self.independent = self.from_calibration = 0
        self.decisions = DecisionCounts()
        self.predicted = np.zeros(classes, np.int64)
        self.labelled = LabelledSums(classes)
        self.by_decision = np.zeros((len(DECISIONS), 3), np.int64)
        """For each decision, the independent images, those of them with a label, and those that are right."""
        self._drawn = None if groups is None else np.bincount(one_of_each(groups), minlength=most_images) > 0
        size = min(most_images, SAMPLE_IMAGES, SAMPLE_VALUES // classes)
        self._sample = Sample(np.empty((size, classes)), np.empty(size, np.int64), defaultdict(lambda: np.empty(size)))
        self._generator = np.random.default_rng(derive_seed("check"))
        self.unusual = Extremes(UNUSUAL_IMAGES, model.classes)
        """The least familiar images or, for a calibrator of predictions, the least confident."""
        self.mistakes = Extremes(MISTAKES, model.classes)

    @property
    def images(self) -> int:
        return self.decisions.images

    @property
    def sample(self) -> Sample:
        (probabilities, labels, signals), filled = self._sample, slice(self.independent)
        return Sample(probabilities[filled], labels[filled], {name: values[filled] for name, values in signals.items()})

    @cached_property
    def _seen(self) -> SeenImages:
        return SeenImages()

    def add(self, batch: Batch) -> None:
        output, (counted, known) = batch.output, self._independent_in(batch)
        batch = replace(batch, labels=np.where(known, UNLABELLED, batch.labels))
        self._add_to_sample(batch, np.flatnonzero(counted))
        self.unusual.add(batch, -(output.probabilities.max(1) if output.ood_score is None else output.ood_score))
        self.decisions.add(batch)
        self.independent += int(counted.sum())
        np.add.at(self.predicted, batch.predicted, counted)
        marks = np.stack([counted, batch.labels != UNLABELLED, batch.labels == batch.predicted], 1)
        np.add.at(self.by_decision, output.decision[counted], marks[counted])
        if (batch.labels[counted] != UNLABELLED).any():
            self.labelled.add(batch, counted)
        self.mistakes.add(batch, batch.confidence_of_mistakes)

    def _independent_in(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """A mask of the independent images, and one of those that calibrated the model."""
        rows = self.images + np.arange(len(batch.labels)) if batch.rows is None else batch.rows
        counted = np.ones(len(rows), bool) if self._drawn is None else self._drawn[rows]
        fingerprints, held_out = batch.fingerprints, self.model.held_out
        if fingerprints is None:
            return counted, np.zeros(len(rows), bool)
        known = held_out.knows(fingerprints) if held_out else np.zeros(len(rows), bool)
        if self.from_calibration == self.images and not known.all():
            self.independent = self.predicted[:] = self.by_decision[:] = 0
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
        probabilities = batch.output.probabilities[rows]
        signals = {CONFIDENCE: output_signals(probabilities)[CONFIDENCE]}
        if batch.output.ood_score is not None:
            signals[OOD_SCORE] = batch.output.ood_score[rows]
        if batch.output.shift_score is not None:
            signals[SHIFT_SCORE] = batch.output.shift_score[rows]
        signals |= batch.appearance(rows)
        self._sample.probabilities[slots], self._sample.labels[slots] = probabilities, batch.labels[rows]
        for name, values in signals.items():
            self._sample.signals[name][slots] = values
