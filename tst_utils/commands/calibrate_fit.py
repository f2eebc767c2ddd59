"""The middle of every calibration: fit the candidates, choose one, and set its thresholds.

It works on arrays, whether those came from images, a file of predictions or a program, and never sees the test split.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tst_utils.calibrators.base import (
    CalibratedClassifier,
    Classifier,
    FitInputs,
    given_logits,
    outcomes_of,
    without_statistics,
)
from tst_utils.calibrators.selection import Candidates, CVResult, FitCandidates, cross_validate, fit_each
from tst_utils.calibrators.shift import knows_shift
from tst_utils.config.commands import CalibrateConfig, FitConfig, Promise
from tst_utils.console import Note, Notes
from tst_utils.data.class_columns import guesses_contradict_order
from tst_utils.data.feature_set import REFERENCE_IMAGES, FeatureSet, in_chunks
from tst_utils.data.groups import one_of_each, rows_with
from tst_utils.data.images import ImageSet, appearance_of
from tst_utils.data.preprocessing import Geometry
from tst_utils.decisions.guarantee import ThresholdSetter, divide_pool
from tst_utils.decisions.ood import OodDetector
from tst_utils.decisions.thresholds import OOD_SCORE, HeldOut, Thresholds, output_signals
from tst_utils.errors import TstError, some
from tst_utils.metrics.outcomes import ModelOutputs, likeliest
from tst_utils.registry import SHIFT_TEMPERATURE
from tst_utils.serving.postprocess import Postprocessor

FEWEST_IMAGES = 20
FEWEST_GROUPS = 10  # So that half of them fill the folds.
FEWEST_TO_JUDGE = 50  # With fewer images, a model's accuracy says too little for a warning.
NEARLY_PERFECT = 0.995


@dataclass(frozen=True)
class CalibrationSplit:
    """The rows of the calibration images, which are the split `val`, in two parts."""

    fit: np.ndarray
    """These fit and choose the calibrator, and set the OOD threshold."""
    held_out: np.ndarray
    """These only set the thresholds of the promise: one image of each group. Empty where they could prove nothing."""
    groups: int
    """The number of independent images in both."""

    @classmethod
    def of(cls, groups: np.ndarray, config: FitConfig | CalibrateConfig, may_prove: np.ndarray | None = None) -> Self:
        """Divide the rows by their `groups`. Images come with a mask of those that `may_prove` a promise."""
        single = one_of_each(groups, config.split_seed)
        if len(single) < FEWEST_GROUPS:
            raise TstError(
                f"The {len(groups):,} calibration images count as only {len(single)}, by their groups or as copies "
                f"of each other, and at least {FEWEST_GROUPS} are needed. Give more. "
                "If a column only seems to name groups, pass --group-column none."
            )
        if may_prove is not None and not may_prove.any():
            raise TstError("These images picked the run's epoch, so they can prove nothing. Give new ones.")
        # Folds cannot stand in for the shift-aware temperature, or for the OOD scores of a sampled reference.
        is_shift_aware = isinstance(config, CalibrateConfig) and config.shift_aware
        always = is_shift_aware or (may_prove is not None and len(groups) > REFERENCE_IMAGES)
        eligible = np.ones(len(single), bool) if may_prove is None else may_prove[single]
        fit, held_out = divide_pool(config.promise(), eligible, config.split_seed, always)
        return cls(rows_with(groups, single[fit]), single[held_out], len(single))


@dataclass(frozen=True)
class CalibrationFeatures:
    """All that the fit is given. For predictions the features are their logits, and the optional parts are absent."""

    classes: tuple[str, ...]
    stored: FeatureSet
    """A row for each calibration image: its features, and then the statistics of any `channels`."""
    split: CalibrationSplit
    classifier: Classifier | None
    """From features to the model's own logits. None where the model lacks these classes."""
    fit_candidates: FitCandidates
    channels: tuple[int, ...] = ()
    fit_shift_aware: Callable[[CVResult], CalibratedClassifier] | None = None
    ood: OodDetector | None = None
    images: ImageSet | None = None
    geometry: Geometry | None = None

    @property
    def features(self) -> FeatureSet:
        return without_statistics(self.stored, self.channels)


@dataclass(frozen=True)
class Choice:
    """The calibrator that is served, and how it was chosen."""

    name: str
    cv: CVResult
    shift_aware: CalibratedClassifier | None
    """It is outside the cross-validation, and is served only on request."""

    @property
    def calibrated(self) -> CalibratedClassifier:
        """The served calibrator, fitted and ready to run on features."""
        return self.shift_aware if self.shift_aware and self.name not in self.cv.fitted else self.cv.fitted[self.name]


def reports_shift(config: CalibrateConfig) -> bool:
    """Whether the shift-aware temperature is fitted in full and gets a row. If not, it gets a trial at most."""
    return config.shift_aware or config.shift == "synthetic"


def check_enough_to_calibrate(data: str, images: int) -> None:
    if images < FEWEST_IMAGES:
        raise TstError(f"{data} leaves {images} images to calibrate on, and at least {FEWEST_IMAGES} are needed.")


def features_of_logits(
    logits: FeatureSet, classes: tuple[str, ...], names: Sequence[str], config: FitConfig | CalibrateConfig
) -> CalibrationFeatures:
    """Given predictions as the input of a fit of the calibrators with these `names`."""

    def fit_candidates(data: FeatureSet, note: Note) -> Candidates:
        fit_inputs = FitInputs(data, data.values.shape[1], given_logits)
        return fit_each(names, fit_inputs, note, to_store=isinstance(config, CalibrateConfig))

    if len(np.unique(logits.labels)) < 2:
        raise TstError("The labels are all of a single class. Calibration needs at least two.")
    return CalibrationFeatures(
        classes, logits, CalibrationSplit.of(logits.grouping, config), given_logits, fit_candidates
    )


