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
)
from tst_utils.commands.calibrate_report import ImageFacts
from tst_utils.commands.calibrate_splits import align_classes, divide_ood, load_images, load_train_data
from tst_utils.commands.candidates import ImageCandidates
from tst_utils.commands.input_model import LoadedModel
from tst_utils.config.commands import CalibrateConfig
from tst_utils.config.names import DATASETS, locate_dataset
from tst_utils.console import Description, Notes, ignore
from tst_utils.data.feature_set import FeatureSet, in_chunks
from tst_utils.data.groups import TEST_FRACTION, stratified_split
from tst_utils.data.images import ImageSet
from tst_utils.data.splits import Splits, data_warnings, ineligible_images
from tst_utils.decisions.ood import MOST_FEATURES, OodDetector, OodScore, fit_ood_scores
from tst_utils.decisions.thresholds import HeldOut
from tst_utils.decisions.unusual import FEWEST_FOR_A_RULE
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
    "Left out are the TST and V-TST heads, the OOD verdict, the review of unusual images and --shift-aware."
)


class ImageInput:
    """A `CalibrationInput`. Making one loads and checks everything, and the long work starts with `extract`."""

    def __init__(
        self, config: CalibrateConfig, model: LoadedModel, runtime: Runtime, notes: Notes, given: Any = None
    ) -> None:
        self.config, self.model, self.runtime, self.notes = config, model, runtime, notes
        self.title, data = str(config.model), locate_dataset(str(config.data))
        self.precision = _checked_precision(config, model, runtime, notes)
        backbone = model.backbone.place(runtime.device)

        splits, loader = load_images(model, config, notes, runtime, given)
        self.classifier, splits = align_classes(model, splits, config.keep_all_classes, notes)
        if config.shift_aware and not backbone.has_features:
            raise TstError("--shift-aware reads the model's features, and this model gives none.")
        if config.train_data and not backbone.has_features:
            raise TstError("--train-data trains a new classifier on the model's features, and this model gives none.")
        for name in config.calibrators:
            check_offered(name, inputs_offered(self.classifier))
        self.digest = _digest_of(config, model, splits)

        splits, self.left_out = _eligible(splits, config, loader.split_seed)
        if data not in DATASETS:
            notes.lines += data_warnings(splits)
        self.split = CalibrationSplit.of(
            splits.sets["val"].grouping, config, "test" not in splits.sets, splits.may_prove
        )
        if self.split.is_test:
            splits = splits.with_test_from_val(self.split.held_out)
        self.classes, self.sets, self._test_part = splits.classes, splits.sets, splits.parts["test"]

        geometry = backbone.preprocessing.geometry
        self.train_data: dict[str, ImageSet] = {}
        if config.train_data:
            more = load_train_data(config, splits, self.split.held_out, loader, geometry, notes)
            self.train_data, self.digest = {"train-data": more}, digest(self.digest, more.digest, more.labels.data)
        self.ood = load_ood(data, config.ood, loader, geometry, notes.warn)
        self.shift_kind, self.shift = load_shift("", config.shift, ["all"], splits, loader, geometry, notes.warn)
        self.ood_digests: Mapping[str, str] = {name: images.digest for name, images in self.ood.items()}
        self.choosing_ood: dict[str, ImageSet] = {}
        if backbone.has_features and backbone.width <= MOST_FEATURES:  # Else there is one score at most.
            self.choosing_ood, self.ood = divide_ood(self.ood, config.split_seed)

        every_set = self.sets | self.train_data | self.ood | self.shift
        self.sizes = {name: len(images) for name, images in every_set.items()}
        if self.split.is_test:
            self.sizes["val"] = len(self.split.fit)
        self.environment: Mapping[str, Any] = {"precision": self.precision, **runtime.describe()}

        self.store = FeatureStore(backbone.with_mirror(config.mirror), loader.cache, self.precision, runtime)
        if config.shift_aware and not self.store.hooked.backbone.channels:
            raise TstError("--shift-aware reads convolutions or linear layers that run once, and this model has none.")
        self.reviews_unusual = config.review_unusual and backbone.has_features and self._can_review_unusual()

    def _can_review_unusual(self) -> bool:
        fitting = len(np.unique(self.sets["val"].grouping[self.split.fit]))
        if not any(hook.is_early for hook in self.store.hooked.backbone.hooks):
            reason = "this model's early layers cannot be read"
        elif fitting < FEWEST_FOR_A_RULE:
            reason = f"{fitting} images cannot show what is usual"
        else:
            return True
        self.notes.warn(Description(f"Unusual images are not sent to review, since {reason}."))
        return False

    def extract(self) -> tuple[CalibrationFeatures, EvaluationSets]:
        """Pass all images through the backbone, fit the OOD score, and make the candidates ready to be fitted."""
        config, backbone, split = self.config, self.model.backbone, self.split
        if self.model.name is None:  # It can only be stored as ONNX.
            from tst_utils.serving.onnx_export import check_exportable

            check_exportable(backbone)

        # Where shift is measured, the shift-aware temperature gets a row, whether or not it is served.
        tries_shift_aware = config.shift_aware or (config.shift == "synthetic" and backbone.has_features)
        store = self.store.hooked if self.reviews_unusual or tries_shift_aware else self.store
        channels, sets = store.backbone.channels, dict(self.sets)
        only_features = ({"train": sets.pop("train")} if "train" in sets else {}) | self.choosing_ood
        if split.is_test:
            del sets["test"]
        stored = store.of_all(sets | self.train_data | self.ood | self.shift, by_image=True)
        stored |= self.store.of_all(only_features, by_image=True)

        train = stored.get("train") or None
        more = without_statistics(stored["train-data"], channels) if self.train_data else None
        fit = without_statistics(stored["val"], channels).subset(split.fit)
        fit_inputs = FitInputs(fit, len(self.classes), self.classifier, str(self.runtime.device))
        candidates = ImageCandidates(config, fit_inputs, train, more, self._may_learn(train or fit, more), self.runtime)
        shift_aware = None
        if tries_shift_aware and channels:
            images, data = self.sets["val"].subset(split.fit), stored["val"].subset(split.fit)
            shift_aware = partial(candidates.shift_aware, store, images, data)
        ood_scores, ood = [], None
        if backbone.has_features:
            ood_scores = fit_ood_scores(train or fit, bool(self.ood), weights_of(self.classifier))
            ood = _best_detector(ood_scores, fit, train is None, [stored[name] for name in self.choosing_ood])

        features = CalibrationFeatures(
            self.classes,
            stored["val"],
            split,
            self.classifier,
            candidates.choose,
            channels,
            shift_aware,
            None if train else lambda data: candidates.probe_on(data).layer,
            self.reviews_unusual,
            ood,
            self.sets["val"],
            backbone.preprocessing.geometry,
        )
        test = stored["val"].subset(split.held_out) if split.is_test else stored["test"]
        shifted, outside = ({name: stored[name] for name in sets} for sets in (self.shift, self.ood))
        return features, EvaluationSets(test, shifted, outside, ood_scores, channels)

    def _may_learn(self, train: FeatureSet, more: FeatureSet | None) -> bool:
        """Whether a new last layer that was asked for can learn from these images."""
        if not (self.model.backbone.has_features and (self.config.head_dims or more)):
            return False
        if self.classifier and len(np.union1d(train.labels, (more or train).labels)) < len(self.classes):
            what = "head" if self.config.head_dims else "linear probe"
            self.notes.warn(f"No {what} is tried, since it would learn never to name a class that has no example.")
            return False
        return True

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
        backbone = (self.store.hooked if postprocessor.classifier.channels else self.store).backbone
        backend = TorchBackend(backbone, postprocessor, self.model.name, self.precision)
        for images in self.train_data.values():  # They would flatter a check too.
            held_out = replace(held_out, fingerprints=np.union1d(held_out.fingerprints, images.fingerprints))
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
    sets = dict(splits.sets)
    if "test" not in sets:  # Earlier releases cut a test split, and their folders hold a digest of both parts.
        val, seed = sets["val"], config.split_seed
        fraction, purpose, order = (0.5, "val", 1) if "train" in sets else (TEST_FRACTION, "test", -1)
        parts = stratified_split(val.labels, fraction, seed, purpose, groups=splits.parts["val"].groups)
        sets["val"], sets["test"] = map(val.subset, parts[::order])
    contents = [(images.digest, images.labels.tolist()) for images in sets.values()]
    named: list[object] = [model.outputs] if config.classes else []
    if any(part.source.groups is not None for part in splits.parts.values()):
        named += [images.grouping.data for images in sets.values()]
    return digest(model.backbone.digest(), splits.classes, contents, *named)


