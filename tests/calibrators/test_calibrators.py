import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import nn

from tst_utils.calibrators.ensemble import HeadEnsemble
from tst_utils.calibrators.shift_temperature import fit_shift_temperature
from tst_utils.calibrators.temperature import fit_temperature, fit_truncated_temperature, fit_vector_scaling, rescaled
from tst_utils.evaluation.predictors import sampling
from tst_utils.models.heads.stack import HeadShape, HeadStack


def calibrated(images=20_000, classes=5):
    torch.manual_seed(0)
    logits = 2 * torch.randn(images, classes)
    return logits, torch.multinomial(logits.softmax(1), 1)[:, 0]


@pytest.mark.parametrize("truth", [0.2, 1, 3, 20])
def test_temperature_is_the_true_optimum(truth):
    logits, labels = calibrated()
    logits = logits * truth

    def nll(log_t):
        return F.cross_entropy(logits.double() / np.exp(log_t), labels).item()

    optimum = np.exp(minimize_scalar(nll, bounds=(-5, 5), options={"xatol": 1e-9}).x)
    fitted = fit_temperature(logits, labels)
    assert fitted.caveat is None
    assert fitted.value == pytest.approx(optimum, rel=1e-5)
    assert fitted.value == pytest.approx(truth, rel=0.03)


def test_a_temperature_without_an_optimum_says_so():
    logits, _ = calibrated(100)
    perfect, hopeless = fit_temperature(logits, logits.argmax(1)), fit_temperature(logits, logits.argmin(1))
    assert (perfect.value, hopeless.value) == (1, 1e4)
    assert "no mistake" in perfect.caveat
    assert "chance" in hopeless.caveat


def test_the_published_fit_stops_short():
    logits, labels = calibrated()
    assert 1.6 < fit_truncated_temperature(3 * logits, labels).value < 2


def test_vector_scaling_finds_class_biases_and_stays_near_the_temperature_on_few_images():
    logits, labels = calibrated()
    skewed = 2 * logits + torch.tensor([3.0, 0, 0, 0, 0])
    scale, bias = fit_vector_scaling(skewed, labels)
    assert ((skewed * scale + bias).softmax(1) - logits.softmax(1)).abs().mean() < 0.01
    scale, _ = fit_vector_scaling(skewed[:30], labels[:30])
    np.testing.assert_allclose(scale, 1 / fit_temperature(skewed[:30], labels[:30]).value, rtol=0.3)


@pytest.mark.parametrize("has_bias", [True, False])
def test_scaling_folds_into_the_classifier(has_bias):
    layer, x, scale, bias = nn.Linear(6, 3, has_bias), torch.randn(4, 6), torch.rand(3), torch.randn(3)
    torch.testing.assert_close(rescaled(layer, scale, bias)(x), layer(x) * scale + bias)


def test_an_ensemble_is_the_mean_over_seeds_and_near_the_limit_of_many_samples():
    stack, x = HeadStack(HeadShape(6, 3, 4, 3, True), range(3)), torch.randn(20, 6)
    ensemble = HeadEnsemble(stack)
    torch.testing.assert_close(
        ensemble(x).softmax(1), sampling(stack, 2000)(x, "").softmax(-1).mean(0), atol=0.015, rtol=0
    )
    assert torch.equal(ensemble(x), ensemble(x))


def test_shift_temperature_softens_where_the_features_say_that_the_image_is_shifted():
    logits, labels = calibrated(3000)
    classifier = nn.Linear(6, 5, bias=False)
    classifier.weight.data = torch.eye(5, 6)
    clean = torch.cat([logits, torch.randn(3000, 1) / 10], 1)
    shifted = torch.cat([2 * torch.randn(3000, 5), 3 + torch.randn(3000, 1) / 10], 1)
    model = fit_shift_temperature(
        rescaled(classifier), clean[:500], clean[500:2000], [shifted[500:2000]], labels[500:2000]
    )
    assert torch.equal(model(shifted).argmax(1), shifted[:, :5].argmax(1))
    assert model(shifted[2000:]).softmax(1).amax(1).mean() < 0.3
    assert F.cross_entropy(model(clean[2000:]), labels[2000:]) < F.cross_entropy(logits[2000:], labels[2000:]) + 0.03
