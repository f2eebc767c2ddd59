"""All that old files need, so that the rest of the code knows one version of each format.

A step leads from one version to the next, and never changes once its version is released.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
Record = dict[str, Any]


@dataclass(frozen=True)
class Migration:
    """One step, for a record and for the arrays that are stored beside it."""

    record: Callable[[Record], Record]
    arrays: Callable[[dict[str, Any]], dict[str, Any]] = dict


def checkpoint_1_to_2(info: Record) -> Record:
    """Version 1 always stood at an epoch's end."""
    return {"step": 0} | info


def run_1_to_2(record: Record) -> Record:
    """Version 1 took folders and labels as they stood. Its splits must stay the ones that it was trained with."""
    if not isinstance(record.get("settings"), dict):
        return record
    return record | {"settings": record["settings"] | {"as_is": True}}


def run_2_to_3(record: Record) -> Record:
    """Until version 3, a WRN and the ResNet-50 started from the weights that torch and torchvision give them."""
    match record.get("settings"):
        case {"model": str(model), "init_weights": None} if model.startswith("wrn-") or model == "resnet50":
            return record | {"settings": record["settings"] | {"init": "torch"}}
    return record


def run_3_to_4(record: Record) -> Record:
    """Until version 4 the seed alone cut the splits, whatever their groups. They must stay as they were."""
    return record | {"sources": {}}


def model_1_to_2(record: Record) -> Record:
    """Version 1 folded a scaling into the classifier, so that is a classifier whose logits stay unchanged."""
    match record.get("calibrator"):
        case {"kind": "linear"}:
            return record | {"calibrator": {"kind": "base"}}
        case {"kind": "head", "shape": {"variational": bool(variational), **shape}, **others}:
            method = "vtst" if variational else "tst"
            return record | {"calibrator": {"kind": "ensemble", "method": method, "shape": shape, **others}}
    return record


def model_arrays_1_to_2(arrays: dict[str, T]) -> dict[str, T]:
    prefixes = {
        "calibrator/weight": "classifier/weight",
        "calibrator/bias": "classifier/bias",
        "calibrator/classifier.": "classifier/",
        "calibrator/neighbours.bank": "calibrator/bank",
        "calibrator/network.": "calibrator/layers.",
        "calibrator/stack.": "calibrator/head.",
    }
    renamed = {}
    for name, values in arrays.items():
        old = next((prefix for prefix in prefixes if name.startswith(prefix)), None)
        renamed[name.replace(old, prefixes[old], 1) if old else name] = values
    return renamed


def model_2_to_3(record: Record) -> Record:
    """Until version 3 the error rate was an estimate, and there were no shortlists and no held-out figures."""
    if not isinstance(record.get("thresholds"), dict):
        return record
    promise = {"confidence": 0.95, "coverage": None, "per_class": False, "guaranteed": False}
    return record | {"thresholds": record["thresholds"] | promise | {"shortlist_from": 0.0, "class_bias": 0.0}}


def model_3_to_4(record: Record) -> Record:
    """Version 4 adds kinds of network, a value range and a background, which an earlier release must not pass over."""
    return record


def model_4_to_5(record: Record) -> Record:
    """Until version 5 the shift-aware temperature read the features. Version 5 also adds mirroring and an OOD score."""
    if isinstance(record.get("held_out"), dict):
        record = record | {
            "held_out": record["held_out"] | {"knows_shift": record.get("method") == "shift-temperature"}
        }
    match record.get("calibrator"):
        case {"kind": "shift-temperature"}:
            return record | {"calibrator": {"kind": "feature-temperature"}}
    return record


def model_5_to_6(record: Record) -> Record:
    """Version 6 adds how predictions are read and the channels' order, which an earlier release must not pass over.

    Until then, a model that answered nothing could count as guaranteed.
    """
    match record:
        case {"thresholds": {"abstain_below": below} as thresholds}:
            if all(value == 2 for value in (below if isinstance(below, list) else [below])):
                return record | {"thresholds": thresholds | {"guaranteed": False}}
    return record


def model_6_to_7(record: Record) -> Record:
    """Until version 7 no image went to review for being unusual."""
    if not isinstance(record.get("thresholds"), dict):
        return record
    no_rule = {"unusual_above": None, "margin_offset": 0.0, "margin_slope": 0.0}
    return record | {"thresholds": record["thresholds"] | no_rule}


CHECKPOINT = (Migration(checkpoint_1_to_2),)
RUN = (Migration(run_1_to_2), Migration(run_2_to_3), Migration(run_3_to_4))
MODEL = (
    Migration(model_1_to_2, model_arrays_1_to_2),
    Migration(model_2_to_3),
    Migration(model_3_to_4),
    Migration(model_4_to_5),
    Migration(model_5_to_6),
    Migration(model_6_to_7),
)

# Entries that were added without a new version, and so may be missing from a record of any version.


def complete_run(record: Record) -> Record:
    return {"files": {}, "model_files": None, "code": {}} | record


def complete_head(record: Record) -> Record:
    return {"code": {}} | record


def complete_evaluation(record: Record) -> Record:
    """Before `descriptions`, those of a user's data stood among the notes alone."""
    description = r": [\d,]+ images (\(.*\) )?of [\d,]+ classes \("
    notes = record["notes"] if isinstance(record.get("notes"), list) else []
    return {"descriptions": [note for note in notes if re.search(description, str(note))]} | record


def complete_model(record: Record) -> Record:
    if not (isinstance(origin := record.get("origin"), dict) and origin):  # An exported copy has an empty one.
        return record
    match origin:
        # These sizes were the default, and so asked for nothing, until `head_dims` recorded the heads that were tried.
        case {"settings": {"latent_dims": [32, 64, 128]} as settings} if "head_dims" not in origin:
            origin = origin | {"settings": settings | {"latent_dims": []}, "head_dims": [32, 64, 128]}
    return record | {"origin": {"ood": {}, "left_out": 0, "code": {}} | origin}
