"""`tst export`: a folder that stands alone, an ONNX model, or both."""

from collections.abc import Callable, Iterator

from tst_utils.config.job_settings import ExportConfig
from tst_utils.jobs.open_folder import open_model
from tst_utils.training.runtime import Runtime


def export_model(config: ExportConfig, start_runtime: Callable[[], Runtime]) -> Iterator[str]:
    """Yields a line for each thing that it has written."""
    model = open_model(config.folder, config, config.trust, start_runtime)
    if config.out:
        model.save(config.out)
        yield f"Wrote {config.out}."
    if config.onnx:
        line = f"Wrote {config.onnx}."
        if (difference := model.export_onnx(config.onnx)) is not None:
            line += f" In onnxruntime its probabilities are within {difference:.1e} of PyTorch's."
        yield line
