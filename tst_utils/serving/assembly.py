"""What a model of images needs beside its calibrator: an OOD score, and what it keeps of held-out images."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from tst_utils.calibrators.base import Classifier, LastLayer
from tst_utils.data.feature_set import REFERENCE_IMAGES, FeatureSet, in_chunks
from tst_utils.data.groups import one_of_each, rows_with, stratified_order, stratified_sample
from tst_utils.data.images import ImageSet, appearance_of
from tst_utils.data.preprocessing import Geometry
from tst_utils.decisions.ood import MOST_FEATURES, Distance, Mahalanobis, Neighbours, OodScore, WithRareClasses
from tst_utils.decisions.thresholds import FAMILIARITY, OOD_ACCEPTANCE, HeldOut, Thresholds, just_below
from tst_utils.metrics.scores import acceptance_threshold
from tst_utils.serving.rare_classes import ReferenceClasses

FOLDS = 10


def feature_scores(
    reference: FeatureSet, with_mahalanobis: bool, classifier: Classifier | None = None
) -> list[OodScore]:
    """The model's own `classifier` knows the classes that the reference lacks."""
    rows = reference.reference_rows()
    distances: list[Distance] = [Neighbours.of(reference.values[rows], reference.labels[rows])]
    has_folds = len(np.unique(reference.grouping)) > 1
    if with_mahalanobis and has_folds and reference.values.shape[1] <= MOST_FEATURES:
        distances.append(Mahalanobis.of(reference.values, reference.labels))
    classes = ReferenceClasses.of(reference, classifier.weight if isinstance(classifier, LastLayer) else None)
    return [classes.added_to(each, *_left_out(each, reference)) if len(classes.rare) else each for each in distances]


def _left_out(score: Distance, reference: FeatureSet) -> tuple[np.ndarray, np.ndarray]:
    """Rows of the reference, which are all of a small one, and the score of each as if its group were new."""
    groups = reference.grouping
    if isinstance(score, Neighbours):
        rows = reference.reference_rows()
        return rows, in_chunks(partial(score.left_out, groups[rows]), np.arange(len(rows)))
    scores, firsts = np.full(len(reference), np.nan, np.float32), one_of_each(groups)
    order = firsts[stratified_order(reference.labels[firsts], "ood folds")]
    for fold in np.array_split(order, min(FOLDS, len(order))):
        rows = rows_with(groups, fold)
        others = Mahalanobis.of(reference.values, reference.labels, np.setdiff1d(np.arange(len(reference)), rows))
        rows = rows[stratified_sample(reference.labels[rows], REFERENCE_IMAGES, 0)]
        scores[rows] = in_chunks(others, reference.values[rows])
        if np.isfinite(scores).sum() >= REFERENCE_IMAGES:
            break
    rows = np.flatnonzero(np.isfinite(scores))
    return rows, scores[rows]


@dataclass(frozen=True)
class OodReference:
    score: OodScore
    familiar: np.ndarray
    """The scores of in-distribution images that are outside its reference."""

    @classmethod
    def of(cls, score: OodScore, images: FeatureSet, are_its_reference: bool = False) -> Self:
        if not are_its_reference:
            return cls(score, in_chunks(score, images.values))
        return cls(score, score.left_out if isinstance(score, WithRareClasses) else _left_out(score, images)[1])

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
