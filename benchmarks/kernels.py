"""The two inner loops, against what this machine can do at best."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tst_utils.config.stages import HeadConfig, Locations
from tst_utils.data.batches import ToInput
from tst_utils.data.feature_set import FeatureSet
from tst_utils.models.backbone import Backbone
from tst_utils.models.devices import default_device, uses_gpu
from tst_utils.models.heads import HeadShape
from tst_utils.scripts.train_head import HeadTrainer, epochs
from tst_utils.training.features import FeatureStore
from tst_utils.training.run import Run
from tst_utils.training.run_images import load_splits
from tst_utils.training.runtime import Runtime


def median_seconds(*works: Callable[[], object], repeats: int = 5) -> list[float]:
    """Each work's time, after a warm-up. They take turns, so that a busy moment of the machine slows them all."""
    seconds: list[list[float]] = [[] for _ in works]
    for _ in range(repeats + 1):
        for work, timings in zip(works, seconds, strict=True):
            started = time.perf_counter()
            work()
            if uses_gpu():
                torch.cuda.synchronize()
            timings.append(time.perf_counter() - started)
    return [statistics.median(timings[1:]) for timings in seconds]


def product_rates() -> dict[str, float]:
    """Operations a second in a large float32 matrix product."""
    matrix = torch.randn(2048, 2048, device=default_device())
    products = {"torch.mm": lambda: matrix @ matrix}
    if matrix.is_cpu and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        products["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], "")
    seconds = median_seconds(*products.values(), repeats=15)
    return {name: 2 * 2048**3 / timings for name, timings in zip(products, seconds, strict=True)}


def stacked_head_rate(images: int = 20_480) -> float:
    """Operations a second in the matrix products of a whole epoch, with Adam and all the rest on the clock."""
    rng = np.random.default_rng(0)
    train = FeatureSet(rng.standard_normal((images, 640), np.float32), rng.integers(0, 10, images))
    trainer = HeadTrainer(
        HeadConfig(base=Path()),
        HeadShape("tst", 640, 10, 128, 3),
        range(10),
        [train],
        train.subset(np.arange(1)),
        Runtime(),
    )
    # The first layer needs no gradient for its input, so it has two products and the others three.
    per_image = 2 * (2 * 640 * 384 + 3 * (384 * 128 + 128 * 10))
    return 10 * images * per_image / median_seconds(partial(next, epochs(trainer)))[0]


def extraction_share(folder: Path) -> float:
    """Extraction's speed, with reading, augmenting and storing, as a share of a bare loop's at its best batch size."""
    run, device = Run.open(folder), default_device()
    backbone: Backbone = run.load_backbone().place(device)
    images = load_splits(run, run.dataset_loader(Locations())).sets["train"]
    ready = ToInput(backbone.preprocessing, device)(torch.from_numpy(images.read(0, len(images))).to(device))

    @torch.inference_mode()
    def bare(size: int) -> None:
        for batch in ready.split(size):
            backbone(batch)

    loops = [partial(bare, size) for size in (64, 256, 1024)]
    fastest = loops[np.argmin(median_seconds(*loops, repeats=3))]
    # Timed again: the least of three noisy figures is too low, and the largest batch leaves the heap cold.
    with tempfile.TemporaryDirectory() as cache:
        store, views = FeatureStore(backbone, Path(cache), "fp32", Runtime()), iter(range(100))
        ours, theirs = median_seconds(lambda: store.of(images, "train", next(views)), fastest, repeats=15)
    return theirs / ours
