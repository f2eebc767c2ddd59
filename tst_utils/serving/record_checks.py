"""Checks of calibrated.yaml, which people do edit."""

import math
import reprlib
from typing import Any

from tst_utils.config.names import check_classes
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.errors import TstError, unknown_name
from tst_utils.serving.decider import NEVER

CALIBRATOR_KINDS = ("linear", "head", "shift-temperature")
# A cosine can pass 1 by rounding, and a bound of -2 or 2 is a fair way to turn the verdict off or on.
THRESHOLD_RANGES = {"error_rate": (0, 1), "abstain_below": (0, NEVER), "ood_acceptance": (0, 1), "ood_below": (-2, 2)}
TYPE_NAMES = {
    str: "text",
    dict: "a set of `name: value` lines",
    list: "a list",
    int: "a whole number",
    bool: "true or false",
}


def _field(record: dict[str, Any], name: str, kind: type) -> Any:
    if name not in record:
        raise TstError(f"`{name}` is missing.")
    if type(record[name]) is not kind:
        raise TstError(f"`{name}` must be {TYPE_NAMES[kind]}, not {reprlib.repr(record[name])}.")
    return record[name]


def _check_thresholds(thresholds: dict[str, Any]) -> None:
    for name in thresholds.keys() - THRESHOLD_RANGES.keys():
        raise unknown_name("threshold", str(name), THRESHOLD_RANGES)
    for name, (low, high) in THRESHOLD_RANGES.items():
        value = thresholds.get(name, math.nan)
        if type(value) not in (int, float) or not low <= value <= high:
            raise TstError(
                f"`{name}` must be a number from {low} to {high:g}, not {reprlib.repr(thresholds.get(name))}."
            )


def _check_calibrator(calibrator: dict[str, Any]) -> None:
    if (kind := _field(calibrator, "kind", str)) not in CALIBRATOR_KINDS:
        raise unknown_name("kind of calibrator", kind, CALIBRATOR_KINDS)
    if kind == "head":
        shape = _field(calibrator, "shape", dict)
        for name in ("features", "classes", "latent_dim", "layers"):
            _field(shape, name, int)
        _field(shape, "variational", bool)
        _field(calibrator, "seeds", list)


def check_model_record(record: dict[str, Any]) -> None:
    check_classes(record.get("classes"))
    _field(record, "method", str)
    _check_thresholds(_field(record, "thresholds", dict))
    backbone = _field(record, "backbone", dict)
    _field(backbone, "digest", str)
    Preprocessing.from_dict(_field(backbone, "preprocessing", dict))
    if _field(backbone, "architecture", str) != "onnx":
        _field(backbone, "outputs", int)
        _check_calibrator(_field(record, "calibrator", dict))


def check_origin(origin: Any) -> None:
    """Serving does not need this part. A repeated calibration does."""
    record = {"ood": {}, "left_out": 0} | _field({"origin": origin}, "origin", dict)
    for name, kind in {"settings": dict, "inputs": str, "ood": dict, "left_out": int, "choice": str}.items():
        _field(record, name, kind)
    for sentence in _field(record, "summary", list):
        _field({"summary": sentence}, "summary", str)
