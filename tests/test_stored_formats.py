"""What released versions wrote must keep opening. Never regenerate tests/stored: add a folder for a new version."""

import json
import shutil

import pytest
from helpers import QUICK_EVALUATION, ROOT, TINY, results, run_tst

import tst_utils
from tst_utils.evaluation.record import Evaluation
from tst_utils.run import Run

V1 = ROOT / "tests/stored/v1"


def test_a_version_1_run_gives_its_results_again_and_can_be_extended(tmp_path):
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    assert [result.value for result in Evaluation.load(run / "evaluation.json").results()] == list(
        results(run).values()
    )
    run_tst("evaluate", run, *QUICK_EVALUATION, "--mc-samples", 2)
    assert {key: results(run)[key] for key in results(V1 / "run")} == pytest.approx(results(V1 / "run"), abs=1e-3)

    head = "--method", "vtst", "--latent-dim", 2, "--seeds", "0-1", "--epochs", 3
    assert run_tst("train-head", "--base", run, *head).stderr.count(": epoch") == 1
    base = *TINY, "--limit", 45, "--optimizer", "sgd", "--lr", 0.05, "--epochs", 4
    assert "Going on from epoch 3" in run_tst("train-base", *base, "--out", run).stderr
    assert Run.open(run).result.epochs == 4


@pytest.mark.parametrize("name", ["model-linear", "model-head", "model-shift", "model-onnx"])
def test_a_version_1_calibrated_model_gives_its_answer_again(name):
    expected = json.loads((V1 / "answers.json").read_text())[name]
    answer = dict(vars(tst_utils.load(V1 / name).predict(V1 / "image.png")))
    assert answer.pop("probabilities") == pytest.approx(expected.pop("probabilities"), abs=1e-4)
    assert answer == pytest.approx(expected, abs=1e-4)
