"""The heads that `tst calibrate` trains and tries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from tst_utils.calibrators.base import FitInputs, fit_calibrator
from tst_utils.calibrators.selection import Candidates
from tst_utils.config.commands import CalibrateConfig
from tst_utils.config.names import row_name
from tst_utils.config.stages import HeadConfig
from tst_utils.console import Note
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.groups import stratified_split
from tst_utils.models.heads import HeadShape, HeadStack
from tst_utils.registry import ENSEMBLE, FIRST_SEED
from tst_utils.scripts.train_head import epochs
from tst_utils.training.head_trainer import HeadTrainer
from tst_utils.training.runtime import Runtime

STOPPING_SHARE = 0.2
MOST_EPOCHS, PATIENCE = 100, 8
LEARNING_RATE = 1e-3  # Ten times the paper's, so that a few hundred steps show where a head is going.
LOGIT_STEP = 1.0


@dataclass(frozen=True)
class HeadCandidates:
    config: CalibrateConfig
    pool: FitInputs
    """The images that fit and choose the calibrator."""
    train: FeatureSet | None
    runtime: Runtime

    @cached_property
    def _common(self) -> HeadConfig:
        images = len(self.train or self.pool.data)
        batch = 256 if images >= 10_000 else min(64, max(4, images // 8))
        return HeadConfig(base=Path(), epochs=MOST_EPOCHS, patience=PATIENCE, batch_size=batch, lr=LEARNING_RATE)

    @property
    def two_stage(self) -> list[HeadConfig]:
        sizes = sorted(self.config.latent_dims)
        return [replace(self._common, method=method, latent_dim=z) for z in sizes for method in ("tst", "vtst")]

    @cached_property
    def linear(self) -> HeadConfig:
        """A step of Adam moves a logit by up to the rate times the features' summed size, which backbones differ in."""
        size = float(np.abs(self.pool.data.values).sum(1).mean())
        return replace(self._common, layers=1, lr=LOGIT_STEP / max(size, 1e-6))

    def divide(self, data: FeatureSet) -> tuple[FeatureSet, FeatureSet]:
        """The images to train on, and those that pick the epoch. Without a train split, both come from `data`."""
        return (self.train, data) if self.train else self._for_training_and_stopping(data)

    def _for_training_and_stopping(self, data: FeatureSet) -> tuple[FeatureSet, FeatureSet]:
        seed = self.config.split_seed
        stopping, training = stratified_split(data.labels, STOPPING_SHARE, seed, "stopping", groups=data.groups)
        return data.subset(training), data.subset(stopping)

    def trainer(self, head: HeadConfig, seeds: int, train: FeatureSet, stopping: FeatureSet) -> HeadTrainer:
        shape = HeadShape.of(head, train.values.shape[1], self.pool.classes)
        return HeadTrainer(head, shape, range(seeds), [train], stopping, self.runtime)

    def fit(self, heads: Sequence[HeadConfig], data: FeatureSet, note: Note) -> Candidates:
        train, stopping = self.divide(data)
        return self._candidates(self._trained(heads, train, stopping), stopping, note)

    def fit_linear(self, data: FeatureSet, note: Note) -> Candidates:
        """A new classifier. It is in every fold, so on a train split it learns once, and stops on a part of that."""
        if self.train:
            return self._candidates(self._linear_of_train, data, note)
        train, stopping = self._for_training_and_stopping(data)
        return self._candidates(self._trained_linear(train, stopping), stopping, note)

    @cached_property
    def _linear_of_train(self) -> dict[str, HeadStack]:
        assert self.train is not None
        return self._trained_linear(*self._for_training_and_stopping(self.train))

    def _trained_linear(self, train: FeatureSet, stopping: FeatureSet) -> dict[str, HeadStack]:
        """With the mean of its seeds' weights, so that every temperature on it gives the same classes."""
        [(label, stack)] = self._trained([self.linear], train, stopping).items()
        averaged = stack.first_seed()
        averaged.load_stacked({name: seeds.mean(0, keepdim=True) for name, seeds in stack.stacked_weights().items()})
        return {label: averaged}

    def _trained(self, heads: Sequence[HeadConfig], train: FeatureSet, stopping: FeatureSet) -> dict[str, HeadStack]:
        def train_in_full(head: HeadConfig) -> HeadStack:
            trainer = self.trainer(head, self.config.members, train, stopping)
            for _ in epochs(trainer):
                pass
            return trainer.best_stack()

        return dict(zip((head.label for head in heads), self.runtime.map(train_in_full, heads), strict=True))

    def _candidates(self, stacks: dict[str, HeadStack], data: FeatureSet, note: Note) -> Candidates:
        """Each head's first seed, and its ensemble with a temperature from `data`."""
        candidates = {}
        for label, stack in stacks.items():
            fit_inputs = replace(self.pool, data=data, head=stack)
            candidates[label] = fit_calibrator(FIRST_SEED, fit_inputs, note)
            candidates[row_name(label, ENSEMBLE)] = fit_calibrator(ENSEMBLE, fit_inputs, note)
        return candidates
