"""What the calibrators share that are a torch network."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from tst_utils.calibrators.interface import Calibrator, Inputs
from tst_utils.metrics.array_ops import Array
from tst_utils.models.devices import to_device
from tst_utils.storage.tensors import load_weights, snapshot

Network = TypeVar("Network", bound=nn.Module)


@dataclass(frozen=True)
class NetworkCalibrator(Calibrator, Generic[Network]):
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
