"""A trained head as a calibrator, which always gives an image the same answer."""

import math
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import Tensor, nn

from tst_utils.calibrators.interface import FitData, Inputs
from tst_utils.calibrators.network import NetworkCalibrator, with_state
from tst_utils.calibrators.temperature import best_temperature
from tst_utils.config.names import format_seeds
from tst_utils.data.feature_set import in_chunks
from tst_utils.errors import TstError
from tst_utils.metrics.array_ops import Array
from tst_utils.models.heads.stack import HeadShape, HeadStack, average_softmax
from tst_utils.storage.formats import checked_field


class AveragedSeeds(nn.Module):
    noise: Tensor | None
    temperature: Tensor

    def __init__(self, head: HeadStack) -> None:
        super().__init__()
        self.head = head.requires_grad_(False)
        self.register_buffer("noise", head.fixed_noise())
        self.register_buffer("temperature", torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        logits = self.head(features, [] if self.noise is None else [self.noise])
        return average_softmax(logits, 0) / self.temperature


class Ensemble(NetworkCalibrator[AveragedSeeds]):
    """p = softmax(log(the mean of the seeds' probabilities) / T), with the T that minimises the NLL.

    V-TST's 32 samples are drawn once, and stored with the weights.
    """

    needs = ("features", "head")

    @classmethod
    def fit(cls, data: FitData) -> Self:
        assert data.head is not None
        ensemble = cls(AveragedSeeds(data.head).to(data.device))
        logits = in_chunks(lambda features: ensemble.log_probabilities(Inputs(None, features)), data.features)
        temperature = best_temperature(
            logits, data.labels, lambda line: data.note(f"An ensemble's temperature: {line}")
        )
        ensemble.network.temperature.fill_(temperature)
        return ensemble

    def layout(self) -> dict[str, Any]:
        shape = asdict(self.network.head.shape)
        return {"method": shape.pop("method"), "shape": shape, "seeds": list(self.network.head.seeds)}

    @classmethod
    def from_state(cls, state: dict[str, Array], layout: dict[str, Any]) -> Self:
        sizes, seeds = checked_field(layout, "shape", dict), checked_field(layout, "seeds", list)
        shape = HeadShape(
            checked_field(layout, "method", str),
            *(checked_field(sizes, name, int) for name in ("features", "classes", "latent_dim", "layers")),
        )
        if shape.parameters * len(seeds) > sum(math.prod(values.shape) for values in state.values()):
            raise TstError("The calibrator's `shape` and `seeds` are larger than its stored weights.")
        return cls(with_state(AveragedSeeds(shape.build(seeds)), state))

    def findings(self) -> dict[str, Any]:
        return {"temperature": self.network.temperature.item(), "members": format_seeds(self.network.head.seeds)}


class FirstSeed(Ensemble):
    """p = the probabilities of the head's first seed: an ensemble of one, with T = 1."""

    @classmethod
    def fit(cls, data: FitData) -> Self:
        assert data.head is not None
        return cls(AveragedSeeds(data.head.first_seed()).to(data.device))
