"""A calibrated model's held-out figures, as they are stored. Folders of format versions 1 and 2 have none."""

import typing
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.decisions.thresholds import HeldOut, Role
from tst_utils.errors import TstError, checking, unknown_name
from tst_utils.serving.record_checks import check_class_count
from tst_utils.storage.arrays import arrays_digest, load_arrays, prefixed, save_arrays, section
from tst_utils.storage.formats import checked_field
from tst_utils.storage.ownership import MODEL_RECORD

HELD_OUT = "held-out.safetensors"
Arrays = dict[str, np.ndarray]


def packed(held_out: HeldOut) -> tuple[Arrays, dict[str, Any]]:
    """Its arrays, and its part of a record."""
    arrays = {"logits": held_out.logits, "labels": held_out.labels, "fingerprints": held_out.fingerprints}
    arrays = {name: values.copy("C") for name, values in (arrays | prefixed("signal", held_out.signals)).items()}
    facts = {"role": held_out.role, "pool": held_out.pool, "knows_shift": held_out.knows_shift}
    return arrays, {"held_out": facts | {"digest": arrays_digest(arrays)}}


def unpacked(arrays: Arrays, record: dict[str, Any]) -> HeldOut:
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


def save_held_out(held_out: HeldOut | None, folder: Path) -> dict[str, Any]:
    """Returns its part of the record."""
    if held_out is None:
        return {}
    arrays, part = packed(held_out)
    save_arrays(folder / HELD_OUT, arrays, "numpy")
    return part


def load_held_out(record: dict[str, Any], folder: Path) -> HeldOut | None:
    if "held_out" not in record:
        return None
    arrays = load_arrays(folder / HELD_OUT, "numpy")
    with checking(folder / MODEL_RECORD):
        return unpacked(arrays, record)