def _eligible(splits: Splits, config: CalibrateConfig, seed: int) -> tuple[Splits, int]:
    """The splits without images that would leak, and how many were left out or count only through their group."""
    splits = splits.without({name: images.labels < 0 for name, images in splits.sets.items()})
    ineligible = ineligible_images(splits, seed)
    kept = splits.without(ineligible)
    check_enough_to_calibrate(str(config.data), len(kept.sets["val"]))
    if "test" in kept.sets and not len(kept.sets["test"]):
        raise TstError(
            f"{config.data} leaves no image to test on. The test split needs other images of the same classes."
        )
    independent = len(np.unique(kept.sets["val"].grouping))
    return kept, len(splits.sets["val"]) - independent + int(np.sum(ineligible.get("test", 0)))


def _best_detector(
    scores: Sequence[OodScore], fit: FeatureSet, is_reference: bool, outside: Sequence[FeatureSet]
) -> OodDetector:
    """The score with the best mean AUROC against the `outside` sets. Without any, the first."""

    def summed_auroc(detector: OodDetector) -> float:
        return sum(auroc(detector.usual_scores, in_chunks(detector.score, images.values)) for images in outside)

    return max(
        (OodDetector.of(score, fit, is_reference) for score in (scores if outside else scores[:1])), key=summed_auroc
    )
