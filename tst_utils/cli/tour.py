"""The demo's second half: the commands that ship a model, each shown as it can be typed again."""

import shlex
from typing import TYPE_CHECKING

from tst_utils.cli import engineering
from tst_utils.cli.parsing import S, parse
from tst_utils.commands.calibrate.fitness import FEWEST_IMAGES
from tst_utils.commands.check.checkup import check_model
from tst_utils.commands.demo import write_new_images
from tst_utils.config.commands import CalibrateConfig, CheckConfig, DemoConfig, PredictConfig
from tst_utils.console import say, show
from tst_utils.report.check_page import check_sentences

if TYPE_CHECKING:
    from tst_utils.training.runtime import Runtime

PREDICTED_CLASSES = 4


def _typed(demo: DemoConfig, settings: type[S], command: str, *arguments: object) -> S:
    words = [str(word) for word in (*arguments, *(("--cache-dir", demo.cache_dir) if demo.cache_dir else ()))]
    show(f"\n$ tst {command} {shlex.join(words)}")
    return parse(settings, words, f"tst {command}")


def _check(config: CheckConfig, runtime: "Runtime") -> None:
    served = engineering.model_to_check(config)
    show(runtime.on_main(lambda: "\n".join(check_sentences(check_model(served, config)))))


def ship(config: DemoConfig, runtime: "Runtime") -> None:
    if config.limit and config.limit < FEWEST_IMAGES:
        say(f"Steps 4 to 6 are left out: calibrating needs a --limit of at least {FEWEST_IMAGES}.")
        return
    run, model = config.out, config.out / "calibrated"
    say("Step 4 of 6: calibrate the model for shipping, with a promised error rate.")
    calibration = _typed(config, CalibrateConfig, "calibrate", "--model", run, "--data", "demo", "--out", model)
    show("\n".join(engineering.calibrate_images(calibration).sentences))

    say("Step 5 of 6: predict. A folder's name is the true class.")
    clean, corrupted = runtime.on_main(lambda: write_new_images(config))
    examples = [min(folder.iterdir()) for folder in sorted(clean.iterdir())[:PREDICTED_CLASSES]]
    engineering.predict(_typed(config, PredictConfig, "predict", model, *examples), needs_reader=False)

    say("Step 6 of 6: check the model on clean images, and on the same images with noise.")
    reports = {images: run / f"check-{images.name}" for images in (clean, corrupted)}
    for images, report in reports.items():
        _check(_typed(config, CheckConfig, "check", model, images, "--out", report), runtime)
    show("\nReports:\n" + "\n".join(f"  {folder / 'report.html'}" for folder in (run, model, *reports.values())))
    say("Each report explains its terms at its end. Next, `tst calibrate --help` shows how to bring your own model.")
