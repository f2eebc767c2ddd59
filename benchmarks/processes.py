"""Time a whole command, start-up included, and watch its memory."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int
    """Of memory that is not file-mapped, sampled ten times a second. Forked workers, which share it, are left out."""
    output: str
    cpu_seconds: float
    """Of all its threads and workers."""


def _peak_private_bytes(pid: int) -> int:
    peak = 0
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        while process.status() != psutil.STATUS_ZOMBIE:
            memory = process.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.1)
    return peak


def _cpu_seconds_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def run_python(*words: object, status: int = 0) -> Measured:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err, ThreadPoolExecutor(1) as watcher:
        started, cpu_before = time.perf_counter(), _cpu_seconds_of_children()
        process = subprocess.Popen([sys.executable, *map(str, words)], stdout=out, stderr=err)
        peak = watcher.submit(_peak_private_bytes, process.pid)
        returned = process.wait()
        seconds = time.perf_counter() - started
        out.seek(0)
        err.seek(0)
        if returned != status:
            raise SystemExit(f"{words} ended with status {returned}:\n{err.read()}")
        return Measured(seconds, peak.result(), out.read(), _cpu_seconds_of_children() - cpu_before)


def run_tst(*words: object, status: int = 0) -> Measured:
    return run_python("-m", "tst_utils", *words, status=status)
