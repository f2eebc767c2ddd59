"""All that training needs to go on, in one file, and when it is written."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer

from tst_utils.errors import TstError
from tst_utils.machine import launcher_choices
from tst_utils.metrics.scores import METRICS
from tst_utils.parallel import ALONE, Processes
from tst_utils.storage.arrays import load_info, prefixed, section
from tst_utils.storage.formats import CHECKPOINT_FORMAT
from tst_utils.storage.tensors import Tensors, load_tensors, load_weights, save_tensors, snapshot

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
ECHO_SECONDS = 1  # A launcher passes on the Ctrl-C that its processes have already had.
STORED_BYTES_A_PARAMETER = 5 * 4  # The weights, and a checkpoint with the latest, the best and Adam's two moments.
# Agreeing on a checkpoint makes processes wait for each other, so they do it only this often.
AGREEMENT_SECONDS = 0.5
MOST_STEPS_APART = 50


def save_checkpoint(
    path: Path, model: nn.Module, kept: dict[str, Tensors], optimizer: Optimizer, info: dict[str, Any]
) -> None:
    """Write the model, the optimizer and plain values.

    `kept` has the `best` weights, and within an epoch the `meter`'s columns.
    """
    tensors = prefixed("model", model.state_dict())
    for name, group in kept.items():
        tensors |= prefixed(name, group)
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= prefixed(f"optimizer/{index}", state)
    save_tensors(path, tensors, {"format_version": CHECKPOINT_FORMAT.version, **info})


def checkpoint_info(path: Path) -> dict[str, Any]:
    """A checkpoint's plain values, without reading its tensors."""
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


def check_epochs(folder: Path, done: int, asked: int, folder_flag: str) -> None:
    """Refuse to go on with a run or a head that is past the epochs `asked` for."""
    if done > asked:
        remedy = f"Pass --epochs {done} or more, or another {folder_flag}."
        raise TstError(f"{folder} has already trained for {done} epochs. {remedy}")


@dataclass
class BestEpoch:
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
        self.epoch, self.score, self.validation = epoch, score, dict(validation)
        return True


class CheckpointSchedule:
    """A context that calls `save` when a checkpoint is due. All of the `processes` save at the same step.

    It holds back a stop signal until the next chance to save, and then raises it.
    """

    def __init__(self, save: Callable[[], None], minutes: float, processes: Processes = ALONE) -> None:
        self._save, self._minutes, self._processes = save, minutes, processes
        self._saved_at = self._agreed_at = time.monotonic()
        self._steps, self._steps_apart = 0, 1
        self._signal, self._signalled_at = 0, 0.0
        self._launcher = os.getppid() if launcher_choices().launched else None

    def __enter__(self) -> Self:
        on_main_thread = threading.current_thread() is threading.main_thread()
        heeded = [number for number in STOP_SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
        self._handlers = {number: signal.signal(number, self._hold_back) for number in heeded if on_main_thread}
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self._signal and error is None:
            raise KeyboardInterrupt(self._signal)

    def _hold_back(self, number: int, frame: Any) -> None:
        if not self._signal:
            self._signal, self._signalled_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > ECHO_SECONDS:
            raise KeyboardInterrupt(number)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= 60 * self._minutes

    def after_step(self) -> None:
        """Save if it is time. The processes agree on that about twice a second, and not in every step."""
        self._steps += 1
        if self._steps < self._steps_apart:
            return
        seconds_a_step = (time.monotonic() - self._agreed_at) / self._steps
        wanted = min(max(int(AGREEMENT_SECONDS / max(seconds_a_step, 1e-6)), 1), MOST_STEPS_APART)
        self._steps_apart = min(self._processes.gather(wanted))
        self._steps, self._agreed_at = 0, time.monotonic()
        self._agree(self._minutes > 0 and self.is_due)

    def after_epoch(self, epoch: int, is_last: bool) -> None:
        """Save if it is time. The first epoch is saved too, so that a disk without room shows early."""
        self._agree(epoch == 1 or is_last or self.is_due)

    def _agree(self, is_due: bool) -> None:
        if self._launcher not in (None, os.getppid()):  # With one process, it dies of SIGTERM without passing it on.
            self._hold_back(signal.SIGTERM, None)
        votes, signals = zip(*self._processes.gather((is_due, self._signal)), strict=True)
        if any(votes) or any(signals):
            self._save()
            self._saved_at = time.monotonic()
        if any(signals):
            raise KeyboardInterrupt(max(signals))
