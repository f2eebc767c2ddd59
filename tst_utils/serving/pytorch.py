"""A PyTorch backbone with its decider: pixels in, verdicts out."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from tst_utils.decisions.ood_scores import score_from_arrays
from tst_utils.decisions.thresholds import Cutoffs, Thresholds
from tst_utils.models.backbones.feature_extractor import Backbone
from tst_utils.serving.decider import Decider, Verdicts


@dataclass(frozen=True)
class TorchNetwork:
    backbone: Backbone
    decider: Decider

    @property
    def device(self) -> torch.device:
        return self.backbone.device

    @property
    def thresholds(self) -> Thresholds:
        return self.decider.thresholds

    @property
    def cutoffs(self) -> Cutoffs:
        return self.thresholds.cutoffs(self.decider.classifier(self.decider.probe(self.backbone.width)).shape[1])

    def with_thresholds(self, thresholds: Thresholds) -> "TorchNetwork":
        return replace(self, decider=replace(self.decider, thresholds=thresholds))

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Verdicts:
        return self.decider(self.backbone.features(pixels).cpu().numpy())

    def on_cpu(self) -> "TorchNetwork":
        return TorchNetwork(
            plain_copy(self.backbone), replace(self.decider, classifier=self.decider.classifier.rebuilt())
        )

    def is_like(self, other: "TorchNetwork") -> bool:
        """The same weights, thresholds and probabilities, up to rounding."""
        ours, theirs, probe = self.decider, other.decider, self.decider.probe(self.backbone.width)
        return (
            self.backbone.digest() == other.backbone.digest()
            and self.thresholds.promise == other.thresholds.promise
            and np.allclose(np.concatenate(self.cutoffs), np.concatenate(other.cutoffs), atol=1e-4)
            and np.allclose(ours(probe).probabilities, theirs(probe).probabilities, atol=1e-4)
        )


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
        ood = decider.ood and score_from_arrays({name: _as_tensor(part) for name, part in vars(decider.ood).items()})
        self.decider = Decider(decider.classifier.rebuilt(_as_tensor), decider.thresholds, ood)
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
