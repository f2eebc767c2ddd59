"""`make bench`: the product beside the published procedure, on real CIFAR-10, and serving beside a plain loop."""

import argparse
import json
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import kernels, serving
from benchmarks.baseline import LATENT_DIM
from benchmarks.processes import Measured, run_python, run_tst
from tst_utils.console import say, size_on_disk
from tst_utils.report.tables import Cell, Table
from tst_utils.storage.files import remove
from tst_utils.training.runtime import Runtime, tune_process
from tst_utils.training.tracking import read_curves

SEEDS, HEAD_EPOCHS, CNN_EPOCHS = 10, 40, 10
HEAD = ("--latent-dim", LATENT_DIM, "--views", 8, "--epochs", HEAD_EPOCHS)
EVALUATION = ("--shift", "none", "--ood", "none")
# Just enough training for features that a head can learn from.
SMALL_WRN = ("--model", "wrn-16-2", "--limit", 2000, "--epochs", 5, "--batch-size", 64, "--lr", 1e-3)
QUALITY_DECIMALS = {"accuracy": 1, "nll": 3, "ece": 1}

Row = list[Cell]


def baseline(run: Path, stage: int, epochs: int) -> tuple[dict[str, Any], Measured]:
    measured = run_python("-m", "benchmarks.baseline", run, "--stage", stage, "--epochs", epochs)
    return json.loads(measured.output), measured


def quality(events: list[Path], epoch: int, theirs: dict[str, float]) -> str:
    """The validation figures of the first seed, which the baseline repeats, and their range over all seeds."""
    curves, parts = [read_curves(folder) for folder in events], []
    for name, decimals in QUALITY_DECIMALS.items():
        ours = [of_seed[f"val/{name}"][epoch] for of_seed in curves]
        spread = f" (seeds {min(ours):.{decimals}f} to {max(ours):.{decimals}f})" if len(ours) > 1 else ""
        parts.append(f"{name} {ours[0]:.{decimals}f}{spread} against {theirs[name]:.{decimals}f}")
    return f"after {epoch} epochs, {', '.join(parts)}"


def memory(ours: int, theirs: Measured) -> str:
    return f"{size_on_disk(ours)} against {size_on_disk(theirs.peak_bytes)}"


def stage_one(run: Path, trained: Measured) -> Row:
    theirs, measured = baseline(run, 1, CNN_EPOCHS)
    events = run / "tensorboard/base"
    ours = statistics.median(read_curves(events)["train/images_per_second"].values())
    return [
        "CNN stage 1",
        f"{ours / theirs['images_per_second']:.1f}x",
        f"{ours:,.0f} against {theirs['images_per_second']:,.0f} images a second; "
        f"{memory(trained.peak_bytes, measured)}; {quality([events], CNN_EPOCHS, theirs['validation'])}",
    ]


def stage_two(title: str, run: Path, repeats: int, baseline_epochs: int) -> Row:
    totals, peak = [], 0
    for _ in range(repeats):
        for folder in (run / "heads", run / "tensorboard/heads", run.parent / "empty"):
            remove(folder)
        cache = "--cache-dir", run.parent / "empty"
        steps = [run_tst("train-head", "--base", run, *HEAD, *cache), run_tst("evaluate", run, *EVALUATION, *cache)]
        totals.append(sum(step.seconds for step in steps))
        peak = max(peak, *(step.peak_bytes for step in steps))
    theirs, measured = baseline(run, 2, baseline_epochs)
    ours = statistics.median(totals)
    scaled = SEEDS * (HEAD_EPOCHS * theirs["epoch_seconds"] + theirs["evaluation_seconds"])
    return [
        title,
        f"{scaled / ours:.0f}x",
        f"{ours:.1f} s against {scaled:,.0f} s (scaled from one seed); {memory(peak, measured)}; "
        f"{quality(sorted(run.glob('tensorboard/heads/*/*')), baseline_epochs, theirs['validation'])}",
    ]


def stacked_heads() -> Row:
    rate, peaks = kernels.stacked_head_rate(), kernels.product_rates()
    against = ", ".join(f"{rate / peak:.0%} of {name}'s {peak / 1e9:.0f}" for name, peak in peaks.items())
    share = rate / max(peaks.values())
    return ["Stacked heads, share of the matrix-product rate", f"{share:.0%}", f"{rate / 1e9:.0f} GFLOP/s: {against}"]


def further_head(run: Path) -> Row:
    features = run.parent / "empty/features"
    before = {path: path.stat().st_ino for path in features.glob("*.npy")}
    run_tst(
        "train-head", "--base", run, "--method", "vtst", "--seeds", 11, "--epochs", 8, "--cache-dir", features.parent
    )
    written = [path for path in features.glob("*.npy") if before.get(path) != path.stat().st_ino]
    return ["Backbone passes for one more seed or head", str(len(written)), "feature sets computed for a new head"]


def answer(title: str, flag: str, status: int) -> Row:
    seconds = statistics.median(run_tst("train-base", flag, status=status).seconds for _ in range(7))
    return [title, f"{seconds:.2f} s", ""]


def measure(
    scratch: Path, data_dir: Path | None, repeats: int, baseline_epochs: int, photos: Path | None
) -> Iterator[Row]:
    cnn, wrn = scratch / "cnn", scratch / "wrn"
    places = ["--cache-dir", scratch / "cache", *(["--data-dir", data_dir] if data_dir else [])]
    yield stage_one(cnn, run_tst("train-base", "--model", "cnn", "--epochs", CNN_EPOCHS, *places, "--out", cnn))
    yield stage_two("CNN stage 2", cnn, repeats, baseline_epochs)
    run_tst("train-base", *SMALL_WRN, "--bn-momentum", 0.1, *places, "--out", wrn)
    yield stage_two("WRN-16-2 stage 2, 2,000 images", wrn, repeats, baseline_epochs)
    yield stacked_heads()
    for name, run in (("WRN-16-2", wrn), ("CNN", cnn)):
        yield [f"Extraction against a bare loop, {name}", f"{kernels.extraction_share(run):.0%}", ""]
    yield further_head(wrn)
    yield answer("--help", "--help", 0)
    yield answer("A mistake in a flag", "--epoch", 2)
    yield from serving.measure(scratch, photos)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="default: TST_DATA_DIR, then the Hub")
    parser.add_argument("--repeats", type=int, default=3, help="runs of the product behind each median")
    parser.add_argument("--baseline-epochs", type=int, default=3, help=f"of the baseline's head, up to {HEAD_EPOCHS}")
    serving.add_photos_flag(parser)
    arguments = parser.parse_args()
    if arguments.repeats < 1 or not 1 <= arguments.baseline_epochs <= HEAD_EPOCHS:
        parser.error(f"--repeats must be at least 1, and --baseline-epochs from 1 to {HEAD_EPOCHS}.")
    tune_process()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for row in measure(Path(scratch), **vars(arguments)):
            say(" | ".join(map(str, row)))
            rows.append(row)
    print(Table("speed", "Speed", ["What", "Measured", "Detail"], rows, [json.dumps(Runtime().describe())]).markdown())


if __name__ == "__main__":
    main()
