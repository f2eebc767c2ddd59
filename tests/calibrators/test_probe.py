"""The linear probe against plain regressions, and on data that could mislead it."""

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.linear_model import Ridge as PlainRidge

import tst_utils
from tst_utils.calibrators.probe import LeftOut, LinearProbe, Ridge
from tst_utils.data.feature_set import FeatureSet


def blobs(images, width=20, seed=0, distance=2.0, shares=(1, 1, 1), groups=None):
    random = np.random.default_rng(seed)
    labels = random.choice(len(shares), images, p=np.divide(shares, sum(shares)))
    values = 5 + distance * np.eye(width)[labels] + random.standard_normal((images, width))
    return FeatureSet(values.astype(np.float32), labels, groups)


def nll(logits, labels):
    return -log_softmax(logits, 1)[np.arange(len(labels)), labels].mean()


@pytest.mark.parametrize(
    ("width", "groups"),
    [
        (8, np.arange(40)),
        (60, np.arange(40)),
        (8, np.arange(40) % 13),
        (60, np.arange(40) % 13),
        (4, np.arange(40).clip(0, 15)),
    ],
    ids=["narrow", "wide", "groups", "wide groups", "a group larger than the width"],
)
def test_left_out_outputs_are_those_of_a_fit_without_the_group(width, groups):
    data = blobs(40, width, groups=groups)
    values, truth, ridge = data.values.astype(float), np.eye(3)[data.labels] - 1 / 3, Ridge([data], 3)
    plain, expected = PlainRidge(0.05 * values.var(0).sum()), np.empty((40, 3))
    for group in np.unique(groups):
        expected[groups == group] = plain.fit(values[groups != group], truth[groups != group]).predict(
            values[groups == group]
        )
    np.testing.assert_allclose(LeftOut(ridge, data, 40)(0.05), expected, atol=1e-6)
    weight, bias = ridge.weight_and_bias(0.05)
    np.testing.assert_allclose(values @ weight + bias, plain.fit(values, truth).predict(values), atol=1e-6)


def test_it_is_calibrated_and_as_good_as_the_best_logistic_regression():
    data, new = blobs(300), blobs(20_000, seed=1)
    probe = LinearProbe.fit(data, 3)
    rivals = (LogisticRegression(C=c, max_iter=999).fit(data.values, data.labels) for c in (0.03, 0.1, 0.3, 1))
    best = min(nll(rival.decision_function(new.values), new.labels) for rival in rivals)
    assert nll(probe.layer(new.values), new.labels) < 1.03 * best
    assert nll(probe.left_out, data.labels) == pytest.approx(best, abs=0.08)
    assert tst_utils.score(probe.layer(new.values), new.labels).ece < 4


def test_near_copies_in_a_group_do_not_make_it_overconfident():
    single, new = blobs(60, 100), blobs(5000, 100, seed=1)
    values = single.values.repeat(5, 0) + np.random.default_rng(0).normal(0, 0.01, (300, 100)).astype(np.float32)
    known, unknown = (
        nll(LinearProbe.fit(FeatureSet(values, single.labels.repeat(5), groups), 3).layer(new.values), new.labels)
        for groups in (np.arange(60).repeat(5), None)
    )
    assert known < np.log(3) < unknown


def test_a_further_image_is_left_out_with_its_group():
    data = blobs(60, 100, distance=0, groups=np.arange(60))
    copies = FeatureSet(data.values, data.labels, np.arange(60))
    assert np.mean(LinearProbe.fit(data, 3, (copies,)).left_out.argmax(1) == data.labels) < 0.55


def test_further_images_help_and_their_class_shares_do_not_carry_over():
    data, new = blobs(100, 100), blobs(10_000, 100, seed=1)
    further = blobs(1500, 100, 2, shares=(8, 1, 1), groups=100 + np.arange(1500))
    without, with_them = (LinearProbe.fit(data, 3, more).layer(new.values) for more in ((), (further,)))
    assert nll(with_them, new.labels) < 0.85 * nll(without, new.labels)
    np.testing.assert_allclose(softmax(with_them, 1).mean(0), 1 / 3, atol=0.07)


def test_without_a_mistake_it_keeps_some_doubt_and_a_class_may_have_no_image():
    data = blobs(50, distance=30, shares=(1, 1, 0))
    probabilities = softmax(LinearProbe.fit(data, 3).layer(data.values), 1)
    assert (probabilities.argmax(1) == data.labels).all()
    assert 0.9 < probabilities.max(1).mean() < 0.999


def test_features_that_never_vary_give_the_class_shares():
    labels = 1 * (np.arange(200) % 4 == 0)
    layer = LinearProbe.fit(FeatureSet(np.ones((200, 5), np.float32), labels), 2).layer
    np.testing.assert_allclose(softmax(layer(np.ones((1, 5), np.float32))), [[0.75, 0.25]], atol=0.03)


def test_blocks_of_images_give_the_probe_of_all_at_once(monkeypatch):
    data = blobs(900, groups=np.arange(900) // 3)
    whole = LinearProbe.fit(data, 3)
    monkeypatch.setattr("tst_utils.calibrators.probe.BLOCK_IMAGES", 400)
    in_blocks = LinearProbe.fit(data, 3)
    assert np.abs(softmax(in_blocks.left_out, 1) - softmax(whole.left_out, 1)).mean() < 0.03
