"""Real processes, started by the real launcher, on loopback."""

import socket

import pytest
import yaml
from helpers import (
    LAUNCH,
    LAUNCH_TWO,
    QUICK_HEAD,
    ROOT,
    TINY,
    finish,
    results,
    run_tst,
    same_tensors,
    start,
    study_results,
    tensorboard_steps,
)

from tst_utils.training.run import Run

# 545 = 17 x 32 + 1: the last batch has fewer images than there are processes, and no set divides evenly.
BASE = (*TINY, "--limit", 545, "--epochs", 2, "--augment", "on", "--optimizer", "sgd", "--lr", 0.01, "--grad-accum", 3)
HEAD = (*QUICK_HEAD, "--method", "vtst", "--seeds", "0-2")
EVALUATION = ("--corruptions", "noise", "--resamples", 100)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    run = tmp_path_factory.mktemp("alone")
    run_tst("train-base", *BASE, "--out", run)
    run_tst("train-head", "--base", run, *HEAD)
    run_tst("evaluate", run, *EVALUATION)
    return run


def test_two_processes_give_one_processes_results(alone, tmp_path):
    run = tmp_path / "run"
    trained = finish(start(*LAUNCH_TWO, "train_base.py", *BASE, "--out", run, "--cache-dir", tmp_path / "cache"))
    finish(start(*LAUNCH_TWO, "train_head.py", "--base", run, *HEAD))
    evaluated = finish(start(*LAUNCH_TWO, "evaluate.py", run, *EVALUATION))
    assert Run.open(run).environments[0]["hardware"]["processes"] == 2
    assert (trained.stdout.count("kept epoch"), evaluated.stdout.count("Test set")) == (1, 1)
    assert Run.open(run).result.validation == pytest.approx(Run.open(alone).result.validation, abs=1e-4)
    for name in ("model", *(f"heads/vtst-z8/seed-{seed}" for seed in range(3))):
        same_tensors(run / f"{name}.safetensors", alone / f"{name}.safetensors", 1e-4)
    assert len(list(run.glob("heads/vtst-z8/checkpoints/*"))) == 2
    assert (
        tensorboard_steps(run / "tensorboard/base")
        == tensorboard_steps(run / "tensorboard/heads/vtst-z8/seed-2")
        == [1, 2]
    )
    # One image of the 500 that crosses an OOD threshold by rounding moves a rate by 0.002.
    assert results(run) == pytest.approx(results(alone), abs=2.1e-3)


@pytest.mark.slow
def test_two_launchers_join_as_two_machines(alone, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = yaml.safe_load((ROOT / "accelerate_configs/multi_node.yaml").read_text()) | {"use_cpu": True}
    (tmp_path / "machines.yaml").write_text(yaml.safe_dump(config))
    launch = *LAUNCH, "--config_file", tmp_path / "machines.yaml", "--num_processes", 2
    address = "--main_process_ip", "127.0.0.1", "--main_process_port", port
    machines = [
        start(*launch, *address, "--machine_rank", rank, "train_base.py", *BASE, "--out", tmp_path / "run")
        for rank in (0, 1)
    ]
    assert ["kept epoch" in finish(machine).stdout for machine in machines] == [True, False]
    assert Run.open(tmp_path / "run").environments[0]["hardware"]["processes"] == 2
    same_tensors(tmp_path / "run/model.safetensors", alone / "model.safetensors", 1e-5)


STUDY = """
bases:
  mixed: {model: cnn, mixup: 0.4, augment: augmix, seeds: 1-2}
  sets: {model: cnn, loss: oko, augment: trivial}
  own: {model: cnn, loss: loss.py:small_features}
  normed: {model: wrn-10-1}
heads: [{method: vtst, latent_dim: 4, bases: [mixed]}]
evaluation: {shift: none, ood: none, calibrators: [laplace], resamples: 100}
"""
LOSS = "def small_features(logits, labels, features):\n    return features.square().mean() + logits.logsumexp(1).mean()"


@pytest.mark.slow
def test_a_study_of_the_baselines_gives_one_processes_results(tmp_path, monkeypatch):
    (tmp_path / "study.yaml").write_text(STUDY)
    (tmp_path / "loss.py").write_text(LOSS)
    # Of 41 images, the last batch has one image or one set, and so leaves a process without any.
    words = tmp_path / "study.yaml", "--dataset", "demo", "--limit", 41, "--epochs", 1, "--seeds", 0, "--set"
    words += "base.batch_size=10", "base.optimizer=sgd", "base.lr=0.01"
    finish(start(*LAUNCH_TWO, "-m", "tst_utils", "study", *words, "--out", tmp_path / "two"))
    monkeypatch.setattr("tst_utils.report.pages.evaluation_figures", lambda *_: [])
    run_tst("study", *words, "--out", tmp_path / "one")
    for run in tmp_path.glob("two/bases/*cnn*"):
        same_tensors(run / "model.safetensors", tmp_path / "one/bases" / run.name / "model.safetensors", 1e-6)
    one, two = (study_results(tmp_path / name / "reports/study") for name in ("one", "two"))
    nlls = [key for key in one if key[0] != "normed" and key[-1] == "nll"]
    assert {key[1] for key in nlls} >= {"laplace", "deep-ensemble", "vtst-z4-epochs1+deep-ensemble"}
    assert [two[key] for key in nlls] == pytest.approx([one[key] for key in nlls], rel=1e-4)
    # Equal only if both processes validated with the BatchNorm statistics that were stored.
    [run] = tmp_path.glob("two/bases/*wrn*")
    assert two["normed", "base", "1", "", "val", "nll"] == pytest.approx(Run.open(run).result.validation["nll"], 1e-5)


@pytest.mark.slow
def test_a_launcher_that_starts_fewer_processes_than_asked_is_caught(tmp_path):
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_CPU",
        "use_cpu": True,
        "num_processes": 2,
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    process = start(
        *LAUNCH, "--config_file", tmp_path / "config.yaml", "train_base.py", *BASE, "--out", tmp_path / "run"
    )
    assert "asked for 2 processes, but 1 joined" in finish(process, 1).stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "None False"),
        ("--mixed_precision no --num_cpu_threads_per_process 1", "fp32 True"),
        ("--config_file accelerate_configs/single_t4.yaml", "fp16 False"),
    ],
)
@pytest.mark.slow
def test_the_launchers_defaults_are_told_from_the_users_choices(tmp_path, monkeypatch, flags, expected):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    script = tmp_path / "show.py"
    script.write_text("from tst_utils.machine import launcher_choices as c\nprint(c().precision, c().threads)")
    assert finish(start(*LAUNCH, *flags.split(), script)).stdout.strip() == expected


def test_every_shipped_config_loads():
    from accelerate.commands.config.config_args import load_config_from_file

    counts = {
        path.stem: load_config_from_file(str(path)).num_processes for path in ROOT.glob("accelerate_configs/*.yaml")
    }
    assert counts == {"cpu": 1, "cpu_2proc": 2, "single_t4": 1, "multi_gpu": "auto", "multi_node": 8}
