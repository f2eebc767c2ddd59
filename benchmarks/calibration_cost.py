"""`make bench-calibrate ARGS="--data-dir DIR"`: what `tst calibrate` costs, and what it adds to serving."""

import argparse
import shutil
import tempfile
import time
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn

import tst_utils
from benchmarks import cifar_resnet
from benchmarks.cifar_resnet import PREPROCESSING, trained_resnet, write_unseen_splits
from benchmarks.jobs import link_into
from benchmarks.processes import run_tst
from tst_utils.console import size_on_disk
from tst_utils.machine import own_cores
from tst_utils.parallel import open_session
from tst_utils.report.tables import Cell, Number, Table
from tst_utils.training.runtime import tune_process

FLOWERS_MODEL = "resnet18.a1_in1k"
MANY_CLASSES, MANY_IMAGES, MANY_FEATURES = 1000, 50_000, 2048


@torch.inference_mode()
def bare_pass_seconds(network: nn.Module, side: int, images: int) -> float:
    """CPU seconds of forward passes alone, scaled from a tenth of the images, in the fastest of a few batch sizes."""
    network, rates = network.eval().to(memory_format=torch.channels_last), []
    for pixels_a_batch in (128 * 32**2, 512 * 32**2, 1024 * 32**2):
        batch = torch.randn(pixels_a_batch // side**2, 3, side, side).contiguous(memory_format=torch.channels_last)
        network(batch)
        count, started = images // 10 // len(batch), time.process_time()
        for _ in range(count):
            network(batch)
        rates.append((time.process_time() - started) / (count * len(batch)))
    return images * min(rates)


def default_calibrations(data_dir: Path, scratch: Path, rounds: int) -> Table:
    (scratch / "classes.txt").write_text("\n".join(write_unseen_splits(data_dir, scratch / "halves")))
    resnet = "--model", f"py:{cifar_resnet.__file__}:resnet20", "--weights", data_dir / "resnet20-cifar10.safetensors"
    reading = "--image-size", 32, "--mean", *PREPROCESSING.mean, "--std", *PREPROCESSING.std
    cifar = *resnet, *reading, "--classes", scratch / "classes.txt", "--data", "cifar10", "--data-dir", data_dir
    flowers = "--model", f"timm:{FLOWERS_MODEL}", "--data", data_dir / "flowers.zip"
    cases = {
        "ResNet-20, CIFAR-10": (cifar, partial(bare_pass_seconds, trained_resnet(20, data_dir), 32, 60_000)),
        "ResNet-18, flowers": (flowers, partial(bare_pass_seconds, timm.create_model(FLOWERS_MODEL), 224, 1800)),
    }
    rows: list[list[Cell]] = []
    for name, (words, bare_pass) in cases.items():
        figures = []
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as folder:
                run = run_tst("calibrate", *words, "--out", f"{folder}/out", "--cache-dir", f"{folder}/cache")
            figures.append([bare := bare_pass(), 1.2 * bare + 15, run.cpu_seconds, run.seconds])
        rows.append([name, *(Number(value, 0) for value in np.median(figures, 0))])
    header = ["Case", "Bare pass", "Target", "tst calibrate", "On the clock"]
    return Table("default", f"CPU seconds from an empty cache, medians of {rounds}", header, rows)


def more_photos(data_dir: Path, scratch: Path, rounds: int) -> Table:
    """A calibration of 800 flowers, and then of 100 more, which join them or come as --train-data."""
    with zipfile.ZipFile(data_dir / "flowers.zip") as archive:
        archive.extractall(scratch / "flowers")
    files = np.random.default_rng(0).permutation(np.array(sorted(scratch.glob("flowers/**/*.jpg"))))
    for name, drawn in {"first": files[:800], "grown": files[:900], "more": files[800:900]}.items():
        link_into(scratch / name, drawn)
    cases = {
        "800 photos, from an empty cache": ("--data", scratch / "first"),
        "100 more in --data": ("--data", scratch / "grown"),
        "100 more as --train-data": ("--data", scratch / "first", "--train-data", scratch / "more"),
    }
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            for number, (name, words) in enumerate(cases.items()):
                if number:  # Each starts from the cache of the first.
                    shutil.copytree(f"{folder}/cache0", f"{folder}/cache{number}")
                places = "--out", f"{folder}/out{number}", "--cache-dir", f"{folder}/cache{number}"
                seconds[name].append(run_tst("calibrate", "--model", f"timm:{FLOWERS_MODEL}", *words, *places).seconds)
    rows: list[list[Cell]] = [[name, Number(float(np.median(own)), 1)] for name, own in seconds.items()]
    bare = bare_pass_seconds(timm.create_model(FLOWERS_MODEL), 224, 1000) / 10 / torch.get_num_threads()
    title = f"Seconds on the clock, medians of {rounds}. A bare pass over 100 takes {bare:.1f}"
    return Table("more", title, ["Case", "Seconds"], rows)


def wide_network() -> nn.Module:
    """With as many features and classes as an ImageNet model, and next to no cost."""
    torch.manual_seed(0)
    classifier = nn.Linear(MANY_FEATURES, MANY_CLASSES)
    classifier.weight.data *= 40
    return nn.Sequential(nn.Flatten(), nn.Linear(192, MANY_FEATURES), nn.ReLU(), classifier)


@torch.no_grad()
def many_classes(scratch: Path) -> Table:
    random, network = np.random.default_rng(0), wide_network()
    for start in range(0, MANY_IMAGES, 1000):
        pixels = random.integers(0, 256, (1000, 8, 8, 3), np.uint8)
        logits = network((torch.tensor(pixels).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25).numpy()
        for row, label in enumerate((logits / 2 + random.gumbel(size=logits.shape)).argmax(1)):
            (scratch / f"many/{label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[row]).save(scratch / f"many/{label}/{start + row}.png")
    (scratch / "numbers.txt").write_text("\n".join(map(str, range(MANY_CLASSES))))
    model = "--model", f"py:{__file__}:wide_network", "--image-size", 8, "--mean", 0.5, "--std", 0.25
    rows: list[list[Cell]] = []
    for name, classes in {"its own": ("--classes", scratch / "numbers.txt"), "new": ("--new-classifier",)}.items():
        places = "--data", scratch / "many", "--out", scratch / f"{name}.out", "--cache-dir", scratch / f"{name}.cache"
        run = run_tst("calibrate", *model, *classes, *places, "--error-rate", 0.9)
        rows.append([name, Number(run.seconds, 0), Number(run.cpu_seconds, 0), size_on_disk(run.peak_bytes)])
    title = f"{MANY_CLASSES:,} classes, and {MANY_IMAGES:,} images of {MANY_FEATURES:,} features"
    return Table("many", title, ["Classes", "Seconds", "CPU seconds", "Peak memory"], rows)


def _extra_shares(models: list[bytes], image: np.ndarray, images: int, cores: int) -> list[Cell]:
    """The time that each model takes beyond the first one's: medians over a minute of runs in a random order."""
    sessions, feed = [open_session(model, cores) for model in models], {"pixels": np.stack([image] * images)}
    random, ratios, end = np.random.default_rng(0), [], time.perf_counter() + 60
    while time.perf_counter() < end:
        seconds = np.zeros(len(sessions))
        for number in random.permutation(len(sessions)):
            started = time.perf_counter()
            sessions[number].run(None, feed)
            seconds[number] = time.perf_counter() - started
        ratios.append(seconds[1:] / seconds[0])
    return [Number(100 * (float(ratio) - 1), 1) for ratio in np.median(ratios, 0)]


def serving_costs(data_dir: Path, scratch: Path) -> Table:
    classes = write_unseen_splits(data_dir, scratch / "served")
    cifar = {"data": scratch / "served", "classes": classes, "preprocessing": PREPROCESSING, "limit": 2000}
    cases: dict[str, dict] = {
        f"ResNet-{depth}": cifar | {"model": trained_resnet(depth, data_dir)} for depth in (20, 56)
    }
    cases["ResNet-18"] = {"model": f"timm:{FLOWERS_MODEL}", "data": data_dir / "flowers.zip", "limit": 200}
    variants: list[dict] = [{"review_unusual": False}, {}, {"shift_aware": True}]
    rows: list[list[Cell]] = []
    for name, settings in cases.items():
        models = []
        for number, options in enumerate(variants):
            out = scratch / f"{name}-{number}"
            model = tst_utils.calibrate(out=out, cache_dir=scratch / "cache", **settings | options)
            models.append((out / "model.onnx").read_bytes())
        image = model.preprocess(Image.new("RGB", (256, 256), "teal"))
        for images, cores in ((1, 1), (1, own_cores()), (32, own_cores())):
            rows.append([name, str(images), str(cores), *_extra_shares(models, image, images, cores)])
    header = ["Model", "Images", "Cores", "Default", "--shift-aware"]
    return Table("serving", "Time in onnxruntime beyond that with --no-review-unusual, in percent", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["default", "more", "many", "serving"])
    options = parser.parse_args()
    tune_process()
    with tempfile.TemporaryDirectory() as folder:
        scratch, data_dir = Path(folder), options.data_dir.absolute()
        parts = {
            "default": partial(default_calibrations, data_dir, scratch, options.rounds),
            "more": partial(more_photos, data_dir, scratch, options.rounds),
            "many": partial(many_classes, scratch),
            "serving": partial(serving_costs, data_dir, scratch),
        }
        for name in [options.only] if options.only else parts:
            print(parts[name]().markdown(), flush=True)


if __name__ == "__main__":
    main()
