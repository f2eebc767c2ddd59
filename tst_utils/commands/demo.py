"""The study in a few minutes, offline, on the sample of Fashion-MNIST that ships in the package."""

from pathlib import Path

from PIL import Image

from tst_utils.config.commands import DemoConfig
from tst_utils.config.stages import BaseConfig, EvalConfig, HeadConfig
from tst_utils.console import say
from tst_utils.data.corruptions import CorruptedSet
from tst_utils.data.datasets import demo_source
from tst_utils.data.groups import stratified_sample
from tst_utils.data.preprocessing import Geometry
from tst_utils.plugins import NO_TRUST
from tst_utils.scripts.evaluate import main as evaluate
from tst_utils.scripts.train_base import train_base
from tst_utils.scripts.train_head import train_head
from tst_utils.storage.cache import cache_root
from tst_utils.storage.files import atomic_path
from tst_utils.training.runtime import Runtime

NEW_IMAGES = 900
CORRUPTION = "noise", 3


def run_demo(config: DemoConfig, runtime: Runtime) -> None:
    say("Step 1 of 6: train a small WRN until it overfits, as the paper's does in 600 epochs.")
    base = BaseConfig(
        dataset="demo",
        model="wrn-10-1",
        epochs=config.epochs,
        batch_size=64,
        lr=0.01,
        schedule="one-cycle",
        bn_momentum=0.1,
        select="last",
        limit=config.limit,
        out=config.out,
        cache_dir=config.cache_dir,
    )
    train_base(base, runtime)
    say("Step 2 of 6: freeze its features, and train a TST and a V-TST head on them.")
    for method in ("tst", "vtst"):
        train_head(
            HeadConfig(base=config.out, method=method, latent_dim=64, lr=3e-4, seeds=("0-4",)), runtime, NO_TRUST
        )
    say("Step 3 of 6: evaluate on clean images, on corrupted ones, and on a class that training never saw.")
    evaluate(EvalConfig(run=config.out), runtime)


def write_new_images(config: DemoConfig) -> tuple[Path, Path]:
    """Two folders of class folders: some test images, and the same with noise."""
    source = demo_source("test")
    rows = stratified_sample(source.labels, min(NEW_IMAGES, config.limit or NEW_IMAGES), 0)
    clean = source.load(rows, Geometry((32, 32)), cache_root(config.cache_dir))[0]
    folders = config.out / "new-images/clean", config.out / "new-images/corrupted"
    for folder, images in zip(folders, (clean, CorruptedSet.of(clean, *CORRUPTION)), strict=True):
        if folder.exists():
            continue
        with atomic_path(folder) as scratch:
            for row, label, pixels in zip(rows, images.labels, images.read(0, len(rows)), strict=True):
                path = scratch / source.classes[label].replace("/", "-") / f"{row:04}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(path)
    return folders
