"""This machine's processor and GPU, and what `accelerate launch` was told about them."""

import argparse
import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from tst_utils.libraries import is_installed

GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd")  # NVIDIA's and AMD's.


@dataclass(frozen=True)
class LauncherChoices:
    """What the user told `accelerate launch`, as opposed to its defaults."""

    precision: str | None
    threads: bool
    """Whether the user set the number of threads."""
    cpu: bool
    gpu: bool
    """Whether its config or flags name GPUs. With neither this nor `cpu`, the launcher takes what it finds."""
    processes: int | None
    """None also where the launcher counts the GPUs itself."""
    launched: bool


@functools.cache
def launcher_choices() -> LauncherChoices:
    """The user's choices, from the launcher's own command line and config file.

    The variables that it exports do not say enough. They ask for no mixed precision and one thread whether or not
    anyone chose that, and for several processes they do not say whether GPUs or the CPU were meant.
    """
    launcher = _launcher()
    options = _launcher_options(launcher.cmdline()) if launcher else {}
    users_environment = launcher.environ() if launcher else os.environ
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if launcher and precision == "no" and options.get("mixed_precision") is None:
        precision = None
    processes = str(options.get("num_processes"))
    return LauncherChoices(
        precision="fp32" if precision == "no" else precision,
        threads="OMP_NUM_THREADS" in users_environment or bool(options.get("num_cpu_threads_per_process")),
        cpu=bool(options.get("use_cpu")) or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"),
        gpu=options.get("distributed_type") == "MULTI_GPU" or options.get("gpu_ids") is not None,
        processes=int(processes) if processes.isdecimal() else None,
        launched=launcher is not None,
    )


def _launcher() -> psutil.Process | None:
    try:
        parent = psutil.Process().parent()
        if parent and "ACCELERATE_MIXED_PRECISION" in os.environ and "accelerate" in " ".join(parent.cmdline()[:3]):
            return parent
    except psutil.Error:
        pass
    return None


def _launcher_options(words: list[str]) -> dict[str, object]:
    """The values in the launcher's config file, and over them its flags."""
    from accelerate.commands.config.config_args import default_config_file

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("config_file", "mixed_precision", "num_cpu_threads_per_process", "num_processes", "gpu_ids"):
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}")
    parser.add_argument("--multi_gpu", "--multi-gpu", dest="distributed_type", action="store_const", const="MULTI_GPU")
    flags = {name: value for name, value in vars(parser.parse_known_args(words)[0]).items() if value is not None}
    file = Path(flags.get("config_file", default_config_file))
    return (yaml.safe_load(file.read_text()) if file.is_file() else {}) | flags


def usable_cores() -> int:
    """The number of physical cores that this process may run on."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def own_cores() -> int:
    """The number of threads to use: what the user set, or else this process's share of the cores."""
    if launcher_choices().threads and (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(1, int(asked))
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def may_have_gpu() -> bool:
    """Whether torch might find a GPU. It looks for a driver, which is much quicker than loading torch."""
    if sys.modules.get("torch"):
        return True
    has_driver = any(Path(file).exists() for file in GPU_DEVICE_FILES) or shutil.which("nvidia-smi") is not None
    return has_driver and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and is_installed("torch")


def nvidia_driver() -> int | None:
    """The major version of NVIDIA's driver, or None if no GPU answers."""
    if not (program := shutil.which("nvidia-smi")):
        return None
    answer = subprocess.run([program, "--query-gpu=driver_version", "--format=csv,noheader"], capture_output=True)
    version = re.match(rb"\d+", answer.stdout)
    return int(version[0]) if version else None


def _processor_fact(*names: str) -> str | None:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(names)), None)


def processor_name() -> str:
    return f"CPU ({_processor_fact('model name') or platform.machine()})"


def processor_lacks_bf16() -> bool:
    """Whether the processor is known to have no bf16 instructions."""
    features = _processor_fact("flags", "Features")
    return features is not None and "bf16" not in features
