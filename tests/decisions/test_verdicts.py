import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import NearestNeighbors

from tst_utils.decisions.neighbours import familiarity, nearest_similarities, unit_length
from tst_utils.decisions.thresholds import NEVER, abstention_threshold


@given(st.integers(0, 1000), st.sampled_from([0.01, 0.1, 0.3]))
def test_the_abstention_threshold_is_the_lowest_that_meets_the_rate(seed, rate):
    rng = np.random.default_rng(seed)
    confidence = rng.uniform(0.4, 1, 80).round(2)
    correct = 1.0 * (rng.random(80) < confidence)
    meeting = [
        t for t in confidence if ((1 - correct[confidence >= t]).sum() + 1) / ((confidence >= t).sum() + 1) <= rate
    ]
    assert abstention_threshold(confidence, correct, rate) == min(meeting, default=NEVER)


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
