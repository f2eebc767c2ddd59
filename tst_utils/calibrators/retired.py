"""The shift-aware temperature of models up to format version 4. They still answer with it, and none is fitted anew."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from tst_utils.calibrators.base import FitData
from tst_utils.calibrators.networks import NetworkCalibrator, with_state
from tst_utils.decisions.ood import nearest_similarities
from tst_utils.errors import TstError
from tst_utils.metrics.outcomes import Array

SIGNALS, HIDDEN = 9, 16
PRINCIPAL_AXES = 256


class TemperatureNetwork(nn.Module):
    bank: Tensor
    centre: Tensor
    whitening: Tensor
    axes: Tensor
    signal_mean: Tensor
    signal_scale: Tensor

    def __init__(self, images: int, features: int) -> None:
        super().__init__()
        axes = min(PRINCIPAL_AXES, images, features)
        shapes = {"bank": (images, features), "centre": (features,), "axes": (features, axes), "whitening": (axes,)}
        for name, shape in (shapes | {"signal_mean": (SIGNALS,), "signal_scale": (SIGNALS,)}).items():
            self.register_buffer(name, torch.empty(shape))
        with torch.random.fork_rng(devices=[]):  # Opening a model must not move the caller's generator.
            self.layers = nn.Sequential(nn.Linear(SIGNALS, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, 1))

    def signals(self, features: Tensor, logits: Tensor) -> Tensor:
        centred = logits - logits.mean(1, keepdim=True)
        top = torch.topk(torch.cat([centred, centred.amin(1, keepdim=True)], 1), 3).values  # Two classes give three.
        similarities = nearest_similarities(features, self.bank)
        offset = features - self.centre
        lengths = [centred, features, offset @ self.axes * self.whitening, offset]
        sizes = [(part.square().sum(1) + 1e-6).log() for part in lengths]
        return torch.cat([top, torch.stack([*sizes, similarities[:, 0], similarities[:, -1]], 1)], 1)

    def inverse_temperature(self, signals: Tensor) -> Tensor:
        # Clamped, since the network knows nothing of values far beyond those that it was fitted on.
        return self.layers(((signals - self.signal_mean) / self.signal_scale).clamp(-5, 5)).exp()

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        return logits * self.inverse_temperature(self.signals(features, logits))


class FeatureTemperature(NetworkCalibrator[TemperatureNetwork]):
    """p = softmax(logits * exp(MLP(signals))), so the predicted class never changes.

    The nine signals are the three top centred logits; the log squared lengths of the centred logits, of the features,
    and of their whitened and plain offset from the reference's centre; and the similarities to the nearest and the
    tenth-nearest reference image.
    """

    needs = ("logits", "features")

    @classmethod
    def fit(cls, data: FitData) -> Self:
        raise TstError("feature-temperature only serves models of earlier releases. Use shift-temperature.")

    @classmethod
    def from_state(cls, state: dict[str, Array], layout: dict[str, Any]) -> Self:
        return cls(with_state(TemperatureNetwork(*state["bank"].shape), state))
