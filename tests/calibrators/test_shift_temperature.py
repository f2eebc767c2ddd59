import numpy as np
import pytest
from helpers import overconfident_logits
from scipy.optimize import approx_fprime
from scipy.special import softmax

from tst_utils.calibrators.base import FitInputs, LastLayer, fit_calibrator, outcomes_of
from tst_utils.calibrators.scaling import best_temperature
from tst_utils.calibrators.shift import Examples, Objective
from tst_utils.data.corruptions import kinds_in_view
from tst_utils.data.feature_set import FeatureSet

CHANNELS = (3, 2)
OWN_LOGITS = LastLayer(np.eye(5, dtype=np.float32), np.zeros(5, np.float32))


def with_statistics(logits, seed, offset=0.0):
    statistics = np.random.default_rng(seed).standard_normal((len(logits), 10)) + offset
    return np.hstack([logits, statistics[:, :5], np.exp(statistics[:, 5:])], dtype=np.float32)


def fitted(logits, labels, harmed, noticed, note=print):
    """In the one distorted view, the `harmed` images get another's logits, and the `noticed` odd statistics."""
    view = with_statistics(np.where(harmed, np.roll(logits, 1, 0), logits), 1, 3.0 * noticed)
    fit_inputs = FitInputs(
        FeatureSet(with_statistics(logits, 0), labels), 5, OWN_LOGITS, distorted=lambda: [view], channels=CHANNELS
    )
    return fit_calibrator("shift-temperature", fit_inputs, note)


def test_it_softens_unusual_images_alone_and_never_changes_the_class():
    logits, labels = overconfident_logits(4000)
    model = fitted(logits[:1000], labels[:1000], True, True, pytest.fail)
    clean, shifted, wild = (with_statistics(logits[1000:], 2, offset) for offset in (0, 3, 60))
    plain = outcomes_of(lambda values: values / 3, FeatureSet(logits[1000:], labels[1000:]))
    assert outcomes_of(model, FeatureSet(clean, labels[1000:])).nll.mean() < plain.nll.mean() + 0.04
    assert softmax(model(shifted), 1).max(1).mean() < 0.4
    for values in (clean, shifted, wild):
        assert np.array_equal(model(values).argmax(1), logits[1000:].argmax(1))
    assert model.findings()["distorted_gain"] > 0.5


def test_what_holds_for_one_kind_of_distortion_alone_is_not_taken_for_a_rule():
    logits, labels = overconfident_logits(1000)
    notes, one_kind = [], (kinds_in_view(0, 1000) == 0)[:, None]
    model = fitted(logits, labels, one_kind, True, notes.append)
    assert model.findings()["capacity"] == "plain"
    assert "is a plain one" in notes[0]
    np.testing.assert_allclose(model(with_statistics(logits, 2, 3)), logits / best_temperature(logits, labels), 1e-5)


def test_with_few_images_it_is_a_plain_temperature():
    notes = []
    assert fitted(*overconfident_logits(40), True, True, notes.append).findings() == {"capacity": "plain"}
    assert "it needs 50" in notes[0]


def test_the_objectives_gradient_equals_finite_differences(monkeypatch):
    monkeypatch.setattr("tst_utils.calibrators.scaling.BLOCK_VALUES", 400)
    random = np.random.default_rng(0)
    signals = random.random((300, 2)), random.standard_normal((300, 3))
    objective = Objective(Examples(*overconfident_logits(300), *signals, np.arange(300) < 100))
    parameters = random.uniform(0.1, 0.4, 6)
    expected = approx_fprime(parameters, lambda values: objective(values)[0], 1e-7)
    np.testing.assert_allclose(objective(parameters)[1], expected, atol=1e-5)
