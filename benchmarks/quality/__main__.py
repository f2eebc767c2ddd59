"""`make quality ARGS="--data-dir DIR"`. docs/results.md says what DIR holds."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.quality.images import CASES, image_tables
from benchmarks.quality.logits import logit_tables
from tst_utils.training.runtime import tune_process

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data-dir", type=Path, required=True)
parser.add_argument("--only", nargs="+", choices=["logits", *CASES], default=["logits", *CASES])
parser.add_argument("--draws", type=int, default=10, help="of each size, from each file of logits")
options = parser.parse_args()
tune_process()
for part in options.only:
    with tempfile.TemporaryDirectory() as scratch:
        data_dir = options.data_dir.absolute()
        tables = (
            logit_tables(data_dir, options.draws) if part == "logits" else image_tables(part, data_dir, Path(scratch))
        )
        for table in tables:
            print(table.markdown(), flush=True)
