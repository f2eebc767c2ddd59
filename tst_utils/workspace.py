"""A finished run, opened for a later stage: its splits and their features."""

from functools import cached_property

from tst_utils.config.stages import EvalConfig, HeadConfig
from tst_utils.console import Notes
from tst_utils.data.catalog import DATASETS
from tst_utils.data.copies import find_copies
from tst_utils.data.flaws import data_warnings
from tst_utils.features import FeatureStore
from tst_utils.run import Run
from tst_utils.run_images import load_splits
from tst_utils.runtime import runtime


class Workspace:
    def __init__(self, run: Run, config: HeadConfig | EvalConfig) -> None:
        self.run = run
        self.access = run.data_access(config)
        self.precision = runtime().precision(config.precision or run.config.precision)
        self.geometry = run.backbone.preprocessing.geometry
        self.notes = Notes()
        self.splits = load_splits(run, self.access, self.notes.warn)
        if run.config.dataset not in DATASETS:  # Built-in data keeps the published splits.
            self.notes.lines += data_warnings(self.splits)
            self._leave_out_copies()
        self._plain = FeatureStore(run.backbone, self.access.cache, self.precision)

    def _leave_out_copies(self) -> None:
        """Calibrators are fitted on the validation set, so it must hold no training image, and none twice."""
        copies = find_copies(self.splits, ["train", "val"])
        if copies.spare["val"].all():
            self.notes.warn("Every validation image is also a training image, so no calibration here can be trusted.")
        elif copies.count:
            self.notes.warn(f"{copies.count:,} validation images are copies of others, and are left out.")
            self.splits = self.splits.without(copies.spare)

    def store(self, reestimated_bn: bool = False) -> FeatureStore:
        return self._reestimated if reestimated_bn else self._plain

    @cached_property
    def _reestimated(self) -> FeatureStore:
        train, file = self.splits.sets["train"], self.run.batch_norm_statistics
        return self._plain.with_fresh_batch_norm(train, self.run.config.augmented, file)
