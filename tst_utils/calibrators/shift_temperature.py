"""A temperature that depends on the image, and rises as the image looks less like the training data."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tst_utils.calibrators.temperature import fit_temperature
from tst_utils.decisions.neighbours import Neighbours
from tst_utils.storage.files import derive_seed

SIGNALS, HIDDEN = 9, 16
PRINCIPAL_AXES, SHRINKAGE = 256, 0.01
STEPS = 400
CLEAN_PENALTY = 0.5  # Lower trades clean ECE for shift ECE; see docs/results.md.


class ShiftTemperature(nn.Module):
    """A small network reads a few signals and gives a temperature, so the predicted class never changes."""

    centre: Tensor
    whitening: Tensor
    axes: Tensor
    signal_mean: Tensor
    signal_scale: Tensor

    def __init__(self, classifier: nn.Linear, reference: Tensor) -> None:
        """`reference` holds features of training images."""
        super().__init__()
        self.classifier, self.neighbours = classifier, Neighbours(reference)
        count = min(PRINCIPAL_AXES, *reference.shape)
        self.register_buffer("centre", reference.mean(0))
        self.register_buffer("axes", reference.new_zeros(reference.shape[1], count))
        self.register_buffer("whitening", reference.new_ones(count))
        self.register_buffer("signal_mean", reference.new_zeros(SIGNALS))
        self.register_buffer("signal_scale", reference.new_ones(SIGNALS))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed("shift temperature"))
            self.network = nn.Sequential(nn.Linear(SIGNALS, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, 1))
        self.to(reference.device).requires_grad_(False)

    def signals(self, features: Tensor, logits: Tensor) -> Tensor:
        centred = logits - logits.mean(1, keepdim=True)
        top = torch.topk(torch.cat([centred, centred.amin(1, keepdim=True)], 1), 3).values  # Two classes give three.
        similarities = self.neighbours(features)
        offset = features - self.centre
        lengths = [centred, features, offset @ self.axes * self.whitening, offset]
        sizes = [(part.square().sum(1) + 1e-6).log() for part in lengths]
        return torch.cat([top, torch.stack([*sizes, similarities[:, 0], similarities[:, -1]], 1)], 1)

    def inverse_temperature(self, signals: Tensor) -> Tensor:
        # Clamped, since the network knows nothing of values far beyond those that it was fitted on.
        return self.network(((signals - self.signal_mean) / self.signal_scale).clamp(-5, 5)).exp()

    def forward(self, features: Tensor) -> Tensor:
        logits = self.classifier(features)
        return logits * self.inverse_temperature(self.signals(features, logits))


def _binned_gap(logits: Tensor, labels: Tensor) -> Tensor:
    """The ECE as a fraction. Bins are fixed for the step, and the gradient flows through the confidences."""
    confidence, predicted = logits.softmax(1).max(1)
    bins = (confidence.detach() * 10).long().clamp_max(9)
    return logits.new_zeros(10).index_add(0, bins, confidence - (predicted == labels).float()).abs().sum() / len(labels)


@torch.no_grad()
def fit_shift_temperature(
    classifier: nn.Linear, reference: Tensor, clean: Tensor, distorted: Sequence[Tensor], labels: Tensor
) -> ShiftTemperature:
    """Minimise the NLL on clean and `distorted` views of the same images, with a penalty on the clean ECE."""
    model = ShiftTemperature(classifier, reference)
    _, spread, axes = torch.linalg.svd(reference - model.centre, full_matrices=False)
    variance = spread[: len(model.whitening)].square() / len(reference)
    model.axes.copy_(axes[: len(variance)].T)
    model.whitening.copy_((variance + SHRINKAGE * variance.mean() + 1e-12).rsqrt())

    features = torch.cat([clean, *distorted])
    logits = classifier(features)
    signals = torch.cat([model.signals(*pair) for pair in zip(features.split(1024), logits.split(1024), strict=True)])
    model.signal_mean.copy_(signals.mean(0))
    model.signal_scale.copy_(signals.std(0) + 1e-6)
    last = model.network[-1]
    assert isinstance(last, nn.Linear)
    last.weight.zero_()  # Start from the plain temperature.
    last.bias.fill_(fit_temperature(logits[: len(clean)], labels).value).log_().neg_()

    optimizer = torch.optim.AdamW(model.network.requires_grad_().parameters(), 0.02, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    with torch.enable_grad():
        for _ in range(STEPS):
            scaled = logits * model.inverse_temperature(signals)
            loss = F.cross_entropy(scaled, labels.repeat(1 + len(distorted)))
            optimizer.zero_grad()
            (loss + CLEAN_PENALTY * _binned_gap(scaled[: len(clean)], labels)).backward()
            optimizer.step()
            schedule.step()
    return model.requires_grad_(False)
