import numpy as np
import pytest
from scipy import stats

from benchmarks.coverage import CONFIDENCE, outcomes, simulate
from tst_utils.metrics.intervals import noise_floor, resample
from tst_utils.metrics.outcomes import Outcomes, joined
from tst_utils.metrics.scores import Tally, tally_figures


def sample(seed, images=1000):
    rng = np.random.default_rng(seed)
    confidence = CONFIDENCE.rvs(images, random_state=rng)
    return outcomes(confidence, rng.random(images) < confidence)


@pytest.mark.parametrize("ece", [0, 4, 10])
def test_intervals_cover_the_truth_and_equal_models_are_rarely_called_different(ece):
    """Each case on its own: in a mean, one that is too wide would hide one that is too narrow."""
    trials = 400
    fewest, most = stats.binom.interval(0.999, trials, 0.05)
    for name, share in simulate(500, ece, trials, resamples=200).items():
        misses = round(trials * (1 - share if name.endswith("covered") else share))
        assert misses <= most, name
        # The intervals of a small ECE are wide on purpose, since noise can only add to it.
        assert misses >= (fewest if ece >= 10 or "ece" not in name else 1), name


def test_the_nll_interval_equals_scipys():
    own = sample(0)
    expected = stats.bootstrap(
        [own.nll[0]], np.mean, method="percentile", n_resamples=4000, random_state=0
    ).confidence_interval
    interval = resample(own, 10, 4000).intervals()["nll"]
    assert (interval.low, interval.high) == pytest.approx(tuple(expected), abs=0.004)


def test_a_heads_estimate_is_the_mean_over_its_seeds():
    both = joined([sample(0), sample(1)], 0)
    expected = tally_figures(Tally.of(both, 10))
    for name, interval in resample(both, 10, 100).intervals().items():
        assert interval.value == pytest.approx(expected[name].mean())


def test_a_model_does_not_differ_from_itself():
    for interval in resample(sample(0), 10, 100).minus(resample(sample(0), 10, 100)).values():
        assert interval.value == 0
        assert not interval.excludes_zero


def test_flawless_and_single_predictions_have_intervals():
    for images in (1, 50):
        flawless = Outcomes(*(np.full((1, images), value) for value in (1.0, 1.0, 0.0, 0.0)))
        assert resample(flawless, 10, 100).intervals()["ece"].high == 0


@pytest.mark.parametrize("images", [500, 5000])
def test_the_noise_floor_is_what_calibrated_models_show(images):
    shown = np.mean([tally_figures(Tally.of(sample(seed, images), 10))["ece"] for seed in range(200)])
    assert noise_floor(sample(0, images).confidence, 10).value == pytest.approx(shown, rel=0.1)
