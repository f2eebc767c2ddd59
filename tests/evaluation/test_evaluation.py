import shutil

import numpy as np
import pytest
import torch
from helpers import QUICK_EVALUATION, QUICK_HEAD, contents, mean_result, refusal, results, run_tst, write_class_folders
from sklearn.metrics import log_loss, roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchmetrics.functional.classification import multiclass_calibration_error

from tst_utils.config.stage_settings import EvalConfig
from tst_utils.data.corruptions import CorruptedSet
from tst_utils.evaluation.results import Evaluation
from tst_utils.training.run import Run
from tst_utils.training.stage2 import stored_head
from tst_utils.training.workspace import Workspace


@pytest.fixture(scope="module")
def evaluated(stored_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    run = shutil.copytree(stored_run, folder / "run")
    for method in ("tst", "vtst"):
        run_tst("train-head", "--base", run, *QUICK_HEAD, "--method", method, "--epochs", 15, "--batch-size", 32)
    ood = "--ood", "demo-held-out", write_class_folders(folder / "shoes", 10, ["Sandal"])
    extras = "--calibrators", "temperature-truncated", "vector-scaling", "shift-temperature", "ensemble"
    output = run_tst("evaluate", run, "--corruptions", "noise", "blur", *ood, *extras, "--resamples", 100)
    return run, output.stdout


def test_results_equal_references_on_a_plain_pass_of_the_model(evaluated):
    run, _ = evaluated
    workspace = Workspace(Run.open(run), EvalConfig(run=run))
    sets = workspace.splits.sets

    @torch.no_grad()
    def probs(*parts):
        pixels = workspace.store()._input(np.concatenate([part.read(0, len(part)) for part in parts]), None)
        return workspace.run.backbone(pixels).double().softmax(1).cpu(), np.concatenate([part.labels for part in parts])

    def ece(*parts):
        values, labels = probs(*parts)
        return 100 * multiclass_calibration_error(values, torch.from_numpy(labels), 9, 10).item()

    shifted = [CorruptedSet.of(sets["test"], name, level) for name in ("noise", "blur") for level in range(1, 6)]
    held_out = workspace.access.load_ood("demo-held-out", workspace.geometry)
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
    nll = {
        model: mean_result(run, model, "val", "nll")
        for model in ("base", "temperature", "vector-scaling", "tst-z8", "tst-z8+ensemble")
    }
    assert nll["vector-scaling"] < nll["temperature"] < nll["base"]
    assert nll["tst-z8+ensemble"] < nll["tst-z8"]
    for model in ("temperature", "shift-temperature"):
        assert mean_result(run, model, "test", "accuracy") == mean_result(run, "base", "test", "accuracy")


def test_the_record_holds_the_same_results_and_paired_differences(evaluated):
    run, _ = evaluated
    evaluation = Evaluation.load(run / "evaluation.json")
    assert [result.value for result in evaluation.results()] == list(results(run).values())
    head, base = evaluation.row("vtst-z8", 10), evaluation.row("base")
    for metric in ("accuracy", "ece", "nll", "brier"):
        assert head.versus["base"][metric].value == pytest.approx(head.mean("test", metric) - base.mean("test", metric))
    assert set(head.versus) == {"base", "temperature"}


def test_tensorboard_gets_diagrams_metrics_and_hyperparameters(evaluated):
    run, _ = evaluated
    images = EventAccumulator(str(run / "tensorboard/evaluation")).Reload().Tags()["images"]
    assert {f"diagrams/{name}" for name in ("reliability", "training", "reliability-shift-synthetic")} <= set(images)
    row = EventAccumulator(str(run / "tensorboard/evaluation/tst-z8")).Reload()
    assert row.Scalars("results/test/ece")[0].value == pytest.approx(mean_result(run, "tst-z8", "test", "ece"))
    assert row.PluginTagToContent("hparams")


def test_a_moved_run_without_events_or_cache_gives_the_same_results(evaluated, tmp_path, monkeypatch):
    run, _ = evaluated
    moved = shutil.copytree(run, tmp_path / "moved [1]", ignore=shutil.ignore_patterns("tensorboard", "checkpoint*"))
    monkeypatch.setattr(stored_head, "GROUP_SEEDS", 1)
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


def test_the_demo_shows_all_of_it(tmp_path):
    printed = run_tst("demo", "--out", tmp_path, "--epochs", 1, "--limit", 30).stdout
    assert all(word in printed for word in ("tst-z64", "vtst-z64, m=10", "synthetic shift", "demo-held-out"))
    assert "Bag" not in Run.open(tmp_path).classes
    assert (tmp_path / "figures/reliability.png").is_file()
