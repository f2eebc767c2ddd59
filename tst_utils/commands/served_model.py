"""Open what a command is to serve or export: a calibrated model, an ONNX file, or a run with one of its rows."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from tst_utils.commands.startup import start_runtime
from tst_utils.config.commands import ServedFolder, ServingOptions
from tst_utils.config.names import holds_a_run
from tst_utils.console import Note, ignore, say, show, warn
from tst_utils.errors import TstError
from tst_utils.libraries import require
from tst_utils.machine import may_have_gpu
from tst_utils.serving.folder import takes_predictions
from tst_utils.serving.hub import located
from tst_utils.serving.model import AnyModel, CalibratedModel, FittedCalibrator, with_promise
from tst_utils.serving.onnx_backend import OnnxBackend
from tst_utils.storage.files import MODEL_RECORD, files_in, standard_stream
from tst_utils.storage.ownership import stored_files

if TYPE_CHECKING:
    from tst_utils.training.runtime import Runtime

Config = TypeVar("Config", bound=ServedFolder)


def with_local_folder(config: Config) -> Config:
    """The settings, with the folder that hf:OWNER/NAME was fetched to in its place."""
    return replace(config, folder=located(config.folder))


def open_any(place: Path, options: ServingOptions) -> AnyModel:
    """A model of either kind, on the CPU, to be written elsewhere."""
    if takes_predictions(place):
        return open_calibrator(place, options)
    return open_model(place, options, start_runtime, "cpu", ignore)


def open_model(
    place: Path,
    options: ServingOptions,
    new_runtime: Callable[[], "Runtime"],
    device: str | None = None,
    note: Note = say,
    cores: int | None = None,
) -> CalibratedModel:
    """A model of images from its folder, from an ONNX file, or from a run, which alone needs a runtime."""
    if place.suffix.lower() == ".onnx" and not place.is_dir():
        options.check_no_head(place)
        if device not in (None, "cpu"):
            note(f"{place} is an ONNX file, so it runs on the CPU.")
        model = CalibratedModel.open_onnx(place, cores)
    elif (place / MODEL_RECORD).exists():
        options.check_no_head(place)
        model = CalibratedModel.open(place, serving_device(device), options.trust, note, cores)
    elif holds_a_run(place):
        require("Serving a run", "torch")
        from tst_utils.commands.serve_run import serve_run

        return serve_run(place, options, new_runtime(), serving_device(device))
    else:
        reason = f"it has no {MODEL_RECORD} and no config.yaml" if place.exists() else "it does not exist"
        raise TstError(f"{place} is neither a calibrated model nor a run: {reason}.")
    options.check_precision(place, model.backend.precision)
    return with_promise(model, options)


def open_for_many_images(place: Path, options: ServingOptions, device: str | None) -> CalibratedModel:
    """As `open_model`, for a command that has the process to itself and streams images through the model."""
    model = open_model(place, options, partial(start_runtime, repeatable=True, cpu=device == "cpu"), device, cores=1)
    if not isinstance(model.backend, OnnxBackend):
        from tst_utils.training.runtime import tune_process

        tune_process(repeatable=True)
    return model


def open_calibrator(folder: Path, options: ServingOptions) -> FittedCalibrator:
    """A calibrator of predictions, with the promise that the options ask for."""
    options.check_no_head(folder)
    if options.precision:
        raise TstError(f"--precision is that of a backbone, and {folder} takes predictions. Drop it.")
    return with_promise(FittedCalibrator.open(folder, options.trust), options)


def warn_if_it_answers_nothing(model: AnyModel, config: ServedFolder) -> None:
    has_said_so = config.changes_promise or holds_a_run(config.folder)  # When it set the thresholds.
    if model.thresholds.answers_nothing and not has_said_so:
        warn("This model answers nothing, since its error rate is not proved. `--error-rate none` asks for no promise.")


def serving_device(wanted: str | None = None) -> str:
    """The device that was asked for, or else a GPU if there is one. Without one, torch is not imported."""
    if wanted or not may_have_gpu():
        return str(wanted or "cpu")
    from tst_utils.models.devices import default_device, has_unusable_gpu, why_no_gpu

    if has_unusable_gpu():
        say(f"This runs on the CPU. {why_no_gpu()}")
    return str(default_device())


def files_behind(place: Path) -> Iterator[Path]:
    """The files that serving this model or run reads, and that no output may replace."""
    yield from stored_files(place)
    if holds_a_run(place):
        from tst_utils.training.run import Run

        yield from files_in(Path(Run.open(place).config.dataset))


def show_beside(output: Path | None, line: str) -> None:
    """Print a line about an output file. It keeps out of standard output where the file itself goes there."""
    (say if output and standard_stream(output) == 1 else show)(line)
