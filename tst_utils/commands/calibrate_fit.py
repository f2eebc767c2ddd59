"""The middle of every calibration: fit the candidates, choose one, and set its thresholds.

It works on arrays, whether those came from images, a file of predictions or a program, and never sees the test split.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from tst_utils.calibrators.base import (
    CalibratedClassifier,
    Classifier,
    FitInputs,
    features_in,
    given_logits,
    outcomes_of,
    without_statistics,
)
from tst_utils.calibrators.selection import Candidates, CVResult, cross_validate, fit_each
from tst_utils.calibrators.shift import knows_shift
from tst_utils.config.commands import CalibrateConfig, FitConfig, Promise
from tst_utils.console import Note, Notes
from tst_utils.data.class_columns import guesses_contradict_order
from tst_utils.data.feature_set import REFERENCE_IMAGES, FeatureSet, in_chunks
from tst_utils.data.groups import TEST_FRACTION, one_of_each, rows_with, stratified_sample
from tst_utils.data.images import ImageSet, appearance_of
from tst_utils.data.preprocessing import Geometry
from tst_utils.decisions.guarantee import ThresholdSetter, divide_pool
from tst_utils.decisions.ood import OodDetector
from tst_utils.decisions.thresholds import OOD_ACCEPTANCE, OOD_SCORE, SHIFT_SCORE, HeldOut, Thresholds, output_signals
from tst_utils.decisions.unusual import ShiftScore, with_unusual_rule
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
    """These set the thresholds of the promise, and fit nothing: one image of each group. They may be none."""
    groups: int
    """The number of independent images in both."""
    is_test: bool
    """Whether the held-out images also give the report's figures, since the data has no test split."""

    @classmethod
    def of(
        cls, groups: np.ndarray, config: FitConfig | CalibrateConfig, is_test: bool, may_prove: np.ndarray | None = None
    ) -> Self:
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
        least = 0.0
        if is_test:
            least = TEST_FRACTION if config.promise().is_empty else 0.5
        elif isinstance(config, CalibrateConfig) and (config.shift_aware or len(groups) > REFERENCE_IMAGES):
            least = 0.5  # Folds cannot stand in for that temperature, or for the OOD scores of a sampled reference.
        eligible = np.ones(len(single), bool) if may_prove is None else may_prove[single]
        fit, held_out = divide_pool(config.promise(), eligible, config.split_seed, least)
        return cls(rows_with(groups, single[fit]), single[held_out], len(single), is_test)


@dataclass(frozen=True)
class CalibrationFeatures:
    """All that the fit is given. For predictions the features are their logits, and the optional parts are absent."""

    classes: tuple[str, ...]
    stored: FeatureSet
    """A row for each calibration image: its features, and then the statistics of any `channels`."""
    split: CalibrationSplit
    classifier: Classifier | None
    """From features to the model's own logits. None where the model lacks these classes."""
    choose: Callable[[Note], CVResult]
    """Fits the candidates on the fitting rows."""
    channels: tuple[int, ...] = ()
    fit_shift_aware: Callable[[str, Note], CalibratedClassifier] | None = None
    """It takes the name of the candidate that won."""
    fit_probe: Callable[[FeatureSet], Classifier] | None = None
    """On some of the fitting rows, where more of those would make a better classifier."""
    reviews_unusual: bool = False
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


def check_enough_to_calibrate(data: str, images: int) -> None:
    if images < FEWEST_IMAGES:
        raise TstError(f"{data} leaves {images} images to calibrate on, and at least {FEWEST_IMAGES} are needed.")


def features_of_logits(
    logits: FeatureSet, classes: tuple[str, ...], names: Sequence[str], config: FitConfig | CalibrateConfig
) -> CalibrationFeatures:
    """Given predictions as the input of a fit of the calibrators with these `names`."""
    has_report = isinstance(config, CalibrateConfig)

    def fit_candidates(data: FeatureSet, note: Note) -> Candidates:
        return fit_each(names, FitInputs(data, data.values.shape[1], given_logits), note, to_store=has_report)

    if len(np.unique(logits.labels)) < 2:
        raise TstError("The labels are all of a single class. Calibration needs at least two.")
    split = CalibrationSplit.of(logits.grouping, config, is_test=has_report)
    choose = partial(cross_validate, logits.subset(split.fit), fit_candidates, config.split_seed)
    return CalibrationFeatures(classes, logits, split, given_logits, choose)


