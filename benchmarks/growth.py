"""`make growth`: time and memory at the usual size and at ten times it, on random data.

Each case runs in a process of its own. The clock leaves out making the data, and the memory figure does not.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

import tst_utils
from benchmarks.kernels import median_seconds
from benchmarks.processes import run_python
from tst_utils.calibrators.base import LastLayer
from tst_utils.config.stages import BaseConfig, EvalConfig, HeadConfig
from tst_utils.console import say, size_on_disk
from tst_utils.data import datasets
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.images import ArraySource, Source
from tst_utils.evaluation.scoring import EvaluationSets, Predictor, score_models
from tst_utils.plugins import NO_TRUST
from tst_utils.report.tables import Cell, Table
from tst_utils.scripts.evaluate import main as evaluate
from tst_utils.scripts.train_base import train_base
from tst_utils.scripts.train_head import train_head
from tst_utils.storage.arrays import cached_array
from tst_utils.training.runtime import Runtime, tune_process

RNG = np.random.default_rng(0)


def all_stages(scratch: Path, images: int = 5000, classes: int = 10, seeds: int = 10, latent_dim: int = 32) -> float:
    """The CNN for one epoch, a TST head for two, and evaluation with its report, on a memory-mapped data set."""

    def source(split: str) -> Source:
        count = images if split == "train" else images // 5
        blocks = (RNG.integers(0, 256, (500, 32, 32, 3), np.uint8) for _ in range(count // 500))
        pixels = cached_array(scratch / f"{split}.npy", count, lambda: blocks)
        return ArraySource(split, pixels, np.arange(count) % classes, tuple(map(str, range(classes))))

    sources = {split: source(split) for split in ("train", "test")}
    datasets.DATASETS["svhn"] = datasets.DatasetSpec(original_files=lambda _, split: sources[split])
    runtime = Runtime()
    run, started = scratch / "run", time.perf_counter()
    train_base(
        BaseConfig(dataset="svhn", model="cnn", epochs=1, out=run, data_dir=scratch, cache_dir=scratch / "cache"),
        runtime,
    )
    train_head(HeadConfig(base=run, latent_dim=latent_dim, epochs=2, seeds=(f"0-{seeds - 1}",)), runtime, NO_TRUST)
    evaluate(EvalConfig(run=run), runtime)
    return time.perf_counter() - started


def shifted(scratch: Path, predictions: int) -> float:
    """Scoring one model on stored features, in sets of 10,000 images."""

    def stored(name: int) -> FeatureSet:
        values = cached_array(scratch / f"{name}.npy", 10_000, lambda: [RNG.random((10_000, 84), np.float32)])
        return FeatureSet(values, RNG.integers(0, 10, 10_000))

    sets = {f"shift/{number // 5}/{number % 5 + 1}": stored(number) for number in range(predictions // 10_000)}
    models = [(Predictor.of("base", LastLayer.of(nn.Linear(84, 10))), EvaluationSets(stored(0), sets))]
    # The usual size takes so little time that one run of it would be mostly noise.
    return median_seconds(lambda: score_models(models, 10, 100), repeats=3)[0]


def checked(scratch: Path, images: int) -> float:
    """A flat folder of small files, which are links to a hundred, through a one-layer network."""
    for number, pixels in enumerate(RNG.integers(0, 256, (100, 32, 32, 3), np.uint8)):
        (scratch / f"labelled/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(scratch / f"labelled/{number % 2}/{number}.png")
    (scratch / "new").mkdir()
    for number in range(images):
        (scratch / f"new/{number}.png").hardlink_to(scratch / f"labelled/{number % 2}/{number % 100}.png")
    model = tst_utils.calibrate(
        nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(48, 2)),
        scratch / "labelled",
        scratch / "model",
        classes=["0", "1"],
        preprocessing=tst_utils.Preprocessing.of(32, [0.5] * 3, [0.5] * 3),
        latent_dims=[],
        cache_dir=scratch / "cache",
    )
    started = time.perf_counter()
    tst_utils.check(model, scratch / "new")
    return time.perf_counter() - started


CASES: dict[str, tuple[int, Callable[[Path, int], float]]] = {
    "images": (50_000, lambda scratch, size: all_stages(scratch, images=size)),
    "classes": (100, lambda scratch, size: all_stages(scratch, images=50_000, classes=size)),
    "seeds": (10, lambda scratch, size: all_stages(scratch, images=10_000, seeds=size, latent_dim=128)),
    "shifted predictions": (1_000_000, shifted),
    "checked images": (100_000, checked),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, help="run this case alone, and print its seconds")
    parser.add_argument("--times", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.case:
        tune_process()
        size, case = CASES[arguments.case]
        with tempfile.TemporaryDirectory() as scratch:
            print(case(Path(scratch), size * arguments.times))
        return
    rows: list[list[Cell]] = []
    for name, (size, _) in CASES.items():
        runs = [run_python("-m", "benchmarks.growth", "--case", name, "--times", times) for times in (1, 10)]
        usual, tenfold = (float(run.output) for run in runs)
        memory = " to ".join(size_on_disk(run.peak_bytes) for run in runs)
        rows.append(
            [
                f"{size:,} to {10 * size:,} {name}",
                f"{usual:.1f} s to {tenfold:.1f} s",
                f"{tenfold / usual:.1f}x",
                memory,
            ]
        )
        say(" | ".join(map(str, rows[-1])))
    print(Table("growth", "Growth", ["Size", "Time", "Ratio", "Peak memory"], rows).markdown())


if __name__ == "__main__":
    main()
