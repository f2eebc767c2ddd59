"""A finished run, opened for a later stage: its splits and their features."""

from functools import cached_property

import numpy as np

from tst_utils.config.settings import flag
from tst_utils.config.stage_settings import EvalConfig, HeadConfig
from tst_utils.data.catalog import DATASETS
from tst_utils.data.copies import find_copies
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.flaws import data_warnings
from tst_utils.data.vocabulary import SPLITS
from tst_utils.system.console import Notes
from tst_utils.system.user_code import Trust
from tst_utils.training.extraction import FeatureStore
from tst_utils.training.run import Run
from tst_utils.training.run_images import load_splits, recorded_training_images
from tst_utils.training.runtime import Runtime


class Workspace:
    def __init__(
        self, run: Run, config: HeadConfig | EvalConfig, runtime: Runtime, trust: Trust, for_testing: bool = False
    ) -> None:
        """Only what is `for_testing` needs the test split to be the run's own."""
        self.run, self.runtime = run, runtime
        self.backbone = run.load_backbone(trust)
        self.access = run.data_access(config, runtime)
        self.precision = runtime.precision(config.precision or run.config.precision)
        self.geometry = self.backbone.preprocessing.geometry
        self.notes = Notes()
        for name, code in run.stored_code.items():
            if code.is_edited:
                self.notes.warn(
                    f"The code of {flag(name)}, {code.reference}, has changed since {run.folder} was trained. "
                    "The base model is still that of the earlier code: train a new run to see the change."
                )
        self.splits = load_splits(run, self.access, self.notes.warn, SPLITS if for_testing else ("train", "val"))
        if run.config.dataset not in DATASETS:
            self.notes.lines += data_warnings(self.splits)
        # Built-in data keeps the published splits, and a run without the record keeps the answers that it always gave.
        may_leak = run.config.dataset not in DATASETS or run.config.init_weights
        if may_leak and (trained_on := recorded_training_images(run.folder)) is not None:
            self._leave_out_copies(trained_on)
        self._plain = FeatureStore(self.backbone, self.access.cache, self.precision, runtime)

    def _leave_out_copies(self, trained_on: np.ndarray) -> None:
        """Calibrators are fitted on the validation set, so it must hold no training image, and none twice."""
        spare = np.isin(self.splits.sets["val"].fingerprints, trained_on)
        spare |= find_copies(self.splits, ["train", "val"]).spare["val"]
        if spare.all():
            self.notes.warn("Every validation image is also a training image, so no calibration here can be trusted.")
        elif spare.any():
            self.notes.warn(
                f"{spare.sum():,} validation images are copies of training images or of each other, and are left out."
            )
            self.splits = self.splits.without({"val": spare})

    def store(self, reestimated_bn: bool = False, with_taps: bool = False) -> FeatureStore:
        store = self._reestimated if reestimated_bn else self._plain
        return store.tapped if with_taps else store

    def reference(self, reestimated_bn: bool) -> FeatureSet:
        """The features that the OOD scores compare with, in the report and in a served model."""
        return self.store(reestimated_bn).of(self.splits.sets["train"], "train")

    @cached_property
    def _reestimated(self) -> FeatureStore:
        train, file = self.splits.sets["train"], self.run.batch_norm_statistics
        return self._plain.with_fresh_batch_norm(train, self.run.config.augmented, file)
