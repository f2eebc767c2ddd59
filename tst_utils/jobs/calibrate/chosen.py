"""From a contest to the calibrator that is served, with its thresholds."""

from dataclasses import dataclass

import numpy as np

from tst_utils.calibrators.choice import Candidates, Contest
from tst_utils.calibrators.classifier import CalibratedClassifier
from tst_utils.data.feature_set import FeatureSet
from tst_utils.jobs.calibrate.summary import choice_table
from tst_utils.metrics.outcomes import Outcomes
from tst_utils.report.table import Table
from tst_utils.serving.assembly import assemble
from tst_utils.serving.decider import Decider
from tst_utils.system.console import Note


@dataclass(frozen=True)
class Choice:
    name: str
    decider: Decider
    candidates: Candidates
    """The contest's, and any that was asked for without one."""
    table: Table


def settle(
    contest: Contest,
    error_rate: float | None,
    note: Note,
    reference: np.ndarray | None = None,
    unseen: FeatureSet | None = None,
    asked_for: tuple[CalibratedClassifier, Outcomes] | None = None,
) -> Choice:
    """The winner is served, unless another was `asked_for`, which comes with its own held-out outcomes."""
    name = asked_for[0].kind if asked_for else contest.winner
    chosen, held_out = asked_for or (contest.fitted[name], contest.held_out[name])
    decider = assemble(chosen, held_out, error_rate, note, reference, unseen)
    return Choice(name, decider, contest.fitted | {name: chosen}, choice_table(contest, name))
