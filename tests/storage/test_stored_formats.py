"""What released versions wrote must keep opening. Never regenerate tests/stored: add a folder for a new version."""

import json
import lzma
import re
import shutil
from dataclasses import make_dataclass, replace

import numpy as np
import pytest
from helpers import (
    QUICK_EVALUATION,
    ROOT,
    TINY,
    contents,
    in_pytorch,
    mean_result,
    refusal,
    results,
    run_tst,
    same_tensors,
)
from PIL import Image
from safetensors.numpy import load_file, save_file

import tst_utils
from tst_utils.commands import study_file, study_plan
from tst_utils.config.commands import StudyConfig
from tst_utils.evaluation.results import Evaluation
from tst_utils.training.run import Run

V1, V2, V3, V4, V5, V6, V7 = (ROOT / f"tests/stored/v{version}" for version in range(1, 8))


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
    run = shutil.copytree(V2 / "run", tmp_path / "run")
    base = *TINY, "--limit", 45, "--optimizer", "sgd", "--lr", 0.05, "--epochs", 3
    assert "from epoch 0 and 1 of the next one's 2 steps" in run_tst("train-base", *base, "--out", run).stderr
    same_tensors(run / "model.safetensors", V1 / "run/model.safetensors", 1e-4)


@pytest.mark.parametrize(
    "model", sorted(ROOT.glob("tests/stored/*/model-*")), ids=lambda path: "/".join(path.parts[-2:])
)
def test_a_stored_model_gives_its_answer_again(model):
    expected = json.loads((model.parent / "answers.json").read_text())[model.name]
    answer = dict(vars(tst_utils.load(model).predict(V1 / "image.png")))
    assert answer.pop("probabilities") == pytest.approx(expected.pop("probabilities"), abs=1e-4)
    assert answer.pop("shortlist") == expected.pop("shortlist", [expected["label"]])
    expected.setdefault("unusual", None)
    expected.setdefault("decision", "reject" if expected["ood"] else "review" if expected["abstain"] else "answer")
    assert answer == pytest.approx(expected, abs=1e-4)


def test_a_stored_onnx_model_answers_and_is_checked_alone_as_its_weights_are():
    alone, weights = tst_utils.load(V5 / "model-both/model.onnx"), in_pytorch(V5 / "model-both")
    expected = json.loads((V5 / "answers.json").read_text())["model-both"]["probabilities"]
    for model in (alone, weights):
        assert model.predict(V1 / "image.png").probabilities == pytest.approx(expected, abs=1e-4)
    ours, theirs = (tst_utils.check(model, [V1 / "image.png"])["estimated_accuracy"] for model in (alone, weights))
    assert ours == pytest.approx(float(theirs), abs=1e-4)


@pytest.mark.parametrize("version", [V2, V5], ids=lambda path: path.name)
def test_a_stored_calibrator_of_predictions_gives_its_answers_again(version):
    expected = json.loads((version / "answers.json").read_text())["calibrator"]
    answers = tst_utils.load_calibrator(version / "calibrator").decide(expected["logits"])
    np.testing.assert_allclose(answers.probabilities, expected["probabilities"], atol=1e-6)
    assert answers.abstain.tolist() == expected["abstain"]


def test_version_3_folders_give_their_decisions_their_checks_and_their_new_thresholds_again(tmp_path):
    expected = json.loads((V3 / "answers.json").read_text())["calibrator"]
    answers = tst_utils.load_calibrator(V3 / "calibrator").decide(expected["logits"])
    np.testing.assert_allclose(answers.probabilities, expected["probabilities"], atol=1e-6)
    assert [answers.decision.tolist(), answers.shortlist.tolist()] == [expected["decision"], expected["shortlist"]]
    low, high = tst_utils.check(V3 / "calibrator", expected["logits"])["estimated_accuracy_interval"]
    assert low < expected["estimated_accuracy"] < high
    assert len(tst_utils.check(V3 / "model-onnx", [V1 / "image.png"])["signals"]) == 7
    assert not tst_utils.load(V3 / "model-onnx").predict(V1 / "image.png").abstain
    assert tst_utils.load(V3 / "model-onnx", error_rate=0.001).predict(V1 / "image.png").abstain


