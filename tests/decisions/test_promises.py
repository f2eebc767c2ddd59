"""The thresholds against plain versions, and each promise by simulation."""

import math

import numpy as np
import pytest
from helpers import overconfident_logits
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import binom

from benchmarks.promises import Population, coverage_trials, error_rate_trials, in_unequal_groups, mapie_sets, repeated
from tst_utils.config.commands import Promise
from tst_utils.console import ignore
from tst_utils.decisions.guarantee import (
    RiskCoverageCurve,
    ThresholdSetter,
    images_to_cover,
    images_to_prove,
    shortlist_threshold,
)
from tst_utils.decisions.thresholds import ALL_CLASSES, NEVER, OOD_SCORE, HeldOut, Thresholds, just_below
from tst_utils.metrics.outcomes import ModelOutputs

LOGITS, LABELS = overconfident_logits(6000, 4, seed=99)


def tied_outcomes(seed, images):
    rng = np.random.default_rng(seed)
    confidence = rng.uniform(0.4, 1, images).round(2)
    return confidence, rng.random(images) < confidence


@given(st.integers(0, 1000), st.sampled_from([0, 5, 30, 300]), st.sampled_from([0.1, 0.2, 0.3]))
def test_the_proved_threshold_is_that_of_a_plain_walk(seed, images, rate):
    confidence, correct = tied_outcomes(seed, images)
    starts = [images_to_prove(rate, 0.05)]
    if images >= 4 * starts[0]:
        fewest = [np.argmax(binom.cdf(errors, range(999), rate) <= 0.025) for errors in range(40)]
        first, second = (sum(count <= math.ceil(share * images) for count in fewest[1:]) for share in (1 / 8, 1 / 2))
        starts = [fewest[first], fewest[max(second, first + 1)]]
    expected, level, waiting = NEVER, 0, list(starts)
    for threshold in sorted(set(confidence), reverse=True):
        answered = confidence >= threshold
        while waiting and waiting[0] <= answered.sum():
            level += 0.05 / len(starts)
            waiting.pop(0)
        if level and binom.cdf((~correct[answered]).sum(), answered.sum(), rate) <= level:
            expected = threshold
        else:
            level = 0
    assert RiskCoverageCurve.of(confidence, correct).proved(rate, 0.05) == expected


def test_59_right_answers_prove_5_percent_and_58_do_not():
    proved = [
        RiskCoverageCurve.of(np.linspace(0.5, 1, count), np.ones(count, bool)).proved(0.05, 0.05) for count in (58, 59)
    ]
    assert (images_to_prove(0.05, 0.05), proved) == (59, [NEVER, 0.5])


@pytest.mark.parametrize("images", [80, 600])
@pytest.mark.parametrize("error_at", [lambda rank: 0.101 + 0 * rank, lambda rank: 0.4 * rank], ids=["flat", "rising"])
def test_the_error_rate_is_broken_no_more_often_than_the_risk(error_at, images):
    """Where every threshold is just too loose, each start can only add to the broken draws."""
    rng, broken = np.random.default_rng(0), 0
    for _ in range(2000):
        rank = rng.random(images)
        threshold = RiskCoverageCurve.of(1 - rank, rng.random(images) > error_at(rank)).proved(0.1, 0.05)
        broken += threshold != NEVER and error_at((1 - threshold) / 2) > 0.1
    assert 0 < broken / 2000 <= 0.06


def test_a_few_confident_errors_do_not_silence_the_model():
    correct = np.ones(600, bool)
    correct[:90:30] = False
    assert RiskCoverageCurve.of(np.linspace(1, 0.5, 600), correct).proved(0.03, 0.05) == 0.5


@pytest.mark.parametrize("seed", range(8))
def test_the_rate_that_is_offered_can_be_promised_and_none_before_it(seed):
    curve = RiskCoverageCurve.of(*tied_outcomes(seed, 150))
    provable = [rate / 1000 for rate in range(21, 400) if curve.proved(rate / 1000, 0.05) != NEVER]
    assert curve.next_provable_rate(0.02, 0.05) == provable[0]


SKEWED = Population(LOGITS + np.array([3.0, 0, 0, 0]), LABELS)


