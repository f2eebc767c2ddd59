"""A model with its images as the input of `tst calibrate`: checked, divided, and passed through the backbone once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tst_utils.calibrators.base import (
    FitInputs,
    check_offered,
    inputs_offered,
    outcomes_of,
    weights_of,
    without_statistics,
)
from tst_utils.commands.calibrate_fit import (
    CalibrationFeatures,
    CalibrationSplit,
    Choice,
    check_enough_to_calibrate,
    reports_shift,
)
from tst_utils.commands.calibrate_report import ImageFacts
from tst_utils.commands.calibrate_splits import align_classes, divide_ood, load_images
from tst_utils.commands.candidates import ImageCandidates, fit_shift_aware, shift_trial_size
from tst_utils.commands.input_model import LoadedModel
from tst_utils.config.commands import CalibrateConfig
from tst_utils.config.names import DATASETS, locate_dataset
from tst_utils.console import Notes, ignore
from tst_utils.data.feature_set import FeatureSet, in_chunks
from tst_utils.data.images import ImageSet
from tst_utils.data.splits import Splits, data_warnings, ineligible_images
from tst_utils.decisions.ood import MOST_FEATURES, OodDetector, OodScore, fit_ood_scores
from tst_utils.decisions.thresholds import HeldOut
from tst_utils.errors import TstError
from tst_utils.evaluation.scoring import EvaluationSets
from tst_utils.evaluation.shift_and_ood import load_ood, load_shift
from tst_utils.libraries import require
from tst_utils.metrics.scores import auroc
from tst_utils.models.onnx_classifier import OnnxClassifier
from tst_utils.serving.folder import is_onnx_alone, read_record
from tst_utils.serving.model import EXPORT_LIBRARIES, CalibratedModel
from tst_utils.serving.postprocess import Postprocessor
from tst_utils.serving.torch_backend import TorchBackend
from tst_utils.storage.files import digest
from tst_utils.storage.migrations import Record
from tst_utils.training.features import FeatureStore
from tst_utils.training.runtime import Runtime

EXPORT_CHECK_IMAGES = 8
LOGITS_ALONE = (
    "The model gives no features, so its logits alone are calibrated. "
    "Left out are the TST and V-TST heads, the OOD verdict and --shift-aware."
)


class ImageInput:
    """A `CalibrationInput`. Making one loads and checks everything, and the long work starts with `extract`."""

    def __init__(self, config: CalibrateConfig, model: LoadedModel, runtime: Runtime, notes: Notes) -> None:
        self.config, self.model, self.runtime, self.notes = config, model, runtime, notes
        self.title, data = str(config.model), locate_dataset(str(config.data))
        self.precision = _checked_precision(config, model, runtime, notes)
        backbone = model.backbone.place(runtime.device)

        splits, loader = load_images(model, config, notes, runtime)
        self.classifier, splits = align_classes(model, splits, config.keep_all_classes, notes)
        if config.shift_aware and not backbone.has_features:
            raise TstError("--shift-aware reads the model's features, and this model gives none.")
        for name in config.calibrators:
            check_offered(name, inputs_offered(self.classifier))
        self.digest = _digest_of(config, model, splits)

        splits, self.left_out = _eligible(splits, config, loader.split_seed)
        if data not in DATASETS:
            notes.lines += data_warnings(splits)
        self.classes, self.sets, self._test_part = splits.classes, splits.sets, splits.parts["test"]
        self.split = CalibrationSplit.of(self.sets["val"].grouping, config, splits.may_prove)

        geometry = backbone.preprocessing.geometry
        self.ood = load_ood(data, config.ood, loader, geometry, notes.warn)
        self.shift_kind, self.shift = load_shift("", config.shift, ["all"], splits, loader, geometry, notes.warn)
        self.ood_digests: Mapping[str, str] = {name: images.digest for name, images in self.ood.items()}
        self.choosing_ood: dict[str, ImageSet] = {}
        if backbone.has_features and backbone.width <= MOST_FEATURES:  # Else there is one score at most.
            self.choosing_ood, self.ood = divide_ood(self.ood, config.split_seed)

        self.sizes = {name: len(images) for name, images in (self.sets | self.ood | self.shift).items()}
        self.environment: Mapping[str, Any] = {"precision": self.precision, **runtime.describe()}

        self.store = FeatureStore(backbone.with_mirror(config.mirror), loader.cache, self.precision, runtime)
        if config.shift_aware and not self.store.hooked.backbone.channels:
            raise TstError("--shift-aware reads convolutions or linear layers that run once, and this model has none.")

    def extract(self) -> tuple[CalibrationFeatures, EvaluationSets]:
        """Pass all images through the backbone, fit the OOD score, and make the candidates ready to be fitted."""
        config, backbone, fit_rows = self.config, self.model.backbone, self.split.fit
        if self.model.name is None:  # It can only be stored as ONNX.
            from tst_utils.serving.onnx_export import check_exportable

            check_exportable(backbone)

        # The shift-aware temperature also reads statistics of the early layers: of every set that it is tested on, or
        # for a mere trial, of the calibration images.
        trial = None if reports_shift(config) else shift_trial_size(len(fit_rows), sum(map(len, self.sets.values())))
        hooked_store = self.store.hooked if backbone.has_features and trial != 0 else self.store
        channels = hooked_store.backbone.channels
        hooked = {"val": self.sets["val"]}
        if reports_shift(config):
            hooked |= {"test": self.sets["test"]} | self.ood | self.shift
        every_set = self.sets | self.ood | self.shift | self.choosing_ood
        stored = hooked_store.of_all(hooked)
        stored |= self.store.of_all({name: images for name, images in every_set.items() if name not in hooked})

        train, fit = stored.get("train") or None, without_statistics(stored["val"], channels).subset(fit_rows)
        fit_inputs = FitInputs(fit, len(self.classes), self.classifier, str(self.runtime.device))
        candidates = ImageCandidates(config, fit_inputs, train, self._latent_dims(train or fit), self.runtime)
        shift_aware = None
        if channels:
            images, inputs = self.sets["val"].subset(fit_rows), replace(fit_inputs, data=stored["val"].subset(fit_rows))
            shift_aware = partial(fit_shift_aware, hooked_store, images, inputs, trial, self.notes.warn)
        ood_scores, ood = [], None
        if backbone.has_features:
            ood_scores = fit_ood_scores(train or fit, bool(self.ood), weights_of(self.classifier))
            ood = _best_detector(ood_scores, fit, train is None, [stored[name] for name in self.choosing_ood])

        features = CalibrationFeatures(
            self.classes,
            stored["val"],
            self.split,
            self.classifier,
            candidates,
            channels,
            shift_aware,
            ood,
            self.sets["val"],
            backbone.preprocessing.geometry,
        )
        shifted, outside = ({name: stored[name] for name in sets} for sets in (self.shift, self.ood))
        test = EvaluationSets(stored["test"], shifted, outside, ood_scores, channels if reports_shift(config) else ())
        return features, test

    def _latent_dims(self, train: FeatureSet) -> Sequence[int]:
        """The sizes of the two-stage heads that were asked for, if they can learn from these images."""
        if not (self.config.head_dims and self.model.backbone.has_features):
            return ()
        if self.classifier and len(np.unique(train.labels)) < len(self.classes):
            self.notes.warn("No head is tried, since it would learn never to name a class that has no example.")
            return ()
        return self.config.head_dims

    def test_image(self, row: int) -> tuple[str, np.ndarray]:
        """A test image's name and pixels."""
        return self._test_part.source.describe(self._test_part.rows[row]), self.sets["test"].read(row, row + 1)[0]

    def facts(self, test: EvaluationSets) -> ImageFacts:
        """What the report says beyond a calibration of predictions."""
        backbone, mirrored = self.model.backbone, None
        if self.config.mirror and self.classifier:  # A new classifier has learnt from mirrored features.
            as_given = self.store.with_backbone(backbone).of(self.sets["test"], "test, unmirrored")
            both = test.without_statistics().test, as_given
            mirrored = [outcomes_of(self.classifier, images).correct for images in both]
        return ImageFacts(
            dropped_classes=backbone.classes - len(self.classes) if self.classifier else 0,
            choosing_ood_images=sum(map(len, self.choosing_ood.values())),
            can_try_heads=backbone.has_features and not self.config.head_dims,
            correct_with_and_without_mirror=mirrored,
        )

    def save(self, choice: Choice, postprocessor: Postprocessor, held_out: HeldOut, origin: Record) -> None:
        backbone = (self.store.hooked if self.config.shift_aware else self.store).backbone
        backend = TorchBackend(backbone, postprocessor, self.model.name, self.precision)
        model = CalibratedModel(backend, self.classes, choice.name, held_out)
        model.write(self.config.out, origin, self.sets["val"].read(0, EXPORT_CHECK_IMAGES))

    def open_saved(self) -> None:
        """Raise TstError if the saved model is not whole."""
        out, trust = self.config.out, self.config.trust
        if not is_onnx_alone(read_record(out)):
            CalibratedModel.open_weights(out, "cpu", trust)
        CalibratedModel.open(out, "cpu", trust, ignore)


