"""`make gpu-check`: whether this machine's GPU runs every step, and what the default run would cost on it."""

import argparse
import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tst_utils.cli import run_command
from tst_utils.config.stages import BaseConfig, Locations
from tst_utils.console import duration, say, size_on_disk
from tst_utils.data.datasets import dataset_spec
from tst_utils.models.devices import why_no_gpu
from tst_utils.report.tables import Cell, Table
from tst_utils.training.run import Run
from tst_utils.training.run_images import load_splits

ROOT = Path(__file__).parent.parent
T4_BYTES = 15_000_000_000
PREDICTED_IMAGES = 20


@dataclass(frozen=True)
class Size:
    model: str
    batch: int
    epochs: int
    limit: int


# The demo's 3,996 images make 16 steps an epoch. They have CIFAR-10's size, and its share of validation images.
FULL = Size("wrn-28-10", batch=256, epochs=15, limit=4000)
SMALL = Size("wrn-10-1", batch=32, epochs=3, limit=64)


def tst(command: str, *words: object) -> str:
    """In this process, so that its peak memory can be read."""
    say(f"== tst {command}")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if run_command(command, [str(word) for word in words], f"tst {command}"):
            raise SystemExit(f"FAILED: tst {command}")
    return output.getvalue()


def python(*words: object, **variables: str) -> None:
    say(f"== python {' '.join(map(str, words))}")
    if subprocess.run(
        [sys.executable, *map(str, words)], cwd=ROOT, env=os.environ | variables, stdout=sys.stderr
    ).returncode:
        raise SystemExit(f"FAILED: {' '.join(map(str, words))}")


def base_flags(size: Size, epochs: int, run: Path) -> list[object]:
    """The default run's settings, on the package's own images."""
    model = ["--model", size.model, "--precision", "fp16", "--batch-size", size.batch, "--bn-momentum", 0.1]
    return [*model, "--dataset", "demo", "--limit", size.limit, "--augment", "on", "--epochs", epochs, "--out", run]


def head_flags(run: Path) -> list[object]:
    return ["--base", run, "--method", "vtst", "--epochs", 3, "--views", 1]


def evaluation_flags(run: Path) -> list[object]:
    return [run, "--shift", "none", "--resamples", 100]


def pace(folder: Path) -> tuple[float, float]:
    """Training images a second, and the default run's hours.

    The first epoch is left out, in which cuDNN tunes, and so is the checkpoint after it.
    """
    epochs = EventAccumulator(str(folder / "tensorboard/base")).Reload().Scalars("train/images_per_second")[1:]
    epoch_seconds = np.median(np.diff([epoch.wall_time for epoch in epochs]))
    default = BaseConfig()
    sizes = dataset_spec(default.dataset).sizes
    assert sizes is not None
    such_epochs = default.epoch_count * sizes[0] / Run.open(folder).split["train"]["images"]
    return statistics.median(epoch.value for epoch in epochs), such_epochs * epoch_seconds / 3600


def calibrate_and_predict(run: Path, scratch: Path) -> None:
    model, images = scratch / "model", scratch / "images"
    flags = "--limit", 300, "--latent-dims", 16, "--members", 2, "--error-rate", "none"
    tst("calibrate", "--model", run, "--data", "demo", *flags, "--out", model)
    test = load_splits(Run.open(run), Run.open(run).dataset_loader(Locations())).sets["test"]
    images.mkdir()
    for number, pixels in enumerate(test.read(0, PREDICTED_IMAGES)):
        Image.fromarray(pixels).save(images / f"{number}.png")
    totals = [
        sum(json.loads(line)["probabilities"].values()) for line in tst("predict", model, images, "--json").splitlines()
    ]
    if len(totals) != PREDICTED_IMAGES or not np.allclose(totals, 1, atol=1e-4):
        raise SystemExit(f"FAILED: the probabilities of tst predict sum to {totals}")


def on_one_gpu(size: Size, scratch: Path) -> list[list[Cell]]:
    run = scratch / "one"
    # A larger GPU gets no more than a T4 has, so what fits here fits there.
    torch.cuda.set_per_process_memory_fraction(min(1.0, T4_BYTES / torch.cuda.get_device_properties(0).total_memory))
    tst("train-base", *base_flags(size, size.epochs, run))
    tst("train-head", *head_flags(run))
    tst("evaluate", *evaluation_flags(run))
    calibrate_and_predict(run, scratch)
    peak, trained = torch.cuda.max_memory_reserved(), Run.open(run)
    torch.cuda.empty_cache()
    rate, hours = pace(run)
    return [
        [f"{size.model} in fp16", f"{rate:,.0f} images a second"],
        [f"Validation accuracy after {size.epochs} epochs", f"{trained.result.validation['accuracy']:.1f}%"],
        ["Peak memory of all steps", f"{size_on_disk(peak)} of a T4's {size_on_disk(T4_BYTES)}"],
        ["The default run's stage 1 at this pace", f"{hours:.1f} hours"],
    ]


def on_two_gpus(size: Size, scratch: Path) -> list[Cell]:
    if torch.cuda.device_count() < 2:
        return ["Two GPUs", "not run: there is one"]
    run = scratch / "two"
    launch = (
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        "accelerate_configs/multi_gpu.yaml",
        "--num_processes",
        2,
    )
    python(*launch, "train_base.py", *base_flags(size, min(size.epochs, 5), run))
    python(*launch, "train_head.py", *head_flags(run))
    python(*launch, "evaluate.py", *evaluation_flags(run))
    rate, hours = pace(run)
    return ["Two GPUs", f"{rate:,.0f} images a second; {hours:.1f} hours for the default run's stage 1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="run every step at test size, for no useful figures")
    size = SMALL if parser.parse_args().small else FULL
    if not torch.cuda.is_available():
        raise SystemExit(f"FAILED: there is no GPU that PyTorch can use, so nothing was checked. {why_no_gpu()}")
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(HF_HUB_OFFLINE="1", TST_CACHE_DIR=str(Path(scratch, "cache")))
        python("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/test_gpu.py", TST_TEST_GPU="1")
        rows = [*on_one_gpu(size, Path(scratch)), on_two_gpus(size, Path(scratch))]
    title = f"Every step passed on {torch.cuda.get_device_name()} with torch {torch.__version__}"
    notes = [f"The check took {duration(time.monotonic() - started)}."]
    if size is SMALL:
        notes.append("It ran at test size, so these figures say nothing of the default run.")
    print(Table("gpu-check", title, ["What", "Measured"], rows, notes).text())


if __name__ == "__main__":
    main()
