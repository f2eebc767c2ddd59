"""Last-layer Laplace against laplace-torch."""

import numpy as np
import pytest
import torch
from laplace import KronLLLaplace
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tst_utils.calibrators.base import FitInputs, LastLayer, fit_calibrator
from tst_utils.console import ignore
from tst_utils.data.feature_set import FeatureSet
from tst_utils.metrics.outcomes import softmax
from tst_utils.models.heads import HeadShape

WIDTH, CLASSES = 12, 4


def images_of(network, count, temperature, seed):
    """Features with labels for which the network is overconfident by this factor."""
    features = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed)).relu()
    logits = network(features).detach().numpy() / temperature
    return FeatureSet(features.numpy(), (logits + np.random.default_rng(seed).gumbel(size=logits.shape)).argmax(1))


def loader(images):
    return DataLoader(TensorDataset(torch.from_numpy(images.values).double(), torch.from_numpy(images.labels)), 1000)


def plain_network(name):
    """An overconfident network whose last layer is its last module, and the head that it copies, if any."""
    torch.manual_seed(0)
    if name == "laplace":
        layer = nn.Linear(WIDTH, CLASSES)
        layer.weight.data *= 10
        return nn.Sequential(nn.Identity(), layer), None
    head = HeadShape("tst", WIDTH, CLASSES, 6, 3).build([0, 1])
    head.classifier.weight.data *= 60
    network = nn.Sequential(nn.Linear(WIDTH, 18), nn.ReLU(), nn.Linear(18, 6), nn.Linear(6, CLASSES))
    for ours, theirs in zip(network.parameters(), head.parameters(), strict=True):
        ours.data = theirs.data[0].clone()
    return network, head


@pytest.mark.filterwarnings("ignore:By default `link_approx`")
@pytest.mark.parametrize("name", ["laplace", "head-laplace"])
def test_the_prior_and_the_probabilities_are_laplace_torchs(name):
    network, head = plain_network(name)
    train, val, test = (images_of(network, count, 2, seed) for seed, count in enumerate([700, 600, 50]))
    classifier = LastLayer.of(network[-1])
    ours = fit_calibrator(name, FitInputs(val, CLASSES, classifier, head=head, training=lambda: train), ignore)

    theirs = KronLLLaplace(network.double(), "classification")
    theirs.fit(loader(train))
    grid = {"log_prior_prec_min": -4, "log_prior_prec_max": 4, "grid_size": 65}
    theirs.optimize_prior_precision("glm", "gridsearch", val_loader=loader(val), link_approx="probit", **grid)
    assert 1e-4 < ours.findings()["prior_precision"] == pytest.approx(theirs.prior_precision.item(), rel=1e-5)
    expected = theirs(torch.from_numpy(test.values).double(), "glm", link_approx="probit")
    np.testing.assert_allclose(softmax(ours(test.values)), expected, atol=2e-5)
    assert (expected - network(torch.from_numpy(test.values).double()).softmax(1)).abs().max() > 0.1


def test_an_underconfident_model_stays_as_it_is():
    network, _ = plain_network("laplace")
    train, val = (images_of(network, 600, 0.3, seed) for seed in range(2))
    classifier = LastLayer.of(network[-1])
    ours = fit_calibrator("laplace", FitInputs(val, CLASSES, classifier, training=lambda: train), ignore)
    np.testing.assert_allclose(ours(val.values), classifier(val.values), atol=1e-3)
