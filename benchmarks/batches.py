"""`make bench-batches`: what mixup and OKO add to a step, and our augmentations beside torchvision's."""

import argparse
import functools
import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.transforms import v2

from tst_utils.config.stages import BaseConfig
from tst_utils.data.batches import Batches
from tst_utils.data.images import ImageSet
from tst_utils.data.splits import DatasetLoader
from tst_utils.machine import own_cores
from tst_utils.models.backbone import Backbone, ForLoss
from tst_utils.models.build import new_backbone
from tst_utils.models.losses import load_loss
from tst_utils.report.tables import Cell, Number, Table
from tst_utils.scripts.train_base import train_step
from tst_utils.training.epoch import Epochs
from tst_utils.training.recipe import make_optimizer
from tst_utils.training.runtime import Runtime, tune_process

METHODS: dict[str, dict[str, Any]] = {"plain": {}, "mixup": {"mixup": 0.2}, "OKO": {"loss": "oko"}}
IMAGES, ROUNDS = 10_240, 3  # Of an epoch in which only batches are made.


def prepared(config: BaseConfig, runtime: Runtime) -> tuple[Backbone, ImageSet, Batches]:
    loader = DatasetLoader.of(config, runtime)
    parts = loader.divide(config.dataset, loader.sources(config.dataset))
    backbone = new_backbone(config, parts["train"].source.classes, runtime).place(runtime.device)
    images = loader.load(config.dataset, parts, backbone.preprocessing.geometry).sets["train"]
    return backbone, images, Batches(images, backbone.preprocessing, runtime.device, runtime.device)


def seconds_of(work: Callable[[], object], runtime: Runtime) -> float:
    started = time.perf_counter()
    work()
    if runtime.on_gpu:
        torch.cuda.synchronize()
    return time.perf_counter() - started


def step_seconds(config: BaseConfig, runtime: Runtime) -> Iterator[float]:
    """The time of each step, with its batch and its share of the epoch's draws, scaled to a full batch."""
    backbone, _, train_set = prepared(config, runtime)
    loss = load_loss(config.loss, backbone.width, backbone.classes, runtime.device)
    epochs, optimizer = Epochs(config, train_set, loss, runtime), make_optimizer(backbone, config.full_recipe, "fp32")
    parts = Accelerator(cpu=not runtime.on_gpu), ForLoss(backbone, False).train(), optimizer, loss, 1
    rate = torch.tensor(0.01, device=runtime.device)

    def step(number: int) -> None:
        batch, loss_factor = epochs.own_share(number)
        train_step(*parts, *batch, loss_factor, rate)

    for epoch in itertools.count():
        drawing = seconds_of(functools.partial(epochs.draw, epoch), runtime) / epochs.steps
        for number in range(epochs.steps - 1):
            seconds = drawing + seconds_of(functools.partial(step, number), runtime)
            yield seconds * config.full_recipe.batch_size / epochs.batch_size


def step_costs(config: BaseConfig, runtime: Runtime, steps: int) -> list[Cell]:
    """The methods take turns, so that a busy moment of the machine slows them all."""
    rounds = zip(*(step_seconds(replace(config, **changes), runtime) for changes in METHODS.values()), strict=True)
    timings = list(itertools.islice(rounds, 5, 5 + steps))
    extras = [statistics.median(own[method] / own[0] - 1 for own in timings) for method in range(1, len(METHODS))]
    plain = Number(1000 * statistics.median(own[0] for own in timings), 1)
    return [config.model, plain, *(Number(100 * extra, 1, signed=True) for extra in extras)]


class Transformed(Dataset):
    def __init__(self, images: ImageSet, transform: Callable[[Image.Image], Any]) -> None:
        self._pixels, self._labels, self._transform = images.read(0, len(images)), images.labels, transform

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, row: int) -> tuple[Any, int]:
        return self._transform(Image.fromarray(self._pixels[row])), self._labels[row]


def batch_rates(config: BaseConfig, runtime: Runtime) -> list[Cell]:
    """Images a second: ours, and the best of torchvision's two versions with and without a worker for each core."""
    backbone, images, train_set = prepared(config, runtime)
    epochs = Epochs(config, train_set, load_loss("ce", 1, 2, runtime.device), runtime)

    def ours() -> None:
        epochs.draw(0)
        for step in range(epochs.steps):
            epochs.own_share(step)

    def theirs(loader: DataLoader) -> None:
        for pixels, _ in loader:
            pixels.to(runtime.device)

    def rate(work: Callable[[], None]) -> float:
        return len(images) / min(seconds_of(work, runtime) for _ in range(ROUNDS))

    best = 0.0
    for library, workers in itertools.product((transforms, v2), (0, own_cores())):
        policy = library.AugMix(all_ops=False) if config.augment == "augmix" else library.TrivialAugmentWide()
        normalise = library.Normalize(backbone.preprocessing.mean, backbone.preprocessing.std)
        steps = library.RandomCrop(32, 4), library.RandomHorizontalFlip(), policy, transforms.ToTensor(), normalise
        dataset = Transformed(images, transforms.Compose(steps))
        loader = DataLoader(dataset, epochs.batch_size, True, num_workers=workers, persistent_workers=workers > 0)
        best = max(best, rate(functools.partial(theirs, loader)))
    own = rate(ours)
    return [config.augment, Number(own, 0), Number(best, 0), Number(own / best, 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="default: TST_DATA_DIR, then the Hub")
    config = BaseConfig(recipe="quick", data_dir=parser.parse_args().data_dir)
    tune_process()
    runtime = Runtime()
    rows = [
        step_costs(replace(config, model=model), runtime, steps) for model, steps in (("wrn-10-1", 100), ("cnn", 600))
    ]
    print(Table("steps", "A step", ["Model", "Plain (ms)", "Mixup (%)", "OKO (%)"], rows).markdown())
    config = replace(config, model="cnn", limit=IMAGES)
    rows = [batch_rates(replace(config, augment=kind), runtime) for kind in ("trivial", "augmix")]
    header = ["--augment", "Images a second", "torchvision", "Ratio"]
    print(Table("batches", "Making batches", header, rows, [json.dumps(runtime.describe())]).markdown())


if __name__ == "__main__":
    main()
