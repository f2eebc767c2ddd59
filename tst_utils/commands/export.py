"""`tst export`: a folder that stands alone, an ONNX model, or both."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from tst_utils.commands.open_folder import files_behind, open_served
from tst_utils.config.commands import ExportConfig
from tst_utils.config.names import holds_a_run
from tst_utils.console import ignore, speaks, warn
from tst_utils.decisions.thresholds import FAMILIARITY, promise_sentences
from tst_utils.errors import AnswersNothing, TstError
from tst_utils.serving.calibrated_model import CalibratedModel
from tst_utils.serving.fitted_calibrator import ServedLogits
from tst_utils.serving.model_folder import check_onnx_output, save_as_asked
from tst_utils.serving.onnx import OnnxNetwork
from tst_utils.serving.postprocess import ANSWER, decision_of
from tst_utils.serving.shipped import RECALIBRATE, Shipped
from tst_utils.storage.files import real_path
from tst_utils.storage.ownership import MODEL_ONNX, check_new_model

if TYPE_CHECKING:
    from tst_utils.training.runtime import Runtime


def _new_promise(model: Shipped) -> Iterator[str]:
    held_out, cutoffs = model.held_out, model.thresholds.cutoffs(len(model.classes))
    assert held_out is not None
    yield from promise_sentences(model.thresholds, held_out, model.classes)
    ood = cutoffs.is_ood(held_out.signals[FAMILIARITY]) if FAMILIARITY in held_out.signals else None
    answered = np.mean(decision_of(cutoffs.abstains(held_out.outputs), ood) == ANSWER)
    line = f"It answers {answered:.1%} of the {len(held_out):,} held-out images."
    if model.thresholds.promise.coverage:
        line += f" Their shortlists have {cutoffs.shortlists(held_out.outputs).sum(1).mean():.2f} classes on average."
    yield line


def _check_outputs(config: ExportConfig) -> None:
    """Before the model is opened, which for a run takes a pass over its images."""
    if config.out:
        check_new_model(config.out, config.overwrite, config.folder)
    # The folder's own ONNX model may be what is asked for, and then `export_onnx` has nothing to do.
    if config.onnx and real_path(config.onnx) != real_path(config.folder / MODEL_ONNX):
        check_onnx_output(config.onnx, config.overwrite, files_behind(config.folder))


def _export_folder(model: Shipped, config: ExportConfig) -> Iterator[str]:
    if config.out:
        save_as_asked(model, config.out, config.overwrite)
        yield f"Wrote {config.out}."


def _promise_made(model: Shipped, config: ExportConfig) -> Iterator[str]:
    """Where the thresholds are new, as a run's always are."""
    if config.changes_promise or holds_a_run(config.folder):
        yield from _new_promise(model)
        if model.thresholds.answers_nothing:
            raise AnswersNothing


def export_calibrator(config: ExportConfig) -> Iterator[str]:
    """Of predictions."""
    if config.onnx:
        raise TstError(f"{config.folder} was calibrated from predictions, so it has no network for --onnx.")
    if not speaks():
        return
    _check_outputs(config)
    model = ServedLogits.open_with(config.folder, config)
    yield from _export_folder(model, config)
    yield from _promise_made(model, config)


def export_model(config: ExportConfig, start_runtime: Callable[[], "Runtime"]) -> Iterator[str]:
    """Yields a line for each thing that it has written."""
    if speaks():
        _check_outputs(config)
    model = open_served(config.folder, config, config.trust, start_runtime, "cpu", ignore)
    if not speaks():  # Under a launcher, all processes serve a run, and one writes.
        return
    yield from _export_folder(model, config)
    if config.onnx:
        line = f"Wrote {config.onnx}."
        if (difference := CalibratedModel(model).export_onnx(config.onnx, overwrite=config.overwrite)) is not None:
            line += f" In onnxruntime its probabilities were within {difference:.1e} of PyTorch's, when it was made."
        if isinstance(model.network, OnnxNetwork) and not model.network.has_all_outputs:
            warn(f"{config.folder} was stored as ONNX without the outputs `decision` and `shortlist`. {RECALIBRATE}")
        yield line
    yield from _promise_made(model, config)
