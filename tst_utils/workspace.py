"""A finished run, opened for a later stage: its splits and their features."""

from functools import cached_property

from tst_utils.config.stages import EvalConfig, HeadConfig
from tst_utils.data.splits import Splits
from tst_utils.features import FeatureStore
from tst_utils.run import Run
from tst_utils.runtime import runtime


class Workspace:
    def __init__(self, run: Run, config: HeadConfig | EvalConfig) -> None:
        self.run = run
        self.access = run.data_access(config)
        self.precision = runtime().precision(config.precision or run.config.precision)
        self.geometry = run.backbone.preprocessing.geometry
        self.splits: Splits = run.load_splits(self.access, self.geometry)
        self._plain = FeatureStore(run.backbone, self.access.cache, self.precision)

    def store(self, reestimated_bn: bool = False) -> FeatureStore:
        return self._reestimated if reestimated_bn else self._plain

    @cached_property
    def _reestimated(self) -> FeatureStore:
        train, file = self.splits.sets["train"], self.run.batch_norm_statistics
        return self._plain.with_fresh_batch_norm(train, self.run.config.augmented, file)
