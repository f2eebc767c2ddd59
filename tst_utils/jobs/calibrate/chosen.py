"""From a contest to the calibrator that is served, and to its outputs on the images that set the thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from tst_utils.calibrators.choice import Candidates, Contest
from tst_utils.calibrators.classifier import CalibratedClassifier
from tst_utils.config.calibrate_settings import CalibrateConfig
from tst_utils.config.job_settings import FitConfig
from tst_utils.data.feature_set import FeatureSet, in_chunks
from tst_utils.decisions.held_out import HeldOut
from tst_utils.decisions.sample_size import check_enough_to_prove, divide_pool
from tst_utils.serving.decider import Decider


@dataclass(frozen=True)
class Division:
    """Rows of the calibration images."""

    fit: np.ndarray
    """These fit and choose the calibrator, and set the OOD threshold."""
    aside: np.ndarray
    """These only set the thresholds of the promise. Empty where there is nothing that they could prove."""

    @classmethod
    def of(cls, images: int, classes: int, config: FitConfig | CalibrateConfig, rejects: bool = False) -> Self:
        """A model that `rejects` OOD images has fewer left to prove its promise."""
        if config.needs_guarantee:
            check_enough_to_prove(config.promise(), images, classes, rejects)
        # The shift-aware temperature is in no contest, whose folds could stand in for images that are set aside.
        always = isinstance(config, CalibrateConfig) and config.shift_aware
        return cls(*divide_pool(config.promise(), images, config.split_seed, always))

    def held_out(self, chosen: CalibratedClassifier, contest: Contest, pool: FeatureSet) -> tuple[HeldOut, np.ndarray]:
        """With their rows. Where none were set aside, the contest's own folds stand in."""
        if len(self.aside):
            logits = in_chunks(chosen, pool.values[self.aside])
            return HeldOut.of(logits, pool.labels[self.aside], "set-aside", len(pool)), self.aside
        return HeldOut.of(contest.out_of_fold_logits(pool), pool.labels, "shared", len(pool)), self.fit


@dataclass(frozen=True)
class Choice:
    name: str
    decider: Decider
    held_out: HeldOut
    contest: Contest
    others: Candidates = field(default_factory=dict)
    """Those that were fitted outside the contest."""
    advice: Sequence[str] = ()
    """On the shift-aware temperature."""

    @property
    def candidates(self) -> Candidates:
        return self.contest.fitted | self.others
