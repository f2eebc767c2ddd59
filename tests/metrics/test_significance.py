"""The tests between bases, against references and by simulation."""

import numpy as np
import pytest
from scipy import stats

from tst_utils.calibrators.base import given_logits
from tst_utils.data.feature_set import FeatureSet
from tst_utils.evaluation.comparison import Comparison, Reference, SeededBase
from tst_utils.evaluation.results import Evaluation, Row
from tst_utils.evaluation.scoring import EvaluationSets, Predictor, score_models
from tst_utils.metrics.significance import BLOCKS, Estimate, holm, image_noise, seed_noise

NLL = ("test", "nll")


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_over_seeds_alone_it_is_the_paired_t_test(seeds):
    one, other = np.random.default_rng(seeds).normal([[0], [1]], size=(2, seeds))
    ours, theirs = Estimate((one - other).mean(), [seed_noise(one - other)]), stats.ttest_rel(one, other)
    assert ours.p_value == pytest.approx(theirs.pvalue)
    assert (ours.interval.low, ours.interval.high) == pytest.approx(theirs.confidence_interval())


def test_holms_correction():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.6])


def compared(generator, gains, seeds, of_seeds, of_images):
    """Bases whose true NLL is lower by these gains, with noise of these sizes from the seeds and from the images."""
    bases, luck_of_seeds = [], generator.normal(size=seeds)  # All bases share it, so only a paired test sees past it.
    for name, gain in enumerate(gains):
        blocks = generator.normal(-gain, of_images * BLOCKS**0.5, BLOCKS)
        evaluations = {}
        for seed, luck in enumerate(luck_of_seeds + generator.normal(0, of_seeds, seeds)):
            left_out = {"test": {"nll": list((blocks.sum() - blocks) / (BLOCKS - 1) + luck)}}
            row = Row("base", None, [seed], figures={"test": {"nll": [blocks.mean() + luck]}}, left_out=left_out)
            evaluations[seed] = Evaluation("", [row], {}, 10)
        bases.append(SeededBase(str(name), evaluations))
    return Comparison(bases, Reference("0", None))


@pytest.mark.parametrize(("seeds", "of_seeds", "of_images"), [(3, 0.1, 0.001), (3, 0.001, 0.1), (2, 0.1, 0.03)])
def test_equal_bases_are_seldom_told_apart(seeds, of_seeds, of_images):
    generator = np.random.default_rng(0)
    trials = [compared(generator, [0] * 5, seeds, of_seeds, of_images) for _ in range(300)]
    # 5%, and two standard errors of the simulation.
    assert np.mean([any(test.verdict for test in trial.tests.values()) for trial in trials]) < 0.075
    assert np.mean([bool(trial.best(NLL)) for trial in trials]) < 0.075


def test_a_real_gain_is_found_and_marked_as_the_best_but_not_from_one_seed():
    generator = np.random.default_rng(0)
    trials = [compared(generator, [0, 0.5, -0.5], 3, 0.02, 0.02) for _ in range(30)]
    assert {tuple(test.verdict for test in trial.tests.values()) for trial in trials} == {("better", "worse")}
    assert {trial.best(NLL)[0].base for trial in trials} == {"1"}
    alone, trifle = compared(generator, [0, 5], 1, 0.02, 0.02), compared(generator, [0, 5e-4], 3, 1e-7, 1e-7)
    assert (alone.tests, alone.best(NLL), trifle.best(NLL)) == ({}, [], [])
    assert [(test.p_value < 0.001, test.verdict) for test in trifle.tests.values()] == [(True, "")]


def test_the_jackknife_gives_the_spread_over_new_images_also_where_shifted_sets_repeat_them():
    generator, figures, variances = np.random.default_rng(0), [], []
    columns = [("test", "accuracy"), ("test", "ece"), ("shift", "ece"), ("shift", "nll"), ("ood", "auroc")]
    for _ in range(60):
        logits = 2 * generator.standard_normal((400, 3), np.float32)
        test = FeatureSet(3 * logits, (logits + generator.gumbel(size=logits.shape)).argmax(1))
        shift = {f"shift/copy/{level}": test for level in range(5)}
        ood = {"ood/other": FeatureSet(3 * generator.standard_normal((300, 3), np.float32), np.zeros(300, int))}
        [row] = score_models([(Predictor.of("base", given_logits), EvaluationSets(test, shift, ood))], resamples=100)
        figures.append([row.mean(*column) for column in columns])
        variances.append([image_noise(row.left_out[data][metric]).variance for data, metric in columns])
    assert np.sqrt(np.mean(variances, 0)) == pytest.approx(np.std(figures, 0), rel=0.25)


def test_figures_on_other_ood_images_are_not_put_side_by_side():
    row = Row("base", None, [1], figures={"test": {"nll": [1.0]}, "ood": {"auroc": [0.9]}})
    one, same, cut = (SeededBase("", {1: Evaluation("", [row], {"ood/svhn": size}, 10)}) for size in (900, 900, 100))
    assert Comparison([one, same], Reference("", None)).columns == [NLL, ("ood", "auroc")]
    assert Comparison([one, cut], Reference("", None)).columns == [NLL]
