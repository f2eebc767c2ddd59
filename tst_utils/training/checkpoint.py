"""All that training needs to go on, in one file, so that one rename commits it."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from tst_utils.metrics.definitions import METRICS
from tst_utils.storage.formats import CHECKPOINT_FORMAT
from tst_utils.storage.safetensors_io import load_info, prefixed, section
from tst_utils.storage.tensors import Tensors, load_tensors, load_weights, save_tensors, snapshot

STORED_BYTES_A_PARAMETER = 5 * 4  # The weights, and a checkpoint with the latest, the best and Adam's two moments.


@dataclass
class Selection:
    """The best epoch so far, with its validation figures."""

    epoch: int = 0
    score: float = math.inf
    validation: dict[str, float] = field(default_factory=dict)

    def consider(self, criterion: str, epoch: int, validation: dict[str, float]) -> bool:
        """Take the epoch if it is the best yet. Of equal epochs the first stays."""
        if criterion == "last":
            score = -float(epoch)
        else:
            score = METRICS[criterion].badness(validation[criterion]) if criterion in METRICS else validation[criterion]
        if score >= self.score:
            return False
        self.epoch, self.score, self.validation = epoch, score, validation
        return True


class CheckpointTimer:
    def __init__(self, minutes: float) -> None:
        self.minutes = minutes
        self.restart()

    def restart(self) -> None:
        self._started = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._started >= 60 * self.minutes

    def is_due_after(self, epoch: int, is_last: bool) -> bool:
        """The first epoch is saved too, so that a disk which cannot take a checkpoint shows early."""
        return epoch == 1 or is_last or self.is_due


def save_checkpoint(
    path: Path, model: nn.Module, kept: dict[str, Tensors], optimizer: Optimizer, info: dict[str, Any]
) -> None:
    """`kept` has the `best` weights, and within an epoch the `meter`'s columns."""
    tensors = prefixed("model", model.state_dict())
    for name, group in kept.items():
        tensors |= prefixed(name, group)
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= prefixed(f"optimizer/{index}", state)
    save_tensors(path, tensors, {"format_version": CHECKPOINT_FORMAT.version, **info})


def checkpoint_info(path: Path) -> dict[str, Any]:
    return CHECKPOINT_FORMAT.upgraded(load_info(path), path)


def restore_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer) -> tuple[dict[str, Tensors], dict[str, Any]]:
    """Put the model and the optimizer back, and return the other tensors and the plain values."""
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
    return {name: snapshot(section(name, tensors)) for name in ("best", "meter")}, info
