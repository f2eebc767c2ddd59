"""The public functions. Each imports its command when it is called, so that those on arrays work without torch."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tst_utils.commands.startup import new_runtime
from tst_utils.config.commands import CalibrateConfig, CheckConfig, FitConfig, ServingOptions
from tst_utils.config.flags import ErrorRate
from tst_utils.config.names import IN_MEMORY, PredictionKind
from tst_utils.config.stages import DEFAULT_BINS, checked_bins
from tst_utils.console import say
from tst_utils.data.predictions import from_python
from tst_utils.errors import TstError
from tst_utils.libraries import naming_missing_libraries
from tst_utils.serving.hub import located

if TYPE_CHECKING:
    from torch import nn
    from transformers import ImageProcessingMixin

    from tst_utils.commands.score import Score
    from tst_utils.data.preprocessing import Preprocessing
    from tst_utils.serving.model import CalibratedModel, FittedCalibrator


@naming_missing_libraries()
def calibrate(
    model: "str | Path | nn.Module",
    data: Any,
    out: str | Path,
    *,
    classes: Sequence[str] | str | Path | None = None,
    preprocessing: "Preprocessing | ImageProcessingMixin | None" = None,
    **settings: Any,
) -> "CalibratedModel":
    """Do what `tst calibrate` does, and return the calibrated model.

    `model` is what --model takes, or an nn.Module. `data` is what --data takes, a torch or Hugging Face data set, a
    DataLoader, (images, labels), or a mapping from splits to those. `classes` names the model's outputs, as a list or a
    file. `preprocessing` may take the place of `image_size`, `mean`, `std` and the like. A transformers or timm module
    has its own of both, and any other gets a new classifier without `classes`.
    `settings` are the command's other flags, such as `weights="best.pth"` or `error_rate=0.01`.
    """
    from torch import nn

    from tst_utils.commands.calibrate import calibrate_model
    from tst_utils.commands.served_model import serving_device
    from tst_utils.serving.model import CalibratedModel

    module = model if isinstance(model, nn.Module) else None
    name = str(model) if module is None else f"module:{type(model).__name__}"
    file, names = (classes, None) if isinstance(classes, str | Path) else (None, classes)
    place, images = (str(data), None) if isinstance(data, str | Path) else (IN_MEMORY, data)
    config = CalibrateConfig.from_dict(settings | {"model": name, "data": place, "out": out, "classes": file})
    config.check_limits()
    calibrate_model(config, new_runtime(), images, module=module, classes=names, preprocessing=preprocessing)
    return CalibratedModel.open(config.out, serving_device(), config.trust, say)


@naming_missing_libraries()
def load(
    folder: str | Path,
    *,
    head: str | None = None,
    error_rate: ErrorRate | None = None,
    device: str | None = None,
    trust_code: bool = False,
) -> "CalibratedModel":
    """Open a calibrated model's folder, an exported .onnx file, hf:OWNER/NAME, or a run with one of its rows as `head`.

    The default device is a GPU if there is one. On a CPU, a calibrated model runs in onnxruntime, without torch.
    """
    from tst_utils.commands.served_model import open_model

    options = ServingOptions(head=head, error_rate=error_rate, trust_code=trust_code)
    return open_model(located(Path(folder)), options, partial(new_runtime, device == "cpu"), device)


@naming_missing_libraries()
def fit(
    predictions: Any,
    labels: Any,
    *,
    method: str = "auto",
    error_rate: ErrorRate | None = None,
    confidence: float | None = None,
    coverage: float | None = None,
    per_class: bool = False,
    kind: PredictionKind = "auto",
    classes: Sequence[str] | None = None,
    groups: Any = None,
    split_seed: int = 0,
) -> "FittedCalibrator":
    """Calibrate logits or probabilities of (images, classes), or of (images,) for the second of two classes.

    `method` is `auto`, which chooses as `tst calibrate` does, a calibrator's name, or FILE.py:NAME. Labels are
    positions of columns, or names among `classes` or a DataFrame's columns. `groups` has an id for each row, such as
    its patient's: rows with one id count as one image.

    With `error_rate` or `coverage`, half of the rows are set aside to prove them. `confidence` is 0.95 by default. If
    the rate cannot be proved, the calibrator answers nothing, and its `guaranteed` is false.
    """
    from tst_utils.commands.calibrate import fit_arrays

    config = FitConfig(
        method=method,
        error_rate=error_rate,
        confidence=confidence,
        coverage=coverage,
        per_class=per_class,
        split_seed=split_seed,
    )
    return fit_arrays(from_python(predictions, labels, kind, classes, groups=groups), config)


@naming_missing_libraries()
def load_calibrator(folder: str | Path, *, trust_code: bool = False) -> "FittedCalibrator":
    """Open what `FittedCalibrator.save` or `tst calibrate --predictions` wrote."""
    from tst_utils.serving.model import FittedCalibrator

    return FittedCalibrator.open(located(Path(folder)), ServingOptions(trust_code=trust_code).trust)


@naming_missing_libraries()
def check(
    model: "CalibratedModel | FittedCalibrator | str | Path",
    data: Any,
    labels: Any = None,
    *,
    groups: Any = None,
    **settings: Any,
) -> dict[str, Any]:
    """Do what `tst check` does, and return what its --json prints.

    `data` is a path as the command takes it. Or it is images in any form that `calibrate` takes, or for a calibrator
    an array of predictions, with any `labels` and `groups`. With a log, `labels` may be the path of a table.
    `settings` are the command's other flags, such as `out="report"`.
    """
    from tst_utils.commands.check import check_model, write_reweighted
    from tst_utils.serving.folder import takes_predictions
    from tst_utils.serving.model import AnyModel

    name, is_place = model if isinstance(model, str | Path) else "the model", isinstance(data, str | Path)
    if is_place and isinstance(labels, str | Path):
        settings, labels = settings | {"labels": labels}, None
    if data is None or (is_place and (labels is not None or groups is not None)):
        raise TstError("Give `data` as a path, without `labels` and `groups`, or as images or predictions in memory.")
    config = CheckConfig.from_dict(settings | {"folder": name, "data": str(data) if is_place else IN_MEMORY})
    if config.fail_on_drift:
        raise TstError("fail_on_drift is for the command. Here, read the result's `drift` and `promise_contradicted`.")
    if isinstance(model, str | Path):
        place = located(config.folder)
        opener = load_calibrator if takes_predictions(place) else partial(load, device=config.device)
        model = opener(place, trust_code=config.trust_code)
    if not isinstance(model, AnyModel):
        raise TstError(f"Expected a calibrated model, a fitted calibrator or a path, not {type(model).__name__}.")
    findings = check_model(model, config, None if is_place else data, labels, groups)
    if config.reweight:
        write_reweighted(findings, config)
    return findings.to_dict()


@naming_missing_libraries()
def score(
    predictions: Any, labels: Any, *, kind: PredictionKind = "auto", bins: int = DEFAULT_BINS, groups: Any = None
) -> "Score":
    """Metrics and intervals for predictions of (images, classes), or of (images,) for the second of two classes."""
    from tst_utils.commands.score import score_predictions

    given = from_python(predictions, labels, kind, by_position=True, groups=groups)
    return score_predictions(given, checked_bins(bins))[0]