def fit_and_choose(data: CalibrationFeatures, seed: int, notes: Notes, shift_aware: bool = False) -> Choice:
    if data.classifier:
        _warn_of_training_images(data.classifier, data.features, notes.warn)
    if data.classifier and data.images:  # The reader of predictions has checked their order.
        _check_class_order(data.classifier, data.features, data.classes, notes.warn)
    cv = cross_validate(data.features.subset(data.split.fit), data.fit_candidates, seed, notes.warn)
    for_shift = data.fit_shift_aware(cv) if data.fit_shift_aware else None
    return Choice(SHIFT_TEMPERATURE if shift_aware else cv.winner, cv, for_shift)


def set_thresholds(
    data: CalibrationFeatures, choice: Choice, promise: Promise, note: Note
) -> tuple[Postprocessor, HeldOut]:
    """The chosen calibrator with thresholds that keep the promise, and the held-out figures that they rest on."""
    chosen, split, ood = choice.calibrated, data.split, data.ood
    inputs = data.stored if chosen.channels else data.features
    if len(rows := split.held_out):
        held_out = HeldOut.of(in_chunks(chosen, inputs.values[rows]), inputs.labels[rows], "set-aside", split.groups)
        ood_scores = in_chunks(ood.score, data.features.values[rows]) if ood else None
    else:  # Nothing can be proved, but the folds still give a check something to compare with.
        rows = one_of_each(inputs.grouping)
        held_out = HeldOut.of(choice.cv.out_of_fold_logits(inputs)[rows], inputs.labels[rows], "shared", split.groups)
        ood_scores = ood.usual_scores[rows] if ood else None
        if not data.images:  # Rounded predictions tie, and a fold's own fit would move each tie like a drift.
            served = ModelOutputs(in_chunks(chosen, inputs.values[rows])).probabilities
            held_out = held_out.with_signals(output_signals(served))
    if data.images and data.geometry:
        held_out = with_image_signals(held_out, chosen, ood_scores, data.images, rows, data.geometry)
    setter = ThresholdSetter(promise, held_out, data.classes, note)
    thresholds = setter.applied_to(ood.thresholds if ood else Thresholds())
    return Postprocessor(chosen, thresholds, ood.score if ood else None), held_out


def with_image_signals(
    held_out: HeldOut,
    chosen: CalibratedClassifier,
    ood_scores: np.ndarray | None,
    images: ImageSet,
    rows: np.ndarray,
    geometry: Geometry,
) -> HeldOut:
    """The held-out figures of these `rows` of the `images`, with all else that a check compares new images with."""
    signals = ({} if ood_scores is None else {OOD_SCORE: ood_scores}) | appearance_of(images.subset(rows), geometry)
    return replace(
        held_out.with_signals(signals),
        fingerprints=np.unique(images.fingerprints),
        knows_shift=knows_shift(chosen.calibrator),
    )


def _warn_of_training_images(classifier: Classifier, data: FeatureSet, note: Note) -> None:
    correct = outcomes_of(classifier, data).correct
    if len(correct) >= FEWEST_TO_JUDGE and correct.mean() >= NEARLY_PERFECT:
        note(
            f"The model is right on {correct.mean():.1%} of the calibration images, so it was probably "
            "trained on them. Calibration needs images that it has not seen."
        )


def _check_class_order(classifier: Classifier, data: FeatureSet, classes: Sequence[str], note: Note) -> None:
    """Refuse a good model whose classes are in the wrong order. Any other mismatch looks just like a poor model."""
    guesses = _guesses(classifier, data)
    usual = {label: int(np.bincount(guesses[data.labels == label]).argmax()) for label in np.unique(data.labels)}
    accuracy, chance = np.mean(guesses == data.labels), 1 / len(usual)
    looks_misordered = guesses_contradict_order(guesses, data.labels)
    if looks_misordered and guesses_contradict_order(_centred_guesses(classifier, data), data.labels):
        swaps = [f"{classes[label]} for {classes[guess]}" for label, guess in usual.items() if label != guess]
        finding = (
            f"The model is far more accurate with its classes in another order: it mostly takes {some(swaps)}. "
            "Check the labels, the order of --classes, and that numbered classes count from 0."
        )
        label_of = {guess: label for label, guess in usual.items()}
        recall = np.mean([np.mean(guesses[data.labels == label] == guess) for guess, label in label_of.items()])
        if swaps and recall * len(label_of) / len(usual) >= (1 + chance) / 2:  # Halfway from chance to perfect.
            raise TstError(f"{finding} If the data's classes are others than the model's, pass --new-classifier.")
        note(finding)
    elif len(data) >= FEWEST_TO_JUDGE and accuracy <= chance + 2 * np.sqrt(chance * (1 - chance) / len(data)):
        note(
            f"The model is right on {accuracy:.1%} of the calibration images, no more than by chance. "
            "Check its weights, its classes and its preprocessing, such as --mean and --std."
        )


def _guesses(classifier: Classifier, data: FeatureSet, offset: np.ndarray | float = 0) -> np.ndarray:
    return np.concatenate([likeliest(np.asarray(classifier(chunk.values)) - offset) for chunk in data.chunks()])


def _centred_guesses(classifier: Classifier, data: FeatureSet) -> np.ndarray:
    """The guesses without each class's mean logit: a model that merely favours a class is in the right order."""
    mean = sum(np.asarray(classifier(chunk.values)).sum(0) for chunk in data.chunks()) / len(data)
    return _guesses(classifier, data, mean)
