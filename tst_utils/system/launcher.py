"""What the user told `accelerate launch`.

The launcher exports "no mixed precision" and one thread whether or not anyone asked for them, so the environment
cannot tell a choice from a default. Its own command line and config file can.
"""

import argparse
import functools
import os
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml


@dataclass(frozen=True)
class LauncherChoices:
    precision: str | None
    threads: bool
    cpu: bool
    gpu: bool
    """Its config or flags name GPUs. With neither, the launcher takes what it finds."""
    processes: int | None
    """None also where the launcher counts the GPUs itself."""
    launched: bool


def _launcher() -> psutil.Process | None:
    try:
        parent = psutil.Process().parent()
        if parent and "ACCELERATE_MIXED_PRECISION" in os.environ and "accelerate" in " ".join(parent.cmdline()[:3]):
            return parent
    except psutil.Error:
        pass
    return None


def _options(words: list[str]) -> dict[str, object]:
    from accelerate.commands.config.config_args import default_config_file

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("config_file", "mixed_precision", "num_cpu_threads_per_process", "num_processes", "gpu_ids"):
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}")
    parser.add_argument("--multi_gpu", "--multi-gpu", dest="distributed_type", action="store_const", const="MULTI_GPU")
    flags = {name: value for name, value in vars(parser.parse_known_args(words)[0]).items() if value is not None}
    file = Path(flags.get("config_file", default_config_file))
    return (yaml.safe_load(file.read_text()) if file.is_file() else {}) | flags


@functools.cache
def launcher_choices() -> LauncherChoices:
    launcher = _launcher()
    options = _options(launcher.cmdline()) if launcher else {}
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
