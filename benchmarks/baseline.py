"""The published procedure in plain PyTorch, timed on one seed for a few epochs.

Transforms run per image in a DataLoader, everything is float32, and the frozen backbone runs in every step. Two
things favour it: the backbone runs without gradients in stage 2, and the DataLoader gets its fastest worker count.
It starts from the same weights as the product's first seed, so that their quality can be compared.
"""

import argparse
import json
import statistics
import time
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms

from tst_utils.config.stages import Locations
from tst_utils.data.images import ImageSet
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.machine import own_cores
from tst_utils.metrics.outcomes import ModelOutputs
from tst_utils.metrics.scores import Tally, tally_figures
from tst_utils.models.build import new_backbone
from tst_utils.models.devices import convolutions_in
from tst_utils.models.heads import HeadShape
from tst_utils.models.networks import SmallCnn
from tst_utils.storage.files import derive_seed
from tst_utils.training.run import Run
from tst_utils.training.run_images import load_splits

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LATENT_DIM = 32


class PublishedCnn(SmallCnn):
    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.conv1(x).relu(), 2)
        x = F.max_pool2d(self.conv2(x).relu(), 2)
        return self.fc3(self.fc2(self.fc1(x.flatten(1)).relu()).relu())


def first_head(features: int, classes: int) -> nn.Module:
    mean = nn.Sequential(nn.Linear(features, 3 * LATENT_DIM), nn.ReLU(), nn.Linear(3 * LATENT_DIM, LATENT_DIM))
    head = nn.Sequential(OrderedDict(mean=mean, classifier=nn.Linear(LATENT_DIM, classes)))
    stack = HeadShape("tst", features, classes, LATENT_DIM, 3).build([0])
    head.load_state_dict({name: tensor[0] for name, tensor in stack.state_dict().items()})
    return head


def starting_model(run: Run, stage: int) -> nn.Module:
    torch.manual_seed(derive_seed(run.config.seed, "initial weights"))
    backbone = new_backbone(run.config, run.classes) if stage == 1 else run.load_backbone()
    model = backbone.network
    if isinstance(model, SmallCnn):
        model = PublishedCnn(len(run.classes))
        model.load_state_dict(backbone.network.state_dict())
    if stage == 2:
        head = first_head(backbone.classifier.in_features, len(run.classes))
        model.requires_grad_(False).set_submodule(backbone.interface.layers[-1], head)
    return model.to(DEVICE).train(stage == 1)


class Images(Dataset):
    """A data set that works as torchvision's CIFAR10 does: arrays in memory, and a PIL image for each example."""

    def __init__(self, images: ImageSet, transform: transforms.Compose) -> None:
        self.pixels, self.labels, self.transform = images.read(0, len(images)), images.labels.tolist(), transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[row])), self.labels[row]


def train_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, loader: Iterable[list[Tensor]], steps: int | None = None
) -> float:
    started = time.perf_counter()
    for step, (pixels, labels) in enumerate(loader, 1):
        loss = F.cross_entropy(model(pixels.to(DEVICE)), labels.to(DEVICE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        if step == steps:
            break
    return time.perf_counter() - started


@torch.no_grad()
def evaluate(model: nn.Module, loader: DataLoader) -> tuple[float, dict[str, float]]:
    started = time.perf_counter()
    logits, labels = zip(*((model(pixels.to(DEVICE)).cpu(), labels) for pixels, labels in loader), strict=True)
    seconds = time.perf_counter() - started
    figures = tally_figures(Tally.of(ModelOutputs(np.concatenate(logits)).outcomes(np.concatenate(labels)), 10))
    return seconds, {name: float(value) for name, value in figures.items()}


def transform(preprocessing: Preprocessing, training: bool) -> transforms.Compose:
    augmentation = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip()] if training else []
    return transforms.Compose(
        [*augmentation, transforms.ToTensor(), transforms.Normalize(preprocessing.mean, preprocessing.std)]
    )


def training_rate(run: Run, stage: int, batch: int, steps: int) -> float:
    """Images a second on a GPU, over `steps` steps, after as many to warm up."""
    train = load_splits(run, run.dataset_loader(Locations())).sets["train"]
    images = Images(train, transform(run.load_backbone().preprocessing, training=True))
    order = RandomSampler(images, num_samples=2 * steps * batch)
    batches = iter(DataLoader(images, batch, sampler=order, num_workers=min(own_cores(), 8)))
    model = starting_model(run, stage)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-4)
    with convolutions_in("tf32"):  # PyTorch's default, which our commands turn off.
        train_epoch(model, optimizer, batches, steps)
        return steps * batch / train_epoch(model, optimizer, batches, steps)


def measure(folder: Path, stage: int, epochs: int) -> dict[str, object]:
    run = Run.open(folder)
    preprocessing = run.load_backbone().preprocessing
    sets = load_splits(run, run.dataset_loader(Locations())).sets

    def loader(split: str, workers: int, training: bool = False) -> DataLoader:
        images = Images(sets[split], transform(preprocessing, training))
        return DataLoader(images, 256, shuffle=training, num_workers=workers, persistent_workers=workers > 0)

    def fresh() -> tuple[nn.Module, torch.optim.Optimizer]:
        model = starting_model(run, stage)
        return model, torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-4)

    def trial_seconds(workers: int) -> float:
        trial = *fresh(), loader("train", workers, True)
        return min(train_epoch(*trial, steps=24) for _ in range(2))

    workers = min((0, 2, 8) if DEVICE.type == "cuda" else (0, 1, 2), key=trial_seconds)
    (model, optimizer), train, val = fresh(), loader("train", workers, True), loader("val", workers)
    training, validating = [], []
    for _ in range(epochs):
        training.append(train_epoch(model.train(stage == 1), optimizer, train))
        seconds, figures = evaluate(model.eval(), val)
        validating.append(seconds)
    evaluation = (
        sum(evaluate(model, loader(split, workers))[0] for split in ("train", "val", "test")) if stage == 2 else 0
    )
    return {
        "workers": workers,
        "images_per_second": len(sets["train"]) / statistics.median(training),
        "epoch_seconds": statistics.median(training) + statistics.median(validating),
        "evaluation_seconds": evaluation,
        "validation": figures,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--stage", type=int, choices=(1, 2), required=True)
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    print(json.dumps(measure(arguments.run, arguments.stage, arguments.epochs)))
