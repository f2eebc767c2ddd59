"""The public functions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from torch import nn

from tst_utils.config.job_settings import CalibrateConfig, ScoreConfig, ServingOptions
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.errors import TstError
from tst_utils.jobs.score import Score, score_predictions
from tst_utils.serving.calibrated_model import CalibratedModel, open_model


def calibrate(
    model: str | Path | nn.Module,
    data: str | Path,
    out: str | Path,
    *,
    classes: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    **settings: Any,
) -> CalibratedModel:
    """Do what `tst calibrate` does, and return the calibrated model.

    `model` is `hf:...`, `timm:...`, a run's folder, or an nn.Module that ends in a linear layer. A module needs its
    `preprocessing`, and `classes` names its outputs; without them a new classifier is trained. `settings` are the
    command's other flags, such as `error_rate=0.01`.
    """
    from tst_utils.jobs.calibrate import from_images as job
    from tst_utils.jobs.calibrate.subject import Subject
    from tst_utils.serving.onnx import require_onnx

    name = f"module:{type(model).__name__}" if isinstance(model, nn.Module) else str(model)
    config = CalibrateConfig.from_dict(settings | {"model": name, "data": str(data), "out": out})
    config.check_limits()
    if not isinstance(model, nn.Module):
        if classes is not None or preprocessing is not None:
            raise TstError(f"{name} brings its own classes and preprocessing. Those arguments are for an nn.Module.")
        job.calibrate(config, lambda: Subject.named(name))
    elif preprocessing is None:
        raise TstError("An nn.Module needs its preprocessing, such as Preprocessing.of(224, mean, std, resize=256).")
    else:
        require_onnx("Storing an nn.Module without its code")
        outputs = None if classes is None else tuple(map(str, classes))
        job.calibrate(config, lambda: Subject.of_module(model, outputs, preprocessing))
    return load(out)


def load(
    folder: str | Path, *, head: str | None = None, error_rate: float | None = None, device: str | None = None
) -> CalibratedModel:
    """Open a calibrated model, or a run with one of its rows as `head`. The default device is a GPU if there is one."""
    return open_model(Path(folder), ServingOptions(head=head, error_rate=error_rate), device)


def score(predictions: Any, labels: Any, *, kind: Literal["auto", "logits", "probs"] = "auto", bins: int = 10) -> Score:
    """Metrics and intervals for predictions of (images, classes), or of (images,) for the second of two classes."""
    ScoreConfig(predictions=Path(), kind=kind, bins=bins)
    return score_predictions(predictions, labels, kind, bins)[0]
