"""A temperature that depends on the image, and rises as the image looks less like the training data."""

from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tst_utils.calibrators.interface import FitData
from tst_utils.calibrators.network import NetworkCalibrator, with_state
from tst_utils.calibrators.temperature import best_temperature
from tst_utils.decisions.neighbours import nearest_similarities, unit_length
from tst_utils.metrics.array_ops import Array
from tst_utils.models.devices import seeded_randomness
from tst_utils.storage.digests import derive_seed

SIGNALS, HIDDEN = 9, 16
PRINCIPAL_AXES, SHRINKAGE = 256, 0.01
STEPS = 400
CLEAN_PENALTY = 0.5  # Lower trades clean ECE for shift ECE; see docs/results.md.


class TemperatureNetwork(nn.Module):
    bank: Tensor
    centre: Tensor
    whitening: Tensor
    axes: Tensor
    signal_mean: Tensor
    signal_scale: Tensor

    def __init__(self, reference: Tensor) -> None:
        """`reference` holds features of training images."""
        super().__init__()
        self.register_buffer("bank", unit_length(reference))
        count = min(PRINCIPAL_AXES, *reference.shape)
        self.register_buffer("centre", reference.mean(0))
        self.register_buffer("axes", reference.new_zeros(reference.shape[1], count))
        self.register_buffer("whitening", reference.new_ones(count))
        self.register_buffer("signal_mean", reference.new_zeros(SIGNALS))
        self.register_buffer("signal_scale", reference.new_ones(SIGNALS))
        with seeded_randomness(derive_seed("shift temperature"), torch.device("cpu")):
            self.layers = nn.Sequential(nn.Linear(SIGNALS, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, 1))
        self.to(reference.device).requires_grad_(False)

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


def _binned_gap(logits: Tensor, labels: Tensor) -> Tensor:
    """A stand-in for the ECE that has a gradient, through the confidences. Bins are fixed for the step."""
    confidence, predicted = logits.softmax(1).max(1)
    bins = (confidence.detach() * 10).long().clamp_max(9)
    return logits.new_zeros(10).index_add(0, bins, confidence - (predicted == labels).float()).abs().sum() / len(labels)


class ShiftTemperature(NetworkCalibrator[TemperatureNetwork]):
    """p = softmax(logits * exp(MLP(signals))), so the predicted class never changes.

    The nine signals are the three top centred logits; the log squared lengths of the centred logits, of the features,
    and of their whitened and plain offset from the reference's centre; and the similarities to the nearest and the
    tenth-nearest reference image.

    The fit minimises the NLL on clean and distorted views of the same images, plus a penalty on the clean ECE.
    """

    needs = ("logits", "features", "reference", "distorted")

    @classmethod
    @torch.no_grad()
    def fit(cls, data: FitData) -> Self:
        reference = torch.tensor(data.reference, device=data.device)
        network = TemperatureNetwork(reference)
        _set_whitening(network, reference)
        views = [data, *data.distorted]
        features = torch.tensor(np.concatenate([view.features for view in views]), device=data.device)
        logits = torch.tensor(np.concatenate([view.logits for view in views]), device=data.device)
        chunks = zip(features.split(1024), logits.split(1024), strict=True)
        signals = torch.cat([network.signals(*chunk) for chunk in chunks])
        network.signal_mean.copy_(signals.mean(0))
        network.signal_scale.copy_(signals.std(0) + 1e-6)
        last = network.layers[-1]
        assert isinstance(last, nn.Linear)
        last.weight.zero_()  # Start from the plain temperature.
        last.bias.fill_(best_temperature(data.logits, data.labels)).log_().neg_()
        _train(network, signals, logits, torch.tensor(data.labels, device=data.device))
        return cls(network.requires_grad_(False))

    @classmethod
    def from_state(cls, state: dict[str, Array], layout: dict[str, Any]) -> Self:
        return cls(with_state(TemperatureNetwork(torch.as_tensor(state["bank"])), state))


def _set_whitening(network: TemperatureNetwork, reference: Tensor) -> None:
    _, spread, axes = torch.linalg.svd(reference - network.centre, full_matrices=False)
    variance = spread[: len(network.whitening)].square() / len(reference)
    network.axes.copy_(axes[: len(variance)].T)
    network.whitening.copy_((variance + SHRINKAGE * variance.mean() + 1e-12).rsqrt())


@torch.enable_grad()
def _train(network: TemperatureNetwork, signals: Tensor, logits: Tensor, labels: Tensor) -> None:
    """The rows are the clean images, and then each distorted view of them."""
    optimizer = torch.optim.AdamW(network.layers.requires_grad_().parameters(), 0.02, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    all_labels = labels.repeat(len(logits) // len(labels))
    for _ in range(STEPS):
        scaled = logits * network.inverse_temperature(signals)
        loss = F.cross_entropy(scaled, all_labels) + CLEAN_PENALTY * _binned_gap(scaled[: len(labels)], labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