def _checked_precision(config: CalibrateConfig, model: LoadedModel, runtime: Runtime, notes: Notes) -> str:
    """The precision of the backbone's pass, once the model is known to be one that can be calibrated and stored."""
    if model.why_no_classifier:
        raise TstError(f"{config.model} cannot be calibrated. {model.why_no_classifier}")
    if model.name is None:
        require("Storing a network without its code", *EXPORT_LIBRARIES)
    notes.lines += model.notes
    if not model.backbone.has_features:
        notes.warn(LOGITS_ALONE)
    precision = runtime.precision(config.precision)
    if precision != "fp32" and (model.name is None or isinstance(model.backbone.network, OnnxClassifier)):
        notes.warn(f"This model is served as ONNX, so it is calibrated in fp32 and not in {precision}.")
        return "fp32"
    return precision


def _digest_of(config: CalibrateConfig, model: LoadedModel, splits: Splits) -> str:
    """A digest of the model and the images, by which a repeated command knows them."""
    contents = [(images.digest, images.labels.tolist()) for images in splits.sets.values()]
    named: list[object] = [model.outputs] if config.classes else []
    if any(part.source.groups is not None for part in splits.parts.values()):
        named += [images.grouping.data for images in splits.sets.values()]
    return digest(model.backbone.digest(), splits.classes, contents, *named)


def _eligible(splits: Splits, config: CalibrateConfig, seed: int) -> tuple[Splits, int]:
    """The splits without images that would leak, and how many were left out or count only through their group."""
    splits = splits.without({"test": splits.sets["test"].labels < 0})
    ineligible = ineligible_images(splits, seed)
    kept = splits.without(ineligible)
    check_enough_to_calibrate(str(config.data), len(kept.sets["val"]))
    if not len(kept.sets["test"]):
        raise TstError(
            f"{config.data} leaves no image to test on. The test split needs other images of the same classes."
        )
    independent = len(np.unique(kept.sets["val"].grouping))
    return kept, len(splits.sets["val"]) - independent + int(ineligible["test"].sum())


def _best_detector(
    scores: Sequence[OodScore], fit: FeatureSet, is_reference: bool, outside: Sequence[FeatureSet]
) -> OodDetector:
    """The score with the best mean AUROC against the `outside` sets. Without any, the first."""

    def summed_auroc(detector: OodDetector) -> float:
        return sum(auroc(detector.usual_scores, in_chunks(detector.score, images.values)) for images in outside)

    return max(
        (OodDetector.of(score, fit, is_reference) for score in (scores if outside else scores[:1])), key=summed_auroc
    )
