"""What can be told without labels."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import overconfident_logits, random_images
from scipy.ndimage import gaussian_filter
from scipy.special import softmax
from scipy.stats import chi2_contingency, ks_2samp

from tst_utils.data.images import appearance
from tst_utils.decisions.drift import (
    ShareChange,
    change_in_classes,
    change_in_values,
    changes_in_signals,
    drifted,
    estimated_accuracy,
)
from tst_utils.decisions.thresholds import OOD_SCORE, HeldOut


def gaussian_classes(shares, images, seed, spread=2.0):
    """Logits that are exact where the classes are equally common and `spread` is 2."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(shares), images, p=shares)
    return 2 * (spread * np.eye(len(shares))[labels] + rng.standard_normal((images, len(shares)))), labels


EQUAL, UNEQUAL = np.full(4, 0.25), np.array([0.7, 0.2, 0.1, 0])
HELD_OUT = HeldOut.of(*gaussian_classes(EQUAL, 4000, 0), "set-aside", 8000)


@pytest.mark.parametrize("images", [1, 120, 2000])
def test_false_alarms_are_rare_and_a_shift_is_caught(images):
    rng, alarms = np.random.default_rng(0), {0: 0, 0.7: 0}
    for _ in range(100):
        old = {name: rng.standard_normal(500) for name in "abc"}
        for shift in alarms:
            new = {name: rng.standard_normal(images) + shift * (name == "b") for name in "abc"}
            alarms[shift] += bool(drifted(changes_in_signals(old, new)))
    assert alarms[0] <= 3
    assert alarms[0.7] == 0 if images == 1 else alarms[0.7] >= 95


@pytest.mark.parametrize("decimals", [0, 3])
def test_the_test_of_values_is_scipys(decimals):
    old, new = np.split(np.random.default_rng(0).standard_normal(3000).round(decimals), [2000])
    ours, theirs = change_in_values(old, new), ks_2samp(old, new)
    assert (ours.size, ours.p_value) == (pytest.approx(theirs.statistic), pytest.approx(theirs.pvalue, abs=0.02))


def test_a_trifle_in_a_large_sample_is_no_drift_and_a_change_has_its_size_and_direction():
    rng = np.random.default_rng(0)
    old, new = rng.random((2, 50_000))
    trifle, large = change_in_values(old, new + 0.02), change_in_values(old, new - 0.3)
    assert trifle.p_value < 1e-6
    assert drifted({"trifle": trifle, "large": large}) == ["large"]
    assert (trifle.direction, large.direction, large.size) == ("higher", "lower", pytest.approx(0.3, abs=0.01))


def test_the_test_of_classes_is_chi_squares_and_keeps_its_level_with_more_classes_than_images():
    old, new = np.array([300, 300, 400, 0]), np.array([135, 180, 185, 0])
    assert change_in_classes(old, new)[0].p_value == pytest.approx(
        chi2_contingency([old[:3], new[:3]]).pvalue, abs=0.015
    )
    assert change_in_classes(old, np.array([1000, 0, 0, 0]))[0].size == pytest.approx(0.7, abs=0.03)
    rng, shares = np.random.default_rng(0), np.full(60, 1 / 60)
    found = [change_in_classes(rng.multinomial(300, shares), rng.multinomial(20, shares)) for _ in range(60)]
    assert np.mean([overall.p_value <= 0.1 for overall, _ in found]) <= 0.2
    assert sum(bool(classes) for _, classes in found) <= 2
    assert list(change_in_classes(np.array([200, 10**4, 10**5]), np.array([100, 11_000, 10**5]))[1]) == [0]


@pytest.mark.parametrize("bias", [0, np.array([2.0, 0, -1, 0])], ids=["calibrated", "biased"])
def test_class_shares_are_recovered_and_the_adjusted_model_is_bayes_rule(bias):
    held_out, (logits, _) = HELD_OUT.with_bias(bias + np.zeros(4)), gaussian_classes(UNEQUAL, 4000, 1)
    change = ShareChange.of(held_out, softmax(logits + bias, 1), None)
    np.testing.assert_allclose(change.shares, UNEQUAL, atol=0.02)
    adjusted = softmax(logits + bias + change.bias, 1)
    assert np.abs(adjusted - softmax(logits + np.log(UNEQUAL + 1e-9), 1)).mean() < 0.01
    kept = change.applied_to(held_out)
    np.testing.assert_allclose(kept.counts / len(kept), UNEQUAL, atol=0.03)


def test_the_accuracy_is_estimated_better_than_by_the_confidence():
    logits, labels = gaussian_classes(EQUAL, 4000, 1, spread=1.5)
    accuracy, probabilities = 100 * np.mean(logits.argmax(1) == labels), softmax(logits, 1)
    both, by_confidence = (
        estimated_accuracy(probabilities, None, replace(HELD_OUT, knows_shift=knows), 0).value
        for knows in (False, True)
    )
    assert by_confidence == pytest.approx(100 * probabilities.max(1).mean(), abs=1)
    assert abs(both - accuracy) < abs(by_confidence - accuracy)


@pytest.mark.parametrize(("held_out", "new"), [(60, 1000), (1000, 30), (400, 400)])
def test_without_drift_the_accuracy_always_gets_an_interval_which_holds_it(held_out, new):
    holds, widths = [], []
    for seed in range(300):
        old, (logits, labels) = (
            gaussian_classes(EQUAL, count, [seed, own]) for own, count in enumerate([held_out, new])
        )
        interval = estimated_accuracy(softmax(logits, 1), None, HeldOut.of(*old, "set-aside", held_out), 0)
        holds.append(interval.low <= 100 * np.mean(logits.argmax(1) == labels) <= interval.high)
        widths.append(interval.high - interval.low)
    assert np.mean(holds) >= 0.93
    assert np.median(widths) < 160 * np.sqrt(1 / held_out + 1 / new)


@pytest.mark.parametrize("coarse", [False, True])
def test_on_the_held_out_images_the_estimate_is_their_accuracy_even_with_ties_and_far_from_them_there_is_none(coarse):
    logits, labels = overconfident_logits(500)
    logits = 5.0 * (logits == logits.max(1, keepdims=True)) if coarse else logits
    held_out = HeldOut.of(logits, labels, "set-aside", 1000)
    probabilities, familiarity = held_out.outputs.probabilities, np.linspace(0, 1, 500)
    with_images, accuracy = held_out.with_signals({OOD_SCORE: familiarity}), 100 * held_out.correct.mean()
    assert estimated_accuracy(probabilities, None, held_out, 0).value == pytest.approx(accuracy)
    assert estimated_accuracy(probabilities, familiarity, with_images, 0).value == pytest.approx(accuracy)
    assert estimated_accuracy(probabilities, familiarity - 1, with_images, 0) is None
    assert estimated_accuracy(probabilities, familiarity, with_images, moved=0.5) is None


def test_each_measure_of_appearance_follows_its_own_change():
    images = random_images(3, 16) // 2 + 64
    changed = {
        "brightness": images - 40,
        "contrast": images // 2 + 64,
        "sharpness": gaussian_filter(images, (0, 1, 1, 0)),
        "saturation": images[..., [0, 0, 0]],
    }
    assert all((appearance(changed[name])[name] < 0.8 * values).all() for name, values in appearance(images).items())
    assert np.isfinite(list(appearance(np.zeros((1, 1, 1, 3), np.uint8)).values())).all()
