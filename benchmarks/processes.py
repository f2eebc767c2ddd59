"""Time a whole command, start-up included, and watch its memory."""

import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int
    """Of memory that is not file-mapped, over the process and its children, sampled ten times a second."""
    output: str


def _private_bytes(pid: int) -> int:
    try:
        process = psutil.Process(pid)
        memories = [own.memory_info() for own in (process, *process.children(recursive=True))]
    except psutil.Error:
        return 0
    return sum(memory.rss - getattr(memory, "shared", 0) for memory in memories)


def run_python(*words: object, status: int = 0) -> Measured:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen([sys.executable, *map(str, words)], stdout=out, stderr=err)
        while True:
            try:
                returned = process.wait(0.1)
                break
            except subprocess.TimeoutExpired:
                peak = max(peak, _private_bytes(process.pid))
        seconds = time.perf_counter() - started
        out.seek(0)
        err.seek(0)
        if returned != status:
            raise SystemExit(f"{words} ended with status {returned}:\n{err.read()}")
        return Measured(seconds, peak, out.read())


def run_tst(*words: object, status: int = 0) -> Measured:
    return run_python("-m", "tst_utils", *words, status=status)
