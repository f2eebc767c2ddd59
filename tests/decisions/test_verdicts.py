import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

from tst_utils.decisions.neighbours import familiarity, nearest_similarities, unit_length


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_nearest_neighbours_equal_scikit_learn_on_arrays_and_on_tensors(convert):
    bank, queries = np.split(np.random.default_rng(0).standard_normal((520, 6), np.float32), [500])
    reference, stored = NearestNeighbors(n_neighbors=10, metric="cosine").fit(bank), unit_length(convert(bank))
    np.testing.assert_allclose(
        nearest_similarities(convert(queries), stored), 1 - reference.kneighbors(queries)[0], atol=1e-5
    )
    np.testing.assert_allclose(
        familiarity(convert(bank), stored, skip=1), 1 - reference.kneighbors()[0][:, -1], atol=1e-5
    )