@pytest.mark.parametrize("name", ["torchvision", "run"])
def test_a_stored_torchvision_model_and_a_version_2_run_give_their_answers_again(tmp_path, name):
    folder = shutil.copytree(V4 / name, tmp_path / name)
    for packed in folder.glob("*.xz"):  # torchvision has no tiny network.
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
    expected = json.loads((V4 / "answers.json").read_text())[name]["probabilities"]
    assert tst_utils.load(folder).predict(V1 / "image.png").probabilities == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["model-onnx-classifier", "run"])
def test_a_stored_value_range_and_background_are_read_again(name):
    model = tst_utils.load(V4 / name)
    for image, colour in (
        (Image.new("I;16", (8, 8), 4095), "white"),
        (Image.new("RGBA", (8, 8), "#ffffff00"), "black"),
    ):
        np.testing.assert_array_equal(model.preprocess(image), model.preprocess(Image.new("RGB", (8, 8), colour)))


def test_the_earlier_shift_aware_temperature_is_saved_anew_with_its_answers_and_an_onnx_model(tmp_path):
    file = shutil.copytree(V2 / "model-shift", tmp_path / "old") / "calibrator.safetensors"
    tensors = load_file(file)
    # This toy's features all have one length, so that signal is rounding, which differs between processors.
    tensors["calibrator/signal_scale"] = tensors["calibrator/signal_scale"].clip(0.01)
    save_file(tensors, file)
    run_tst("export", tmp_path / "old", "--out", tmp_path / "new")
    models = tst_utils.load(tmp_path / "old"), in_pytorch(tmp_path / "new"), tst_utils.load(tmp_path / "new/model.onnx")
    old, new, exported = (model.predict(V1 / "image.png") for model in models)
    assert (new, exported.probabilities) == (old, pytest.approx(old.probabilities, abs=1e-4))


@pytest.mark.parametrize("method", ["temperature", "shift-temperature"])
def test_a_model_from_before_version_5_estimates_accuracy_as_its_method_did(tmp_path, method):
    record = shutil.copytree(V4 / "model-two-heads", tmp_path / "model") / "calibrated.yaml"
    record.write_text(re.sub("(?m)^method: .*", f"method: {method}", record.read_text()))
    assert tst_utils.load(record.parent).held_out.knows_shift == (method == "shift-temperature")


@pytest.mark.parametrize("record", ["run/config.yaml", "run/heads/vtst-z2/config.yaml", "model-linear/calibrated.yaml"])
def test_a_format_from_a_newer_release_is_named(tmp_path, record):
    name, _, inner = record.partition("/")
    folder = shutil.copytree(V1 / name, tmp_path / name)
    (folder / inner).write_text((folder / inner).read_text().replace("format_version: 1", "format_version: 99"))
    assert "version 99, from a newer release" in refusal("predict", folder, V1 / "image.png")


@pytest.fixture(params=["as released", "with a new setting"])
def settings(request, monkeypatch):
    if request.param == "with a new setting":
        for name in ("BaseConfig", "HeadConfig", "EvalConfig"):
            grown = make_dataclass(
                name, [("novel", int, 7)], bases=(getattr(study_plan, name),), frozen=True, kw_only=True
            )
            for module in (study_file, study_plan):
                monkeypatch.setattr(module, name, grown)
    return request.param


def test_the_shipped_studies_keep_their_names(settings):
    for study, expected in json.loads((V1 / "study-names.json").read_text()).items():
        assert expected == {
            base.config.folder.name: {"evaluation": base.key, "heads": " ".join(head.label for head in base.heads)}
            for base in study_plan.make_plan(StudyConfig(study=study, set=("base.init=torch",))).bases
        }
        for base in study_plan.make_plan(StudyConfig(study=study)).bases:
            has_new_weights = base.config.model in ("wrn-28-10", "resnet50")
            assert (base.config.folder.name in expected) != has_new_weights


@pytest.mark.parametrize("settings", ["with a new setting"], indirect=True)
def test_a_new_setting_enters_a_name_where_it_is_used(settings):
    def planned(*changes):
        return study_plan.make_plan(StudyConfig(study="cnn", set=changes)).bases[0]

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


