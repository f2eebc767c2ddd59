"""All that training needs to go on, in one file, so that one rename commits an epoch."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from tst_utils.errors import TstError
from tst_utils.tensors import Tensors, load_info, load_tensors, load_weights, prefixed, save_tensors, section

CHECKPOINT_VERSION = 1
STORED_BYTES_A_PARAMETER = 5 * 4  # The weights, and a checkpoint with the latest, the best and Adam's two moments.


@dataclass
class Selection:
    """The best epoch so far, with its validation figures."""

    epoch: int = 0
    score: float = math.inf
    validation: dict[str, float] = field(default_factory=dict)

    def consider(self, criterion: str, epoch: int, validation: dict[str, float]) -> bool:
        """Take the epoch if it is the best yet. Of equal epochs the first stays."""
        signed = {**validation, "accuracy": -validation["accuracy"], "last": -epoch}
        if signed[criterion] >= self.score:
            return False
        self.epoch, self.score, self.validation = epoch, signed[criterion], validation
        return True


def save_checkpoint(path: Path, model: nn.Module, best: Tensors, optimizer: Optimizer, info: dict[str, Any]) -> None:
    tensors = prefixed("model", model.state_dict()) | prefixed("best", best)
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= prefixed(f"optimizer/{index}", state)
    save_tensors(path, tensors, {"format_version": CHECKPOINT_VERSION, **info})


def checkpoint_info(path: Path) -> dict[str, Any]:
    info = load_info(path)
    if (found := info.get("format_version")) != CHECKPOINT_VERSION:
        raise TstError(f"{path} has format version {found}, and this release reads {CHECKPOINT_VERSION}. Upgrade tst.")
    return info


def restore_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer) -> tuple[Tensors, dict[str, Any]]:
    """Put the model and the optimizer back, and return the best weights and the plain values."""
    info, tensors = checkpoint_info(path), load_tensors(path)
    load_weights(model, section("model", tensors), path)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state = {}
    for index, parameter in enumerate(parameters):
        if saved := section(f"optimizer/{index}", tensors):
            # Fused kernels walk raw memory: the moments must be laid out like their channels-last parameter.
            state[index] = {
                name: parameter.detach().clone().copy_(value) if value.shape == parameter.shape else value.clone()
                for name, value in saved.items()
            }
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
    return {name: tensor.clone() for name, tensor in section("best", tensors).items()}, info
