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
        self.epoch, self.score, self.validation = epoch, score, validation
        return True


class StopRequest:
    """A context that holds back stop signals, so that training can save its state first."""

    def __enter__(self) -> Self:
        self._number, self._since = 0, 0.0
        self._launcher = os.getppid() if launcher_choices().launched else None
        on_main_thread = threading.current_thread() is threading.main_thread()
        heeded = [number for number in STOP_SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
        self._handlers = {number: signal.signal(number, self._note) for number in heeded if on_main_thread}
        return self

    def _note(self, number: int, frame: Any) -> None:
        if not self._number:
            self._number, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > ECHO_SECONDS:
            raise KeyboardInterrupt(number)

    @property
    def number(self) -> int:
        """The signal that has come, or 0."""
        # With one process, `accelerate launch` dies of SIGTERM without passing it on.
        orphaned = self._launcher is not None and os.getppid() != self._launcher
        return self._number or (signal.SIGTERM if orphaned else 0)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self._number and error is None:
            raise KeyboardInterrupt(self._number)


class CheckpointSchedule:
    """Calls `save` when a checkpoint is due, and on a stop signal, which it then raises.

    All of the `processes` save at the same step.
    """

    def __init__(
        self, save: Callable[[], None], minutes: float, stop: StopRequest, processes: Processes = ALONE
    ) -> None:
        self._save, self._minutes, self._stop, self._processes = save, minutes, stop, processes
        self._saved_at = self._agreed_at = time.monotonic()
        self._steps, self._steps_apart = 0, 1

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
        votes, signals = zip(*self._processes.gather((is_due, self._stop.number)), strict=True)
        if any(votes) or any(signals):
            self._save()
            self._saved_at = time.monotonic()
        if any(signals):
            raise KeyboardInterrupt(max(signals))
