"""`tst demo`: every other command in a few minutes, offline, on the sample of Fashion-MNIST in the package."""

import shlex
from pathlib import Path
from typing import TypeVar

from PIL import Image

from tst_utils.cli.entry import parse
from tst_utils.commands import predict
from tst_utils.commands.calibrate import calibrate_model
from tst_utils.commands.calibrate_fit import FEWEST_IMAGES
from tst_utils.commands.check import check_model, model_to_check
from tst_utils.commands.startup import start_runtime
from tst_utils.config.commands import CalibrateConfig, CheckConfig, DemoConfig, PredictConfig
from tst_utils.config.options import Settings
from tst_utils.config.stages import BaseConfig, EvalConfig, HeadConfig
from tst_utils.console import say, show
from tst_utils.data.corruptions import CorruptedSet
from tst_utils.data.datasets import demo_source
from tst_utils.data.groups import stratified_sample
from tst_utils.data.preprocessing import Geometry
from tst_utils.plugins import NO_TRUST
from tst_utils.report.check_page import check_sentences
from tst_utils.report.html import check_replaceable
from tst_utils.scripts.evaluate import main as evaluate
from tst_utils.scripts.train_base import train_base
from tst_utils.scripts.train_head import train_head
from tst_utils.storage.cache import cache_root
from tst_utils.storage.files import atomic_path
from tst_utils.training.runtime import Runtime

NEW_IMAGES = 900
PREDICTED_CLASSES = 4
CORRUPTION = "noise", 3

S = TypeVar("S", bound=Settings)


def main(config: DemoConfig) -> None:
    check_replaceable(config.out)  # Not only after training.
    runtime = start_runtime()
    _train_and_evaluate(config, runtime)
    _calibrate_and_serve(config, runtime)


def _train_and_evaluate(config: DemoConfig, runtime: Runtime) -> None:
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


def _calibrate_and_serve(config: DemoConfig, runtime: Runtime) -> None:
    if config.limit and config.limit < FEWEST_IMAGES:
        say(f"Steps 4 to 6 are left out: calibrating needs a --limit of at least {FEWEST_IMAGES}.")
        return
    run, model = config.out, config.out / "calibrated"
    say("Step 4 of 6: calibrate the model for shipping, with a promised error rate.")
    calibration = _typed(config, CalibrateConfig, "calibrate", "--model", run, "--data", "demo", "--out", model)
    show("\n".join(calibrate_model(calibration, runtime).sentences))

    say("Step 5 of 6: predict. A folder's name is the true class.")
    clean, corrupted = runtime.on_main(lambda: _write_new_images(config))
    examples = [min(folder.iterdir()) for folder in sorted(clean.iterdir())[:PREDICTED_CLASSES]]
    predict.main(_typed(config, PredictConfig, "predict", model, *examples), needs_reader=False)

    say("Step 6 of 6: check the model on clean images, and on the same images with noise.")
    reports = {images: run / f"check-{images.name}" for images in (clean, corrupted)}
    for images, report in reports.items():
        _check(_typed(config, CheckConfig, "check", model, images, "--out", report), runtime)
    show("\nReports:\n" + "\n".join(f"  {folder / 'report.html'}" for folder in (run, model, *reports.values())))
    say("Each report explains its terms at its end. Next, `tst calibrate --help` shows how to bring your own model.")


def _typed(demo: DemoConfig, settings: type[S], command: str, *arguments: object) -> S:
    """A command's settings, from a line that is shown as it can be typed again."""
    words = [str(word) for word in (*arguments, *(("--cache-dir", demo.cache_dir) if demo.cache_dir else ()))]
    show(f"\n$ tst {command} {shlex.join(words)}")
    return parse(settings, words, f"tst {command}")


def _check(config: CheckConfig, runtime: Runtime) -> None:
    model = model_to_check(config)
    show(runtime.on_main(lambda: "\n".join(check_sentences(check_model(model, config)))))


def _write_new_images(config: DemoConfig) -> tuple[Path, Path]:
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
