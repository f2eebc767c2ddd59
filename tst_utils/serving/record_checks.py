"""Checks of calibrated.yaml, which people do edit."""

import math
import reprlib
from collections.abc import Collection, Sequence
from dataclasses import fields
from typing import Any

from tst_utils.config.names import check_classes
from tst_utils.data.predictions import PredictionForm, Reading
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.decisions.thresholds import ALL_CLASSES, NEVER, TOP_CLASS_ONLY
from tst_utils.errors import TstError, unknown_name
from tst_utils.registry import CALIBRATORS
from tst_utils.storage.formats import checked_field

# A cosine can pass 1 by rounding, and a bound of -2 or 2 is a fair way to turn the verdict off or on.
THRESHOLD_RANGES = {
    "error_rate": (0, 1),
    "confidence": (0, 1),
    "coverage": (0, 1),
    "abstain_below": (0, NEVER),
    "shortlist_from": (ALL_CLASSES, TOP_CLASS_ONLY),
    "ood_acceptance": (0, 1),
    "ood_below": (-2, 2),
    "class_bias": (-1e6, 1e6),
}
RATES = ("error_rate", "confidence", "coverage")
BY_CLASS = ("abstain_below", "shortlist_from", "class_bias")
PRECISIONS = ("fp32", "fp16", "bf16")
SWITCHES = ("per_class", "guaranteed")


def _check_thresholds(thresholds: dict[str, Any], classes: int, optional: Collection[str]) -> None:
    for name in thresholds.keys() - {*THRESHOLD_RANGES, *SWITCHES}:
        raise unknown_name("threshold", str(name), [*THRESHOLD_RANGES, *SWITCHES])
    for name in SWITCHES:
        checked_field(thresholds, name, bool)
    for name, (low, high) in THRESHOLD_RANGES.items():
        given = thresholds.get(name, math.nan)
        if given is None and name in optional:
            continue
        is_by_class = name in BY_CLASS and isinstance(given, list) and len(given) == classes
        for value in given if is_by_class else [given]:
            if type(value) not in (int, float) or not low <= value <= high or (name in RATES and value in (0, 1)):
                wanted = f"between {low} and {high}" if name in RATES else f"from {low:g} to {high:g}"
                wanted += ", or a list of one for each class" if name in BY_CLASS else ""
                raise TstError(f"`{name}` must be a number {wanted}, not {reprlib.repr(thresholds.get(name))}.")


def _check_calibrator(calibrator: dict[str, Any]) -> None:
    CALIBRATORS.check(checked_field(calibrator, "kind", str))


def _check_backbone(backbone: dict[str, Any]) -> None:
    checked_field(backbone, "digest", str)
    Preprocessing.from_dict(checked_field(backbone, "preprocessing", dict))
    if checked_field(backbone, "architecture", str) != "onnx":
        checked_field(backbone, "outputs", int)
    if (precision := backbone.get("precision", "fp32")) not in PRECISIONS:
        raise unknown_name("`precision`", str(precision), PRECISIONS)
    checked_field({"mirror": False} | backbone, "mirror", bool)
    for hook in checked_field({"taps": []} | backbone, "taps", list):
        for name in ("position", "channels"):
            checked_field(checked_field({"taps": hook}, "taps", dict), name, int)


def _check_onnx(onnx: dict[str, Any]) -> None:
    checked_field(onnx, "refused" if "refused" in onnx else "digest", str)


def _check_predictions(form: dict[str, Any], classes: tuple[str, ...]) -> None:
    if "columns" not in form or form.get("kind") not in ("logits", "probs"):
        raise TstError("`predictions` must have a `kind`, which is logits or probs, and its `columns`.")
    check_class_count(classes, max(2, checked_field(form, "columns", int)))
    form = {"floor": 0.5, "like_probabilities": False, "reading": {}} | form
    reading = checked_field(form, "reading", dict)
    for part, known in ((form, PredictionForm), (reading, Reading)):
        for name in part.keys() - set(names := [field.name for field in fields(known)]):
            raise unknown_name("entry of `predictions`", str(name), names)
    checked_field(form, "like_probabilities", bool)
    if type(form["floor"]) is not float or not 0 < form["floor"] < 1:
        raise TstError("`floor` must be a number between 0 and 1.")
    for name, value in reading.items():
        for text in checked_field(reading, name, list) if name in ("score_columns", "headers") else [value or ""]:
            checked_field({name: text}, name, str)
    if len(reading.get("headers", ())) not in (0, form["columns"]):
        raise TstError("`headers` must have a name for each of the `columns`, or none.")


def check_class_count(classes: Sequence[str], outputs: int) -> None:
    if len(classes) != outputs:
        raise TstError(f"`classes` has {len(classes)} names, and the model {outputs} outputs.")


def check_model_record(record: dict[str, Any]) -> None:
    classes = check_classes(record.get("classes"))
    checked_field(record, "method", str)
    thresholds = checked_field(record, "thresholds", dict)
    if "predictions" in record:
        _check_thresholds(thresholds, len(classes), optional=("error_rate", "coverage", "ood_acceptance", "ood_below"))
        _check_predictions(checked_field(record, "predictions", dict), classes)
    else:
        backbone = checked_field(record, "backbone", dict)
        without_features = ("ood_acceptance", "ood_below") if backbone.get("features") is False else ()
        _check_thresholds(thresholds, len(classes), optional=("error_rate", "coverage", *without_features))
        _check_backbone(backbone)
        if "onnx" in record:
            _check_onnx(checked_field(record, "onnx", dict))
    if "predictions" in record or record["backbone"]["architecture"] != "onnx":
        _check_calibrator(checked_field(record, "calibrator", dict))


def check_origin(origin: Any) -> None:
    """Serving does not need this part. A repeated calibration does."""
    record = {"ood": {}, "left_out": 0, "code": {}} | checked_field({"origin": origin}, "origin", dict)
    for name, kind in {
        "settings": dict,
        "inputs": str,
        "ood": dict,
        "left_out": int,
        "code": dict,
        "choice": str,
    }.items():
        checked_field(record, name, kind)
    for sentence in checked_field(record, "summary", list):
        checked_field({"summary": sentence}, "summary", str)
