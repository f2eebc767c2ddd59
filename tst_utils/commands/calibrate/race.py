"""Race the heads against the best cheap candidate, and train in full only those that could beat it."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tst_utils.calibrators.base import Classifier, fit_calibrator, outcomes_of
from tst_utils.calibrators.selection import CVResult, Standing, best_challenger, fit_in_folds, out_of_fold_nll
from tst_utils.commands.calibrate.head_candidates import HeadCandidates
from tst_utils.config.stages import HeadConfig
from tst_utils.console import Note, ignore, progress
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.groups import one_of_each, random_order, rows_with
from tst_utils.registry import ENSEMBLE
from tst_utils.scripts.train_head import epochs as head_epochs

JUDGING_SHARE = 1 / 3  # Twice that with a train split, since the rest then only picks the epoch.
FIRST_LAP_STEPS = 100
FURTHER_LAPS = 2  # A head is granted its last lap's progress this often again.
ENSEMBLE_ALLOWANCE = 0.03  # The share of the NLL that more seeds are granted to take off.


@dataclass(frozen=True)
class Jury:
    """Images that no head learns from, and the NLL on them of the candidate to beat."""

    images: FeatureSet
    rival: str
    rivals_nll: np.ndarray

    def judge(self, name: str, candidate: Classifier) -> Standing:
        return Standing.of(name, outcomes_of(candidate, self.images).nll, self.rival, self.rivals_nll)


def is_within_reach(standing: Standing, pace: float) -> bool:
    """`pace` is the fall in its NLL over the last lap."""
    hope = FURTHER_LAPS * max(pace, 0) + ENSEMBLE_ALLOWANCE * standing.nll
    return standing.gain.value + hope > standing.gain.noise


def _run_laps(heads: HeadCandidates, data: FeatureSet, jury: Jury, head: HeadConfig) -> Standing:
    """One seed, until it is ahead or out of reach. Each lap doubles its epochs."""
    train, stopping = heads.divide(data)
    trainer = heads.trainer(head, 1, train, stopping)
    loop = head_epochs(trainer)
    epochs, earlier_nll = math.ceil(FIRST_LAP_STEPS * head.batch / len(train)), math.inf
    while True:
        while not trainer.finished and trainer.epoch < epochs:
            next(loop)
        fit_inputs = replace(heads.pool, data=stopping, head=trainer.best_stack())
        standing = jury.judge(head.label, fit_calibrator(ENSEMBLE, fit_inputs, ignore))
        if not is_within_reach(standing, 0 if trainer.finished else earlier_nll - standing.nll):
            return replace(standing, stopped_after=trainer.epoch)
        if trainer.finished or standing.gain.is_beyond_noise:
            return standing
        epochs, earlier_nll = 2 * epochs, standing.nll


def with_heads(contest: CVResult, heads: HeadCandidates, note: Note, needs_folds: bool) -> CVResult:
    """A head wins if it beats the contest's winner beyond noise. Only then may it need `folds` of its own."""
    config, pool = heads.config, heads.pool.data
    single = one_of_each(pool.grouping, config.split_seed)
    count = round(len(single) * JUDGING_SHARE * (2 if heads.train else 1))
    judging, others = np.split(single[random_order(len(single), config.split_seed, "jury")], [count])
    judging, others = np.sort(judging), rows_with(pool.grouping, others)
    jury = Jury(pool.subset(judging), contest.winner, out_of_fold_nll(contest.folds, contest.winner, pool)[judging])
    data, finalists, stopped = pool.subset(others), heads.two_stage, []
    with progress("racing heads", 2) as bar:
        if not config.full_heads:
            laps = heads.runtime.map(partial(_run_laps, heads, data, jury), finalists)
            stopped = [standing for standing in laps if standing.stopped_after]
            finalists = [head for head, standing in zip(finalists, laps, strict=True) if not standing.stopped_after]
        bar.advance()
        fitted = heads.fit(finalists, data, ignore)
        bar.advance()
    standings = [jury.judge(name, candidate) for name, candidate in fitted.items()]
    leader = Standing.of(jury.rival, jury.rivals_nll, jury.rival, jury.rivals_nll)
    contest = replace(contest, fitted=contest.fitted | fitted, of_heads=[leader, *standings, *stopped])
    if (winner := best_challenger(standings)) is None:
        return contest
    refit = partial(heads.fit, [head for head in finalists if head.label == winner.partition("+")[0]])
    folds = fit_in_folds(pool, refit, config.split_seed) if needs_folds else contest.folds
    # Without a train split, the judging images are a third of all that it could learn from.
    refitted = {} if heads.train else refit(pool, note)
    return replace(contest, fitted=contest.fitted | refitted, winner=winner, folds=folds)
