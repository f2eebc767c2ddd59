"""Facts about this machine's processor and GPU."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tst_utils.system.launcher import launcher_choices
from tst_utils.system.libraries import is_installed

GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd")  # NVIDIA's and AMD's.


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def own_cores() -> int:
    """As many as the user set, or else this process's share of them under a launcher."""
    if launcher_choices().threads and (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(1, int(asked))
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def may_have_gpu() -> bool:
    """By its driver, which is much quicker to ask than torch. If torch is loaded already, that is no saving."""
    if sys.modules.get("torch"):
        return True
    has_driver = any(Path(file).exists() for file in GPU_DEVICE_FILES) or shutil.which("nvidia-smi") is not None
    return has_driver and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and is_installed("torch")


def nvidia_driver() -> int | None:
    """The major version of the driver, if it has a GPU."""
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
    """False where the system does not tell."""
    features = _processor_fact("flags", "Features")
    return features is not None and "bf16" not in features
