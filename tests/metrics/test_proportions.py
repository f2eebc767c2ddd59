import numpy as np
import pytest
from scipy.stats import betabinom, binomtest

from benchmarks.coverage import CONFIDENCE, chance_right, outcomes
from tst_utils.metrics.intervals import beta_binomial_cdf, ece_interval, share_interval
from tst_utils.metrics.scores import Tally


@pytest.mark.parametrize(("count", "total"), [(0, 7), (3, 7), (7, 7), (51, 1000)])
def test_a_shares_interval_is_scipys_exact_one(count, total):
    ours, theirs = share_interval(count, total), binomtest(count, total).proportion_ci()
    assert (ours.value, ours.low, ours.high) == pytest.approx(100 * np.array([count / total, *theirs]))


@pytest.mark.parametrize(("images", "ece"), [(40, 0), (40, 15), (1000, 0), (1000, 10)])
def test_the_ece_interval_from_sums_covers_the_truth(images, ece):
    rng, intervals = np.random.default_rng(0), []
    for _ in range(150):
        confidence = CONFIDENCE.rvs(images, random_state=rng)
        tally = Tally.of(outcomes(confidence, rng.random(images) < chance_right(confidence, ece)), 10)
        intervals.append(ece_interval(Tally(*(sums[0] for sums in vars(tally).values()))))
    assert np.mean([interval.low <= ece <= interval.high for interval in intervals]) >= 0.91
    assert np.mean([interval.high - interval.low for interval in intervals]) < 250 / np.sqrt(images)


@pytest.mark.parametrize("arguments", [(0, 0, 19, 1), (7, 10, 19, 1), (93_000, 100_000, 476, 25)])
def test_the_beta_binomial_is_scipys(arguments):
    assert beta_binomial_cdf(*arguments) == pytest.approx(betabinom.cdf(*arguments))
