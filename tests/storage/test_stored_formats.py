"""What released versions wrote must keep opening. Never regenerate tests/stored: add a folder for a new version."""

import json
import shutil
from dataclasses import make_dataclass, replace

import pytest
from helpers import QUICK_EVALUATION, ROOT, TINY, contents, results, run_tst, same_tensors

import tst_utils
from tst_utils.config.job_settings import StudyConfig
from tst_utils.evaluation.results import Evaluation
from tst_utils.jobs.study import plan
from tst_utils.training.run import Run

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


def test_a_version_2_checkpoint_goes_on_within_its_epoch_to_the_version_1_runs_weights(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/v2/run", tmp_path / "run")
    base = *TINY, "--limit", 45, "--optimizer", "sgd", "--lr", 0.05, "--epochs", 3
    assert "from epoch 0 and 1 of the next one's 2 steps" in run_tst("train-base", *base, "--out", run).stderr
    same_tensors(run / "model.safetensors", V1 / "run/model.safetensors", 1e-4)


@pytest.mark.parametrize("name", ["model-linear", "model-head", "model-shift", "model-onnx"])
def test_a_version_1_calibrated_model_gives_its_answer_again(name):
    expected = json.loads((V1 / "answers.json").read_text())[name]
    answer = dict(vars(tst_utils.load(V1 / name).predict(V1 / "image.png")))
    assert answer.pop("probabilities") == pytest.approx(expected.pop("probabilities"), abs=1e-4)
    assert answer == pytest.approx(expected, abs=1e-4)


@pytest.fixture(params=["as released", "with a new setting"])
def settings(request, monkeypatch):
    if request.param == "with a new setting":
        for name in ("BaseConfig", "HeadConfig", "EvalConfig"):
            grown = make_dataclass(name, [("novel", int, 7)], bases=(getattr(plan, name),), frozen=True, kw_only=True)
            monkeypatch.setattr(plan, name, grown)
    return request.param


def test_the_shipped_studies_keep_their_names(settings):
    for study, expected in json.loads((V1 / "study-names.json").read_text()).items():
        assert expected == {
            base.config.folder.name: {"evaluation": base.key, "heads": " ".join(head.label for head in base.heads)}
            for base in plan.make_plan(StudyConfig(study=study)).bases
        }


@pytest.mark.parametrize("settings", ["with a new setting"], indirect=True)
def test_a_new_setting_enters_a_name_where_it_is_used(settings):
    def planned(*changes):
        return plan.make_plan(StudyConfig(study="cnn", set=changes)).bases[0]

    usual = planned()
    assert planned("base.novel=7") == usual
    assert planned("base.novel=8").config.folder != usual.config.folder
    assert planned("head.novel=8").heads[0].label == "tst-z32-novel8"
    assert replace(usual, evaluation=planned("evaluation.novel=8").evaluation).key != usual.key


def test_a_version_1_study_is_reported_and_extended_without_training_again(tmp_path):
    out = shutil.copytree(V1 / "study", tmp_path / "out")
    before = contents(out)
    assert ": epoch" not in run_tst("study", V1 / "study.yaml", "--out", out).stderr
    assert "vtst-z2-epochs2" in (out / "report.html").read_text()
    assert before.items() <= contents(out).items()

    trained = run_tst("study", V1 / "study.yaml", "--out", out, "--seeds", "0-1").stderr.splitlines()
    assert {line.partition(": epoch")[0] for line in trained if ": epoch" in line} == {
        "tst-z2-epochs2, seeds 1",
        "vtst-z2-epochs2, seeds 1",
    }
    assert len(list(out.glob("bases/*"))) == 1
