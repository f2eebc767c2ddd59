import numpy as np
import pytest
from helpers import overconfident_logits

from tst_utils.calibrators import choice
from tst_utils.calibrators.choice import SCALINGS, fit_each, hold_contest
from tst_utils.calibrators.classifier import LastLayer
from tst_utils.calibrators.fitting import Material
from tst_utils.config.calibrate_settings import CalibrateConfig
from tst_utils.data.feature_set import FeatureSet
from tst_utils.jobs.calibrate.head_candidates import HeadCandidates, head_configs
from tst_utils.system.console import progress
from tst_utils.training.runtime import Runtime


def winner(weight, bias=0.0, images=1500, latent_dims=()):
    """Features that are the true logits, read by a classifier that spoils them."""
    features, labels = overconfident_logits(images, 4, temperature=1)
    config = CalibrateConfig(model="", data="", out="", latent_dims=latent_dims, members=2)
    with progress("", 1) as bar:
        heads = HeadCandidates(config, head_configs(latent_dims, images, False), None, Runtime(), bar)

        def fit(data, note):
            material = Material(data, 4, LastLayer(weight, np.asarray(bias)))
            return fit_each(SCALINGS, material, note) | heads.fit(material, note)

        return hold_contest(FeatureSet(features.astype(np.float32), labels), fit, 0, print).winner


def test_the_simplest_sufficient_candidate_is_chosen():
    assert winner(np.eye(4)) == "base"
    assert winner(3 * np.eye(4)) == "temperature"
    assert winner(3 * np.eye(4), [4.0, 0, 0, 0]) == "vector-scaling"
    assert winner(np.roll(np.eye(4), 1, 0), images=2000, latent_dims=(8,)).startswith("tst-z8")


@pytest.mark.parametrize(
    ("images", "refit", "judged", "last_fit"),
    [(100, False, 100, 100), (3000, False, 1000, 2000), (3000, True, 1000, 3000)],
)
def test_a_candidate_is_never_judged_on_images_of_its_fit(images, refit, judged, last_fit):
    logits, labels = overconfident_logits(images)
    fits = []

    def fit(data, note):
        seen = set(data.values[:, 0])
        fits.append(len(seen))
        return {"spy": lambda values: pytest.fail("It was fitted on these.") if seen & set(values[:, 0]) else values}

    contest = choice.hold_contest(FeatureSet(logits, labels), fit, 0, print, refit)
    assert (contest.images, fits[-1]) == (judged, last_fit)
    assert len(fits) == choice.count_fits(labels, refit)
    rows, held_out = contest.out_of_fold_logits("spy", FeatureSet(logits, labels))
    assert np.array_equal(held_out, logits[rows])
