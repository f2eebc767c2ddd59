"""The files of a calibrated model's folder: its record, its postprocessor, its held-out figures and its weights."""

import json
import shutil
import typing
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from tst_utils.calibrators.base import (
    BestLinear,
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
from tst_utils.decisions.thresholds import HeldOut, Role, Thresholds
from tst_utils.decisions.unusual import ShiftScore
from tst_utils.errors import TstError, checking, unknown_name
from tst_utils.plugins import Trust, blaming
from tst_utils.serving.postprocess import Postprocessor
from tst_utils.serving.record_checks import check_class_count, check_model_record
from tst_utils.storage.arrays import arrays_digest, load_arrays, prefixed, save_arrays, section
from tst_utils.storage.files import MODEL_RECORD, atomic_path, digest, file_digest, files_in, remove, write_atomically
from tst_utils.storage.formats import MODEL_FORMAT, checked_field
from tst_utils.storage.migrations import Record
from tst_utils.storage.ownership import (
    CLASSIFIER_ONNX,
    MODEL_ONNX,
    REPORT,
    USERS_ONNX,
    clear_report_folder,
    is_of_a_report,
    strip_onnx_paths,
    without_paths,
)
from tst_utils.storage.stored_code import CODE_FOLDER, StoredCode

ARRAYS, HELD_OUT = "calibrator.safetensors", "held-out.safetensors"
BACKBONE_FILES = {"transformers": "model", USERS_ONNX: CLASSIFIER_ONNX, "onnx": MODEL_ONNX}
"""Where each architecture keeps its weights. All others have model.safetensors."""


def read_record(folder: Path) -> Record:
    """The folder's calibrated.yaml, migrated and checked."""
    record = MODEL_FORMAT.read(folder / MODEL_RECORD)
    with checking(folder / MODEL_RECORD):
        check_model_record(record)
    return record


def write_record(
    folder: Path, method: str, classes: Sequence[str], thresholds: Thresholds, held_out: HeldOut | None, parts: Record
) -> None:
    """Write the held-out figures, and then the record. It comes last, so a folder that has one is whole."""
    record = {"method": method, "thresholds": thresholds.to_dict()}
    if held_out is not None:
        arrays, record["held_out"] = pack_held_out(held_out)
        save_arrays(folder / HELD_OUT, arrays, "numpy")
    if backbone := parts.get("backbone"):
        no_features = {"features": False} if thresholds.ood_below is None else {}
        parts = parts | {"backbone": _without_local_paths(folder, backbone) | no_features}
    if calibrator := parts.get("calibrator"):  # A user's code is found by its digest, in the folder's own copy.
        names = {key: Path(reference).name for key, reference in references_in(calibrator).items()}
        parts = parts | {"calibrator": calibrator | names}
    MODEL_FORMAT.write(folder / MODEL_RECORD, record | parts | {"classes": list(classes)})


def _without_local_paths(folder: Path, backbone: Record) -> Record:
    """Take paths out of the backbone's files, which others' tools wrote, and return its record without any."""
    if backbone["architecture"] == "transformers":
        config = json.loads((file := folder / "model/config.json").read_bytes())
        write_atomically(file, json.dumps(without_paths(config), indent=2))
    elif backbone["architecture"] == USERS_ONNX:
        import onnx

        strip_onnx_paths(model := onnx.load_from_string((file := folder / CLASSIFIER_ONNX).read_bytes()))
        write_atomically(file, model.SerializeToString())
        backbone = backbone | {"digest": _classifier_digest(folder)}
    return without_paths(backbone)


def _classifier_digest(folder: Path) -> str:
    return digest([file_digest(folder / CLASSIFIER_ONNX)])


def takes_predictions(folder: Path) -> bool:
    """Whether the folder holds a calibrator of given predictions, and so no backbone."""
    return (folder / MODEL_RECORD).exists() and "predictions" in read_record(folder)


def is_onnx_alone(record: Record) -> bool:
    """Whether a model of images has no weights beside its ONNX model, as a user's own network has none."""
    return record["backbone"]["architecture"] == "onnx"


def is_stored_network(path: Path) -> bool:
    """Whether this ONNX file is part of the model in its folder."""
    if path.name not in (MODEL_ONNX, CLASSIFIER_ONNX) or not (path.parent / MODEL_RECORD).exists():
        return False
    record = read_record(path.parent)
    architecture = record.get("backbone", {}).get("architecture")
    if path.name == CLASSIFIER_ONNX:
        return architecture == USERS_ONNX
    return architecture == "onnx" or "digest" in record.get("onnx", {})


def save_postprocessor(folder: Path, postprocessor: Postprocessor, classes: int) -> Record:
    """Write its arrays and any user's code, and return its part of the record."""
    fitted = postprocessor.classifier
    fitted.check_storable(postprocessor.probe(classes))
    arrays = prefixed("calibrator", fitted.state())
    if isinstance(fitted.base_logits, LastLayer | KeptLogits):
        arrays |= prefixed("classifier", vars(fitted.base_logits))
    if postprocessor.ood is not None:
        arrays |= prefixed("ood", arrays_of(postprocessor.ood))
    if postprocessor.shift is not None:
        arrays |= prefixed("shift", postprocessor.shift.arrays())
    parts = {}
    if postprocessor.linear is not None:
        parts["linear"] = dict(vars(postprocessor.linear))
        arrays |= prefixed("linear", vars(parts["linear"].pop("layer")))
    save_arrays(folder / ARRAYS, arrays, "numpy")
    calibrator = description(fitted.kind, fitted.calibrator)
    for key, reference in references_in(calibrator).items():
        calibrator[f"{key}_digest"] = fitted.code[reference]
        StoredCode(reference, fitted.code[reference], folder).keep_copy()
    return {"calibrator": calibrator} | parts


def load_postprocessor(folder: Path, record: Record, trust: Trust) -> Postprocessor:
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
        shift = ShiftScore.from_arrays(stored) if (stored := section("shift", arrays)) else None
        linear = (
            BestLinear(layer=LastLayer(**section("linear", arrays)), **record["linear"]) if "linear" in record else None
        )
        postprocessor = Postprocessor(fitted, Thresholds.from_dict(record["thresholds"]), ood, shift, linear)
        check_class_count(record["classes"], fitted(postprocessor.probe(len(record["classes"]))).shape[1])
    return postprocessor


def pack_held_out(held_out: HeldOut) -> tuple[dict[str, np.ndarray], Record]:
    """The held-out figures as arrays, and as a record's `held_out`."""
    arrays = {"logits": held_out.logits, "labels": held_out.labels, "fingerprints": held_out.fingerprints}
    arrays = {name: values.copy("C") for name, values in (arrays | prefixed("signal", held_out.signals)).items()}
    facts = {"role": held_out.role, "pool": held_out.pool, "knows_shift": held_out.knows_shift}
    return arrays, facts | {"digest": arrays_digest(arrays)}


def unpack_held_out(arrays: dict[str, np.ndarray], record: Record) -> HeldOut:
    stored = checked_field(record, "held_out", dict)
    role, pool = checked_field(stored, "role", str), checked_field(stored, "pool", int)
    knows_shift = checked_field(stored, "knows_shift", bool)
    if role not in typing.get_args(Role):
        raise unknown_name("role", role, typing.get_args(Role))
    if checked_field(stored, "digest", str) != arrays_digest(arrays):
        raise TstError(f"`held_out` is of another {HELD_OUT}. Restore both from a good copy.")
    if pool < len(arrays["labels"]):
        raise TstError(f"`pool` must be at least {len(arrays['labels'])}, the number of held-out images.")
    check_class_count(record["classes"], arrays["logits"].shape[1])
    signals = dict(sorted(section("signal", arrays).items()))  # safetensors keeps no order.
    return HeldOut(arrays["logits"], arrays["labels"], signals, role, pool, arrays["fingerprints"], knows_shift)


def load_held_out(folder: Path, record: Record) -> HeldOut | None:
    """The held-out figures. Folders of format versions 1 and 2 have none."""
    if "held_out" not in record:
        return None
    arrays = load_arrays(folder / HELD_OUT, "numpy")
    with checking(folder / MODEL_RECORD):
        return unpack_held_out(arrays, record)


def _weight_files(folder: Path, record: Record) -> list[Path]:
    """The files of the backbone and the calibrator, and not the report, which shows some of the user's images."""
    backbone, calibrator = record.get("backbone"), record.get("calibrator", {})
    places = [folder / BACKBONE_FILES.get(backbone["architecture"], "model.safetensors")] if backbone else []
    places += [folder / ARRAYS, *(code for code in folder.glob(f"{CODE_FOLDER}/*") if code.name in calibrator.values())]
    return [file for place in places for file in files_in(place)]


def copy_weights(source: Path, record: Record, folder: Path) -> Record:
    """Copy the backbone and the calibrator from `source`, and return their part of its `record`."""
    for file in _weight_files(source, record):
        with atomic_path(folder / file.relative_to(source)) as scratch:
            shutil.copyfile(file, scratch)  # Without its mode, which may be read-only.
    backbone = record["backbone"]
    if backbone["architecture"] == USERS_ONNX and _classifier_digest(folder) != backbone["digest"]:
        raise TstError(f"{source / CLASSIFIER_ONNX} is damaged or was replaced. Restore it from a good copy.")
    return {name: record[name] for name in ("backbone", "calibrator", "linear") if name in record}


def remove_model(folder: Path) -> None:
    """Remove an earlier model with its report, which would pass for the new one's. A user's own files stay."""
    with suppress(TstError):  # There is no record, or none that says which files are its own.
        stale = _weight_files(folder, read_record(folder))
        stale += [folder / MODEL_ONNX] * is_stored_network(folder / MODEL_ONNX)
        for file in (folder / MODEL_RECORD, folder / HELD_OUT, *stale):
            remove(file)
    for path in filter(is_of_a_report, (folder / name for name in REPORT)):
        if path.is_dir():
            clear_report_folder(path)
        if not any(path.glob("[!.]*")):
            remove(path)
