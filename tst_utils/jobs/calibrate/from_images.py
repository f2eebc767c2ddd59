"""`tst calibrate` for a model with its images."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from tst_utils.calibrators.choice import SCALINGS, Candidates, Contest, count_fits, fit_each, hold_contest
from tst_utils.calibrators.classifier import CalibratedClassifier, outcomes_of
from tst_utils.calibrators.fitting import Material, check_offered, fit_calibrator, inputs_offered
from tst_utils.config.job_settings import CalibrateConfig
from tst_utils.config.names import DATASETS, locate_dataset
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.flaws import data_warnings
from tst_utils.data.sampling import stratified_order
from tst_utils.errors import TstError
from tst_utils.evaluation.extra_data import ExtraData
from tst_utils.evaluation.rows import EvaluationFeatures
from tst_utils.jobs.calibrate import summary
from tst_utils.jobs.calibrate.chosen import Choice, settle
from tst_utils.jobs.calibrate.eligible import ineligible_images
from tst_utils.jobs.calibrate.flow import Calibrated, Calibration, calibrate_once
from tst_utils.jobs.calibrate.head_candidates import HeadCandidates, head_configs
from tst_utils.jobs.calibrate.inputs import align, load_images
from tst_utils.jobs.subject import Subject
from tst_utils.metrics.outcomes import Outcomes
from tst_utils.registry import SHIFT_TEMPERATURE
from tst_utils.serving.decider import Decider
from tst_utils.serving.model_folder import Served, load_served, save_served
from tst_utils.serving.onnx import check_exportable
from tst_utils.serving.pytorch import TorchNetwork
from tst_utils.storage.digests import digest
from tst_utils.system.console import Note, progress
from tst_utils.training.extraction import FeatureStore
from tst_utils.training.runtime import Runtime, explaining_out_of_memory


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
        self.precision = runtime.precision(config.precision)
        backbone, data = subject.backbone.place(runtime.device), locate_dataset(config.data)
        splits, access = load_images(subject, config, self.notes, runtime)
        self.classifier, splits = align(subject, splits, config.keep_all_classes, self.notes)
        self._check_requests()
        contents = [(images.digest, images.labels.tolist()) for images in splits.sets.values()]
        self.inputs_digest = digest(backbone.digest(), splits.classes, contents)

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
        if self.classifier:
            self.dropped_classes = backbone.classifier.out_features - len(self.classes)

        self.extra = ExtraData(backbone.preprocessing.geometry, access)
        self.extra.add_ood(data, config.ood, self.notes.warn)
        self.extra.add_shift("", splits, config.shift, ["all"], self.notes.warn)
        self.shift_kind = self.extra.shift_kind
        self.ood_digests = {name: images.digest for name, images in self.extra.ood.items()}
        self.store = FeatureStore(backbone, access.cache, self.precision, runtime)

    def _check_requests(self) -> None:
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
        return settle(
            self._hold_contest(pool, train),
            self.config.error_rate,
            self.notes.warn,
            reference=(train or pool).reference(),
            unseen=pool if train else None,
            asked_for=self._fit_shift_aware(pool, train) if self.config.shift_aware else None,
        )

    def _material(self, data: FeatureSet) -> Material:
        return Material(data, len(self.classes), self.classifier, str(self.runtime.device))

    def _hold_contest(self, pool: FeatureSet, train: FeatureSet | None) -> Contest:
        configs = head_configs(self.config.latent_dims, len(train or pool), with_linear=self.classifier is None)
        with progress("fitting candidates", count_fits(pool.labels) * len(self.runtime.share(configs))) as bar:
            heads = HeadCandidates(self.config, configs, train, self.runtime, bar)
            return hold_contest(pool, partial(self._fit_candidates, heads), self.config.split_seed, self.notes.add)

    def _fit_candidates(self, heads: HeadCandidates, data: FeatureSet, note: Note) -> Candidates:
        scalings = SCALINGS if self.classifier else ()
        material = self._material(data)
        return fit_each([*scalings, *self.config.calibrators], material, note, to_store=True) | heads.fit(
            material, note
        )

    def _fit_shift_aware(self, pool: FeatureSet, train: FeatureSet | None) -> tuple[CalibratedClassifier, Outcomes]:
        """A quarter of the pool gives the threshold. Without a train split, another is the reference."""
        order = stratified_order(pool.labels, "shift-aware")
        held_out, spare, rest = (np.sort(rows) for rows in np.split(order, [len(order) // 4, len(order) // 2]))
        rows = np.union1d(spare, rest) if train else rest
        material = replace(
            self._material(pool.subset(rows)),
            reference=(train or pool.subset(spare)).reference,
            distorted=partial(self.store.of_distorted, self.sets["val"].subset(rows)),
        )
        fitted = fit_calibrator(SHIFT_TEMPERATURE, material, self.notes.add)
        return fitted, outcomes_of(fitted, pool.subset(held_out))

    def test_data(self, decider: Decider) -> tuple[EvaluationFeatures, dict[str, int]]:
        return self.extra.features(self.features, decider.bank, {}), self.extra.sizes(self.sets)

    def environment(self) -> dict[str, Any]:
        return {"precision": self.precision, **self.runtime.describe()}

    def save(self, choice: Choice, origin: dict[str, Any]) -> None:
        backbone = self.subject.backbone
        network = TorchNetwork(backbone, choice.decider)
        served = Served(network, self.classes, backbone.preprocessing, choice.name, self.subject.name)
        save_served(served, self.config.out, origin)

    def open_saved(self) -> Served:
        return load_served(self.config.out, torch.device("cpu"), self.config.trust)
