"""From a contest to the calibrator that is served, and to its outputs on the images that set the thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from tst_utils.calibrators.base import CalibratedClassifier
from tst_utils.calibrators.selection import Candidates, CVResult
from tst_utils.config.commands import CalibrateConfig, FitConfig
from tst_utils.data.feature_set import REFERENCE_IMAGES, FeatureSet, in_chunks
from tst_utils.data.groups import one_of_each, rows_with
from tst_utils.decisions.guarantee import divide_pool
from tst_utils.decisions.thresholds import HeldOut
from tst_utils.errors import TstError
from tst_utils.serving.postprocess import Postprocessor

FEWEST_GROUPS = 10  # So that half of them fill the folds.


@dataclass(frozen=True)
class CalibrationSplit:
    """Rows of the calibration images."""

    fit: np.ndarray
    """These fit and choose the calibrator, and set the OOD threshold."""
    aside: np.ndarray
    """These only set the thresholds of the promise: one image of each group. Empty where they could prove nothing."""
    groups: int
    """The number of independent images in both."""

    @classmethod
    def of(cls, groups: np.ndarray, config: FitConfig | CalibrateConfig, may_prove: np.ndarray | None = None) -> Self:
        """Images have a mask of those that `may_prove` a promise."""
        single = one_of_each(groups, config.split_seed)
        if len(single) < FEWEST_GROUPS:
            raise TstError(
                f"The {len(groups):,} calibration images count as only {len(single)}, by their groups or as copies "
                f"of each other, and at least {FEWEST_GROUPS} are needed. Give more. "
                "If a column only seems to name groups, pass --group-column none."
            )
        if may_prove is not None and not may_prove.any():
            raise TstError("These images picked the run's epoch, so they can prove nothing. Give new ones.")
        # Folds cannot stand in for the shift-aware temperature, or for the OOD scores of a sampled reference.
        is_shift_aware = isinstance(config, CalibrateConfig) and config.shift_aware
        always = is_shift_aware or (may_prove is not None and len(groups) > REFERENCE_IMAGES)
        eligible = np.ones(len(single), bool) if may_prove is None else may_prove[single]
        fit, aside = divide_pool(config.promise(), eligible, config.split_seed, always)
        return cls(rows_with(groups, single[fit]), single[aside], len(single))

    def held_out(self, chosen: CalibratedClassifier, contest: CVResult, pool: FeatureSet) -> tuple[HeldOut, np.ndarray]:
        """With their rows. Where none were set aside, the contest's own folds stand in for a check's reference."""
        if len(self.aside):
            logits = in_chunks(chosen, pool.values[self.aside])
            return HeldOut.of(logits, pool.labels[self.aside], "set-aside", self.groups), self.aside
        rows = one_of_each(pool.grouping)
        return HeldOut.of(contest.out_of_fold_logits(pool)[rows], pool.labels[rows], "shared", self.groups), rows


@dataclass(frozen=True)
class Choice:
    name: str
    decider: Postprocessor
    held_out: HeldOut
    contest: CVResult
    has_groups: bool
    """Whether some calibration images were not independent."""
    others: Candidates = field(default_factory=dict)
    """Those that were fitted outside the contest."""
    advice: Sequence[str] = ()
    """On the shift-aware temperature."""

    @property
    def candidates(self) -> Candidates:
        return self.contest.fitted | self.others