@pytest.mark.parametrize(
    ("population", "count", "rate", "per_class"),
    [(SKEWED, 1200, 0.25, True), (repeated(SKEWED), 200, 0.3, False), (in_unequal_groups(SKEWED), 200, 0.42, False)],
    ids=["per class", "repeated rows", "unequal groups"],
)
def test_the_promise_holds_through_the_choice_of_calibrator(population, count, rate, per_class):
    trials = error_rate_trials(population, count, 40, rate, per_class)
    assert trials["Broken"] <= 0.125  # Two standard errors above 5%.
    assert trials["Answered"] > 0.15


def test_the_promise_is_about_images_that_are_not_rejected():
    """Here the unfamiliar images are the easy ones, so counting them would flatter the rest."""
    rng = np.random.default_rng(0)
    familiar = np.arange(2000) % 2 == 0
    labels = 1 * (familiar & (rng.random(2000) < 0.15))
    held_out = HeldOut.of(np.c_[rng.uniform(1, 2, 2000), np.zeros(2000)], labels, "set-aside", 4000)
    setter = ThresholdSetter(Promise(0.1), held_out.with_signals({OOD_SCORE: 1.0 * familiar}), "ab", ignore)
    assert setter.applied_to(Thresholds(ood_below=0.5)).abstain_below == NEVER
    assert setter.applied_to(Thresholds(ood_below=-1)).abstain_below < 0.8


@pytest.mark.parametrize(("images", "coverage"), [(19, 0.95), (50, 0.9), (99, 0.8)])
def test_the_shortlist_threshold_covers_at_exactly_its_rank(images, coverage):
    rng = np.random.default_rng(0)
    covered = [1 - math.exp(shortlist_threshold(np.log(rng.random(images)), coverage)) for _ in range(3000)]
    assert np.mean(covered) == pytest.approx(math.ceil(round((images + 1) * coverage, 9)) / (images + 1), abs=0.003)


def test_95_percent_needs_19_images():
    assert images_to_cover(0.95) == 19
    assert shortlist_threshold(-np.ones(18), 0.95) == ALL_CLASSES


def test_shortlists_are_mapies_where_those_hold_the_top_class():
    logits, rows = LOGITS / 3, np.arange(999)
    held_out = HeldOut.of(logits[rows], LABELS[rows], "set-aside", 2000)
    thresholds = ThresholdSetter(Promise(coverage=0.97), held_out, "abcd", ignore).applied_to(Thresholds())
    ours = thresholds.cutoffs(4).shortlists(ModelOutputs(logits))
    theirs = mapie_sets(softmax(logits, 1), LABELS, rows, 0.97)
    assert (ours != theirs).mean() < 0.003  # MAPIE's quantile may lie one rank further.
    assert ours.sum() <= theirs.sum() + 3


def test_saturated_probabilities_stay_apart_in_shortlists():
    logits = 10 * LOGITS
    held_out = HeldOut.of(logits[:2000], LABELS[:2000], "set-aside", 4000)
    thresholds = ThresholdSetter(Promise(coverage=0.99), held_out, "abcd", ignore).applied_to(Thresholds())
    shortlists = thresholds.cutoffs(4).shortlists(ModelOutputs(logits[2000:]))
    assert shortlists[np.arange(4000), LABELS[2000:]].mean() == pytest.approx(0.99, abs=0.007)
    assert shortlists.sum(1).mean() < 3


@pytest.mark.parametrize("per_class", [False, True])
def test_the_coverage_holds_through_the_choice_of_calibrator(per_class):
    kept = (LABELS > 0) | (np.arange(6000) % 4 == 0)  # A rare class, which only --per-class covers.
    trials = coverage_trials(Population(LOGITS[kept], LABELS[kept]), 1200, 25, 0.9, per_class)
    assert 0.9 - 2 * trials["coverage error"] <= trials["coverage"] <= 0.92
    assert (trials["lowest class"] > 0.88) == per_class
    assert trials["Size"] <= 1.02 * trials["MAPIE"]


@given(st.lists(st.floats(0, 1, width=32), min_size=1, max_size=6))
def test_a_threshold_is_moved_off_its_score_and_past_no_other(values):
    scores = np.array(values, np.float32)
    assert np.array_equal(scores >= np.float32(just_below(values[0], scores)), scores >= values[0])
    assert just_below(0.5, np.array([0.25, 0.5], np.float32)) < 0.5 - 1e-5
