"""Stop signals, held back until training has saved its state."""

import os
import signal
import threading
import time
from typing import Any, Self

from tst_utils.system.launcher import launcher_choices

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
ECHO_SECONDS = 1  # A launcher passes on the Ctrl-C that its processes have already had.


class StopRequest:
    """Inside this context a stop signal is only noted. The loop asks for `number`, saves, and raises."""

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
        """The signal, or 0. With one process, `accelerate launch` dies of SIGTERM without passing it on."""
        orphaned = self._launcher is not None and os.getppid() != self._launcher
        return self._number or (signal.SIGTERM if orphaned else 0)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self._number and error is None:
            raise KeyboardInterrupt(self._number)