def fit_and_choose(data: CalibrationFeatures, notes: Notes, shift_aware: bool = False) -> Choice:
    if data.classifier:
        _warn_of_training_images(data.classifier, data.features, notes.warn)
    if data.classifier and data.images:  # The reader of predictions has checked their order.
        _check_class_order(data.classifier, data.features, data.classes, notes.warn)
    cv = data.choose(notes.warn)
    for_shift = data.fit_shift_aware(cv.winner, notes.warn) if data.fit_shift_aware else None
    return Choice(SHIFT_TEMPERATURE if shift_aware else cv.winner, cv, for_shift)


def set_thresholds(
    data: CalibrationFeatures, choice: Choice, promise: Promise, note: Note
) -> tuple[Postprocessor, HeldOut]:
    """The chosen calibrator with thresholds that keep the promise, and the held-out figures that they rest on."""
    split, ood, stored, width = data.split, data.ood, data.stored, data.features.values.shape[1]
    thresholds, shift, shift_scores = ood.thresholds if ood else Thresholds(), None, np.empty(0)
    if data.reviews_unusual:
        thresholds, shift, shift_scores = _unusual_rule(data, choice.cv, thresholds)
    chosen = replace(choice.calibrated, channels=data.channels if shift else choice.calibrated.channels)
    inputs = stored if chosen.channels else data.features

    if len(rows := split.held_out):
        held_out = HeldOut.of(in_chunks(chosen, inputs.values[rows]), inputs.labels[rows], "set-aside", split.groups)
        scores = {OOD_SCORE: in_chunks(ood.score, data.features.values[rows])} if ood else {}
        scores |= {SHIFT_SCORE: in_chunks(shift, stored.values[rows, width:])} if shift else {}
    else:  # Nothing can be proved, but the folds still give a check something to compare with.
        rows = one_of_each(inputs.grouping)
        held_out = HeldOut.of(choice.cv.logits[rows], inputs.labels[rows], "shared", split.groups)
        scores = {OOD_SCORE: ood.usual_scores[rows]} if ood else {}
        scores |= {SHIFT_SCORE: shift_scores[rows]} if shift else {}
        if not data.images:  # Rounded predictions tie, and a fold's own fit would move each tie like a drift.
            scores = output_signals(ModelOutputs(in_chunks(chosen, inputs.values[rows])).probabilities)
    held_out = held_out.with_signals(scores)
    if data.images and data.geometry:
        held_out = with_image_signals(held_out, chosen, data.images, rows, data.geometry)
    thresholds = ThresholdSetter(promise, held_out, data.classes, note).applied_to(thresholds)
    return Postprocessor(chosen, thresholds, ood.score if ood else None, shift), held_out


def _unusual_rule(
    data: CalibrationFeatures, cv: CVResult, thresholds: Thresholds
) -> tuple[Thresholds, ShiftScore, np.ndarray]:
    """The thresholds with the rule, its score, and that score's values on the images that fitted both.

    No held-out image has a part in it, so the proof covers the rule.
    """
    assert data.ood is not None
    rows = stratified_sample(data.stored.labels[data.split.fit], REFERENCE_IMAGES, 0)
    images = data.stored.subset(data.split.fit[rows])
    features = features_in(images.values, data.channels)
    score, values = ShiftScore.fit(images.values[:, features.shape[1] :], data.channels, images.grouping)
    familiarity = in_chunks(data.ood.score, features)  # Too high for an image of the reference, so only ranks count.
    familiar = familiarity >= np.quantile(familiarity, 1 - OOD_ACCEPTANCE)
    outputs, independent = ModelOutputs(cv.logits[rows]), len(np.unique(images.grouping))
    return with_unusual_rule(thresholds, values, outputs, familiar, independent), score, values


def with_image_signals(
    held_out: HeldOut, chosen: CalibratedClassifier, images: ImageSet, rows: np.ndarray, geometry: Geometry
) -> HeldOut:
    """The held-out figures of these `rows` of the `images`, with what a check needs of their pixels."""
    return replace(
        held_out.with_signals(appearance_of(images.subset(rows), geometry)),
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
