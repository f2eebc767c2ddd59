"""`make bench-tables`: `tst score` as a whole process, on CSV files of 1,000 classes' probabilities."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from scipy.special import softmax

from benchmarks.processes import run_tst
from tst_utils.console import size_on_disk
from tst_utils.report.tables import Cell, Table

CLASSES = 1000
BLOCK_ROWS = 1000


def write_predictions(path: Path, rows: int) -> None:
    """With every digit of a float32, as pandas saves them."""
    random = np.random.default_rng(0)
    with path.open("w") as file:
        file.write(",".join([*(f"p{number}" for number in range(CLASSES)), "label"]) + "\n")
        for _ in range(rows // BLOCK_ROWS):
            logits = 4 * random.standard_normal((BLOCK_ROWS, CLASSES))
            labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
            np.savetxt(file, np.c_[softmax(logits, 1), labels], "%.8g", ",")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    lines: list[list[Cell]] = []
    with tempfile.TemporaryDirectory() as scratch:
        for rows in parser.parse_args().rows:
            write_predictions(path := Path(scratch) / "predictions.csv", rows)
            runs = [run_tst("score", path, "--json") for _ in range(3)]
            seconds, memory = np.median([run.seconds for run in runs]), max(run.peak_bytes for run in runs)
            lines.append([f"{rows:,}", size_on_disk(path.stat().st_size), f"{seconds:.1f} s", size_on_disk(memory)])
    print(Table("tables", "Scoring a CSV", ["Rows", "File", "Time", "Peak memory"], lines).markdown())


if __name__ == "__main__":
    main()
