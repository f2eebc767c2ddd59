"""When training pauses for a checkpoint. All processes must pause at the same step."""

import time
from typing import NamedTuple

from tst_utils.system.processes import Processes
from tst_utils.system.stopping import StopRequest
from tst_utils.training.checkpoint import CheckpointTimer

# Agreeing makes processes wait for each other, so they do it only this often.
AGREEMENT_SECONDS = 0.5
MOST_STEPS_APART = 50


class Pause(NamedTuple):
    save: bool = False
    stop_signal: int = 0


class Pauses:
    def __init__(self, timer: CheckpointTimer, stop: StopRequest, processes: Processes) -> None:
        self.timer, self._stop, self._processes = timer, stop, processes
        self._steps, self._steps_apart, self._agreed_at = 0, 1, time.monotonic()

    def after_step(self) -> Pause:
        self._steps += 1
        if self._steps < self._steps_apart:
            return Pause()
        seconds_a_step = (time.monotonic() - self._agreed_at) / self._steps
        wanted = min(max(int(AGREEMENT_SECONDS / max(seconds_a_step, 1e-6)), 1), MOST_STEPS_APART)
        self._steps_apart = min(self._processes.gather(wanted))
        self._steps, self._agreed_at = 0, time.monotonic()
        return self._agree(self.timer.minutes > 0 and self.timer.is_due)

    def after_epoch(self, epoch: int, epochs: int) -> Pause:
        return self._agree(self.timer.is_due_after(epoch, is_last=epoch == epochs))

    def _agree(self, is_due: bool) -> Pause:
        votes = self._processes.gather(Pause(is_due, self._stop.number))
        stop_signal = max(vote.stop_signal for vote in votes)
        return Pause(bool(stop_signal) or any(vote.save for vote in votes), stop_signal)
