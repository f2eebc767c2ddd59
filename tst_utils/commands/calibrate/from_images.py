"""`tst calibrate` for a model with its images."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from tst_utils.calibrators.base import CalibratedClassifier, FitInputs, check_offered, inputs_offered, outcomes_of
from tst_utils.calibrators.selection import SCALINGS, Candidates, CVResult, fit_each, hold_contest
from tst_utils.calibrators.shift import knows_shift
from tst_utils.commands.calibrate import fitness, summary
from tst_utils.commands.calibrate.account import Circumstances
from tst_utils.commands.calibrate.alignment import align
from tst_utils.commands.calibrate.chosen import CalibrationSplit, Choice
from tst_utils.commands.calibrate.flow import Calibrated, Calibration, calibrate_once
from tst_utils.commands.calibrate.head_candidates import HeadCandidates
from tst_utils.commands.calibrate.inputs import load_images
from tst_utils.commands.calibrate.one_pass import OnePass
from tst_utils.commands.calibrate.ood_choice import best_reference, divide_ood
from tst_utils.commands.calibrate.race import with_heads
from tst_utils.commands.calibrate.shift_aware import ShiftFitter, advice, trial_size
from tst_utils.commands.load import LoadedModel
from tst_utils.config.commands import CalibrateConfig
from tst_utils.config.names import DATASETS, locate_dataset
from tst_utils.console import Note, ignore
from tst_utils.data.feature_set import FeatureSet, in_chunks
from tst_utils.data.images import ImageSet
from tst_utils.data.splits import data_warnings, ineligible_images
from tst_utils.decisions.guarantee import ThresholdSetter
from tst_utils.decisions.ood import MOST_FEATURES, OodScore
from tst_utils.decisions.thresholds import HeldOut, Thresholds
from tst_utils.errors import TstError
from tst_utils.evaluation.extra_data import ExtraData
from tst_utils.evaluation.rows import EvaluationFeatures
from tst_utils.libraries import require
from tst_utils.models.onnx_classifier import OnnxClassifier
from tst_utils.registry import SHIFT_TEMPERATURE
from tst_utils.serving.assembly import OodReference, feature_scores, with_images
from tst_utils.serving.model_folder import write_model
from tst_utils.serving.opening import open_model, open_weights
from tst_utils.serving.postprocess import Postprocessor
from tst_utils.serving.pytorch import TorchNetwork
from tst_utils.serving.served import Served
from tst_utils.serving.tracing import EXPORT_LIBRARIES, check_exportable
from tst_utils.storage.files import digest
from tst_utils.training.features import FeatureStore
from tst_utils.training.runtime import Runtime, explaining_out_of_memory

EXPORT_CHECK_IMAGES = 8
LOGITS_ALONE = (
    "The model gives no features, so its logits alone are calibrated. "
    "Left out are the TST and V-TST heads, the OOD verdict and --shift-aware."
)


def calibrate_images(config: CalibrateConfig, load_subject: Callable[[], LoadedModel], runtime: Runtime) -> Calibrated:
    config = config.with_located_code()
    with explaining_out_of_memory("Pass fewer or smaller --latent-dims, or --limit."):
        return calibrate_once(config, runtime, lambda: ImageCalibration(config, load_subject(), runtime))


class ImageCalibration(Calibration):
    def __init__(self, config: CalibrateConfig, subject: LoadedModel, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        assert config.model is not None
        assert config.data is not None
        self.title, self.subject, self.runtime = config.model, subject, runtime
        if subject.objection:
            raise TstError(f"{config.model} cannot be calibrated. {subject.objection}")
        if subject.name is None:
            require("Storing a network without its code", *EXPORT_LIBRARIES)
        self.notes.lines += subject.notes
        self.has_features = subject.backbone.has_features
        if not self.has_features:
            self.notes.warn(LOGITS_ALONE)
        self.precision = runtime.precision(config.precision)
        if self.precision != "fp32" and (subject.name is None or isinstance(subject.backbone.network, OnnxClassifier)):
            self.notes.warn(f"This model is served as ONNX, so it is calibrated in fp32 and not in {self.precision}.")
            self.precision = "fp32"
        backbone, data = subject.backbone.place(runtime.device), locate_dataset(config.data)
        splits, access = load_images(subject, config, self.notes, runtime)
        self.classifier, splits = align(subject, splits, config.keep_all_classes, self.notes)
        self._check_requests()
        contents = [(images.digest, images.labels.tolist()) for images in splits.sets.values()]
        named: list[object] = [subject.outputs] if config.classes else []
        if any(part.source.groups is not None for part in splits.parts.values()):
            named += [images.grouping.data for images in splits.sets.values()]
        self.inputs_digest = digest(backbone.digest(), splits.classes, contents, *named)

        splits = splits.without({"test": splits.sets["test"].labels < 0})
        ineligible = ineligible_images(splits, access.split_seed)
        splits, count = splits.without(ineligible), len(splits.sets["val"])
        self.left_out = count + int(ineligible["test"].sum()) - len(np.unique(splits.sets["val"].grouping))
        fitness.check_enough_to_calibrate(config.data, len(splits.sets["val"]))
        if not len(splits.sets["test"]):
            raise TstError(
                f"{config.data} leaves no image to test on. The test split needs other images of the same classes."
            )
        if data not in DATASETS:
            self.notes.lines += data_warnings(splits)
        self.classes, self.sets, self.test_part = splits.classes, splits.sets, splits.parts["test"]
        self.division = CalibrationSplit.of(self.sets["val"].grouping, config, splits.may_prove)

        self.extra = ExtraData(backbone.preprocessing.geometry, access)
        self.extra.add_ood(data, config.ood, self.notes.warn)
        self.extra.add_shift("", splits, config.shift, ["all"], self.notes.warn)
        self.shift_kind = self.extra.shift_kind
        self.ood_digests = {name: images.digest for name, images in self.extra.ood.items()}
        self.choosing_ood: dict[str, ImageSet] = {}
        if self.has_features and backbone.width <= MOST_FEATURES:  # Else there is one score at most.
            self.choosing_ood, self.extra.ood = divide_ood(self.extra.ood, config.split_seed)
        self.one_pass = self._plan_pass(
            FeatureStore(backbone.with_mirror(config.mirror), access.cache, self.precision, runtime)
        )
        if config.shift_aware and not self.one_pass.channels("val"):
            raise TstError("--shift-aware reads convolutions or linear layers that run once, and this model has none.")

    @property
    def _reports_shift(self) -> bool:
        """Whether the shift-aware temperature gets a row. If not, it gets a trial at most."""
        return self.config.shift_aware or self.config.shift == "synthetic"

    @property
    def _trial_size(self) -> int:
        return trial_size(len(self.division.fit), sum(map(len, self.sets.values())))

    def _plan_pass(self, store: FeatureStore) -> OnePass:
        with_statistics = ["val"] if self._trial_size else []
        if self._reports_shift:
            with_statistics = ["val", "test", *self.extra.ood, *self.extra.shift]
        sets = self.extra.with_splits(self.sets) | self.choosing_ood
        return OnePass(store, sets, with_statistics if self.has_features else [])

    def _check_requests(self) -> None:
        if self.config.shift_aware and not self.has_features:
            raise TstError("--shift-aware reads the model's features, and this model gives none.")
        for name in self.config.calibrators:
            check_offered(name, inputs_offered(self.classifier))

    @property
    def pool(self) -> FeatureSet:
        """The features of the calibration images."""
        return self.one_pass.features("val")

    @property
    def _train(self) -> FeatureSet | None:
        return self.one_pass.stored.get("train") or None

    @cached_property
    def ood_scores(self) -> list[OodScore]:
        if not self.has_features:
            return []
        reference = self._train or self.pool.subset(self.division.fit)
        return feature_scores(reference, bool(self.extra.ood), self.classifier)

    def choose(self) -> Choice:
        if self.subject.name is None:
            check_exportable(self.subject.backbone)  # It can only be stored as ONNX.
        if self.classifier:
            fitness.note_training_data(self.classifier, self.pool, self.notes.warn)
            fitness.check_match(self.classifier, self.pool, self.classes, self.notes.warn)
        fit = self.pool.subset(self.division.fit)
        fit_inputs = FitInputs(fit, len(self.classes), self.classifier, str(self.runtime.device))
        heads = HeadCandidates(self.config, fit_inputs, self._train, self.runtime)
        contest = hold_contest(fit, partial(self._fit_cheap_candidates, heads), self.config.split_seed, self.notes.add)
        for_shift = self._fit_shift_aware(fit_inputs, contest)
        # A head would learn never to name a class that it has no example of.
        knows_all = len(np.unique((self._train or fit).labels)) == len(self.classes) or not self.classifier
        if self.has_features and heads.two_stage and knows_all:
            contest = with_heads(contest, heads, self.notes.add, needs_folds=not len(self.division.aside))
        others = {SHIFT_TEMPERATURE: for_shift} if for_shift and self._reports_shift else {}
        name = SHIFT_TEMPERATURE if self.config.shift_aware else contest.winner
        decider, held_out = self._with_thresholds((contest.fitted | others)[name], contest)
        sentences = advice(for_shift.findings(), contest, self.config.shift_aware) if for_shift else []
        return Choice(name, decider, held_out, contest, self.division.groups < len(self.pool), others, sentences)

    def _fit_cheap_candidates(self, heads: HeadCandidates, data: FeatureSet, note: Note) -> Candidates:
        plain, scalings = ({}, SCALINGS) if self.classifier else (heads.fit_linear(data, note), ())
        names = [*scalings, *self.config.calibrators]
        return plain | fit_each(names, replace(heads.pool, data=data), note, to_store=True)

    def _fit_shift_aware(self, fit_inputs: FitInputs, contest: CVResult) -> CalibratedClassifier | None:
        if not self.one_pass.channels("val"):
            return None
        images = self.sets["val"].subset(self.division.fit)
        values = self.one_pass.stored["val"].subset(self.division.fit)
        fitter = ShiftFitter(self.one_pass.tapped, images, values, fit_inputs, contest)
        return fitter.in_full(self.notes.add) if self._reports_shift else fitter.briefly(self._trial_size)

    def _with_thresholds(self, chosen: CalibratedClassifier, contest: CVResult) -> tuple[Postprocessor, HeldOut]:
        values = self.one_pass.stored["val"] if chosen.channels else self.pool
        held_out, rows = self.division.held_out(chosen, contest, values)
        thresholds, score, familiarity = Thresholds(), None, None
        if self.has_features:
            ood = self._ood_reference()
            thresholds, score = ood.thresholds, ood.score
            is_shared = held_out.role == "shared"  # Then `familiar` has a score for every image of the pool.
            familiarity = ood.familiar[rows] if is_shared else in_chunks(score, self.pool.values[rows])
        geometry = self.subject.backbone.preprocessing.geometry
        held_out = with_images(held_out, familiarity, self.sets["val"], rows, geometry)
        held_out = replace(held_out, knows_shift=knows_shift(chosen.calibrator))
        setter = ThresholdSetter(self.config.promise(), held_out, self.classes, self.notes.warn)
        return Postprocessor(chosen, setter.applied_to(thresholds), score), held_out

    def _ood_reference(self) -> OodReference:
        fit, outside = self.pool.subset(self.division.fit), [self.one_pass.features(name) for name in self.choosing_ood]
        scores = self.ood_scores if outside else self.ood_scores[:1]
        return best_reference([OodReference.of(score, fit, self._train is None) for score in scores], outside)

    def test_data(self) -> tuple[EvaluationFeatures, dict[str, int]]:
        features = self.extra.features(self.one_pass.stored, {}, self.ood_scores, self.one_pass.channels("test"))
        return features, self.extra.sizes(self.sets)

    def test_image(self, row: int) -> tuple[str, np.ndarray]:
        return self.test_part.source.describe(self.test_part.rows[row]), self.sets["test"].read(row, row + 1)[0]

    def circumstances(self, choice: Choice) -> Circumstances:
        sentences = [*choice.advice, *summary.race_sentences(choice.contest)]
        if self.config.mirror:
            sentences.append(self._mirror_sentence())
        dropped_classes = self.subject.backbone.classes - len(self.classes) if self.classifier else 0
        return Circumstances(dropped_classes, sum(map(len, self.choosing_ood.values())), sentences)

    def _mirror_sentence(self) -> str:
        if self.classifier is None:  # The new one has learnt from mirrored features, so there is no fair comparison.
            return summary.MIRRORED
        as_given = self.one_pass.plain.with_backbone(self.subject.backbone).of(self.sets["test"], "test, unmirrored")
        both = self.one_pass.features("test"), as_given
        return summary.mirror_sentence(*(outcomes_of(self.classifier, images) for images in both))

    def environment(self) -> dict[str, Any]:
        return {"precision": self.precision, **self.runtime.describe()}

    def save(self, choice: Choice, origin: dict[str, Any]) -> None:
        backbone = (self.one_pass.tapped if self.config.shift_aware else self.one_pass.plain).backbone
        network = TorchNetwork(backbone, choice.decider, self.precision)
        served = Served(network, self.classes, backbone.preprocessing, choice.name, self.subject.name, choice.held_out)
        write_model(served, self.config.out, origin, self.sets["val"].read(0, EXPORT_CHECK_IMAGES))

    def open_saved(self) -> Served:
        open_weights(self.config.out, "cpu", self.config.trust)
        return open_model(self.config.out, "cpu", self.config.trust, ignore)
