"""The folder of a calibrated model."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tst_utils.calibrators.ensemble import HeadEnsemble
from tst_utils.calibrators.shift_temperature import ShiftTemperature
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.decisions.neighbours import Neighbours
from tst_utils.errors import TstError, checking, reading
from tst_utils.models.backbones.building import load_backbone, save_backbone
from tst_utils.models.heads.stack import HeadShape, HeadStack
from tst_utils.serving.decider import ServedNetwork, Thresholds
from tst_utils.serving.onnx import OnnxNetwork, export_onnx
from tst_utils.serving.record_checks import check_model_record
from tst_utils.storage.files import file_digest, read_record, write_record
from tst_utils.storage.tensors import Tensors, load_tensors, load_weights, prefixed, save_tensors, section

MODEL_FORMAT = ("tst calibrated model", 1)
RECORD = "calibrated.yaml"


@dataclass(frozen=True)
class Served:
    network: ServedNetwork | OnnxNetwork
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    method: str
    model: str | None
    """The backbone's --model name. None for a user's own nn.Module, whose code cannot be stored."""


def _describe(calibrator: nn.Module) -> dict[str, Any]:
    if isinstance(calibrator, HeadEnsemble):
        return {"kind": "head", "shape": asdict(calibrator.stack.shape), "seeds": list(calibrator.stack.seeds)}
    return {"kind": "shift-temperature" if isinstance(calibrator, ShiftTemperature) else "linear"}


def _rebuild(description: dict[str, Any], weights: Tensors) -> nn.Module:
    if description["kind"] == "head":
        shape, seeds = HeadShape(**description["shape"]), description["seeds"]
        if shape.parameters * len(seeds) > sum(tensor.numel() for tensor in weights.values()):
            raise TstError("The calibrator's `shape` and `seeds` are larger than its stored weights.")
        return HeadEnsemble(HeadStack(shape, seeds))
    if description["kind"] == "shift-temperature":
        return ShiftTemperature(nn.Linear(*weights["classifier.weight"].shape[::-1]), weights["neighbours.bank"])
    return nn.Linear(*weights["weight"].shape[::-1])


def save_served(served: Served, folder: Path, origin: dict[str, Any]) -> None:
    """The record is written last, so a folder that has it is whole."""
    network = served.network
    assert isinstance(network, ServedNetwork)
    record: dict[str, Any] = {"method": served.method, "thresholds": asdict(network.thresholds)}
    if served.model is None:
        export_onnx(network, served.classes, folder / "model.onnx")
        stored = {"architecture": "onnx", "digest": file_digest(folder / "model.onnx")}
        record["backbone"] = stored | {"preprocessing": served.preprocessing.to_dict()}
    else:
        record["backbone"] = save_backbone(network.backbone, served.model, folder)
        record["calibrator"] = _describe(network.calibrator)
        tensors = prefixed("calibrator", network.calibrator.state_dict()) | {"ood/bank": network.neighbours.bank}
        save_tensors(folder / "calibrator.safetensors", tensors)
    write_record(folder / RECORD, *MODEL_FORMAT, record | {"origin": origin, "classes": list(served.classes)})


def read_model_record(folder: Path) -> dict[str, Any]:
    return read_record(folder / RECORD, *MODEL_FORMAT)


def _check_class_count(folder: Path, classes: tuple[str, ...], outputs: int) -> None:
    if len(classes) != outputs:
        raise TstError(f"In {folder / RECORD}: `classes` has {len(classes)} names, and the model {outputs} outputs.")


def load_served(folder: Path, device: torch.device) -> Served:
    record = read_model_record(folder)
    with checking(folder / RECORD):
        check_model_record(record)
    with reading(folder / RECORD):
        stored, classes = record["backbone"], tuple(record["classes"])
        preprocessing = Preprocessing.from_dict(stored["preprocessing"])
        if stored["architecture"] == "onnx":
            if file_digest(folder / "model.onnx") != stored["digest"]:
                raise TstError(f"{folder / 'model.onnx'} is damaged or was replaced. Restore it from a good copy.")
            exported = OnnxNetwork(folder / "model.onnx")
            _check_class_count(folder, classes, exported.classes)
            return Served(exported, classes, preprocessing, record["method"], None)
        tensors = load_tensors(folder / "calibrator.safetensors")
        with checking(folder / RECORD):
            calibrator = _rebuild(record["calibrator"], section("calibrator", tensors))
        load_weights(calibrator, section("calibrator", tensors), folder / "calibrator.safetensors")
        _check_class_count(folder, classes, calibrator(tensors["ood/bank"][:1]).shape[1])
        thresholds = Thresholds(**record["thresholds"])
        network = ServedNetwork(load_backbone(stored, folder), calibrator, Neighbours(tensors["ood/bank"]), thresholds)
        return Served(network.to(device), classes, preprocessing, record["method"], stored["architecture"])
