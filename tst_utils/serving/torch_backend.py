"""The backend that runs a model's weights in PyTorch: on a GPU, in half precision, or where it has no ONNX model."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from tst_utils.data.batches import ToInput
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.decisions.thresholds import Thresholds
from tst_utils.errors import TstError
from tst_utils.models.backbone import Backbone
from tst_utils.models.build import load_backbone, save_backbone
from tst_utils.models.devices import autocast, checked_device, to_device
from tst_utils.parallel import POSTPROCESSOR_LOCK, one_thread_after_a_fork, taking_turns
from tst_utils.plugins import Trust
from tst_utils.serving.folder import load_postprocessor, save_postprocessor
from tst_utils.serving.postprocess import BatchOutput, Postprocessor, filled_to
from tst_utils.storage.migrations import Record

# A batch has this many pixels, in at most so many images, for each of a GPU's multiprocessors. A T4 has 40.
FILLING_PIXELS, MOST_FILLING_IMAGES = 224 * 224, 8
ACTIVATION_SHARE = 1 / 16  # Of the GPU's memory, for a batch's largest tensor.
THREAD_POOLS = ThreadpoolController()


@dataclass(frozen=True)
class TorchBackend:
    backbone: Backbone
    postprocessor: Postprocessor
    architecture: str | None
    """The backbone's --model name. None for a user's own network, which is stored as ONNX alone and needs no code."""
    precision: str = "fp32"
    """The precision of the backbone's pass, in which the thresholds were proved."""

    @classmethod
    def load(cls, folder: Path, record: Record, device: str, trust: Trust) -> Self:
        one_thread_after_a_fork()
        postprocessor, stored = load_postprocessor(folder, record, trust), record["backbone"]
        backbone = load_backbone(stored, folder).place(checked_device(device))
        return cls(backbone, postprocessor, stored["architecture"], stored.get("precision", "fp32"))

    def save(self, folder: Path, classes: int) -> Record:
        """Write the weights of the backbone and the calibrator, and return their part of the record."""
        assert self.architecture is not None
        backbone = save_backbone(self.backbone, self.architecture, folder)
        if self.precision != "fp32":
            backbone["precision"] = self.precision
        return {"backbone": backbone} | save_postprocessor(folder, self.postprocessor, classes)

    @property
    def preprocessing(self) -> Preprocessing:
        return self.backbone.preprocessing

    @property
    def thresholds(self) -> Thresholds:
        return self.postprocessor.thresholds

    def with_thresholds(self, thresholds: Thresholds) -> Self:
        return replace(self, postprocessor=replace(self.postprocessor, thresholds=thresholds))

    @cached_property
    def batch(self) -> int:
        """A power of two that fills the GPU. It is always full: its size picks the kernels, and so the rounding."""
        if self.backbone.device.type == "cpu":
            return 1
        card = torch.cuda.get_device_properties(self.backbone.device)
        pixels = math.prod(self.preprocessing.geometry.size)
        filling = card.multi_processor_count * min(FILLING_PIXELS / pixels, MOST_FILLING_IMAGES)
        with taking_turns():
            fitting = ACTIVATION_SHARE * card.total_memory / self.backbone.largest_activation_bytes()
        return 2 ** int(math.log2(max(1, min(filling, fitting))))

    @property
    def threads(self) -> int:
        """The threads that run batches: while a GPU works on one, the host postprocesses the last."""
        return 0 if self.backbone.device.type == "cpu" else 2

    @cached_property
    def _to_input(self) -> ToInput:
        return ToInput(self.preprocessing, self.backbone.device)

    def __call__(self, images: np.ndarray) -> BatchOutput:
        """The outputs for uint8 images of (count, height, width, 3). They become floats only on the device."""
        batch, device = filled_to(self.batch, images), self.backbone.device
        try:
            with taking_turns(), torch.inference_mode():
                pixels = self._to_input(to_device(batch, device))
                with autocast(device, self.precision):
                    features = self.backbone.features(pixels).float().cpu().numpy()
        except torch.OutOfMemoryError as error:
            raise TstError("Out of memory on the GPU. Free it of other jobs, or pass --device cpu.") from error
        if self.precision != "fp32" and not np.isfinite(features).all():
            raise TstError(f"An image's features are not finite in {self.precision}. Calibrate with --precision fp32.")
        # NumPy's threads spin after each product. On 16 cores, that cost the decoding a third of its speed.
        with taking_turns(POSTPROCESSOR_LOCK), THREAD_POOLS.limit(limits=1, user_api="blas"):
            return self.postprocessor(features).first(len(images))
