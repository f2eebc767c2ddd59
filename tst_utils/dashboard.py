"""What TensorBoard shows: the curves, a reliability diagram as training goes on, and the table of its HParams tab."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.plugins.hparams import summary_v2 as hparams
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from torch.utils.tensorboard import SummaryWriter

from tst_utils.config.names import printable
from tst_utils.evaluation.results import Evaluation
from tst_utils.registry import BACKBONES, BASE_MODEL, LOSSES
from tst_utils.report.drawing import Figure
from tst_utils.report.figures import SHIFT_FIGURES, reliability_chart
from tst_utils.storage.files import remove
from tst_utils.training.run import Run
from tst_utils.training.tracking import Figures

LEAST_STEPS_A_DIAGRAM = 10  # Drawing one takes as long as a few steps of a small model.

# The HParams tab opens with the leading settings, and the first five figures. The others can be ticked.
LEADING = ("model", "loss", "augment", "seed", "calibrator")
SETTINGS = (*LEADING, "dataset", "mixup", "label_smoothing", "epochs", "lr")
FINAL = "verdict/"  # Tags are shown in alphabetical order, and these single points should follow the curves.
FINAL_FIGURES = (
    *("val/accuracy", "val/ece", "test/accuracy", "test/ece", "test/nll"),
    *("val/nll", "shift/ece", "shift-synthetic/ece", "ood/auroc"),
)


def log_epoch(
    writer: SummaryWriter, epoch: int, training: Figures, validation: Figures, with_diagram: bool = False
) -> None:
    for part, figures in (("train", training), ("val", validation)):
        for name, value in figures.items():
            writer.add_scalar(f"{part}/{name}", value, epoch)
    if with_diagram:
        chart = reliability_chart(f"Validation set, epoch {epoch}", validation.reliability, validation["ece"])
        writer.add_image("val/reliability", Figure("", "", "", [chart]).pixels(), epoch, dataformats="HWC")
    writer.flush()


def is_diagram_due(epoch: int, epochs: int, steps: int, most: int) -> bool:
    """Whether this is the last epoch, or one of up to `most` evenly spaced ones. An epoch has so many `steps`."""
    return epoch == epochs or epoch % math.ceil(max(epochs / most, LEAST_STEPS_A_DIAGRAM / steps)) == 0


def log_result(run: Run) -> None:
    """Give a run its line in the HParams tab as soon as it is trained."""
    remove(folder := run.events / "result")
    _log_line(folder, run, BASE_MODEL, {f"val/{name}": value for name, value in run.result.validation.items()})


def log_evaluation(run: Run, name: str, evaluation: Evaluation, pictures: Sequence[Path]) -> None:
    """Replace the events of this name with an evaluation's pictures, and a line in the HParams tab for each row."""
    remove(folder := run.events / name)
    is_synthetic = evaluation.shift == "synthetic"
    remove(run.events / "result")  # The base model's line here has all that it had.
    if pictures:
        with SummaryWriter(str(folder), purge_step=0) as writer:
            for png in pictures:
                suffix = "-synthetic" if is_synthetic and png.stem in SHIFT_FIGURES else ""
                pixels = np.asarray(Image.open(png).convert("RGB"))
                writer.add_image(f"diagrams/{png.stem}{suffix}", pixels, 0, dataformats="HWC")
    names = {"shift": "shift-synthetic"} if is_synthetic else {}
    for row in evaluation.rows:
        figures = {
            f"{names.get(data, data)}/{metric}": row.mean(data, metric)
            for data, by_metric in row.figures.items()
            for metric in by_metric
        }
        _log_line(folder / row.label, run, row.label, figures)


def _log_line(folder: Path, run: Run, calibrator: str, figures: Mapping[str, float]) -> None:
    """One line of the HParams tab. TensorBoard takes its columns from any one line, so all lines have the same."""
    config = run.config
    names = {"model": BACKBONES.label(config.model), "loss": LOSSES.label(config.loss), "dataset": config.dataset}
    values: dict[str, Any] = vars(config) | {name: printable(Path(own).name) for name, own in names.items()}
    values = {name: (values | {"calibrator": calibrator})[name] for name in SETTINGS}
    # Lines with one id are shown as one, so studies that share a run do not repeat it.
    trial = f"{printable(run.folder.absolute().name)}/{calibrator} ({run.weights_digest[:4]})"
    with SummaryWriter(str(folder), purge_step=0) as writer:
        for summary in (_columns(values), hparams.hparams_pb(values, trial)):
            writer.file_writer.add_summary(summary)
        for name in FINAL_FIGURES:
            if name in figures:
                writer.add_scalar(FINAL + name, figures[name], 0)


def _columns(values: Mapping[str, object]) -> Any:
    """The tab's columns. TensorBoard's own helper cannot say which lead: those that it calls `differs`."""
    summary = hparams.hparams_config_pb([], [hparams.Metric(FINAL + name, display_name=name) for name in FINAL_FIGURES])
    stored = summary.value[0].metadata.plugin_data
    content = HParamsPluginData.FromString(stored.content)
    for name, value in values.items():
        kind = "DATA_TYPE_STRING" if isinstance(value, str) else "DATA_TYPE_FLOAT64"
        content.experiment.hparam_infos.add(name=name, type=kind, differs=name in LEADING)
    stored.content = content.SerializeToString()
    return summary
