"""The candidates that only a model with images has: a linear probe, trained heads, and the shift-aware temperature."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from tst_utils.calibrators.base import CalibratedClassifier, Classifier, FitInputs, fit_calibrator
from tst_utils.calibrators.probe import LinearProbe
from tst_utils.calibrators.scaling import Unchanged
from tst_utils.calibrators.selection import Candidates, CVResult, choose, cross_validate, fit_each, folds_of, in_order
from tst_utils.config.commands import CalibrateConfig
from tst_utils.config.names import row_name
from tst_utils.config.stages import HeadConfig
from tst_utils.console import Note
from tst_utils.data.feature_set import FeatureSet, joined_sets
from tst_utils.data.groups import one_of_each, stratified_sample, stratified_split
from tst_utils.data.images import ImageSet
from tst_utils.models.heads import HeadShape, HeadStack
from tst_utils.registry import BASE_MODEL, ENSEMBLE, FIRST_SEED, LINEAR_PROBE, SCALINGS, SHIFT_TEMPERATURE
from tst_utils.scripts.train_head import HeadTrainer, epochs
from tst_utils.training.features import FeatureStore
from tst_utils.training.runtime import Runtime

STOPPING_SHARE = 0.2
MOST_EPOCHS, PATIENCE = 100, 8
LEARNING_RATE = 1e-3  # Ten times the paper's, since a calibration has few images and so few steps.
MOST_SHIFT_IMAGES = 5000  # That fit has a handful of parameters, and each image costs a pass for each view.


@dataclass(frozen=True)
class ImageCandidates:
    """Fits every candidate, on a fold or on all the images, and chooses among them."""

    config: CalibrateConfig
    fit_inputs: FitInputs
    """With all the images that fit and choose the calibrator."""
    train: FeatureSet | None
    """The data's train split, if it has one."""
    train_data: FeatureSet | None
    """The images of --train-data. They may share groups with those of `fit_inputs`."""
    may_learn: bool
    """Whether a new last layer may be tried."""
    runtime: Runtime

    @property
    def _has_heads(self) -> bool:
        return self.may_learn and bool(self.config.head_dims)

    def choose(self, note: Note) -> CVResult:
        data = self.fit_inputs.data
        if self.fit_inputs.classifier or self.config.calibrators or self._has_heads:
            return cross_validate(data, self._fit, self.config.split_seed, note)
        return choose(data, {LINEAR_PROBE: _as_candidate(self.probe)}, lambda _: self.probe.left_out)

    def _fit(self, data: FeatureSet, note: Note) -> Candidates:
        """The scalings, or for new classes the probe; the user's calibrators; and then whatever else learns anew."""
        inputs = replace(self.fit_inputs, data=data)
        if inputs.classifier:
            candidates = fit_each([*SCALINGS, *self.config.calibrators], inputs, note, to_store=True)
            if self.train_data and self.may_learn:
                candidates[LINEAR_PROBE] = _as_candidate(self.probe_on(data))
        else:
            probe = self.probe_on(data)
            inputs = replace(inputs, classifier=probe.layer, out_of_fold=lambda _: probe.left_out.copy())
            candidates = {LINEAR_PROBE: _as_candidate(probe)} | fit_each(self.config.calibrators, inputs, note, True)
        return candidates | (self._two_stage_heads(data, note) if self._has_heads else {})

    def _further(self, left_out: np.ndarray) -> tuple[FeatureSet, ...]:
        """The images that only train, without the groups that are `left_out`."""
        if (more := self.train_data) and (is_related := np.isin(more.grouping, left_out)).any():
            more = more.subset(np.flatnonzero(~is_related))
        return tuple(images for images in (self.train, more) if images)

    def _outside(self, data: FeatureSet) -> np.ndarray:
        """The groups that judge a fit on `data`."""
        return np.setdiff1d(self.fit_inputs.data.grouping, data.grouping)

    def probe_on(self, data: FeatureSet) -> LinearProbe:
        return LinearProbe.fit(data, self.fit_inputs.classes, self._further(self._outside(data)))

    @cached_property
    def probe(self) -> LinearProbe:
        return self.probe_on(self.fit_inputs.data)

    @cached_property
    def _settings(self) -> HeadConfig:
        images = len(self.train or self.fit_inputs.data) + len(self.train_data or ())
        batch = 256 if images >= 10_000 else min(64, max(4, images // 8))
        return HeadConfig(base=Path(), epochs=MOST_EPOCHS, patience=PATIENCE, batch_size=batch, lr=LEARNING_RATE)

    def _two_stage_heads(self, data: FeatureSet, note: Note) -> Candidates:
        """Each head's first seed, and its ensemble with a temperature."""
        own, stopping = [], data  # The backbone may have learnt the train split, so `data` always picks the epoch.
        if not self.train:
            rows = stratified_split(data.labels, STOPPING_SHARE, self.config.split_seed, "stopping", groups=data.groups)
            stopping, *own = map(data.subset, rows)
        train = joined_sets([*own, *self._further(np.union1d(self._outside(data), stopping.grouping))])

        def trained(head: HeadConfig) -> HeadStack:
            shape = HeadShape.of(head, train.values.shape[1], self.fit_inputs.classes)
            trainer = HeadTrainer(head, shape, range(self.config.members), [train], stopping, self.runtime)
            for _ in epochs(trainer):
                pass
            return trainer.best_stack()

        sizes, candidates = sorted(self.config.head_dims), {}
        heads = [replace(self._settings, method=method, latent_dim=z) for z in sizes for method in ("tst", "vtst")]
        for head, stack in zip(heads, self.runtime.map(trained, heads), strict=True):
            fit_inputs = replace(self.fit_inputs, data=stopping, head=stack)
            candidates[head.label] = fit_calibrator(FIRST_SEED, fit_inputs, note)
            candidates[row_name(head.label, ENSEMBLE)] = fit_calibrator(ENSEMBLE, fit_inputs, note)
        return candidates

    def shift_aware(
        self, store: FeatureStore, images: ImageSet, data: FeatureSet, winner: str, note: Note
    ) -> CalibratedClassifier:
        """Fit the shift-aware temperature. The `store` and the `data` of these `images` have the layers' statistics."""
        single = one_of_each(data.grouping)  # Its own folds know nothing of groups.
        rows = single[stratified_sample(data.labels[single], MOST_SHIFT_IMAGES, 0)]
        distorted, channels = partial(store.of_distorted, images.subset(rows)), store.backbone.channels
        inputs = replace(self.fit_inputs, data=data.subset(rows), channels=channels, distorted=distorted)
        if inputs.classifier is None or winner == LINEAR_PROBE:
            inputs = replace(inputs, classifier=self.probe.layer, out_of_fold=self._probes_without(rows))
        return fit_calibrator(SHIFT_TEMPERATURE, inputs, note)

    def _probes_without(self, rows: np.ndarray) -> Classifier:
        """Gives the logits of any view of these sorted rows, each from a probe that did not learn from that image."""
        folds = [
            (np.flatnonzero(np.isin(rows, fold)), self.probe_on(others).layer)
            for fold, others in folds_of(self.fit_inputs.data, self.config.split_seed)
        ]
        return lambda features: in_order([(positions, layer(features[positions])) for positions, layer in folds])


def _as_candidate(probe: LinearProbe) -> CalibratedClassifier:
    return CalibratedClassifier(BASE_MODEL, Unchanged(), probe.layer)
