"""Fitting the hardware: the launcher's files, emulated precision, and a GPU that cannot be used."""

import importlib
import os
import re
import sys
from datetime import timedelta

import pytest
import torch
from helpers import LAUNCH, ROOT, TINY, call_tst, finish, refusal, run_tst, start

from tst_utils.training import runtime


@pytest.mark.parametrize(
    ("device", "native", "chosen", "advice"),
    [
        ("cuda", False, "bf16", "fp16"),
        ("cuda", True, "bf16", ""),
        ("cuda", False, "auto", ""),
        ("cpu", False, "bf16", "fp32"),
        ("cpu", True, "bf16", ""),
    ],
)
def test_a_precision_that_is_only_emulated_is_named(monkeypatch, capsys, device, native, chosen, advice):
    machine = runtime.Runtime()
    machine.device = torch.device(device)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    monkeypatch.setattr(runtime, "processor_lacks_bf16", lambda: not native)
    machine.precision(chosen)
    warning = capsys.readouterr().err
    assert ("only emulated" in warning, f"--precision {advice} is" in warning) == (bool(advice),) * 2


def test_the_multi_gpu_config_starts_a_process_for_each_gpu(monkeypatch):
    from accelerate.commands import launch
    from torch.distributed import run

    counts = []
    monkeypatch.setattr(
        run, "run", lambda arguments: counts.append(run.determine_local_world_size(arguments.nproc_per_node))
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(launch, "check_cuda_p2p_ib_support", lambda: True)
    for gpus in (2, 8):
        for library in (torch.cuda, torch.accelerator):
            monkeypatch.setattr(library, "device_count", lambda gpus=gpus: gpus)
        words = ["--config_file", str(ROOT / "accelerate_configs/multi_gpu.yaml"), "train_base.py"]
        launch.launch_command(launch.launch_command_parser().parse_args(words))
    assert counts == [2, 8]


def test_the_slurm_example_uses_the_cores_and_gpus_that_were_granted(tmp_path):
    programs = {
        "scontrol": "echo first; echo second",
        "srun": 'echo $1 $2; shift 2; exec "$@"',
        "accelerate": 'echo "$@"',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    granted = {"JOB_NODELIST": "nodes", "NNODES": "3", "GPUS_ON_NODE": "2", "CPUS_PER_TASK": "12", "NODEID": "1"}
    variables = {f"SLURM_{name}": value for name, value in granted.items()} | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}"
    }
    cores, launch = finish(
        start("bash", "accelerate_configs/slurm.sbatch", "train_base.py", env=variables)
    ).stdout.splitlines()
    assert cores == "--kill-on-bad-exit=1 --cpus-per-task=12"
    assert launch.endswith("--num_machines 3 --num_processes 6 --machine_rank 1 --main_process_ip first train_base.py")


@pytest.mark.parametrize("name", ["gpu_check", "gpu_speed"])
def test_without_a_gpu_its_check_and_its_benchmark_say_so_and_fail(monkeypatch, name):
    monkeypatch.setattr(sys, "argv", [name])
    with pytest.raises(SystemExit, match=r"no GPU.*hides every GPU"):
        importlib.import_module(f"benchmarks.{name}").main()


@pytest.mark.parametrize("config", ["multi_gpu", "single_t4"])
@pytest.mark.slow
def test_a_gpu_config_without_a_gpu_is_an_error_that_names_the_cause(tmp_path, config):
    launch = (
        *LAUNCH,
        "--config_file",
        f"accelerate_configs/{config}.yaml",
        "--num_processes",
        1 + (config == "multi_gpu"),
    )
    error = finish(start(*launch, "train_base.py", *TINY, "--precision", "fp32", "--out", tmp_path / "run"), 1).stderr
    assert "config is for GPUs, and none can be used. CUDA_VISIBLE_DEVICES is ''" in error
    assert not (tmp_path / "run").exists()


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """A machine whose nvidia-smi gives this version, and whose GPU torch cannot use."""

    def install(version, cuda):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {version}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", cuda)

    return install


@pytest.mark.parametrize(
    ("version", "cause"),
    [
        ("550.54.15", "needs driver 580, and the driver is 550. Install torch 2.14 or older"),
        ("470.57", "needs driver 580, and the driver is 470. Update the driver"),
        ("580.65", "does not start with driver 580"),
    ],
)
def test_a_gpu_that_torch_cannot_start_is_named_before_any_download(tmp_path, driver, version, cause):
    driver(version, "13.0")
    assert cause in refusal("train-base", "--out", tmp_path / "run")
    stored = ROOT / "tests/stored/v1"
    assert cause in run_tst("predict", stored / "model-onnx", stored / "image.png").stderr
    assert cause not in run_tst("predict", stored / "run", stored / "image.png", "--device", "cpu").stderr


def test_a_gpu_that_goes_unused_is_named(tmp_path, driver, monkeypatch):
    words = "train-base", *TINY, "--limit", 20, "--epochs", 1, "--out", tmp_path / "run"
    assert "runs on the CPU" not in call_tst(*words).stderr
    driver("580.65", None)
    assert "runs on the CPU. torch" in call_tst(*words).stderr
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert "runs on the CPU: only NVIDIA's" in call_tst(*words).stderr


def test_the_wait_for_another_process_ends_well_before_the_slurm_job(monkeypatch):
    waits, state = [], runtime.PartialState
    monkeypatch.setattr(runtime, "PartialState", lambda **given: waits.append(given["timeout"]) or state(**given))
    runtime.Runtime()
    monkeypatch.setenv("TST_WAIT_MINUTES", "5")
    runtime.Runtime()
    hours = int(re.search(r"--time=(\d+):", (ROOT / "accelerate_configs/slurm.sbatch").read_text())[1])
    assert waits[0] <= timedelta(hours=hours) / 4
    assert waits[1] == timedelta(minutes=5)
    monkeypatch.setenv("TST_WAIT_MINUTES", "soon")
    assert "TST_WAIT_MINUTES" in refusal("train-base")
