"""`make bench-busy`: training while another job keeps one core busy, with OpenMP's two ways for threads to wait."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from benchmarks.processes import run_tst
from tst_utils.console import say
from tst_utils.report.tables import Cell, Table
from tst_utils.storage.files import remove
from tst_utils.training.tracking import read_curves

POLICIES = {"spinning": {}, "sleeping": {"OMP_WAIT_POLICY": "PASSIVE"}}  # The first is the default.


@contextmanager
def busy_cores(count: int) -> Iterator[None]:
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def timed(words: list[object], events: Path, written: list[Path]) -> tuple[float, float]:
    """Seconds for the whole command, and for a thousand images of its training."""
    for path in written:
        remove(path)
    seconds = run_tst(*words).seconds
    return seconds, 1000 / statistics.median(read_curves(events)["train/images_per_second"].values())


def rows_for(title: str, words: list[object], events: Path, written: list[Path], repeats: int) -> list[list[Cell]]:
    times: dict[tuple[str, int], list[tuple[float, float]]] = {}
    for _ in range(repeats):  # In turns, since a machine's speed drifts.
        for busy in (0, 1):
            for policy, variables in POLICIES.items():
                with busy_cores(busy), mock.patch.dict(os.environ, variables):
                    times.setdefault((policy, busy), []).append(timed(words, events, written))
                say(f"{title}, {policy}, {busy} busy: {times[policy, busy][-1]}")
    rows: list[list[Cell]] = []
    for policy in POLICIES:
        cells = []
        for busy in (0, 1):
            pairs = list(zip(times[policy, busy], times["spinning", 0], strict=True))
            whole, training = (statistics.median(ours[at] / plain[at] for ours, plain in pairs) for at in (0, 1))
            cells.append(f"{whole:.2f} ({training:.2f})")
        rows.append([title, policy, *cells])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="default: TST_DATA_DIR, then the Hub")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        base, run = Path(scratch, "base"), Path(scratch, "run")
        places = ["--cache-dir", Path(scratch, "cache")]
        places += ["--data-dir", arguments.data_dir] if arguments.data_dir else []
        cnn = ["train-base", "--model", "cnn", "--epochs", 3, *places]
        wrn = ["train-base", "--model", "wrn-10-1", "--dataset", "demo", "--batch-size", 64, "--epochs", 3]
        head = ["train-head", "--base", base, "--latent-dim", 32, "--epochs", 10, "--views", 0]
        run_tst(*cnn, "--out", base)  # These two fill the cache.
        run_tst(*head)
        head_files = [base / "heads", base / "tensorboard/heads"]
        rows = [
            *rows_for("CNN stage 1", [*cnn, "--out", run], run / "tensorboard/base", [run], arguments.repeats),
            *rows_for("WRN-10-1 stage 1", [*wrn, "--out", run], run / "tensorboard/base", [run], arguments.repeats),
            *rows_for("CNN stage 2", head, head_files[1] / "tst-z32/seed-0", head_files, arguments.repeats),
        ]
    title = "Time of the whole command (and of its training steps), against spinning on a quiet machine"
    print(Table("busy-core", title, ["Work", "Waiting threads", "Quiet", "One core busy"], rows).markdown())


if __name__ == "__main__":
    main()
