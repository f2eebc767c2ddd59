"""What a model of images needs beside its calibrator: an OOD score, and what it keeps of held-out images."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from tst_utils.data.appearance import appearance_of
from tst_utils.data.feature_set import FeatureSet, in_chunks
from tst_utils.data.images import ImageSet
from tst_utils.data.preprocessing import Geometry
from tst_utils.data.sampling import stratified_order
from tst_utils.decisions.held_out import FAMILIARITY, HeldOut
from tst_utils.decisions.mahalanobis import MOST_FEATURES, Mahalanobis
from tst_utils.decisions.neighbours import Neighbours, familiarity, unit_length
from tst_utils.decisions.ood_scores import OodScore
from tst_utils.decisions.thresholds import OOD_ACCEPTANCE, Thresholds, just_below
from tst_utils.metrics.ood import acceptance_threshold

FOLDS = 10


def feature_scores(reference: FeatureSet, with_mahalanobis: bool) -> list[OodScore]:
    scores: list[OodScore] = [Neighbours(unit_length(reference.reference()))]
    if with_mahalanobis and reference.values.shape[1] <= MOST_FEATURES:
        scores.append(Mahalanobis.of(reference.values, reference.labels))
    return scores


def _scores_of_the_reference(score: OodScore, reference: FeatureSet) -> np.ndarray:
    """As if each image were new, so from a reference without it."""
    if isinstance(score, Neighbours):
        return in_chunks(partial(familiarity, bank=score.bank, skip=1), reference.reference())
    scores = np.empty(len(reference), np.float32)
    for fold in np.array_split(stratified_order(reference.labels, "ood folds"), FOLDS):
        others = reference.subset(np.setdiff1d(np.arange(len(reference)), fold))
        scores[fold] = in_chunks(Mahalanobis.of(others.values, others.labels), reference.values[fold])
    return scores


@dataclass(frozen=True)
class OodReference:
    score: OodScore
    familiar: np.ndarray
    """The scores of in-distribution images that are outside its reference."""

    @classmethod
    def of(cls, score: OodScore, images: FeatureSet, are_its_reference: bool = False) -> Self:
        if are_its_reference:
            return cls(score, _scores_of_the_reference(score, images))
        return cls(score, in_chunks(score, images.values))

    @property
    def thresholds(self) -> Thresholds:
        """With those for OOD alone."""
        ood_below = just_below(acceptance_threshold(self.familiar, OOD_ACCEPTANCE), self.familiar)
        return Thresholds(ood_acceptance=OOD_ACCEPTANCE, ood_below=ood_below)


def with_images(
    held_out: HeldOut, scores: np.ndarray | None, pool: ImageSet, rows: np.ndarray, geometry: Geometry
) -> HeldOut:
    """The held-out images are these `rows` of the `pool`, and have these OOD `scores`."""
    signals = ({} if scores is None else {FAMILIARITY: scores}) | appearance_of(pool.subset(rows), geometry)
    return replace(held_out.with_signals(signals), fingerprints=np.unique(pool.fingerprints))
