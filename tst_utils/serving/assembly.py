"""What a model of images needs beside its calibrator: a reference for OOD, and what it keeps of held-out images."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from tst_utils.data.appearance import appearance_of
from tst_utils.data.feature_set import in_chunks
from tst_utils.data.images import ImageSet
from tst_utils.data.preprocessing import Geometry
from tst_utils.decisions.held_out import FAMILIARITY, HeldOut
from tst_utils.decisions.neighbours import familiarity, unit_length
from tst_utils.decisions.thresholds import OOD_ACCEPTANCE, Thresholds, just_below
from tst_utils.metrics.ood import acceptance_threshold


def familiarities(features: np.ndarray, bank: np.ndarray, in_bank: bool = False) -> np.ndarray:
    return in_chunks(partial(familiarity, bank=bank, skip=int(in_bank)), features)


@dataclass(frozen=True)
class OodReference:
    bank: np.ndarray
    thresholds: Thresholds
    """With those for OOD alone."""

    @classmethod
    def of(cls, reference: np.ndarray, unseen: np.ndarray | None) -> Self:
        """`unseen` are features of other in-distribution images. Without them, each one leaves itself out."""
        bank = unit_length(reference)
        scores = familiarities(reference, bank, in_bank=True) if unseen is None else familiarities(unseen, bank)
        ood_below = just_below(acceptance_threshold(scores, OOD_ACCEPTANCE), scores)
        return cls(bank, Thresholds(ood_acceptance=OOD_ACCEPTANCE, ood_below=ood_below))


def with_images(
    held_out: HeldOut, scores: np.ndarray | None, pool: ImageSet, rows: np.ndarray, geometry: Geometry
) -> HeldOut:
    """The held-out images are these `rows` of the `pool`, and have these OOD `scores`."""
    signals = ({} if scores is None else {FAMILIARITY: scores}) | appearance_of(pool.subset(rows), geometry)
    return replace(held_out.with_signals(signals), fingerprints=np.unique(pool.fingerprints))
