"""Open what is to be served or exported: a calibrated model, an ONNX file, or a run with one of its rows."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tst_utils.config.commands import ServingOptions
from tst_utils.config.names import holds_a_run
from tst_utils.console import Note, say, warn
from tst_utils.errors import TstError
from tst_utils.libraries import require
from tst_utils.machine import may_have_gpu
from tst_utils.plugins import Trust
from tst_utils.serving.opening import open_model, open_onnx_file
from tst_utils.serving.revision import with_promise
from tst_utils.serving.served import Served
from tst_utils.storage.files import files_in
from tst_utils.storage.ownership import MODEL_RECORD, stored_files

if TYPE_CHECKING:
    from tst_utils.training.runtime import Runtime


def files_behind(place: Path) -> Iterator[Path]:
    """What serving it reads."""
    yield from stored_files(place)
    if holds_a_run(place):
        from tst_utils.training.run import Run

        yield from files_in(Path(Run.open(place).config.dataset))


def _default_device() -> str:
    if not may_have_gpu():
        return "cpu"
    from tst_utils.models.devices import default_device, has_unusable_gpu, why_no_gpu

    if has_unusable_gpu():
        say(f"This runs on the CPU. {why_no_gpu()}")
    return str(default_device())


def _as_asked(served: Served, place: Path, options: ServingOptions) -> Served:
    options.check_precision(place, served.network.precision)
    return with_promise(served, options, warn)


def open_served(
    place: Path,
    options: ServingOptions,
    trust: Trust,
    start_runtime: Callable[[], "Runtime"],
    device: str | None = None,
    note: Note = say,
    cores: int | None = None,
) -> Served:
    """Only a run needs the runtime, since its calibrator has yet to be fitted. `cores` are OnnxNetwork's."""
    if place.suffix.lower() == ".onnx" and not place.is_dir():
        options.check_no_head(place)
        if device not in (None, "cpu"):
            note(f"{place} is an ONNX file, so it runs on the CPU.")
        return _as_asked(open_onnx_file(place, cores), place, options)
    if (place / MODEL_RECORD).exists():
        options.check_no_head(place)
        return _as_asked(open_model(place, str(device or _default_device()), trust, note, cores), place, options)
    if not holds_a_run(place):
        reason = f"it has no {MODEL_RECORD} and no config.yaml" if place.exists() else "it does not exist"
        raise TstError(f"{place} is neither a calibrated model nor a run: {reason}.")
    require("Serving a run", "torch")
    from tst_utils.commands.served_run import serve_run

    return serve_run(place, options, trust, start_runtime(), str(device or _default_device()))
