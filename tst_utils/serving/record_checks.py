"""What calibrated.yaml must hold. It is checked whenever it is read, since people do edit it."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field

from tst_utils.config.flags import Rate, ServedPrecision
from tst_utils.config.names import check_classes
from tst_utils.config.options import validated
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.decisions.thresholds import ALL_CLASSES, NEVER, TOP_CLASS_ONLY
from tst_utils.errors import TstError
from tst_utils.storage.formats import checked_field

T = TypeVar("T")
ByClass = Annotated[list[T], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
"""One value for all classes, or a list of one for each."""
Moderate = Annotated[float, Field(ge=-1e6, le=1e6)]


class _Part(BaseModel, allow_inf_nan=False, defer_build=True):
    """A part of the record. An entry with a default may be left out."""


class _Thresholds(_Part, extra="forbid"):
    error_rate: Rate | None
    confidence: Rate
    coverage: Rate | None
    per_class: bool
    guaranteed: bool
    abstain_below: ByClass[Annotated[float, Field(ge=0, le=NEVER)]]
    shortlist_from: ByClass[Annotated[float, Field(ge=ALL_CLASSES, le=TOP_CLASS_ONLY, allow_inf_nan=True)]]
    class_bias: ByClass[Moderate]
    ood_acceptance: Annotated[float, Field(ge=0, le=1)] | None
    # A cosine can pass 1 by rounding, and a bound of -2 or 2 is a fair way to turn the verdict off or on.
    ood_below: Annotated[float, Field(ge=-2, le=2)] | None
    unusual_above: Moderate | None
    margin_offset: Moderate
    margin_slope: Moderate


class _Hook(_Part):
    position: int
    channels: int


class _Backbone(_Part):
    architecture: str
    digest: str
    preprocessing: dict
    precision: ServedPrecision = "fp32"
    mirror: bool = False
    taps: list[_Hook] = Field(default_factory=list)


class _Linear(_Part, extra="forbid"):
    method: str
    nll: float
    served_nll: float
    images: int


class _Reading(_Part, extra="forbid"):
    score_columns: list[str] = Field(default_factory=list)
    headers: list[str] = Field(default_factory=list)
    label_column: str | None = None
    group_column: str | None = None
    kind_of: str | None = None


class _Predictions(_Part, extra="forbid"):
    kind: Literal["logits", "probs"]
    columns: int
    floor: Rate = 0.5
    like_probabilities: bool = False
    reading: _Reading = Field(default_factory=_Reading)


class _Origin(_Part):
    settings: dict
    code: dict
    inputs: str
    ood: dict
    left_out: int
    summary: list[str]
    choice: str


def check_model_record(record: dict[str, Any]) -> None:
    """Check all that serving reads, for a model of images or a calibrator of predictions."""
    classes = check_classes(record.get("classes"))
    checked_field(record, "method", str)
    _check_thresholds(checked_field(record, "thresholds", dict), classes)
    if "predictions" in record:
        _check_predictions(checked_field(record, "predictions", dict), classes)
    else:
        _check_network(record)
    if "predictions" in record or record["backbone"]["architecture"] != "onnx":
        checked_field(checked_field(record, "calibrator", dict), "kind", str)  # An ONNX model runs without its code.


def check_origin(origin: Any) -> None:
    """Check the part that says what a calibration was made from. Only a repeated calibration reads it."""
    validated(checked_field({"origin": origin}, "origin", dict), _Origin, strict=True)


def check_class_count(classes: Sequence[str], outputs: int) -> None:
    if len(classes) != outputs:
        raise TstError(f"`classes` has {len(classes)} names, and the model {outputs} outputs.")


def _check_thresholds(thresholds: dict[str, Any], classes: Sequence[str]) -> None:
    validated(thresholds, _Thresholds, strict=True)
    for name, value in thresholds.items():
        if isinstance(value, list) and len(value) != len(classes):
            raise TstError(f"`{name}` must be a number, or a list of one for each class, not of {len(value)}.")


def _check_predictions(stored: dict[str, Any], classes: Sequence[str]) -> None:
    form = validated(stored, _Predictions, strict=True)
    check_class_count(classes, max(2, form.columns))
    if len(form.reading.headers) not in (0, form.columns):
        raise TstError("`headers` must have a name for each of the `columns`, or none.")


def _check_network(record: dict[str, Any]) -> None:
    backbone = checked_field(record, "backbone", dict)
    validated(backbone, _Backbone, strict=True)
    Preprocessing.from_dict(backbone["preprocessing"])
    if backbone["architecture"] != "onnx":
        checked_field(backbone, "outputs", int)
    if backbone.get("features") is not False:  # Only a network without features has no OOD score.
        for name in ("ood_acceptance", "ood_below"):
            checked_field(record["thresholds"], name, float)
    if "linear" in record:
        validated(checked_field(record, "linear", dict), _Linear, strict=True)
    if "onnx" in record:
        onnx = checked_field(record, "onnx", dict)
        checked_field(onnx, "refused" if "refused" in onnx else "digest", str)