def test_a_study_never_takes_a_base_of_earlier_initial_weights_for_the_papers(tmp_path):
    out = shutil.copytree(V2 / "study", tmp_path / "out")
    study, before, [earlier] = ("study", V2 / "study.yaml", "--out", out), contents(out), out.glob("bases/*")
    assert ": epoch" not in run_tst(*study, "--set", "base.init=torch").stderr
    assert "tst-z2-epochs1" in (out / "report.html").read_text()

    assert "--set base.init=torch" in run_tst(*study, "--dry-run").stderr
    log = run_tst(*study).stderr
    assert f"{earlier} began from PyTorch's initial weights" in log
    assert "base: epoch 1/1" in log
    assert sorted(Run.open(run).config.init for run in out.glob("bases/*")) == ["paper", "torch"]
    assert before.items() <= contents(out).items()

    adopting = run_tst(*study, "--base", earlier, "--out", tmp_path / "adopted")
    assert "began from PyTorch's initial weights" in adopting.stderr
    assert "and not from the paper" in (tmp_path / "adopted/report.html").read_text()


def test_a_version_2_run_of_a_wrn_keeps_its_command_and_its_initial_weights(tmp_path):
    run = shutil.copytree(next(V2.glob("study/bases/*")), tmp_path / "run")
    base = "train-base", *TINY, "--model", "wrn-10-1", "--limit", 45, "--optimizer", "sgd", "--lr", 0.05, "--epochs", 1
    assert "already trained" in run_tst(*base, "--out", run).stderr
    assert "--init is torch there and paper here" in refusal(*base, "--init", "paper", "--out", run)
    run_tst(*base, "--init", "torch", "--out", tmp_path / "again")
    same_tensors(tmp_path / "again/model.safetensors", run / "model.safetensors", 1e-4)


def test_a_version_3_run_gives_its_answer_again():
    expected = json.loads((V3 / "answers-of-run.json").read_text())
    run = Run.open(V3 / "run")
    assert (run.config.recipe, run.config.init) == ("quick", "paper")
    assert tst_utils.load(V3 / "run").predict(V1 / "image.png").probabilities == pytest.approx(expected, abs=1e-4)


def test_a_version_4_run_keeps_the_splits_that_it_cut_by_groups(tmp_path):
    run = shutil.copytree(V6 / "run-by-groups", tmp_path / "run")
    run_tst("evaluate", run, "--data-dir", V6, *QUICK_EVALUATION)
    assert json.loads((run / "evaluation.json").read_text())["images"] == {"train": 39, "val": 9, "test": 12}
    assert mean_result(run, "base", "val", "nll") == pytest.approx(0.0929, abs=1e-3)


def test_a_version_6_calibrator_reads_a_file_as_it_read_its_own():
    lines = run_tst("predict", V6 / "calibrator", V6 / "new.csv", "--json").stdout.splitlines()
    for line, expected in zip(lines, json.loads((V6 / "answers.json").read_text())["calibrator"], strict=True):
        assert json.loads(line)["probabilities"] == pytest.approx(expected, abs=1e-6)


def test_a_version_6_model_keeps_its_channel_order_and_its_rare_class_in_its_weights_too():
    expected = json.loads((V6 / "answers.json").read_text())["model-rare"]
    answer = in_pytorch(V6 / "model-rare").predict(V1 / "image.png")
    assert (answer.confidence, answer.ood_score) == pytest.approx(
        (expected["confidence"], expected["ood_score"]), abs=1e-3
    )


def test_a_version_7_model_keeps_its_rule_for_unusual_images_in_every_form():
    folder, expected = V7 / "model-unusual", json.loads((V7 / "answers.json").read_text())["tinted"]
    for model in (in_pytorch(folder), tst_utils.load(folder / "model.onnx"), tst_utils.load(folder, error_rate=0.6)):
        answer = model.predict(V7 / "tinted.png")
        assert (answer.unusual, answer.decision, model.predict(V1 / "image.png").unusual) == (True, "review", False)
        assert answer.probabilities == pytest.approx(expected["probabilities"], abs=1e-4)
