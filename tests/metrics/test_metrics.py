import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax
from scipy.stats import entropy
from sklearn import metrics
from sklearn.calibration import calibration_curve
from torchmetrics.functional.classification import binary_calibration_error, multiclass_calibration_error

from tst_utils.metrics import scores
from tst_utils.metrics.outcomes import ModelOutputs, Outcomes
from tst_utils.metrics.scores import FullOutcomes, Tally, tally_figures


def sample(seed, images=600, classes=5):
    rng = np.random.default_rng(seed)
    logits = 1.5 * rng.standard_normal((images, classes)).astype(np.float32)
    return logits, (logits + rng.gumbel(size=logits.shape) * 1.5).argmax(1)


def outcomes_of(logits, labels):
    return ModelOutputs(np.asarray(logits)).outcomes(np.asarray(labels))


@given(st.integers(0, 1000), st.integers(3, 12), st.sampled_from([5, 10, 15]))
def test_figures_equal_scikit_learn_and_torchmetrics(seed, classes, bins):
    logits, labels = sample(seed, classes=classes)
    probs, every = softmax(logits.astype(np.float64), 1), range(classes)
    tensors = torch.from_numpy(probs), torch.from_numpy(labels)
    expected = {
        "accuracy": 100 * metrics.accuracy_score(labels, probs.argmax(1)),
        "ece": 100 * multiclass_calibration_error(*tensors, classes, bins, "l1").item(),
        "mce": 100 * multiclass_calibration_error(*tensors, classes, bins, "max").item(),
        "nll": metrics.log_loss(labels, probs, labels=every),
        "brier": metrics.brier_score_loss(labels, probs, labels=every),
    }
    assert tally_figures(Tally.of(outcomes_of(logits, labels), bins)) == pytest.approx(expected, rel=1e-4)


def test_a_confidence_on_an_edge_belongs_to_the_bin_below():
    confidences = torch.tensor([0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0])
    probs = torch.cat([confidences[:, None], ((1 - confidences) / 9)[:, None].expand(-1, 9)], 1)
    tally = Tally.of(outcomes_of(probs.log().clamp_min(-1e4), [0] * 9), 10)
    assert tally.count.tolist() == [0] + [1] * 9
    assert tally_figures(tally)["ece"] == pytest.approx(40)
    assert tally_figures(tally)["mce"] == pytest.approx(80)


def test_certain_mistakes_give_finite_figures():
    figures = tally_figures(Tally.of(outcomes_of([[500.0, 0.0], [500.0, 0.0]], [0, 1]), 10))
    assert figures == pytest.approx({"accuracy": 50, "ece": 50, "mce": 50, "nll": 250, "brier": 1})


@given(st.integers(1, 599))
def test_streamed_tallies_equal_one_pass_and_keep_seeds_apart(cut):
    (first, labels), (second, _) = sample(0), sample(1)
    both = np.stack([first, second])
    streamed = Tally.of(outcomes_of(both[:, :cut], labels[:cut]), 10) + Tally.of(
        outcomes_of(both[:, cut:], labels[cut:]), 10
    )
    whole = tally_figures(Tally.of(outcomes_of(second, labels), 10))
    assert {name: values[1] for name, values in tally_figures(streamed).items()} == pytest.approx(whole)


def test_equal_mass_ece_equals_scikit_learns_quantile_bins():
    outcomes = outcomes_of(*sample(0))
    accuracy, confidence = calibration_curve(outcomes.correct, outcomes.confidence, n_bins=10, strategy="quantile")
    assert scores.equal_mass_ece(FullOutcomes(outcomes, None, 10)) == pytest.approx(
        100 * np.abs(accuracy - confidence).mean()
    )


def test_tied_confidences_give_the_same_figures_in_any_order():
    for correct in ([1.0] * 8 + [0] * 2, [0.0] * 2 + [1] * 8):
        outcomes = Outcomes(np.full(10, 0.8), np.array(correct), np.zeros(10), np.zeros(10))
        assert scores.equal_mass_ece(FullOutcomes(outcomes, None, 5)) == pytest.approx(0)
        assert scores.risk_coverage_area(FullOutcomes(outcomes, None, 10)) == pytest.approx(0.2)


def test_classwise_ece_is_the_mean_of_torchmetrics_binary_errors():
    logits, labels = sample(0)
    probs = torch.from_numpy(logits).softmax(1)
    expected = np.mean(
        [binary_calibration_error(probs[:, c].contiguous(), torch.from_numpy(labels == c), 10) for c in range(5)]
    )
    gaps = ModelOutputs(logits).classwise_gaps(labels, 10)
    assert scores.classwise_ece(FullOutcomes(outcomes_of(logits, labels), gaps, 10)) == pytest.approx(
        100 * expected, rel=1e-4
    )


def test_debiased_error_recovers_a_known_gap_where_the_plain_one_overshoots():
    rng = np.random.default_rng(0)
    confidence = rng.uniform(0.3, 1, (400, 500))
    outcomes = Outcomes(confidence, 1.0 * (rng.random((400, 500)) < confidence - 0.08), confidence, confidence)
    tally = Tally.of(outcomes, 10)
    plain = 100 * np.sqrt((tally.gaps**2 * tally.count).sum(-1).mean() / 500)
    assert np.sqrt((scores.debiased_error(FullOutcomes(outcomes, None, 10)) ** 2).mean()) == pytest.approx(8, abs=0.3)
    assert plain > 9


def test_risk_coverage_area_equals_its_definition():
    outcomes = outcomes_of(*sample(0))
    risks = [1 - outcomes.correct[outcomes.confidence >= threshold].mean() for threshold in outcomes.confidence]
    assert scores.risk_coverage_area(FullOutcomes(outcomes, None, 10)) == pytest.approx(np.mean(risks))


@given(st.integers(0, 1000), st.integers(1, 300), st.sampled_from([0, 1, 8]))
def test_auroc_and_fpr95_equal_scikit_learn_with_ties(seed, count, decimals):
    rng = np.random.default_rng(seed)
    inside, outside = rng.normal(1, size=count).round(decimals), rng.normal(size=150).round(decimals)
    truth, both = np.r_[np.ones(count), np.zeros(150)], np.r_[inside, outside]
    fpr, tpr, _ = metrics.roc_curve(truth, both, drop_intermediate=False)
    assert scores.auroc(inside, outside) == pytest.approx(metrics.roc_auc_score(truth, both))
    assert scores.fpr95(inside, outside) == pytest.approx(fpr[np.argmax(tpr >= 0.95)])


def test_roc_curve_has_the_auroc_as_its_area():
    inside, outside = np.random.default_rng(0).normal([[1], [0]], size=(2, 2000))
    assert 1 - np.trapezoid(scores.roc_curve(inside, outside), dx=0.01) == pytest.approx(
        scores.auroc(inside, outside), abs=0.005
    )


def test_ood_scores_equal_their_definitions():
    logits, _ = sample(0)
    scores, probs = ModelOutputs(logits).ood_scores(), softmax(logits, 1)
    np.testing.assert_allclose(1 / (1 + np.exp(-scores["msp"])), probs.max(1), atol=1e-6)
    np.testing.assert_allclose(-scores["entropy"], entropy(probs, axis=1), atol=1e-5)
    np.testing.assert_allclose(scores["energy"], logsumexp(logits, 1), atol=1e-5)


def test_saturated_probabilities_still_rank():
    inside, outside = (ModelOutputs(np.array([[gap, 0.0]])).ood_scores()["msp"] for gap in (90, 60))
    assert scores.auroc(inside, outside) == 1
