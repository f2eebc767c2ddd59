"""The shift score against a plain version, and its rule by simulation."""

import numpy as np
import pytest
from scipy.special import softmax

from tst_utils.config.commands import Promise
from tst_utils.console import ignore
from tst_utils.decisions.guarantee import ThresholdSetter
from tst_utils.decisions.thresholds import SHIFT_SCORE, HeldOut, Thresholds
from tst_utils.decisions.unusual import LayerDistances, ShiftScore, with_unusual_rule
from tst_utils.metrics.outcomes import ModelOutputs
from tst_utils.serving.postprocess import ANSWER, decide

CHANNELS = (3, 2)


def test_each_depths_distance_is_what_it_adds_to_the_mahalanobis_distance_of_the_earlier_ones(monkeypatch):
    monkeypatch.setattr("tst_utils.decisions.unusual.shrunk_covariance", lambda rows: np.cov(rows[0].T))
    monkeypatch.setattr("tst_utils.decisions.unusual.FLOOR_SHARE", 0)
    random = np.random.default_rng(0)
    values = random.standard_normal((200, 10)) @ (np.eye(10) + random.random((10, 10)) / 4)
    statistics = np.hstack([values[:, :5], np.exp(values[:, 5:])])

    def squared_distance(columns):
        centred = values[:, columns] - values[:, columns].mean(0)
        return (centred @ np.linalg.inv(np.cov(centred.T)) * centred).sum(1)

    first = squared_distance([0, 1, 2, 5, 6, 7])
    expected = np.log([first / 6, (squared_distance(list(range(10))) - first) / 4]).T
    expected -= 0.3 * expected[:, :1]
    np.testing.assert_allclose(LayerDistances.of(statistics, CHANNELS)(statistics), expected, atol=1e-3)


def test_new_clean_images_score_as_the_fitting_ones_did_also_where_those_come_in_groups():
    values = np.random.default_rng(0).standard_normal((2100, 80))
    statistics = np.hstack([values[:, :40], np.exp(values[:, 40:])]).astype(np.float32)
    score, own = ShiftScore.fit(statistics[:100].repeat(3, 0), (20, 20), np.arange(100).repeat(3))
    assert (own.mean(), own.std()) == pytest.approx((0, 1), abs=1e-3)
    assert score(statistics[100:]).mean() == pytest.approx(0, abs=0.7)
    assert score(2 * statistics[100:]).mean() > 3


@pytest.mark.parametrize("fixed", [slice(3, 5), slice(0, 5)], ids=["one depth", "all"])
def test_statistics_that_a_layer_norm_fixes_add_no_rounding_to_the_score(fixed):
    random = np.random.default_rng(0)
    values = random.standard_normal((100, 2, 5))
    values[..., fixed] = 0
    exact = np.hstack([values[:, 0], np.exp(values[:, 1])])
    one, other = ((exact + random.normal(0, 1e-6, exact.shape)).astype(np.float32) for _ in range(2))
    score, _ = ShiftScore.fit(one, CHANNELS, np.arange(100))
    np.testing.assert_allclose(score(one), score(other), atol=1e-3)


def population(random, images, shift=0.0, scale=4, unusual_are_easy=False):
    """Logits, shift scores, and the chance that each top class is right. A shift makes the logits overconfident."""
    logits, scores = scale * random.standard_normal((images, 4)), random.standard_normal(images) + shift
    chance = softmax(logits / (1 + shift / 2), 1).max(1)
    return logits, scores, np.where(scores > 0.5, 1, chance - 0.06) if unusual_are_easy else chance


def proved(random, rate, images, has_rule=True, **kind):
    logits, scores, _ = population(random, images, **kind)
    rule = with_unusual_rule(Thresholds(), scores, ModelOutputs(logits), np.ones(images, bool), images)
    logits, scores, chance = population(random, images, **kind)
    labels = (logits.argmax(1) + (random.random(images) > chance)) % 4
    held_out = HeldOut.of(logits, labels, "set-aside", 2 * images).with_signals({SHIFT_SCORE: scores})
    return ThresholdSetter(Promise(rate), held_out, "abcd", ignore).applied_to(rule if has_rule else Thresholds())


def share_and_error(thresholds, logits, scores, chance):
    answered = decide(logits, None, scores, thresholds.cutoffs(4)).decision == ANSWER
    return answered.mean(), (1 - chance) @ answered / max(answered.sum(), 1)


def test_the_rule_costs_clean_images_few_answers_and_spares_shifted_ones_many_errors():
    clean, shifted = (population(np.random.default_rng(1), 20_000, shift, scale=10) for shift in (0, 3))
    without, with_it = (proved(np.random.default_rng(0), 0.05, 5000, has_rule, scale=10) for has_rule in (False, True))
    assert share_and_error(without, *clean)[0] - share_and_error(with_it, *clean)[0] < 0.04
    assert share_and_error(with_it, *shifted)[1] < 0.7 * share_and_error(without, *shifted)[1]


@pytest.mark.slow
def test_the_promise_holds_even_where_the_unusual_images_are_the_easy_ones():
    """A proof that counted those would flatter the rest."""
    random = np.random.default_rng(0)
    new = population(random, 20_000, unusual_are_easy=True)
    shares, errors = np.array(
        [share_and_error(proved(random, 0.1, 1000, unusual_are_easy=True), *new) for _ in range(200)]
    ).T
    assert (np.mean(errors > 0.1) <= 0.07, shares.mean() > 0.4) == (True, True)
