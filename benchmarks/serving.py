"""`make bench-serving`, and the end of `make bench`: whole `tst predict` processes beside a plain onnxruntime loop."""

import argparse
import itertools
import json
import os
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image

from benchmarks.processes import run_python, run_tst
from tst_utils.console import say, size_on_disk
from tst_utils.data.pixels import image_files
from tst_utils.report.tables import Cell, Table
from tst_utils.training.runtime import Runtime

PHOTOS, CLASSES = 400, 5
ROUNDS = {PHOTOS: 5, 1: 15}
STREAMED = (10_000, 100_000)
PLAIN_LOOP = Path(__file__).with_name("plain_loop.py")


def made_up_photos(folder: Path, count: int = PHOTOS) -> Path:
    """JPEG files of a usual size, with enough grain to take as long to decode as photos do."""
    random = np.random.default_rng(0)
    for number in range(count):
        blobs = Image.fromarray(random.integers(30, 226, (6, 8, 3), np.uint8)).resize((500, 375))
        path = folder / f"class-{number % CLASSES}/{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(blobs) - 15 + random.integers(0, 30, (375, 500, 3), np.uint8)).save(path)
    return folder


def calibrated_resnet18(scratch: Path, photos: Path) -> tuple[Path, Path]:
    """Calibrated, and as a bare classifier. Its weights are random, which takes the same time."""
    torch.manual_seed(0)
    classes = sorted(path.name for path in photos.iterdir() if path.is_dir())
    network = torchvision.models.resnet18(num_classes=len(classes)).eval()
    weights, names, bare, calibrated = (scratch / name for name in ("r18.pth", "classes.txt", "r18.onnx", "r18"))
    torch.save(network.state_dict(), weights)
    names.write_text("\n".join(classes))
    torch.onnx.export(network, (torch.zeros(1, 3, 224, 224),), bare, input_names=["pixels"], verbose=False)
    model = "--model", "torchvision:resnet18", "--weights", weights, "--classes", names
    flags = "--latent-dims", "--error-rate", "none", "--cache-dir", scratch / "cache"
    run_tst("calibrate", *model, "--data", photos, *flags, "--out", calibrated)
    return calibrated, bare


def _against_the_loop(calibrated: Path, bare: Path, paths: list[Path]) -> list[Cell]:
    rounds = [
        (
            run_tst("predict", calibrated, *paths, "--device", "cpu").seconds,
            run_python(PLAIN_LOOP, bare, *paths).seconds,
        )
        for _ in range(ROUNDS[len(paths)])
    ]
    ratios = [ours / theirs for ours, theirs in rounds]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return [
        f"`tst predict` against a plain loop, ResNet-18, {len(paths)} of the photos",
        f"{statistics.median(ratios):.2f}x",
        f"{ours:.2f} s against {theirs:.2f} s; {len(ratios)} rounds from {min(ratios):.2f}x to {max(ratios):.2f}x",
    ]


def _linked(paths: list[Path], count: int, folder: Path) -> Path:
    folder.mkdir()
    for number, path in enumerate(itertools.islice(itertools.cycle(paths), count)):
        os.link(path, folder / f"{number}{path.suffix}")
    return folder


def _memory(model: Path, paths: list[Path], scratch: Path) -> list[Cell]:
    table = scratch / "answers.csv"
    folders = (_linked(paths, count, scratch / f"many-{count}") for count in STREAMED)
    few, many = (run_tst("predict", model, folder, "--csv", table, "--device", "cpu") for folder in folders)
    return [
        f"Memory of `tst predict`, CNN, from {STREAMED[0]:,} to {STREAMED[1]:,} photos",
        f"{many.peak_bytes / few.peak_bytes:.2f}x",
        " to ".join(f"{size_on_disk(run.peak_bytes)} in {run.seconds:.0f} s" for run in (few, many)),
    ]


def _small_model(scratch: Path, photos: Path) -> Path:
    """100,000 photos would keep the ResNet-18 busy for half an hour. The stream around the network is the same."""
    run, cache = scratch / "small", ("--cache-dir", scratch / "cache")
    run_tst("train-base", "--model", "cnn", "--dataset", photos, "--epochs", 1, *cache, "--out", run)
    run_tst("export", run, *cache, "--error-rate", "none", "--out", scratch / "small-served")
    return scratch / "small-served"


def some_photos(scratch: Path, photos: Path | None) -> tuple[Path, list[Path]]:
    """A folder of the given photos or of made-up ones, and those of them to time."""
    photos = shutil.copytree(photos, scratch / "photos") if photos else made_up_photos(scratch / "photos")
    paths = image_files(photos)
    if len(paths) < PHOTOS:
        raise SystemExit(f"--photos needs at least {PHOTOS} images in class folders, and has {len(paths)}.")
    return photos, paths[:: len(paths) // PHOTOS][:PHOTOS]


def measure(scratch: Path, photos: Path | None) -> Iterator[list[Cell]]:
    photos, paths = some_photos(scratch, photos)
    calibrated, bare = calibrated_resnet18(scratch, photos)
    for count in ROUNDS:
        yield _against_the_loop(calibrated, bare, paths[:count])
    yield _memory(_small_model(scratch, photos), paths, scratch)


def add_photos_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--photos", type=Path, help="class folders of photos to serve; default: made-up ones")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_photos_flag(parser)
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for row in measure(Path(scratch), arguments.photos):
            say(" | ".join(map(str, row)))
            rows.append(row)
    notes = [json.dumps(Runtime().describe())]
    print(Table("serving", "Serving", ["What", "Measured", "Detail"], rows, notes).markdown())


if __name__ == "__main__":
    main()
