"""Give a fitted calibrator its thresholds."""

from dataclasses import replace
from functools import partial

import numpy as np

from tst_utils.calibrators.classifier import CalibratedClassifier
from tst_utils.data.feature_set import FeatureSet, in_chunks
from tst_utils.decisions.neighbours import familiarity, unit_length
from tst_utils.decisions.thresholds import OOD_ACCEPTANCE, Thresholds, abstaining_at
from tst_utils.metrics.ood import acceptance_threshold
from tst_utils.metrics.outcomes import Outcomes
from tst_utils.serving.decider import Decider
from tst_utils.system.console import Note


def assemble(
    classifier: CalibratedClassifier,
    held_out: Outcomes,
    error_rate: float | None,
    note: Note,
    reference: np.ndarray | None = None,
    unseen: FeatureSet | None = None,
) -> Decider:
    """`unseen` are in-distribution images outside `reference`. Without them, each reference image leaves itself out."""
    thresholds = Thresholds() if error_rate is None else abstaining_at(error_rate, held_out, note)
    if reference is None:
        return Decider(classifier, thresholds)
    bank = unit_length(reference)
    if unseen is None:
        scores = in_chunks(partial(familiarity, bank=bank, skip=1), reference)
    else:
        scores = in_chunks(partial(familiarity, bank=bank), unseen.values)
    ood_below = acceptance_threshold(scores, OOD_ACCEPTANCE)
    return Decider(classifier, replace(thresholds, ood_acceptance=OOD_ACCEPTANCE, ood_below=ood_below), bank)
