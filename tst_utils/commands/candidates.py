"""The candidates that only a model with images has: trained heads, and the shift-aware temperature."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from tst_utils.calibrators.base import CalibratedClassifier, FitInputs, LastLayer, fit_calibrator
from tst_utils.calibrators.networks import Ensemble
from tst_utils.calibrators.selection import Candidates, CVResult, Folds, fit_each, out_of_fold
from tst_utils.config.commands import CalibrateConfig
from tst_utils.config.names import row_name
from tst_utils.config.stages import HeadConfig
from tst_utils.console import Note, ignore
from tst_utils.data.corruptions import VIEWS
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.groups import one_of_each, stratified_sample, stratified_split
from tst_utils.data.images import ImageSet
from tst_utils.models.heads import HeadShape, HeadStack, TstHead
from tst_utils.registry import ENSEMBLE, FIRST_SEED, SCALINGS, SHIFT_TEMPERATURE
from tst_utils.scripts.train_head import HeadTrainer, epochs
from tst_utils.training.features import FeatureStore
from tst_utils.training.runtime import Runtime

STOPPING_SHARE = 0.2
MOST_EPOCHS, PATIENCE = 100, 8
LEARNING_RATE = 1e-3  # Ten times the paper's, since a calibration has few images and so few steps.
LOGIT_STEP = 1.0
MOST_SHIFT_IMAGES = 5000  # That fit has a handful of parameters, and each image costs a pass for each view.
TRIAL_SHARE, FEWEST_IN_A_TRIAL, MOST_IN_A_TRIAL = 1 / 8, 200, 2500


@dataclass(frozen=True)
class ImageCandidates:
    """Fits every candidate of the cross-validation, on a fold or on all the images."""

    config: CalibrateConfig
    fit_inputs: FitInputs
    """With all the images that fit and choose the calibrator."""
    train: FeatureSet | None
    """The data's train split, if it has one."""
    latent_dims: Sequence[int]
    """The Z of each TST and V-TST head to try."""
    runtime: Runtime

    def __call__(self, data: FeatureSet, note: Note) -> Candidates:
        """The scalings, or for new classes a linear head; then the user's calibrators; then any two-stage heads."""
        names = [*(SCALINGS if self.fit_inputs.classifier else ()), *self.config.calibrators]
        candidates = {} if self.fit_inputs.classifier else self._linear_head(data, note)
        candidates |= fit_each(names, replace(self.fit_inputs, data=data), note, to_store=True)
        if self.latent_dims:
            candidates |= self._two_stage_heads(data, note)
        return candidates

    @cached_property
    def _settings(self) -> HeadConfig:
        images = len(self.train or self.fit_inputs.data)
        batch = 256 if images >= 10_000 else min(64, max(4, images // 8))
        return HeadConfig(base=Path(), epochs=MOST_EPOCHS, patience=PATIENCE, batch_size=batch, lr=LEARNING_RATE)

    def _two_stage_heads(self, data: FeatureSet, note: Note) -> Candidates:
        """The backbone may have learnt the train split, so `data` always picks the epoch."""
        train, stopping = (self.train, data) if self.train else self._for_training_and_stopping(data)
        sizes = sorted(self.latent_dims)
        heads = [replace(self._settings, method=method, latent_dim=z) for z in sizes for method in ("tst", "vtst")]
        return self._as_candidates(self._trained(heads, train, stopping), stopping, note)

    def _linear_head(self, data: FeatureSet, note: Note) -> Candidates:
        """A new classifier. On a train split it learns once for all folds, and stops on a part of that split."""
        if self.train:
            return self._as_candidates(self._linear_of_train, data, note)
        train, stopping = self._for_training_and_stopping(data)
        return self._as_candidates(self._trained_linear(train, stopping), stopping, note)

    @cached_property
    def _linear_of_train(self) -> dict[str, HeadStack]:
        assert self.train is not None
        return self._trained_linear(*self._for_training_and_stopping(self.train))

    def _trained_linear(self, train: FeatureSet, stopping: FeatureSet) -> dict[str, HeadStack]:
        """A linear head with the mean of its seeds' weights, so that any temperature on it gives the same classes."""
        # A step of Adam moves a logit by up to the rate times the features' summed size, which backbones differ in.
        size = float(np.abs(self.fit_inputs.data.values).sum(1).mean())
        linear = replace(self._settings, layers=1, lr=LOGIT_STEP / max(size, 1e-6))
        [(label, stack)] = self._trained([linear], train, stopping).items()
        averaged = stack.first_seed()
        averaged.load_stacked({name: seeds.mean(0, keepdim=True) for name, seeds in stack.stacked_weights().items()})
        return {label: averaged}

    def _for_training_and_stopping(self, data: FeatureSet) -> tuple[FeatureSet, FeatureSet]:
        seed = self.config.split_seed
        stopping, training = stratified_split(data.labels, STOPPING_SHARE, seed, "stopping", groups=data.groups)
        return data.subset(training), data.subset(stopping)

    def _trained(self, heads: Sequence[HeadConfig], train: FeatureSet, stopping: FeatureSet) -> dict[str, HeadStack]:
        def train_in_full(head: HeadConfig) -> HeadStack:
            shape = HeadShape.of(head, train.values.shape[1], self.fit_inputs.classes)
            trainer = HeadTrainer(head, shape, range(self.config.members), [train], stopping, self.runtime)
            for _ in epochs(trainer):
                pass
            return trainer.best_stack()

        return dict(zip((head.label for head in heads), self.runtime.map(train_in_full, heads), strict=True))

    def _as_candidates(self, stacks: dict[str, HeadStack], data: FeatureSet, note: Note) -> Candidates:
        """Each head's first seed, and its ensemble with a temperature from `data`."""
        candidates = {}
        for label, stack in stacks.items():
            fit_inputs = replace(self.fit_inputs, data=data, head=stack)
            candidates[label] = fit_calibrator(FIRST_SEED, fit_inputs, note)
            candidates[row_name(label, ENSEMBLE)] = fit_calibrator(ENSEMBLE, fit_inputs, note)
        return candidates


def shift_trial_size(fit_images: int, all_images: int) -> int:
    """The images on which to try the shift-aware temperature, at a small share of the one pass. 0 if too few."""
    images = min(fit_images, MOST_IN_A_TRIAL, int(TRIAL_SHARE * all_images))
    return images if images >= FEWEST_IN_A_TRIAL else 0


def fit_shift_aware(
    store: FeatureStore, images: ImageSet, fit_inputs: FitInputs, trial: int | None, note: Note, cv: CVResult
) -> CalibratedClassifier:
    """Fit the shift-aware temperature in full, or as a `trial` on one distorted view of so many images.

    The `store` and `fit_inputs` have the statistics of the early layers. `cv` is of the same images.
    """
    data = fit_inputs.data
    single = one_of_each(data.grouping)  # Its own folds know nothing of groups.
    rows = single[stratified_sample(data.labels[single], trial or MOST_SHIFT_IMAGES, 0)]
    distorted = partial(store.of_distorted, images.subset(rows), 1 if trial else VIEWS)
    fit_inputs = replace(fit_inputs, data=data.subset(rows), channels=store.backbone.channels, distorted=distorted)
    if fit_inputs.classifier is None:
        unseen = partial(_unseen_logits, cv.folds, rows)
        fit_inputs = replace(fit_inputs, classifier=_new_classifier(cv.fitted), out_of_fold=unseen)
    return fit_calibrator(SHIFT_TEMPERATURE, fit_inputs, ignore if trial else note)


def _new_classifier(fitted: Candidates) -> LastLayer:
    """The first candidate of a model without a classifier for these classes: a linear head."""
    calibrator = next(iter(fitted.values())).calibrator
    assert isinstance(calibrator, Ensemble)
    assert isinstance(calibrator.network.head, TstHead)
    layer = calibrator.network.head.classifier
    return LastLayer(*(stacked[0].cpu().numpy().copy() for stacked in (layer.weight, layer.bias)))


def _unseen_logits(folds: Folds, rows: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Logits for these sorted rows, each from a new classifier that did not learn from that image."""
    sampled = [(np.flatnonzero(np.isin(rows, fold)), fitted) for fold, fitted in folds]
    return out_of_fold(sampled, lambda fitted, positions: _new_classifier(fitted)(features[positions]))
