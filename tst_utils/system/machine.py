"""Facts about this machine's processor."""

import os
import platform
from pathlib import Path

import psutil


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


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
