import numpy as np
import pytest
import torch
from sklearn.covariance import LedoitWolf
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from tst_utils.decisions.ood import Mahalanobis, Neighbours, nearest_similarities, unit_length


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_nearest_neighbours_equal_scikit_learn_on_arrays_and_on_tensors(convert):
    bank, queries = np.split(np.random.default_rng(0).standard_normal((520, 6), np.float32), [500])
    reference, stored = NearestNeighbors(n_neighbors=10, metric="cosine").fit(bank), unit_length(convert(bank))
    np.testing.assert_allclose(
        nearest_similarities(convert(queries), stored), 1 - reference.kneighbors(queries)[0], atol=1e-5
    )
    np.testing.assert_allclose(
        Neighbours(unit_length(bank)).left_out(*[np.arange(500)] * 2), 1 - reference.kneighbors()[0][:, -1], atol=1e-5
    )


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_the_mahalanobis_score_equals_scikit_learns_distance_to_the_nearest_class(convert, monkeypatch):
    monkeypatch.setattr("tst_utils.decisions.ood.BLOCK_IMAGES", 32)
    random, labels = np.random.default_rng(0), 2 * (np.arange(120) % 3)
    features = (random.standard_normal((120, 12)) @ random.random((12, 12)) + 5 * np.eye(12)[labels]).astype(np.float32)
    unit, queries = normalize(features[:90]), features[90:]
    means = np.stack([unit[labels[:90] == label].mean(0) for label in (0, 2, 4)])
    shared = LedoitWolf(assume_centered=True).fit(unit - means[labels[:90] // 2])
    squared = np.min([shared.mahalanobis(normalize(queries) - mean) for mean in means], 0)
    score = Mahalanobis(*map(convert, vars(Mahalanobis.of(features[:90], labels[:90])).values()))
    np.testing.assert_allclose(score(convert(7 * queries)), 1 / (1 + squared / 12), rtol=1e-4)


def test_features_that_never_vary_still_get_a_mahalanobis_score():
    features = np.zeros((10, 4), np.float32)
    score = Mahalanobis.of(features, np.arange(10) % 2)
    assert score(features).min() == 1 > score(features + 1).max()
