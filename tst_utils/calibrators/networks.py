"""Calibrators that need torch: trained heads, and the published fit of a temperature."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tst_utils.calibrators.base import Calibrator, FitData, Inputs
from tst_utils.calibrators.laplace import Laplace
from tst_utils.calibrators.scaling import Temperature, best_temperature
from tst_utils.config.names import format_seeds
from tst_utils.data.feature_set import chunk_rows, in_chunks
from tst_utils.errors import TstError
from tst_utils.metrics.outcomes import Array
from tst_utils.models.devices import to_device
from tst_utils.models.heads import HeadShape, HeadStack, average_softmax
from tst_utils.storage.arrays import prefixed, section
from tst_utils.storage.formats import checked_field
from tst_utils.storage.tensors import load_weights, snapshot

Network = TypeVar("Network", bound=nn.Module)

START = 1.5


@dataclass(frozen=True)
class NetworkCalibrator(Calibrator, Generic[Network]):
    """The base of calibrators that are a torch network."""

    network: Network
    """It takes those of `features` and `logits` that the calibrator needs, by name."""

    @torch.no_grad()
    def log_probabilities(self, inputs: Inputs) -> Array:
        given = {name: values for name, values in vars(inputs).items() if values is not None}
        if any(isinstance(values, Tensor) for values in given.values()):
            return self.network(**given)
        device = next(self.network.parameters()).device
        return self.network(**{name: to_device(values, device) for name, values in given.items()}).cpu().numpy()

    def state(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in snapshot(self.network.state_dict()).items()}


def with_state(network: Network, state: dict[str, Array]) -> Network:
    load_weights(network, {name: torch.as_tensor(values) for name, values in state.items()}, "the calibrator")
    return network.requires_grad_(False)


class AveragedSeeds(nn.Module):
    """A trained head's seeds as one network, which always gives an image the same answer."""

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


@dataclass(frozen=True)
class HeadLaplace(Calibrator):
    """Laplace on the last layer of a head's first seed. For V-TST, that layer's input is the mean of z."""

    needs = ("features", "training", "head")

    head: FirstSeed
    laplace: Laplace

    @classmethod
    def fit(cls, data: FitData) -> Self:
        head = FirstSeed.fit(data)
        val = [_last_layer(head, data.features[rows]) for rows in chunk_rows(len(data.labels))]
        training = (_last_layer(head, chunk.features) for chunk in data.training)
        logits, latent = (
            np.concatenate([chunk.logits for chunk in val]),
            np.concatenate([chunk.features for chunk in val]),
        )
        return cls(head, Laplace.fit(replace(data, logits=logits, features=latent, training=training)))

    def log_probabilities(self, inputs: Inputs) -> Array:
        return self.laplace.log_probabilities(_last_layer(self.head, inputs.features))

    def state(self) -> dict[str, np.ndarray]:
        return prefixed("head", self.head.state()) | prefixed("laplace", self.laplace.state())

    def layout(self) -> dict[str, Any]:
        return self.head.layout()

    @classmethod
    def from_state(cls, state: dict[str, Array], layout: dict[str, Any]) -> Self:
        return cls(FirstSeed.from_state(section("head", state), layout), Laplace(**section("laplace", state)))

    def findings(self) -> dict[str, Any]:
        return self.laplace.findings()


@torch.no_grad()
def _last_layer(head: FirstSeed, features: Array) -> Inputs:
    """The logits of a head's one seed, and what its last layer reads, as arrays or tensors like `features`."""
    stack, noise = head.network.head, head.network.noise
    is_array = isinstance(features, np.ndarray)
    given = to_device(features, stack.device) if is_array else features
    logits, latent = (of_seeds[0] for of_seeds in stack.logits_and_latent(given, [] if noise is None else [noise]))
    return Inputs(logits.cpu().numpy(), latent.cpu().numpy()) if is_array else Inputs(logits, latent)


class TruncatedTemperature(Temperature):
    """Temperature scaling as the published code fits it. It stops far short, and is for comparison only.

    p = softmax(logits / T), with T after 50 L-BFGS steps of rate 0.01 from 1.5.
    """

    @classmethod
    @torch.enable_grad()
    def fit(cls, data: FitData) -> Self:
        logits, labels = torch.tensor(data.logits, dtype=torch.float32), torch.tensor(data.labels)
        temperature = torch.tensor([START], requires_grad=True)
        optimizer = torch.optim.LBFGS([temperature], lr=0.01, max_iter=50)

        def loss() -> Tensor:
            optimizer.zero_grad()
            value = F.cross_entropy(logits / temperature, labels)
            value.backward()
            return value

        optimizer.step(loss)
        if not temperature.item() > 0:
            data.note(f"The published temperature fit left the positive numbers, so its start of {START} stays.")
            return cls(np.array(START))
        return cls(np.array(temperature.item()))
