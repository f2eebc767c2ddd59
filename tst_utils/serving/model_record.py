"""A calibrated folder's record, calibrated.yaml."""

from pathlib import Path
from typing import Any

from tst_utils.calibrators.base import references_in
from tst_utils.errors import checking
from tst_utils.serving.held_out_file import save_held_out
from tst_utils.serving.record_checks import check_model_record
from tst_utils.serving.shipped import Shipped
from tst_utils.storage.formats import MODEL_FORMAT
from tst_utils.storage.ownership import CLASSIFIER_ONNX, MODEL_ONNX, MODEL_RECORD, USERS_ONNX


def read_model_record(folder: Path) -> dict[str, Any]:
    record = MODEL_FORMAT.read(folder / MODEL_RECORD)
    with checking(folder / MODEL_RECORD):
        check_model_record(record)
    return record


def takes_predictions(folder: Path) -> bool:
    """Whether the folder holds a calibrator of given predictions, and so no backbone."""
    return (folder / MODEL_RECORD).exists() and "predictions" in read_model_record(folder)


def is_stored_network(path: Path) -> bool:
    if path.name not in (MODEL_ONNX, CLASSIFIER_ONNX) or not (path.parent / MODEL_RECORD).exists():
        return False
    record = read_model_record(path.parent)
    architecture = record.get("backbone", {}).get("architecture")
    if path.name == CLASSIFIER_ONNX:
        return architecture == USERS_ONNX
    return architecture == "onnx" or "digest" in record.get("onnx", {})


def write_model_record(folder: Path, model: Shipped, parts: dict[str, Any]) -> None:
    """With the held-out figures. The record comes last, so a folder that has one is whole."""
    record = {"method": model.method, "thresholds": model.thresholds.to_dict(), **save_held_out(model.held_out, folder)}
    if calibrator := parts.get("calibrator"):  # A user's code is found by its digest, in the folder's own copy.
        names = {key: Path(reference).name for key, reference in references_in(calibrator).items()}
        parts = parts | {"calibrator": calibrator | names}
    MODEL_FORMAT.write(folder / MODEL_RECORD, record | parts | {"classes": list(model.classes)})
