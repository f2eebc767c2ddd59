"""A PyTorch backbone with its decider: images in, verdicts out."""

import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from tst_utils.data.augment import ToInput
from tst_utils.decisions.ood import arrays_of, score_from_arrays
from tst_utils.decisions.thresholds import Cutoffs, Thresholds
from tst_utils.errors import TstError
from tst_utils.models.backbone import Backbone
from tst_utils.models.build import load_backbone, save_backbone
from tst_utils.models.devices import autocast, checked_device, to_device
from tst_utils.parallel import DECIDER, one_thread_after_a_fork, taking_turns
from tst_utils.plugins import Trust
from tst_utils.serving.decider_files import load_decider, save_decider
from tst_utils.serving.postprocess import BatchOutput, Postprocessor, filled_to

# For each of a GPU's multiprocessors: a T4 has 40, and an H100 132.
FILLING_PIXELS, MOST_FILLING_IMAGES = 224 * 224, 8
ACTIVATION_SHARE = 1 / 16  # Of the GPU's memory, for a batch's largest tensor.


@dataclass(frozen=True)
class TorchNetwork:
    backbone: Backbone
    decider: Postprocessor
    precision: str = "fp32"
    """Of the backbone's pass: that in which the thresholds were proved."""

    @classmethod
    def load(cls, record: dict[str, Any], folder: Path, device: str, trust: Trust) -> Self:
        one_thread_after_a_fork()
        decider = load_decider(record, folder, trust)
        stored = record["backbone"]
        return cls(
            load_backbone(stored, folder).place(checked_device(device)), decider, stored.get("precision", "fp32")
        )

    def save(self, model: str, classes: int, folder: Path) -> dict[str, Any]:
        """Returns its part of the record. `model` is the backbone's --model name."""
        precision = {} if self.precision == "fp32" else {"precision": self.precision}
        return {"backbone": save_backbone(self.backbone, model, folder) | precision} | save_decider(
            self.decider, classes, folder
        )

    @property
    def device(self) -> torch.device:
        return self.backbone.device

    @cached_property
    def batch(self) -> int:
        """A power of two that fills the GPU. It is always full: its size picks the kernels, and so the rounding."""
        if self.device.type == "cpu":
            return 1
        card, pixels = (
            torch.cuda.get_device_properties(self.device),
            math.prod(self.backbone.preprocessing.geometry.size),
        )
        filling = card.multi_processor_count * min(FILLING_PIXELS / pixels, MOST_FILLING_IMAGES)
        with taking_turns():
            fitting = ACTIVATION_SHARE * card.total_memory / self.backbone.largest_activation_bytes()
        return 2 ** int(math.log2(max(1, min(filling, fitting))))

    @property
    def threads(self) -> int:
        """While a GPU runs one batch, the host decides for the last."""
        return 0 if self.device.type == "cpu" else 2

    @cached_property
    def _to_input(self) -> ToInput:
        return ToInput(self.backbone.preprocessing, self.device)

    @property
    def thresholds(self) -> Thresholds:
        return self.decider.thresholds

    @property
    def cutoffs(self) -> Cutoffs:
        return self.thresholds.cutoffs(self.decider.classifier(self.decider.probe(self.backbone.width)).shape[1])

    def with_thresholds(self, thresholds: Thresholds) -> "TorchNetwork":
        return replace(self, decider=replace(self.decider, thresholds=thresholds))

    def __call__(self, images: np.ndarray) -> BatchOutput:
        """For uint8 of (count, height, width, 3), which travel to a GPU at a quarter of the size of its input."""
        batch = filled_to(self.batch, images)
        try:
            with taking_turns(), torch.inference_mode():
                pixels = self._to_input(to_device(batch, self.device))
                with autocast(self.device, self.precision):
                    features = self.backbone.features(pixels).float().cpu().numpy()
        except torch.OutOfMemoryError as error:
            raise TstError("Out of memory on the GPU. Free it of other jobs, or pass --device cpu.") from error
        if self.precision != "fp32" and not np.isfinite(features).all():
            raise TstError(f"An image's features are not finite in {self.precision}. Calibrate with --precision fp32.")
        with taking_turns(DECIDER):
            return self.decider(features).first(len(images))

    def on_cpu(self) -> "TorchNetwork":
        decider = replace(self.decider, classifier=self.decider.classifier.rebuilt())
        return replace(self, backbone=plain_copy(self.backbone), decider=decider)


def plain_copy(backbone: Backbone) -> Backbone:
    """On the CPU and in the usual memory layout, as the exporter wants it."""
    return copy.deepcopy(backbone).to("cpu", memory_format=torch.contiguous_format).requires_grad_(False)  # type: ignore[call-overload]


def _as_tensor(values: np.ndarray) -> Tensor:
    tensor = torch.tensor(values)
    return tensor.float() if tensor.is_floating_point() else tensor


class Traceable(nn.Module):
    """The same network with tensors for its arrays, so that an export traces the code that is served."""

    def __init__(self, network: TorchNetwork) -> None:
        super().__init__()
        decider = network.decider
        self.backbone = network.backbone
        ood = decider.ood and score_from_arrays(arrays_of(decider.ood), _as_tensor)
        self.decider = Postprocessor(decider.classifier.rebuilt(_as_tensor), decider.thresholds, ood)
        # The exporter must know every module that runs.
        self.parts = nn.ModuleList(
            part for part in vars(self.decider.classifier.calibrator).values() if isinstance(part, nn.Module)
        )
        self.eval()

    def forward(self, pixels: Tensor, cutoffs: list[Tensor]) -> tuple[Tensor, ...]:
        verdicts = self.decider(self.backbone.features(pixels), Cutoffs(*cutoffs))
        if verdicts.ood is None:  # Every exported model has the same outputs.
            unknown = torch.full_like(verdicts.probabilities[:, 0], torch.nan)
            verdicts = verdicts._replace(ood_score=unknown, ood=torch.zeros_like(verdicts.abstain))
        return tuple(verdicts)
