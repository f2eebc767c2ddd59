import json
import shlex
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    QUICK_EVALUATION,
    QUICK_HEAD,
    contents,
    load_run,
    mean_result,
    refusal,
    results,
    run_tst,
    write_class_folders,
)
from scipy.optimize import minimize_scalar
from sklearn.metrics import log_loss, roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from torchmetrics.functional.classification import multiclass_calibration_error

import tst_utils
from tst_utils.config.stages import EvalConfig
from tst_utils.dashboard import SETTINGS
from tst_utils.data.corruptions import CorruptedSet
from tst_utils.evaluation import run_models
from tst_utils.evaluation.results import Evaluation
from tst_utils.models import heads
from tst_utils.plugins import NO_TRUST
from tst_utils.registry import CALIBRATORS
from tst_utils.training.run import Run


@pytest.fixture(scope="module")
def evaluated(stored_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    run = shutil.copytree(stored_run, folder / "run")
    for method in ("tst", "vtst"):
        run_tst("train-head", "--base", run, *QUICK_HEAD, "--method", method, "--epochs", 15, "--batch-size", 32)
    ood = "--ood", "demo-held-out", write_class_folders(folder / "shoes", 10, ["Sandal"])
    extras = "--calibrators", "temperature-truncated", "vector-scaling", "shift-temperature", "ensemble"
    output = run_tst(
        "evaluate", run, "--corruptions", "noise", "blur", *ood, *extras, "--resamples", 100, "--save-predictions"
    )
    return run, output.stdout


def test_results_equal_references_on_a_plain_pass_of_the_model(evaluated):
    run, _ = evaluated
    loaded_run = load_run(run)
    sets = loaded_run.splits.sets

    @torch.no_grad()
    def probs(*parts):
        pixels = loaded_run.store()._input(np.concatenate([part.read(0, len(part)) for part in parts]), None)
        return loaded_run.backbone(pixels).double().softmax(1).cpu(), np.concatenate([part.labels for part in parts])

    def ece(*parts):
        values, labels = probs(*parts)
        return 100 * multiclass_calibration_error(values, torch.from_numpy(labels), 9, 10).item()

    shifted = [CorruptedSet.of(sets["test"], name, level) for name in ("noise", "blur") for level in range(1, 6)]
    held_out = loaded_run.loader.load_ood("demo-held-out", loaded_run.geometry)
    expected = {
        ("test", "ece"): ece(sets["test"]),
        ("train", "nll"): log_loss(*probs(sets["train"], sets["val"])[::-1]),
        ("shift", "ece"): ece(*shifted),
        ("shift/synthetic-blur/5", "ece"): ece(shifted[-1]),
        ("ood/demo-held-out", "auroc"): roc_auc_score([1] * 300 + [0] * 300, probs(sets["test"], held_out)[0].amax(1)),
    }
    assert {key: mean_result(run, "base", *key) for key in expected} == pytest.approx(expected, rel=1e-3)
    each = [mean_result(run, "base", f"ood/{name}", "auroc") for name in ("demo-held-out", "shoes")]
    assert mean_result(run, "base", "ood", "auroc") == pytest.approx(np.average(each, weights=[300, 10]))


def test_every_model_seed_and_m_has_its_lines_and_the_table_has_their_mean(evaluated):
    run, printed = evaluated
    found = results(run)
    assert {key[:3] for key in found if "ensemble" not in key[0]} == {
        *(
            (name, "1", "")
            for name in ("base", "temperature", "temperature-truncated", "vector-scaling", "shift-temperature")
        ),
        *(("tst-z8", seed, "") for seed in "01"),
        *(("vtst-z8", seed, m) for seed in "01" for m in ("1", "10")),
    }
    first, second = (found["tst-z8", seed, "", "test", "ece"] for seed in "01")
    assert f"{(first + second) / 2:.3f} ± {abs(first - second) / 2:.3f}" in printed
    assert "synthetic shift" in printed
    assert found["base", "1", "", "shift", "synthetic"] == 1
    assert {"auroc_entropy", "auroc_energy", "fpr95_knn"} <= {key[4] for key in found}


def test_calibrators_are_fitted_on_validation(evaluated):
    run, _ = evaluated
    loaded_run = load_run(run)

    def fitted_by_scipy(split):
        images = loaded_run.store().of(loaded_run.splits.sets[split], split)
        logits = loaded_run.backbone.classifier(torch.tensor(images.values)).detach().double()
        labels = torch.tensor(images.labels)
        return minimize_scalar(lambda t: F.cross_entropy(logits / t, labels).item(), bounds=(0.1, 10))

    row, best = Evaluation.load(run / "evaluation.json").row("temperature"), fitted_by_scipy("val")
    assert row.settings["temperature"] == pytest.approx(best.x, rel=1e-4)
    assert row.settings["temperature"] != pytest.approx(fitted_by_scipy("test").x, rel=1e-2)
    assert row.mean("val", "nll") == pytest.approx(best.fun, rel=1e-6)
    nll = {
        model: mean_result(run, model, "val", "nll")
        for model in ("temperature", "vector-scaling", "tst-z8", "tst-z8+ensemble")
    }
    assert nll["vector-scaling"] < nll["temperature"]
    assert nll["tst-z8+ensemble"] < nll["tst-z8"]
    for model in ("temperature", "shift-temperature"):
        assert mean_result(run, model, "test", "accuracy") == mean_result(run, "base", "test", "accuracy")


def test_every_calibrator_is_fitted_without_the_test_images(evaluated):
    loaded_run = load_run(evaluated[0])
    del loaded_run.splits.sets["test"]
    config = EvalConfig(run=evaluated[0], calibrators=tuple(CALIBRATORS), heads=("tst-z8",))
    heads = run_models.usable_heads(loaded_run.run, config, NO_TRUST, print)
    assert len(run_models.run_predictors(loaded_run, heads, config, print)) == len(config.calibrators) + 1


def test_saved_predictions_score_as_their_lines_of_the_results(evaluated):
    run, _ = evaluated
    lines = {key[:3] for key in results(run)}
    assert len(list(run.glob("predictions/*.npz"))) == len(lines)
    files = {"temperature": ("temperature", "1", ""), "vtst-z8.m10.seed1": ("vtst-z8", "1", "10")}
    for name, line in files.items():
        scored = json.loads(run_tst("score", run / f"predictions/{name}.npz", "--json").stdout)
        for metric in ("accuracy", "ece", "nll"):
            assert scored[metric] == pytest.approx(results(run)[*line, "test", metric], rel=1e-5)


def test_a_users_shifted_images_are_matched_to_the_classes_by_name(run, tmp_path):
    shifted = write_class_folders(tmp_path / "field photos", 15, ["Trouser", "Coat"])
    (shifted / "Coat").rename(shifted / "coat")
    assert "Under the shift to field photos" in run_tst("evaluate", run, *QUICK_EVALUATION, "--shift", shifted).stdout
    model, files = tst_utils.load(run), sorted(shifted.rglob("*.png"))
    nll = -np.log([model.predict(file).probabilities[file.parent.name.title()] for file in files]).mean()
    assert mean_result(run, "temperature", "shift", "nll") == pytest.approx(nll, rel=1e-5)
    assert (run / "figures/reliability-shift.png").exists()
    (shifted / "coat").rename(shifted / "giraffe")
    assert "giraffe" in refusal("evaluate", run, *QUICK_EVALUATION, "--shift", shifted)
    assert "Did you mean 'synthetic'" in refusal("evaluate", run, "--shift", "syntetic")


def test_the_record_holds_the_same_results_and_paired_differences(evaluated):
    run, _ = evaluated
    evaluation = Evaluation.load(run / "evaluation.json")
    assert [result.value for result in evaluation.results()] == list(results(run).values())
    head, base = evaluation.row("vtst-z8", 10), evaluation.row("base")
    for metric in ("accuracy", "ece", "nll", "brier"):
        assert head.versus["base"][metric].value == pytest.approx(head.mean("test", metric) - base.mean("test", metric))
    assert set(head.versus) == {"base", "temperature"}


def test_tensorboard_gets_diagrams_metrics_and_hyperparameters(evaluated, stored_run):
    run, _ = evaluated
    images = EventAccumulator(str(run / "tensorboard/evaluation")).Reload().Tags()["images"]
    assert {f"diagrams/{name}" for name in ("reliability", "training", "reliability-shift-synthetic")} <= set(images)
    row = EventAccumulator(str(run / "tensorboard/evaluation/tst-z8")).Reload()
    assert row.Scalars("verdict/test/ece")[0].value == pytest.approx(mean_result(run, "tst-z8", "test", "ece"))
    for events, epochs in (("base", [*range(1, 9)]), ("heads/tst-z8/seed-0", [*range(2, 15, 2), 15])):
        diagrams = EventAccumulator(str(run / "tensorboard" / events), {"images": 0}).Reload().Images("val/reliability")
        assert [diagram.step for diagram in diagrams] == epochs
        assert len({diagram.encoded_image_string for diagram in diagrams}) == len(epochs)

    def line(events):
        tags = EventAccumulator(str(run / "tensorboard" / events)).Reload().PluginTagToContent("hparams")
        columns = HParamsPluginData.FromString(tags["_hparams_/experiment"]).experiment.hparam_infos
        start = HParamsPluginData.FromString(tags["_hparams_/session_start_info"]).session_start_info
        assert {column.name for column in columns} == set(start.hparams) == set(SETTINGS)
        return start

    assert line("evaluation/tst-z8").hparams["calibrator"].string_value == "tst-z8"
    assert line("evaluation/base").hparams["lr"].number_value == 3e-3
    trained = EventAccumulator(str(stored_run / "tensorboard/result")).Reload().Scalars("verdict/val/nll")
    assert trained[0].value == pytest.approx(mean_result(run, "base", "val", "nll"), rel=1e-5)


def test_a_moved_run_without_events_or_cache_gives_the_same_results(evaluated, tmp_path, monkeypatch):
    run, _ = evaluated
    moved = shutil.copytree(run, tmp_path / "moved [1]", ignore=shutil.ignore_patterns("tensorboard", "checkpoint*"))
    monkeypatch.setattr(heads, "GROUP_SEEDS", 1)
    run_tst("evaluate", moved, *QUICK_EVALUATION, "--cache-dir", tmp_path / "cache")
    before = results(run)
    assert results(moved) == pytest.approx({key: before[key] for key in results(moved)}, abs=1e-4)
    assert not (moved / "figures/training.png").exists()


@pytest.mark.parametrize(
    "name", ["config.yaml", "model.safetensors", "heads/tst-z8/config.yaml", "heads/tst-z8/seed-1.safetensors"]
)
def test_a_damaged_file_is_named_and_earlier_results_stay(evaluated, tmp_path, name):
    run = shutil.copytree(evaluated[0], tmp_path / "run")
    (run / name).write_bytes((run / name).read_bytes()[:150])
    before = contents(run)
    assert str(run if name == "model.safetensors" else run / name) in refusal("evaluate", run, *QUICK_EVALUATION)
    assert contents(run) == before


def test_a_set_asked_for_by_name_must_be_there(run):
    assert "--data-dir" in refusal("evaluate", run, "--ood", "svhn")
    assert "Did you mean 'cifar100'" in refusal("evaluate", run, "--ood", "cifar-100")
    assert "--shift synthetic" in refusal("evaluate", run, "--shift", "official")
    assert "Did you mean 'noise'" in refusal("evaluate", run, "--corruptions", "noize")
    assert "Unknown head" in refusal("evaluate", run, "--heads", "absent")


@pytest.mark.slow
def test_the_demo_shows_all_of_it(tmp_path):
    printed = run_tst("demo", "--out", tmp_path, "--epochs", 1, "--limit", 30).stdout
    assert all(word in printed for word in ("tst-z64", "vtst-z64, m=10", "synthetic shift", "demo-held-out"))
    assert "Bag" not in Run.open(tmp_path).classes
    assert (tmp_path / "figures/reliability.png").is_file()

    commands = [shlex.split(line)[2:] for line in printed.splitlines() if line.startswith("$ tst ")]
    assert [words[0] for words in commands] == ["calibrate", "predict", "check", "check"]
    assert run_tst(*commands[1]).stdout in printed
    clean, noisy = (json.loads((tmp_path / f"check-{name}/check.json").read_text()) for name in ("clean", "corrupted"))
    assert (clean["drift"], noisy["drift"]) == (False, True)
    assert "has no class" not in (tmp_path / "check-clean/report.html").read_text()
