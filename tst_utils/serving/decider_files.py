"""A calibrated folder's calibrator and OOD score. This needs no torch."""

from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.calibrators.base import (
    CalibratedClassifier,
    Classifier,
    KeptLogits,
    LastLayer,
    calibrator_class,
    code_digests_of,
    description,
    given_logits,
    references_in,
)
from tst_utils.decisions.ood import arrays_of, score_from_arrays
from tst_utils.decisions.thresholds import Thresholds
from tst_utils.errors import checking
from tst_utils.plugins import Trust, blaming
from tst_utils.serving.postprocess import Postprocessor
from tst_utils.serving.record_checks import check_class_count
from tst_utils.storage.arrays import load_arrays, prefixed, save_arrays, section
from tst_utils.storage.formats import MODEL_FORMAT
from tst_utils.storage.ownership import MODEL_RECORD
from tst_utils.storage.stored_code import StoredCode

ARRAYS = "calibrator.safetensors"


def _probe(decider: Postprocessor, classes: int) -> np.ndarray:
    base_logits = decider.classifier.base_logits
    return decider.probe(base_logits.outputs.max() + 1 if isinstance(base_logits, KeptLogits) else classes)


def save_decider(decider: Postprocessor, classes: int, folder: Path) -> dict[str, Any]:
    """Write its arrays and any user's code, and return its part of the record."""
    fitted = decider.classifier
    fitted.check_storable(_probe(decider, classes))
    arrays = prefixed("calibrator", fitted.state())
    if isinstance(fitted.base_logits, LastLayer | KeptLogits):
        arrays |= prefixed("classifier", vars(fitted.base_logits))
    if decider.ood is not None:
        arrays |= prefixed("ood", arrays_of(decider.ood))
    save_arrays(folder / ARRAYS, arrays, "numpy")
    calibrator = description(fitted.kind, fitted.calibrator)
    for key, reference in references_in(calibrator).items():
        calibrator[f"{key}_digest"] = digest = fitted.code[reference]
        StoredCode(reference, digest, folder).keep_copy()
    return {"calibrator": calibrator}


def load_decider(record: dict[str, Any], folder: Path, trust: Trust) -> Postprocessor:
    layout = dict(record["calibrator"])
    for key, reference in references_in(layout).items():
        layout[key] = StoredCode(reference, str(layout.pop(f"{key}_digest", None)), folder).open(trust)
    arrays = MODEL_FORMAT.upgraded_arrays(load_arrays(folder / ARRAYS, "numpy"), folder / MODEL_RECORD)
    with checking(folder / MODEL_RECORD):
        kind = layout.pop("kind")
        with blaming(kind):
            calibrator = calibrator_class(kind).from_state(section("calibrator", arrays), layout)
        base_logits: Classifier | None = given_logits
        ood = None
        if "classifier/outputs" in arrays:
            base_logits = KeptLogits(arrays["classifier/outputs"])
        elif "predictions" not in record:
            stored_layer, ood = section("classifier", arrays), score_from_arrays(section("ood", arrays))
            base_logits = LastLayer(**stored_layer) if stored_layer else None
        channels = tuple(hook["channels"] for hook in record.get("backbone", {}).get("taps", []))
        fitted = CalibratedClassifier(kind, calibrator, base_logits, code_digests_of(kind, calibrator), channels)
        decider = Postprocessor(fitted, Thresholds.from_dict(record["thresholds"]), ood)
        check_class_count(record["classes"], fitted(_probe(decider, len(record["classes"]))).shape[1])
    return decider
