"""The folder of a calibrated model that takes images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tst_utils.data.preprocessing import Preprocessing
from tst_utils.errors import TstError, checking, reading
from tst_utils.models.backbones.saving import load_backbone, save_backbone
from tst_utils.serving.decider_files import load_decider, read_model_record, save_decider, write_model_record
from tst_utils.serving.onnx import OnnxNetwork, export_onnx
from tst_utils.serving.pytorch import TorchNetwork
from tst_utils.serving.record_checks import check_class_count
from tst_utils.storage.digests import file_digest
from tst_utils.storage.ownership import MODEL_RECORD
from tst_utils.system.user_code import Trust


@dataclass(frozen=True)
class Served:
    network: TorchNetwork | OnnxNetwork
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    method: str
    model: str | None
    """The backbone's --model name. None for a user's own network, which is stored as ONNX and so needs no code."""


def save_served(served: Served, folder: Path, origin: dict[str, Any]) -> None:
    network = served.network
    assert isinstance(network, TorchNetwork)
    if served.model is None:
        export_onnx(network, served.classes, folder / "model.onnx")
        stored = {"architecture": "onnx", "digest": file_digest(folder / "model.onnx")}
        parts = {"backbone": stored | {"preprocessing": served.preprocessing.to_dict()}}
    else:
        parts = {"backbone": save_backbone(network.backbone, served.model, folder)}
        parts |= save_decider(network.decider, len(served.classes), folder)
    write_model_record(folder, served.method, network.decider, served.classes, parts | {"origin": origin})


def load_served(folder: Path, device: torch.device, trust: Trust) -> Served:
    record = read_model_record(folder)
    if "predictions" in record:
        raise TstError(
            f"{folder} was calibrated from predictions, so it has no network. "
            "Give it predictions, with `tst predict` or tst_utils.load_calibrator."
        )
    with reading(folder / MODEL_RECORD):
        stored, classes = record["backbone"], tuple(record["classes"])
        preprocessing = Preprocessing.from_dict(stored["preprocessing"])
        if stored["architecture"] == "onnx":
            return Served(_load_onnx(folder, stored["digest"], classes), classes, preprocessing, record["method"], None)
        decider = load_decider(record, folder, trust)
        network = TorchNetwork(load_backbone(stored, folder).to(device), decider)
        return Served(network, classes, preprocessing, record["method"], stored["architecture"])


def _load_onnx(folder: Path, digest: str, classes: tuple[str, ...]) -> OnnxNetwork:
    if file_digest(folder / "model.onnx") != digest:
        raise TstError(f"{folder / 'model.onnx'} is damaged or was replaced. Restore it from a good copy.")
    network = OnnxNetwork(folder / "model.onnx")
    with checking(folder / MODEL_RECORD):
        check_class_count(classes, network.classes)
    return network
