"""`tst export`: a folder that stands alone, an ONNX model, or both."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tst_utils.commands.served_model import files_behind, open_calibrator, open_model, show_beside
from tst_utils.commands.startup import start_runtime
from tst_utils.config.commands import ExportConfig
from tst_utils.config.names import holds_a_run
from tst_utils.console import ignore, is_main_process, warn
from tst_utils.decisions.thresholds import promise_sentences
from tst_utils.errors import AnswersNothing, TstError
from tst_utils.serving.folder import takes_predictions
from tst_utils.serving.model import RECALIBRATE, AnyModel, CalibratedModel, save_model
from tst_utils.serving.onnx_backend import OnnxBackend, check_onnx_output
from tst_utils.storage.files import real_path
from tst_utils.storage.ownership import MODEL_ONNX, check_new_model


def main(config: ExportConfig) -> None:
    of_predictions = takes_predictions(config.folder)
    if of_predictions and config.onnx:
        raise TstError(f"{config.folder} was calibrated from predictions, so it has no network for --onnx.")
    if is_main_process():
        _check_outputs(config)
    model: AnyModel
    if of_predictions:
        model = open_calibrator(config.folder, config)
    else:
        model = open_model(config.folder, config, start_runtime, "cpu", ignore)
    if not is_main_process():  # Under a launcher, all processes serve a run, and one writes.
        return
    if config.out:
        save_model(model, config.out, config.overwrite)
        show_beside(config.onnx, f"Wrote {config.out}.")
    if config.onnx and isinstance(model, CalibratedModel):
        show_beside(config.onnx, _export_onnx(model, config.onnx, config))
    if config.changes_promise or holds_a_run(config.folder):  # The thresholds are new.
        for line in _new_promise(model):
            show_beside(config.onnx, line)
        if model.thresholds.answers_nothing:
            raise AnswersNothing


def _check_outputs(config: ExportConfig) -> None:
    """Refuse them before the model is opened, which for a run takes a pass over its images."""
    if config.out:
        check_new_model(config.out, config.overwrite, config.folder)
    # The folder's own ONNX model may be what is asked for, and then `export_onnx` has nothing to do.
    if config.onnx and real_path(config.onnx) != real_path(config.folder / MODEL_ONNX):
        check_onnx_output(config.onnx, config.overwrite, files_behind(config.folder))


def _export_onnx(model: CalibratedModel, path: Path, config: ExportConfig) -> str:
    """Write the file, and return the line that says so."""
    line = f"Wrote {path}."
    if (difference := model.export_onnx(path, overwrite=config.overwrite)) is not None:
        line += f" In onnxruntime its probabilities were within {difference:.1e} of PyTorch's, when it was made."
    if isinstance(model.backend, OnnxBackend) and not model.backend.graph.has_all_outputs:
        warn(f"{config.folder} was stored as ONNX without the outputs `decision` and `shortlist`. {RECALIBRATE}")
    return line


def _new_promise(model: AnyModel) -> Iterator[str]:
    held_out, cutoffs = model.held_out, model.thresholds.cutoffs(len(model.classes))
    assert held_out is not None
    yield from promise_sentences(model.thresholds, held_out, model.classes)
    answered = np.mean(held_out.may_answer(model.thresholds) & ~cutoffs.abstains(held_out.outputs))
    line = f"It answers {answered:.1%} of the {len(held_out):,} held-out images."
    if model.thresholds.promise.coverage:
        line += f" Their shortlists have {cutoffs.shortlists(held_out.outputs).sum(1).mean():.2f} classes on average."
    yield line
