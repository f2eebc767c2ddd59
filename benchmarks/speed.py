"""`make bench`: the product beside the published procedure, on real CIFAR-10."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks import kernels
from benchmarks.processes import Measured, run_python, run_tst
from tst_utils.console import say, size_on_disk
from tst_utils.report.table import Cell, Table
from tst_utils.run import Run
from tst_utils.runtime import runtime, tune_process
from tst_utils.storage import remove
from tst_utils.tracking import read_curves

SEEDS, EPOCHS, BASELINE_EPOCHS = 10, 40, 3
HEAD = ("--latent-dim", 32, "--views", 8, "--epochs", EPOCHS)
EVALUATION = ("--shift", "none", "--ood", "none")


def baseline(run: Path, stage: int) -> tuple[dict, Measured]:
    measured = run_python("-m", "benchmarks.baseline", run, "--stage", stage, "--epochs", BASELINE_EPOCHS)
    return json.loads(measured.output), measured


def quality(events: list[Path], theirs: dict[str, float]) -> str:
    """On the validation set, after as many epochs as the baseline ran."""
    curves = [read_curves(folder) for folder in events]
    accuracy, nll = (
        statistics.mean(own[f"val/{name}"][BASELINE_EPOCHS] for own in curves) for name in ("accuracy", "nll")
    )
    return f"accuracy {accuracy:.1f} against {theirs['accuracy']:.1f}, NLL {nll:.3f} against {theirs['nll']:.3f}"


def memory(ours: int, theirs: Measured) -> str:
    return f"{size_on_disk(ours)} against {size_on_disk(theirs.peak_bytes)}"


def stage_one(run: Path, trained: Measured) -> list[Cell]:
    theirs, measured = baseline(run, 1)
    ours = statistics.median(read_curves(run / "tensorboard/base")["train/images_per_second"].values())
    return [
        "CNN stage 1",
        f"{ours / theirs['images_per_second']:.1f}x",
        f"{ours:,.0f} against {theirs['images_per_second']:,.0f} images a second; "
        f"{memory(trained.peak_bytes, measured)}; {quality([run / 'tensorboard/base'], theirs['validation'])}",
    ]


def stage_two(title: str, run: Path, repeats: int) -> list[Cell]:
    totals, peak = [], 0
    for _ in range(repeats):
        for folder in (run / "heads", run / "tensorboard/heads", run.parent / "empty"):
            remove(folder)
        cache = "--cache-dir", run.parent / "empty"
        steps = [run_tst("train-head", "--base", run, *HEAD, *cache), run_tst("evaluate", run, *EVALUATION, *cache)]
        totals.append(sum(step.seconds for step in steps))
        peak = max(peak, *(step.peak_bytes for step in steps))
    theirs, measured = baseline(run, 2)
    ours, scaled = statistics.median(totals), SEEDS * (EPOCHS * theirs["epoch_seconds"] + theirs["evaluation_seconds"])
    return [
        title,
        f"{scaled / ours:.0f}x",
        f"{ours:.1f} s against {scaled:,.0f} s (scaled from one seed); {memory(peak, measured)}; "
        f"{quality(list(run.glob('tensorboard/heads/*/*')), theirs['validation'])}",
    ]


def further_head(run: Path) -> list[Cell]:
    features = run.parent / "empty/features"
    before = {path: path.stat().st_ino for path in features.glob("*.npy")}
    run_tst(
        "train-head", "--base", run, "--method", "vtst", "--seeds", 11, "--epochs", 8, "--cache-dir", features.parent
    )
    written = [path for path in features.glob("*.npy") if before.get(path) != path.stat().st_ino]
    return ["Backbone passes for one more seed or head", str(len(written)), "feature sets computed for a new head"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="default: TST_DATA_DIR, then the Hub")
    parser.add_argument("--repeats", type=int, default=3, help="runs of the product behind each median")
    arguments = parser.parse_args()
    tune_process()
    rows: list[list[Cell]] = []

    def add(row: list[Cell]) -> None:
        say(" | ".join(map(str, row)))
        rows.append(row)

    with tempfile.TemporaryDirectory() as scratch:
        cnn, wrn = Path(scratch) / "cnn", Path(scratch) / "wrn"
        places = [
            "--cache-dir",
            Path(scratch) / "cache",
            *["--data-dir", arguments.data_dir] * bool(arguments.data_dir),
        ]
        add(stage_one(cnn, run_tst("train-base", "--model", "cnn", "--epochs", 5, *places, "--out", cnn)))
        add(stage_two("CNN stage 2", cnn, arguments.repeats))
        small = "--model", "wrn-16-2", "--limit", 2000, "--epochs", 2, "--lr", 1e-3, "--bn-momentum", 0.1
        run_tst("train-base", *small, *places, "--out", wrn)
        add(stage_two("WRN-16-2 stage 2, 2,000 images", wrn, arguments.repeats))
        rate, peaks = kernels.stacked_head_rate(), kernels.product_rates()
        against = ", ".join(f"{rate / peak:.0%} of {name}'s {peak / 1e9:.0f}" for name, peak in peaks.items())
        add(
            [
                "Stacked heads, share of the matrix-product rate",
                f"{rate / max(peaks.values()):.0%}",
                f"{rate / 1e9:.0f} GFLOP/s: {against}",
            ]
        )
        for run in (wrn, cnn):
            add(
                [
                    f"Extraction against a bare loop, {Run.open(run).config.model}",
                    f"{kernels.extraction_share(run):.0%}",
                    "",
                ]
            )
        add(further_head(wrn))
    for title, word, status in (("--help", "--help", 0), ("A mistake in a flag", "--epoch", 2)):
        add(
            [
                title,
                f"{statistics.median(run_tst('train-base', word, status=status).seconds for _ in range(7)):.2f} s",
                "",
            ]
        )
    print(Table("speed", "Speed", ["What", "Measured", "Detail"], rows, [json.dumps(runtime().describe())]).markdown())


if __name__ == "__main__":
    main()
