import numpy as np
import pytest

from tst_utils.calibrators.base import FitInputs, LastLayer
from tst_utils.calibrators.selection import SCALINGS, fit_each, hold_contest
from tst_utils.commands.calibrate import summary
from tst_utils.commands.calibrate.head_candidates import HeadCandidates
from tst_utils.commands.calibrate.race import with_heads
from tst_utils.config.commands import CalibrateConfig
from tst_utils.data.feature_set import FeatureSet
from tst_utils.training.runtime import Runtime


def images(count, hidden, seed):
    """The classifier reads the first three features. The product of the other two adds `hidden` to one true logit."""
    random = np.random.default_rng(seed)
    features = random.standard_normal((count, 5), np.float32)
    truth = 2 * features[:, :3] + np.outer(hidden * features[:, 3] * features[:, 4], [1, 0, 0])
    return FeatureSet(features, (truth + random.gumbel(size=truth.shape)).argmax(1))


def race(pool, train=None, needs_folds=False, **settings):
    config = CalibrateConfig(model="", data="", out="", latent_dims=[8], members=2, **settings)
    classifier = LastLayer(5 * np.eye(3, 5, dtype=np.float32), np.zeros(3, np.float32))
    contest = hold_contest(pool, lambda data, note: fit_each(SCALINGS, FitInputs(data, 3, classifier), note), 0, print)
    heads = HeadCandidates(config, FitInputs(pool, 3, classifier), train, Runtime())
    return with_heads(contest, heads, print, needs_folds)


@pytest.fixture
def trainers(monkeypatch):
    made, trainer = [], HeadCandidates.trainer
    monkeypatch.setattr(HeadCandidates, "trainer", lambda *given: made.append(trainer(*given)) or made[-1])
    return made


@pytest.mark.parametrize(("hidden", "train"), [(4, None), (1.2, 2500)])
def test_a_head_that_wins_when_all_are_trained_in_full_wins_the_race_too(hidden, train, monkeypatch):
    monkeypatch.setattr("tst_utils.commands.calibrate.head_candidates.MOST_EPOCHS", 35)
    pool, train = images(1500, hidden, 0), train and images(train, hidden, 1)
    raced, full = race(pool, train), race(pool, train, full_heads=True)
    assert "tst-z8" in full.winner
    assert raced.winner == full.winner
    assert np.array_equal(raced.fitted[raced.winner](pool.values), full.fitted[full.winner](pool.values))
    assert raced.gain_over_plain > 0.02
    assert not summary.race_sentences(full)


def test_heads_that_cannot_win_get_one_seed_and_a_short_budget_and_are_named(trainers):
    contest = race(images(1500, 0, 0))
    assert (contest.winner, list(contest.fitted)) == ("temperature", list(SCALINGS))
    assert [trainer.seeds for trainer in trainers] == [(0,), (0,)]
    assert [standing.stopped_after for standing in contest.of_heads[1:]] == [trainer.epoch for trainer in trainers]
    assert not all(trainer.finished for trainer in trainers)
    assert "tst-z8, vtst-z8. --full-heads" in summary.race_sentences(contest)[0]


@pytest.mark.usefixtures("brief_heads")
def test_no_head_learns_from_the_images_that_judge_it(trainers):
    contest = race(images(300, 0, 0), full_heads=True)
    assert [len(trainer.views[0]) + len(trainer.val) for trainer in trainers] == [200, 200]
    assert [standing.images for standing in contest.of_heads] == [100] * 5
