"""The folder of a calibrated model that takes images."""

import math
import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from tst_utils.data.preprocessing import Preprocessing
from tst_utils.data.transforms import ToInput
from tst_utils.decisions.held_out import HeldOut
from tst_utils.decisions.thresholds import Thresholds
from tst_utils.errors import TstError, checking, reading
from tst_utils.models.backbones.saving import load_backbone, save_backbone
from tst_utils.models.devices import without_tf32
from tst_utils.serving.decider import Verdicts
from tst_utils.serving.decider_files import load_decider, read_model_record, save_decider, write_model_record
from tst_utils.serving.held_out_file import load_held_out
from tst_utils.serving.onnx import OnnxNetwork, export_onnx
from tst_utils.serving.pytorch import TorchNetwork
from tst_utils.serving.record_checks import check_class_count
from tst_utils.serving.turns import taking_turns
from tst_utils.storage.digests import file_digest
from tst_utils.storage.files import write_atomically, write_new_folder
from tst_utils.storage.formats import MODEL_FORMAT
from tst_utils.storage.ownership import MODEL_RECORD
from tst_utils.system.user_code import NO_TRUST, Trust

BATCH_PIXELS = 16 * 224 * 224


@dataclass(frozen=True)
class Served:
    network: TorchNetwork | OnnxNetwork
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    method: str
    model: str | None
    """The backbone's --model name. None for a user's own network, which is stored as ONNX and so needs no code."""
    held_out: HeldOut | None = None

    @property
    def thresholds(self) -> Thresholds:
        return self.network.thresholds

    def revised(self, thresholds: Thresholds, held_out: HeldOut) -> Self:
        return replace(self, network=self.network.with_thresholds(thresholds), held_out=held_out)

    @cached_property
    def _to_input(self) -> ToInput:
        return ToInput(self.preprocessing, self.network.device)

    def network_input(self, pixels: np.ndarray) -> torch.Tensor:
        """From uint8 images of (count, height, width, 3)."""
        return self._to_input(torch.tensor(pixels, device=self.network.device))

    def verdicts(self, pixels: np.ndarray) -> Verdicts:
        step = max(1, BATCH_PIXELS // math.prod(pixels.shape[1:3]))
        with taking_turns(), without_tf32(), torch.inference_mode():
            parts = [self.network(self.network_input(pixels[at : at + step])) for at in range(0, len(pixels), step)]
        return Verdicts(*(None if field[0] is None else np.concatenate(field) for field in zip(*parts, strict=True)))

    def save(self, folder: Path) -> None:
        if not _was_saved_by_an_earlier_release(self, folder):
            write_new_folder(folder, self._write)

    def _write(self, folder: Path) -> None:
        if isinstance(self.network, OnnxNetwork):
            source = self.network.path.parent
            if read_model_record(source)["thresholds"] == self.thresholds.to_dict():  # Then its report holds too.
                shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.partial*"))
                return
        save_served(self, folder, {})


def _was_saved_by_an_earlier_release(ours: Served, folder: Path) -> bool:
    """Its files differ from those that we would write, so compare what they compute."""
    if not ((folder / MODEL_RECORD).exists() and MODEL_FORMAT.is_outdated(folder / MODEL_RECORD)):
        return False
    theirs = load_served(folder, torch.device("cpu"), NO_TRUST)
    if not (isinstance(ours.network, TorchNetwork) and isinstance(theirs.network, TorchNetwork)):
        return False
    return (ours.method, ours.classes) == (theirs.method, theirs.classes) and ours.network.is_like(theirs.network)


def save_served(served: Served, folder: Path, origin: dict[str, Any]) -> None:
    network = served.network
    if isinstance(network, TorchNetwork) and served.model is not None:
        parts = {"backbone": save_backbone(network.backbone, served.model, folder)}
        parts |= save_decider(network.decider, len(served.classes), folder)
    else:
        if isinstance(network, TorchNetwork):
            export_onnx(network, served.classes, folder / "model.onnx")
        else:
            write_atomically(folder / "model.onnx", network.content())
        stored = {"architecture": "onnx", "digest": file_digest(folder / "model.onnx")}
        parts = {"backbone": stored | {"preprocessing": served.preprocessing.to_dict()}}
    if served.thresholds.ood_below is None:
        parts["backbone"]["features"] = False
    write_model_record(folder, served, parts | {"origin": origin})


def load_served(folder: Path, device: torch.device, trust: Trust) -> Served:
    record = read_model_record(folder)
    if "predictions" in record:
        raise TstError(
            f"{folder} was calibrated from predictions, so it has no network. "
            "Give it predictions, with `tst predict` or tst_utils.load_calibrator."
        )
    network: TorchNetwork | OnnxNetwork
    with reading(folder / MODEL_RECORD):
        stored, classes = record["backbone"], tuple(record["classes"])
        preprocessing = Preprocessing.from_dict(stored["preprocessing"])
        if stored["architecture"] == "onnx":
            network, model = _load_onnx(record, folder), None
        else:
            decider, model = load_decider(record, folder, trust), stored["architecture"]
            network = TorchNetwork(load_backbone(stored, folder).to(device), decider)
    return Served(network, classes, preprocessing, record["method"], model, load_held_out(record, folder))


def _load_onnx(record: dict[str, Any], folder: Path) -> OnnxNetwork:
    if file_digest(folder / "model.onnx") != record["backbone"]["digest"]:
        raise TstError(f"{folder / 'model.onnx'} is damaged or was replaced. Restore it from a good copy.")
    with checking(folder / MODEL_RECORD):
        network = OnnxNetwork(folder / "model.onnx", Thresholds.from_dict(record["thresholds"]))
        check_class_count(record["classes"], network.classes)
    return network
