"""`tst export`: a folder that stands alone, an ONNX model, or a plain checkpoint."""

from collections.abc import Iterator
from pathlib import Path

from tst_utils.commands.served_model import files_behind, open_any, show_beside, with_local_folder
from tst_utils.config.commands import ExportConfig
from tst_utils.config.names import holds_a_run
from tst_utils.console import is_main_process, warn
from tst_utils.decisions.thresholds import promise_sentences
from tst_utils.errors import AnswersNothing, TstError
from tst_utils.libraries import require
from tst_utils.serving.folder import is_onnx_alone, takes_predictions
from tst_utils.serving.model import RECALIBRATE, AnyModel, CalibratedModel, save_model
from tst_utils.serving.onnx_backend import OnnxBackend, check_onnx_output
from tst_utils.storage.files import real_path
from tst_utils.storage.ownership import MODEL_ONNX, check_checkpoint_folder, check_new_model


def main(config: ExportConfig) -> None:
    config = with_local_folder(config)
    if takes_predictions(config.folder) and (config.onnx or config.checkpoint):
        wanted = "--onnx" if config.onnx else "--checkpoint"
        raise TstError(f"{config.folder} was calibrated from predictions, so it has no network for {wanted}.")
    if is_main_process():
        _check_outputs(config)
    model = open_any(config.folder, config)
    if not is_main_process():  # Under a launcher, all processes serve a run, and one writes.
        return
    if config.checkpoint and isinstance(model, CalibratedModel):
        show_beside(config.onnx, "\n".join(_export_checkpoint(model, config.checkpoint, config)))
    if config.out:
        save_model(model, config.out, config.overwrite)
        show_beside(config.onnx, f"Wrote {config.out}.")
    if config.onnx and isinstance(model, CalibratedModel):
        show_beside(config.onnx, _export_onnx(model, config.onnx, config))
    has_new_thresholds = config.changes_promise or holds_a_run(config.folder)
    if has_new_thresholds and (config.out or config.onnx):
        for line in _new_promise(model):
            show_beside(config.onnx, line)
        if model.thresholds.answers_nothing:
            raise AnswersNothing


def _check_outputs(config: ExportConfig) -> None:
    """Refuse them before the model is opened, which for a run takes a pass over its images."""
    if config.out:
        check_new_model(config.out, config.overwrite, config.folder)
    if config.checkpoint:
        check_checkpoint_folder(config.checkpoint)
    # The folder's own ONNX model may be what is asked for, and then `export_onnx` has nothing to do.
    if config.onnx and real_path(config.onnx) != real_path(config.folder / MODEL_ONNX):
        check_onnx_output(config.onnx, config.overwrite, files_behind(config.folder))


def _export_checkpoint(model: CalibratedModel, folder: Path, config: ExportConfig) -> list[str]:
    require("--checkpoint", "torch")
    from tst_utils.serving.checkpoint_export import export_checkpoint

    if isinstance(model.backend, OnnxBackend):
        if not model.record or is_onnx_alone(model.record):
            raise TstError(f"{config.folder} is stored as ONNX alone, so it has no weights for --checkpoint.")
        model = CalibratedModel.open_weights(config.folder, "cpu", config.trust)
    return export_checkpoint(model, folder, config.overwrite)


def _export_onnx(model: CalibratedModel, path: Path, config: ExportConfig) -> str:
    """Write the file, and return the line that says so."""
    line = f"Wrote {path}."
    difference = model.export_onnx(path, overwrite=config.overwrite, with_preprocessing=config.with_preprocessing)
    if difference is not None:
        line += f" In onnxruntime its probabilities were within {difference:.1e} of PyTorch's, when it was made."
    if isinstance(model.backend, OnnxBackend) and not model.backend.graph.has_all_outputs:
        warn(f"{config.folder} was stored as ONNX without the outputs `decision` and `shortlist`. {RECALIBRATE}")
    return line


def _new_promise(model: AnyModel) -> Iterator[str]:
    held_out, cutoffs = model.held_out, model.thresholds.cutoffs(len(model.classes))
    assert held_out is not None
    yield from promise_sentences(model.thresholds, held_out, model.classes)
    answered = held_out.answered(model.thresholds).mean()
    line = f"It answers {answered:.1%} of the {len(held_out):,} held-out images."
    if model.thresholds.promise.coverage:
        line += f" Their shortlists have {cutoffs.shortlists(held_out.outputs).sum(1).mean():.2f} classes on average."
    yield line
