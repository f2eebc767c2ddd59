"""Real processes, started by the real launcher, on loopback."""

import json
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


def test_a_study_with_batch_norm_runs_on_two_processes(tmp_path):
    shrunk = "--dataset", "demo", "--model", "wrn-10-1", "--limit", 41, "--epochs", 1, "--seeds", "0-1"
    changes = "--set", "base.batch_size=8", "head.latent_dim=4", "evaluation.resamples=100"
    finish(start(*LAUNCH_TWO, "-m", "tst_utils", "study", "cnn", *shrunk, *changes, "--out", tmp_path))
    [run], [evaluation] = tmp_path.glob("bases/*"), tmp_path.glob("evaluations/*")
    # Equal only if both processes validated with the BatchNorm statistics that were stored.
    stored = json.loads(evaluation.read_text())["rows"][0]["figures"]["val"]["nll"][0]
    assert stored == pytest.approx(Run.open(run).result.validation["nll"], rel=1e-5)
    assert (tmp_path / "report.html").is_file()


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
