"""A calibrated model that takes images, in onnxruntime or in PyTorch."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from tst_utils.data.preprocessing import Preprocessing
from tst_utils.decisions.thresholds import HeldOut, Thresholds
from tst_utils.parallel import map_in_threads
from tst_utils.serving.model_folder import save_model
from tst_utils.serving.onnx import OnnxNetwork
from tst_utils.serving.postprocess import BatchOutput

if TYPE_CHECKING:
    from tst_utils.serving.pytorch import TorchNetwork


class Opened(NamedTuple):
    folder: Path
    record: dict[str, Any]


@dataclass(frozen=True)
class Served:
    network: "TorchNetwork | OnnxNetwork"
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    method: str
    model: str | None
    """The backbone's --model name. None for a user's own network, which is stored as ONNX alone and needs no code."""
    held_out: HeldOut | None = None
    opened: Opened | None = None
    """Where an ONNX network's other files are."""
    file: Path | None = None
    """The ONNX file that it was opened from, where it has no folder."""

    @property
    def thresholds(self) -> Thresholds:
        return self.network.thresholds

    def revised(self, thresholds: Thresholds, held_out: HeldOut) -> Self:
        return replace(self, network=self.network.with_thresholds(thresholds), held_out=held_out)

    def batch_verdicts(self, images: np.ndarray) -> BatchOutput:
        """For at most `network.batch` uint8 images of (height, width, 3)."""
        return self.network(self.preprocessing.normalised(images) if isinstance(self.network, OnnxNetwork) else images)

    def verdicts(self, images: np.ndarray) -> BatchOutput:
        """For any number. No image's verdict depends on the others, beyond a GPU batch's rounding."""
        step = self.network.batch
        batches = (images[start : start + step] for start in range(0, len(images), step))
        return BatchOutput.joined(map_in_threads(self.batch_verdicts, batches, self.network.threads))

    def save(self, folder: Path) -> None:
        save_model(self, folder)
