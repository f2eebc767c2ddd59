"""`make bench-gpu`: both stages and prediction on one GPU, beside the published loop and a plain compiled one.

It is offline. Stage 1 runs on the demo's images, which have CIFAR-10's size. Features, photos and the ViT's weights are
made up, which takes the same time. No rate includes compiling.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode
from torchvision import datasets, transforms
from transformers import ViTConfig, ViTForImageClassification

from benchmarks import baseline
from benchmarks.gpu_check import tst
from benchmarks.kernels import median_seconds
from benchmarks.serving import made_up_photos
from tst_utils import CalibratedModel, Preprocessing
from tst_utils.calibrators.base import FitInputs, LastLayer, fit_calibrator
from tst_utils.config.stages import HeadConfig
from tst_utils.console import duration, ignore, say
from tst_utils.data.feature_set import FeatureSet
from tst_utils.decisions.ood import OodDetector, fit_ood_scores
from tst_utils.machine import own_cores
from tst_utils.models.backbone import Backbone
from tst_utils.models.devices import DTYPES, autocast, why_no_gpu
from tst_utils.models.heads import HeadShape
from tst_utils.registry import TEMPERATURE
from tst_utils.report.tables import Cell, Table
from tst_utils.scripts.train_head import HeadTrainer, train_group
from tst_utils.serving.postprocess import Postprocessor
from tst_utils.serving.torch_backend import TorchBackend
from tst_utils.training.compiling import CompileMode, compiled, has_compiler
from tst_utils.training.run import Run
from tst_utils.training.runtime import Runtime, tune_process
from tst_utils.training.stored_head import StoredHead
from tst_utils.training.tracking import read_curves

CLASSES, SEEDS, LATENT_DIM = 10, 10, 128
HALF = [0.5] * 3
RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Size:
    models: tuple[str, ...]
    """The second is the base of stage 2."""
    batch: int
    steps: int
    """Of an epoch in stage 1."""
    head_images: int
    head_epochs: int
    vit: dict[str, int]
    photos: int
    matrix: int


FULL = Size(("cnn", "wrn-28-10", "resnet50"), 256, 15, 40_000, 40, {}, 1024, 4096)
TINY_VIT = {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 24, "patch_size": 112}
SMALL = Size(("cnn", "wrn-10-1"), 8, 4, 64, 2, TINY_VIT, 10, 64)


def random_features(images: int, width: int) -> FeatureSet:
    return FeatureSet(RANDOM.random((images, width), np.float32), RANDOM.integers(0, CLASSES, images))


def operations(work: Callable[[], object]) -> int:
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


class Benchmark:
    def __init__(self, size: Size, scratch: Path) -> None:
        self.size, self.scratch, self.runtime = size, scratch, Runtime()
        self.device, self.half = self.runtime.device, self.runtime.precision("auto")
        self.product_rates = {precision: self._product_rate(precision) for precision in ("fp32", self.half)}

    def _product_rate(self, precision: str) -> float:
        matrix = torch.randn(self.size.matrix, self.size.matrix, device=self.device, dtype=DTYPES[precision])
        return 20 * 2 * self.size.matrix**3 / median_seconds(lambda: [(matrix @ matrix).shape for _ in range(20)])[0]

    def row(self, what: str, precision: str, operations_an_image: float, *rates: float) -> list[Cell]:
        """`rates` are those of the published loop, the plain compiled one, and then ours."""
        published, plain, *ours = rates
        shown = [f"{rate:,.0f} ({rate / published:.1f}x, {rate / plain:.2f}x)" for rate in ours]
        share = max(ours) * operations_an_image / self.product_rates[precision]
        row = [f"{what}, {precision}", f"{published:,.0f}", f"{plain:,.0f}", *[*shown, ""][:2], f"{share:.0%}"]
        say(" | ".join(row))  # At once, so that a later failure does not lose it.
        return [*row]

    def compiled(self, model: nn.Module) -> Callable[..., Any]:
        """As far as the GPU allows: without Triton, the model stays as it is."""
        return compiled(model) if has_compiler(self.runtime) else model

    def plain_compiled_rate(self, model: nn.Module, inputs: Tensor, precision: str, steps: int) -> float:
        """What a careful user would write. One batch lies ready on the GPU, which favours it."""
        forward, labels = self.compiled(model), torch.zeros(len(inputs), dtype=torch.int64, device=self.device)
        optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
        scaler = torch.amp.GradScaler(enabled=precision == "fp16")

        def epoch() -> None:
            for _ in range(steps):
                with autocast(self.device, precision):
                    loss = F.cross_entropy(forward(inputs), labels)
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()

        return steps * len(inputs) / median_seconds(epoch, repeats=2)[0]

    def our_base_rate(self, model: str, folder: Path, *flags: str) -> float:
        """Without the first epoch, in which cuDNN tunes and the network is compiled."""
        data = "--dataset", "demo", "--limit", self.size.batch * self.size.steps, "--augment", "on"
        tst(
            "train-base",
            "--model",
            model,
            *data,
            "--batch-size",
            self.size.batch,
            "--epochs",
            3,
            *flags,
            "--out",
            folder,
        )
        _, *rates = read_curves(folder / "tensorboard/base")["train/images_per_second"].values()
        return statistics.median(rates)

    def stage_one(self, model: str) -> list[Cell]:
        ours = self.our_base_rate(model, self.scratch / model)
        ours_compiled = self.our_base_rate(model, self.scratch / f"{model}-compiled", "--compile")
        run = Run.open(self.scratch / model)
        published = baseline.training_rate(run, 1, self.size.batch, self.size.steps)
        network = baseline.starting_model(run, 1).to(memory_format=torch.channels_last)
        pixels = torch.randn(self.size.batch, 32, 32, 3, device=self.device).permute(0, 3, 1, 2)
        work = operations(lambda: network(pixels[:2]).sum().backward()) / 2
        plain_rate = self.plain_compiled_rate(network, pixels, self.half, self.size.steps)
        return self.row(f"Stage 1, {model}", self.half, work, published, plain_rate, ours, ours_compiled)

    def stage_two(self) -> tuple[list[Cell], str]:
        """An image counts once for each seed. Ours is timed whole: with validation, events and checkpoints."""
        size, run = self.size, Run.open(self.scratch / self.size.models[1])
        width = run.load_backbone().width
        views, val = (
            [random_features(size.head_images, width) for _ in range(8)],
            random_features(size.head_images // 4, width),
        )
        seconds = {}
        for method in ("tst", "vtst"):
            config = HeadConfig(base=run.folder, method=method, epochs=size.head_epochs, batch_size=size.batch)
            for graph in (False, True):
                head = StoredHead(self.scratch / f"{method}-{graph}", config, width, CLASSES, "", {})
                started = time.perf_counter()
                trainer = HeadTrainer(
                    config, HeadShape.of(config, width, CLASSES), range(SEEDS), views, val, self.runtime
                )
                train_group(trainer, CompileMode(graph=graph), head, run)
                seconds[method, graph] = time.perf_counter() - started
        layers = nn.Linear(width, 3 * LATENT_DIM), nn.ReLU(), nn.Linear(3 * LATENT_DIM, LATENT_DIM)
        plain = nn.Sequential(*layers, nn.Linear(LATENT_DIM, CLASSES)).to(self.device)
        features = torch.randn(size.batch, width, device=self.device)
        work = operations(lambda: plain(features).sum().backward()) / size.batch
        published = baseline.training_rate(run, 2, size.batch, size.steps)
        plain_rate = self.plain_compiled_rate(plain, features, "fp32", size.head_images // size.batch)
        ours = [SEEDS * size.head_epochs * size.head_images / seconds["tst", graph] for graph in (False, True)]
        times = "; ".join(
            f"{method} {seconds[method, False]:.1f} s, or {seconds[method, True]:.1f} s with --compile"
            for method in ("tst", "vtst")
        )
        sentence = f"{SEEDS} seeds of a head for {size.head_epochs} epochs, once the features are stored: {times}."
        say(sentence)
        return self.row("Stage 2, TST", "fp32", work, published, plain_rate, *ours), sentence

    def prediction(self) -> Iterator[list[Cell]]:
        """A DataLoader loop stands in the published loop's place. It makes no decisions, and ours does."""
        network = ViTForImageClassification(ViTConfig(num_labels=CLASSES, **self.size.vit))
        backbone = Backbone(network, Preprocessing.of(224, HALF, HALF))
        reference = random_features(4096, backbone.width)
        fitted = fit_calibrator(
            TEMPERATURE, FitInputs(reference, CLASSES, LastLayer.of(backbone.classifier), "cpu"), ignore
        )
        ood = OodDetector.of(fit_ood_scores(reference, with_mahalanobis=False)[0], reference)
        backbone.place(self.device)
        steps = [transforms.Resize((224, 224)), transforms.ToTensor(), transforms.Normalize(HALF, HALF)]
        photos = datasets.ImageFolder(
            made_up_photos(self.scratch / "photos", self.size.photos), transforms.Compose(steps)
        )
        loader = DataLoader(
            photos, min(64, len(photos)), num_workers=own_cores(), pin_memory=True, persistent_workers=True
        )
        work = operations(lambda: backbone(torch.zeros(1, 3, 224, 224, device=self.device)))

        @torch.inference_mode()
        def loop(model: Callable[..., Any], precision: str) -> None:
            for pixels, _ in loader:
                with autocast(self.device, precision):
                    model(pixels.to(self.device, non_blocking=True)).logits.float().softmax(1).cpu()

        for precision in ("fp32", self.half):
            backend = TorchBackend(backbone, Postprocessor(fitted, ood.thresholds, ood.score), None, precision)
            ours = CalibratedModel(backend, tuple(map(str, range(CLASSES))), TEMPERATURE)
            loops = partial(loop, network, precision), partial(loop, self.compiled(network), precision)
            predict = partial(ours.predict_many, [path for path, _ in photos.samples])
            rates = [len(photos) / seconds for seconds in median_seconds(*loops, predict, repeats=1)]
            yield self.row("Prediction, ViT-B/16", precision, work, *rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="run every part at test size, for no useful figures")
    size = SMALL if parser.parse_args().small else FULL
    if not torch.cuda.is_available():
        raise SystemExit(f"FAILED: there is no GPU that PyTorch can use, so nothing was timed. {why_no_gpu()}")
    tune_process()
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(HF_HUB_OFFLINE="1", TST_CACHE_DIR=str(Path(scratch, "cache")))
        benchmark = Benchmark(size, Path(scratch))
        rows = [benchmark.stage_one(model) for model in size.models]
        of_heads, head_times = benchmark.stage_two()
        rows += [of_heads, *benchmark.prediction()]
    peaks = ", ".join(f"{rate / 1e12:.1f} TFLOP/s in {name}" for name, rate in benchmark.product_rates.items())
    notes = [
        "Brackets give our rate against the published loop's, and against the plain compiled loop's.",
        head_times,
        f"The share is that of our faster figure, in a large matrix product's rate: {peaks}.",
        f"The benchmark took {duration(time.monotonic() - started)}. {json.dumps(benchmark.runtime.describe())}",
    ]
    if not has_compiler(benchmark.runtime):
        notes.append("Triton does not support this GPU, so the plain loop is not compiled.")
    if size is SMALL:
        notes.append("It ran at test size, so these figures say nothing of real runs.")
    header = ["What", "Published loop", "Plain compiled", "Ours", "Ours with --compile", "Share"]
    print(Table("gpu-speed", "Images a second", header, rows, notes).markdown())


if __name__ == "__main__":
    main()
