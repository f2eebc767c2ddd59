import numpy as np
import pytest
from helpers import overconfident_logits

from tst_utils.calibrators.base import FitInputs, given_logits, outcomes_of
from tst_utils.calibrators.selection import cross_validate, fit_each
from tst_utils.data.feature_set import FeatureSet
from tst_utils.registry import SCALINGS


def cross_validated(logits, labels):
    def fit(data, note):
        return fit_each(SCALINGS, FitInputs(data, logits.shape[1], given_logits), note)

    return cross_validate(FeatureSet(logits, labels), fit, 0, print)


def test_a_plain_candidate_wins_unless_another_is_clearly_better():
    logits, labels = overconfident_logits(1500, 4, temperature=1)
    confused = logits + np.outer(logits[:, 1] - logits[:, 2], [1, 0, 0, 0])
    assert [cross_validated(spoilt, labels).winner for spoilt in (logits, 3 * logits)] == ["base", "temperature"]
    assert cross_validated(confused, labels).winner.startswith("matrix-scaling")


@pytest.mark.parametrize(("bias", "most"), [(0, 1.005), (4, 0.92)])
def test_with_200_images_the_choice_loses_nothing_to_noise_and_keeps_a_real_gain(bias, most):
    """Without a bias the temperature is the true model, so any other choice is a loss."""
    logits, labels = overconfident_logits(16_000, 10, temperature=2)
    logits[:, :3] += bias
    test, ratios = FeatureSet(logits[6000:], labels[6000:]), []
    for rows in np.split(np.arange(6000), 30):
        cv = cross_validated(logits[rows], labels[rows])
        chosen, plain = (outcomes_of(cv.fitted[name], test).nll.mean() for name in (cv.winner, "temperature"))
        ratios.append(chosen / plain)
    assert np.mean(ratios) < most


def test_the_chance_shares_of_many_classes_do_not_pass_for_a_gain():
    """Folds that were stratified would share them, and class biases would seem to help."""
    gains = []
    for seed in range(6):
        cv = cross_validated(*overconfident_logits(300, 60, temperature=2, seed=seed))
        gains.append(cv.scores["vector-scaling"].gain.value)
    assert np.mean(gains) < 0


@pytest.mark.parametrize(("images", "sizes"), [(100, [80] * 5 + [100]), (10_000, [5000, 5000, 10_000])])
def test_a_candidate_is_never_judged_on_images_of_its_fit(images, sizes):
    pool, fits = FeatureSet(*overconfident_logits(images)), []

    def fit(data, note):
        seen = set(data.values[:, 0])
        fits.append(len(seen))
        return {"spy": lambda values: pytest.fail("It was fitted on these.") if seen & set(values[:, 0]) else values}

    cv = cross_validate(pool, fit, 0, print)
    assert (cv.images, fits) == (images, sizes)
    assert np.array_equal(cv.logits, pool.values)
