"""Run with `make test-gpu`. Every other test hides the GPU."""

import json

import pytest
import torch
from helpers import (
    LAUNCH,
    QUICK_EVALUATION,
    QUICK_HEAD,
    TINY,
    finish,
    mean_result,
    run_tst,
    same_tensors,
    start,
    write_class_folders,
)

from tst_utils.run import Run
from tst_utils.runtime import Runtime
from tst_utils.stage1.trainer import Trainer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

BASE = (*TINY, "--model", "wrn-10-1", "--limit", 500, "--lr", 0.01, "--bn-momentum", 0.1, "--augment", "on")


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_all_stages_run_and_resume_in_each_precision(tmp_path, precision):
    for epochs in (3, 6):
        run_tst("train-base", *BASE, "--precision", precision, "--epochs", epochs, "--out", tmp_path)
    run_tst("train-head", "--base", tmp_path, *QUICK_HEAD, "--method", "vtst", "--reestimate-bn")
    run_tst(
        "evaluate",
        tmp_path,
        *QUICK_EVALUATION,
        "--ood",
        "demo-held-out",
        "--calibrators",
        "vector-scaling",
        "ensemble",
        "shift-temperature",
    )
    run = Run.open(tmp_path)
    assert run.environments[0]["hardware"]["device"] == torch.cuda.get_device_name()
    assert mean_result(tmp_path, "base", "val", "nll") == pytest.approx(run.result.validation["nll"], rel=0.02)
    assert run.result.validation["accuracy"] > 30


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("fits", [True, False])
def test_a_step_never_waits_for_the_device(tmp_path, monkeypatch, precision, fits):
    step, steps = Trainer.step, []

    def strict(*arguments):
        torch.cuda.set_sync_debug_mode("error" if len(steps) > 2 else "default")  # The first steps allocate state.
        try:
            steps.append(step(*arguments))
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "step", strict)
    monkeypatch.setattr(Runtime, "has_room_for", lambda *_: fits)
    run_tst("train-base", *BASE, "--limit", 320, "--precision", precision, "--epochs", 1, "--out", tmp_path)
    assert len(steps) == 10


def test_the_default_wrn_fits_a_t4(tmp_path):
    torch.cuda.reset_peak_memory_stats()
    run_tst("train-base", "--dataset", "demo", "--limit", 1024, "--epochs", 1, "--precision", "fp16", "--out", tmp_path)
    assert torch.cuda.max_memory_allocated() < 14e9


def test_a_model_is_calibrated_and_served(stored_run, tmp_path):
    images = write_class_folders(tmp_path / "images", 40)
    run_tst("calibrate", "--model", stored_run, "--data", images, "--latent-dims", 4, "--out", tmp_path / "model")
    answers = [
        json.loads(line)
        for line in run_tst("predict", tmp_path / "model", images / "Trouser", "--json").stdout.splitlines()
    ]
    assert sum(answer["label"] == "Trouser" for answer in answers) > 25


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_give_one_gpus_weights(tmp_path):
    flags = *TINY, "--limit", 97, "--epochs", 2, "--precision", "fp32", "--optimizer", "sgd", "--lr", 0.01
    run_tst("train-base", *flags, "--out", tmp_path / "one")
    launch = *LAUNCH, "--config_file", "accelerate_configs/multi_gpu.yaml", "--num_processes", 2
    finish(start(*launch, "train_base.py", *flags, "--out", tmp_path / "two"))
    same_tensors(tmp_path / "one/model.safetensors", tmp_path / "two/model.safetensors", 1e-4)
