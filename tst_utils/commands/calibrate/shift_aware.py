"""Fit the shift-aware temperature: in full to serve or report it, or briefly to say whether it is worth having."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tst_utils.calibrators.base import CalibratedClassifier, FitInputs, LastLayer, fit_calibrator
from tst_utils.calibrators.networks import Ensemble
from tst_utils.calibrators.selection import Candidates, CVResult, Folds, out_of_fold
from tst_utils.console import Note, ignore
from tst_utils.data.corruptions import VIEWS
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.groups import one_of_each, stratified_sample
from tst_utils.data.images import ImageSet
from tst_utils.models.heads import TstHead
from tst_utils.registry import SHIFT_TEMPERATURE
from tst_utils.training.features import FeatureStore

MOST_IMAGES = 5000  # The fit has a handful of parameters, and each image costs a pass for each view.
TRIAL_SHARE, FEWEST_IN_A_TRIAL, MOST_IN_A_TRIAL = 1 / 8, 200, 2500


def trial_size(fit_images: int, all_images: int) -> int:
    """So that a trial costs a small share of the one pass. 0 where it would show nothing."""
    images = min(fit_images, MOST_IN_A_TRIAL, int(TRIAL_SHARE * all_images))
    return images if images >= FEWEST_IN_A_TRIAL else 0


def _new_classifier(fitted: Candidates) -> LastLayer:
    """The first candidate of a model without a classifier for these classes: a linear head."""
    calibrator = next(iter(fitted.values())).calibrator
    assert isinstance(calibrator, Ensemble)
    assert isinstance(calibrator.network.head, TstHead)
    layer = calibrator.network.head.classifier
    return LastLayer(*(stacked[0].cpu().numpy().copy() for stacked in (layer.weight, layer.bias)))


def _unseen_logits(folds: Folds, rows: np.ndarray, features: np.ndarray) -> np.ndarray:
    """For these sorted rows of the pool, each from a new classifier that did not learn from that image."""
    sampled = [(np.flatnonzero(np.isin(rows, fold)), fitted) for fold, fitted in folds]
    return out_of_fold(sampled, lambda fitted, positions: _new_classifier(fitted)(features[positions]))


@dataclass(frozen=True)
class ShiftFitter:
    store: FeatureStore
    """Of the backbone with its taps."""
    images: ImageSet
    values: FeatureSet
    """Of those images, with their statistics."""
    fit_inputs: FitInputs
    contest: CVResult
    """Of the cheap candidates, on the same images."""

    def in_full(self, note: Note) -> CalibratedClassifier:
        return self._fit(MOST_IMAGES, VIEWS, note)

    def briefly(self, images: int) -> CalibratedClassifier:
        return self._fit(images, 1, ignore)

    def _fit(self, images: int, views: int, note: Note) -> CalibratedClassifier:
        single = one_of_each(self.values.grouping)  # Its folds know nothing of groups.
        rows = single[stratified_sample(self.values.labels[single], images, 0)]
        fit_inputs = replace(
            self.fit_inputs,
            data=self.values.subset(rows),
            channels=self.store.backbone.channels,
            distorted=partial(self.store.of_distorted, self.images.subset(rows), views),
        )
        if fit_inputs.classifier is None:
            unseen = partial(_unseen_logits, self.contest.folds, rows)
            fit_inputs = replace(fit_inputs, classifier=_new_classifier(self.contest.fitted), out_of_fold=unseen)
        return fit_calibrator(SHIFT_TEMPERATURE, fit_inputs, note)


def advice(found: Mapping[str, Any], contest: CVResult, is_served: bool) -> list[str]:
    """From its findings. Its cost on clean images is against the candidate that would be served without it."""
    if "clean_cost" not in found:  # Nothing was measured, and a note says why.
        return []
    cost, helps = found["clean_cost"] + contest.gain_over_plain, found["distorted_gain"] > 0
    is_free = cost <= found["clean_noise"]
    gain = f"its NLL was {found['distorted_gain']:.4f} below that of" if helps else "it did no better than"
    price = "it cost nothing beyond noise" if is_free else f"its NLL was {cost:.4f} above that of {contest.winner}"
    if is_served:
        opening = f"Its shift-aware temperature is {found['capacity']}"
    elif helps:
        opening = f"--shift-aware is {'recommended' if is_free else 'a trade-off, for images that may degrade'}"
    else:
        opening = "--shift-aware showed no gain"
    return [f"{opening}. On distorted calibration images {gain} a plain temperature, and on clean ones {price}."]
