import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import overconfident_logits
from scipy.optimize import minimize_scalar
from scipy.special import softmax
from torch import nn

from tst_utils.calibrators import scaling
from tst_utils.calibrators.base import FitInputs, LastLayer, fit_calibrator, given_logits
from tst_utils.calibrators.networks import AveragedSeeds
from tst_utils.calibrators.scaling import best_temperature
from tst_utils.data.feature_set import FeatureSet
from tst_utils.models.heads import HeadShape


def fitted(name, logits, labels, note=print):
    return fit_calibrator(name, FitInputs(FeatureSet(logits, labels), logits.shape[1], given_logits), note)


@pytest.mark.parametrize("truth", [0.2, 1, 3, 20])
def test_temperature_is_the_true_optimum(truth, monkeypatch):
    monkeypatch.setattr("tst_utils.calibrators.scaling.BLOCK_VALUES", 30_000)
    logits, labels = overconfident_logits(20_000, temperature=truth)

    def nll(log_t):
        return F.cross_entropy(torch.tensor(logits / np.exp(log_t)), torch.tensor(labels)).item()

    optimum = np.exp(minimize_scalar(nll, bounds=(-5, 5), options={"xatol": 1e-9}).x)
    found = fitted("temperature", logits, labels, pytest.fail).calibrator.temperature
    assert found == pytest.approx(optimum, rel=1e-5)
    assert found == pytest.approx(truth, rel=0.03)


def test_a_temperature_without_an_optimum_says_so():
    (logits, _), notes = overconfident_logits(100), []
    assert best_temperature(logits, logits.argmax(1), notes.append) == 1
    assert best_temperature(logits, logits.argmin(1), notes.append) == 1e4
    assert ("no mistake" in notes[0], "chance" in notes[1]) == (True, True)


def test_the_published_fit_stops_short():
    assert 1.6 < fitted("temperature-truncated", *overconfident_logits(20_000)).calibrator.temperature < 2


def test_vector_scaling_finds_class_biases_and_stays_near_the_temperature_on_few_images():
    logits, labels = overconfident_logits(20_000, temperature=1)
    skewed = 2 * logits + [3.0, 0, 0, 0, 0]
    assert np.abs(softmax(fitted("vector-scaling", skewed, labels)(skewed), 1) - softmax(logits, 1)).mean() < 0.01
    scale = fitted("vector-scaling", skewed[:30], labels[:30]).calibrator.scale
    np.testing.assert_allclose(scale, 1 / best_temperature(skewed[:30], labels[:30]), rtol=0.3)


def test_vector_scalings_objective_and_gradient_equal_autograds():
    logits, labels = overconfident_logits(200)
    parameters = torch.linspace(-1, 1, 10, dtype=torch.float64, requires_grad=True)
    scaled = torch.tensor(logits) * (0.2 * parameters[:5]).exp() / 2.5 + 0.5 * parameters[5:]
    expected = F.cross_entropy(scaled, torch.tensor(labels), reduction="sum") + parameters.square().sum() / 2
    value, gradient = scaling.vector_objective(parameters.detach().numpy(), 2.5, logits, labels)
    assert value == pytest.approx(expected.item())
    np.testing.assert_allclose(gradient, torch.autograd.grad(expected, parameters)[0])


@pytest.mark.parametrize(("name", "strength"), [("matrix-scaling", 1), ("matrix-scaling-loose", 0.1)])
@pytest.mark.parametrize("is_full", [True, False])
def test_matrix_scaling_reaches_the_optimum_of_the_published_objective(name, strength, is_full, monkeypatch):
    monkeypatch.setattr(scaling, "MOST_CLASSES_FOR_A_MATRIX", 5 if is_full else 4)
    monkeypatch.setattr("tst_utils.calibrators.scaling.BLOCK_VALUES", 700)
    logits, labels = overconfident_logits(400)
    logits[:, 0] += logits[:, 1] + 2
    n, k = logits.shape
    smoothed = torch.tensor(np.log((n * softmax(logits / best_temperature(logits, labels), 1) + 1 / k) / (n + 1)))
    smoothed += np.log((n + 1) / n)  # The product leaves this constant out.
    weight, bias = (torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in ((k, k), k))
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=500, line_search_fn="strong_wolfe")

    def mapped():
        return smoothed + smoothed @ (weight if is_full else weight.diag().diag()) + bias

    def loss():
        optimizer.zero_grad()
        on_diagonal = weight.diag().square().sum()
        penalty = k * (bias.square().sum() + on_diagonal) + k * (k - 1) * (weight.square().sum() - on_diagonal)
        value = F.cross_entropy(mapped(), torch.tensor(labels)) + strength * penalty / n
        value.backward()
        return value

    optimizer.step(loss)
    model = fitted(name, logits, labels)
    np.testing.assert_allclose(softmax(model(logits), 1), mapped().softmax(1).detach(), atol=2e-3)
    assert model.calibrator.weight.size == (k * k if is_full else k)


@pytest.mark.parametrize("has_bias", [True, False])
def test_the_last_layer_gives_the_chosen_outputs_of_its_linear_layer(has_bias):
    layer, x = nn.Linear(6, 3, has_bias), torch.randn(4, 6)
    np.testing.assert_allclose(LastLayer.of(layer, [2, 0])(x.numpy()), layer(x)[:, [2, 0]].detach(), atol=1e-6)


def test_an_ensemble_is_the_mean_over_seeds_and_near_the_limit_of_many_samples():
    stack, x = HeadShape("vtst", 6, 3, 4, 3).build(range(3)), torch.randn(20, 6)
    ensemble = AveragedSeeds(stack)
    limit = stack(x, stack.fresh_noise(2000, 20, "")).softmax(-1).mean(0)
    torch.testing.assert_close(ensemble(x).softmax(1), limit, atol=0.015, rtol=0)
    assert torch.equal(ensemble(x), ensemble(x))
