"""`tst calibrate` for a model with its images."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from tst_utils.calibrators.choice import SCALINGS, Candidates, Contest, count_fits, fit_each, hold_contest
from tst_utils.calibrators.classifier import CalibratedClassifier
from tst_utils.calibrators.fitting import Material, check_offered, fit_calibrator, inputs_offered
from tst_utils.config.calibrate_settings import CalibrateConfig
from tst_utils.config.names import DATASETS, locate_dataset
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.flaws import data_warnings
from tst_utils.data.sampling import stratified_split
from tst_utils.decisions.guarantee import ThresholdSetter
from tst_utils.decisions.thresholds import Thresholds
from tst_utils.errors import TstError
from tst_utils.evaluation.extra_data import ExtraData
from tst_utils.evaluation.rows import EvaluationFeatures
from tst_utils.jobs.calibrate import summary
from tst_utils.jobs.calibrate.alignment import align
from tst_utils.jobs.calibrate.chosen import Choice, Division
from tst_utils.jobs.calibrate.eligible import ineligible_images
from tst_utils.jobs.calibrate.flow import Calibrated, Calibration, calibrate_once
from tst_utils.jobs.calibrate.head_candidates import HeadCandidates, head_configs
from tst_utils.jobs.calibrate.inputs import load_images
from tst_utils.jobs.subject import Subject
from tst_utils.models.onnx_runtime import require_onnx
from tst_utils.registry import SHIFT_TEMPERATURE
from tst_utils.serving.assembly import OodReference, familiarities, with_images
from tst_utils.serving.decider import Decider
from tst_utils.serving.model_folder import Served, load_served, save_served
from tst_utils.serving.onnx import check_exportable
from tst_utils.serving.pytorch import TorchNetwork
from tst_utils.storage.digests import digest
from tst_utils.system.console import Note, progress
from tst_utils.training.extraction import FeatureStore
from tst_utils.training.runtime import Runtime, explaining_out_of_memory

LOGITS_ALONE = (
    "The model gives no features, so its logits alone are calibrated. "
    "Left out are the TST and V-TST heads, the OOD verdict and --shift-aware."
)


def calibrate_images(config: CalibrateConfig, load_subject: Callable[[], Subject], runtime: Runtime) -> Calibrated:
    config = config.with_located_code()
    with explaining_out_of_memory("Pass fewer or smaller --latent-dims, or --limit."):
        return calibrate_once(config, runtime, lambda: ImageCalibration(config, load_subject(), runtime))


class ImageCalibration(Calibration):
    def __init__(self, config: CalibrateConfig, subject: Subject, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        assert config.model is not None
        assert config.data is not None
        self.title, self.subject, self.runtime = config.model, subject, runtime
        if subject.objection:
            raise TstError(f"{config.model} cannot be calibrated. {subject.objection}")
        if subject.name is None:
            require_onnx("Storing a network without its code")
        self.notes.lines += subject.notes
        self.has_features = subject.backbone.has_features
        if not self.has_features:
            self.notes.warn(LOGITS_ALONE)
        self.precision = runtime.precision(config.precision)
        backbone, data = subject.backbone.place(runtime.device), locate_dataset(config.data)
        splits, access = load_images(subject, config, self.notes, runtime)
        self.classifier, splits = align(subject, splits, config.keep_all_classes, self.notes)
        self._check_requests()
        contents = [(images.digest, images.labels.tolist()) for images in splits.sets.values()]
        named = [subject.outputs] if config.classes else []
        self.inputs_digest = digest(backbone.digest(), splits.classes, contents, *named)

        splits = splits.without({"test": splits.sets["test"].labels < 0})
        ineligible = ineligible_images(splits, subject.run, access, self.notes)
        self.left_out = sum(int(mask.sum()) for mask in ineligible.values())
        splits = splits.without(ineligible)
        summary.check_enough_to_calibrate(config.data, len(splits.sets["val"]))
        if not len(splits.sets["test"]):
            raise TstError(
                f"{config.data} leaves no image to test on. The test split needs other images of the same classes."
            )
        if data not in DATASETS:
            self.notes.lines += data_warnings(splits)
        self.classes, self.sets = splits.classes, splits.sets
        self.division = Division.of(len(self.sets["val"]), len(self.classes), config, rejects=self.has_features)
        if self.classifier:
            self.dropped_classes = backbone.classes - len(self.classes)

        self.extra = ExtraData(backbone.preprocessing.geometry, access)
        self.extra.add_ood(data, config.ood, self.notes.warn)
        self.extra.add_shift("", splits, config.shift, ["all"], self.notes.warn)
        self.shift_kind = self.extra.shift_kind
        self.ood_digests = {name: images.digest for name, images in self.extra.ood.items()}
        self.store = FeatureStore(backbone, access.cache, self.precision, runtime)

    def _check_requests(self) -> None:
        if self.config.shift_aware and not self.has_features:
            raise TstError("--shift-aware reads the model's features, and this model gives none.")
        if self.config.shift_aware and self.classifier is None:
            raise TstError("--shift-aware rescales the model's own classifier, and that is for other classes.")
        for name in self.config.calibrators:
            check_offered(name, inputs_offered(self.classifier))

    @cached_property
    def features(self) -> dict[str, FeatureSet]:
        return self.store.of_all(self.extra.with_splits(self.sets))

    def choose(self) -> Choice:
        if self.subject.name is None:
            check_exportable(self.subject.backbone)  # It can only be stored as ONNX.
        pool, train = self.features["val"], self.features.get("train")
        if self.classifier:
            summary.note_training_data(self.classifier, pool, self.notes.warn)
            summary.note_mismatch(self.classifier, pool, self.classes, self.notes.warn)
        fit = pool.subset(self.division.fit)
        contest = self._hold_contest(fit, train)
        name = SHIFT_TEMPERATURE if self.config.shift_aware else contest.winner
        chosen = self._fit_shift_aware(fit, train) if self.config.shift_aware else contest.fitted[name]

        held_out, rows = self.division.held_out(chosen, contest, pool)
        thresholds, bank, scores = Thresholds(), None, None
        if self.has_features:
            ood = OodReference.of((train or fit).reference(), fit.values if train else None)
            thresholds, bank = ood.thresholds, ood.bank
            scores = familiarities(pool.values[rows], bank, in_bank=not train and held_out.role == "shared")
        held_out = with_images(held_out, scores, self.sets["val"], rows, self.subject.backbone.preprocessing.geometry)
        setter = ThresholdSetter(
            self.config.promise(), held_out, self.classes, self.notes.warn, self.config.needs_guarantee
        )
        return Choice(name, Decider(chosen, setter.applied_to(thresholds), bank), held_out, contest)

    def _material(self, data: FeatureSet) -> Material:
        return Material(data, len(self.classes), self.classifier, str(self.runtime.device))

    def _hold_contest(self, pool: FeatureSet, train: FeatureSet | None) -> Contest:
        latent_dims = self.config.latent_dims if self.has_features else ()
        configs = head_configs(latent_dims, len(train or pool), with_linear=self.classifier is None)
        refit = train is None  # Then the heads have these images alone to learn from.
        with progress("fitting candidates", count_fits(pool.labels, refit) * len(self.runtime.share(configs))) as bar:
            fit = partial(self._fit_candidates, HeadCandidates(self.config, configs, train, self.runtime, bar))
            return hold_contest(pool, fit, self.config.split_seed, self.notes.add, refit)

    def _fit_candidates(self, heads: HeadCandidates, data: FeatureSet, note: Note) -> Candidates:
        scalings = SCALINGS if self.classifier else ()
        material = self._material(data)
        return fit_each([*scalings, *self.config.calibrators], material, note, to_store=True) | heads.fit(
            material, note
        )

    def _fit_shift_aware(self, fit: FeatureSet, train: FeatureSet | None) -> CalibratedClassifier:
        """Without a train split, a third of the images is the reference."""
        spare, rows = stratified_split(fit.labels, 0 if train else 1 / 3, "shift-aware")
        material = replace(
            self._material(fit.subset(rows)),
            reference=(train or fit.subset(spare)).reference,
            distorted=partial(self.store.of_distorted, self.sets["val"].subset(self.division.fit[rows])),
        )
        return fit_calibrator(SHIFT_TEMPERATURE, material, self.notes.add)

    def test_data(self, decider: Decider) -> tuple[EvaluationFeatures, dict[str, int]]:
        return self.extra.features(self.features, decider.bank, {}), self.extra.sizes(self.sets)

    def environment(self) -> dict[str, Any]:
        return {"precision": self.precision, **self.runtime.describe()}

    def save(self, choice: Choice, origin: dict[str, Any]) -> None:
        backbone = self.subject.backbone
        network = TorchNetwork(backbone, choice.decider)
        served = Served(network, self.classes, backbone.preprocessing, choice.name, self.subject.name, choice.held_out)
        save_served(served, self.config.out, origin)

    def open_saved(self) -> Served:
        return load_served(self.config.out, torch.device("cpu"), self.config.trust)
