"""Threads and forked processes that share a model."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

# Threads take turns: features are caught by a hook on the shared network, and cuDNN's settings are global.
NETWORK = threading.RLock()
DECIDER = threading.RLock()  # A user's calibrator need not be safe in threads.
_FIRST_PROCESS = os.getpid()

if hasattr(os, "register_at_fork"):
    # A fork takes its turn too. Else the child would inherit a lock, and a hook, of a thread that it does not have.
    for lock in (NETWORK, DECIDER):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def one_thread_after_a_fork() -> None:
    """OpenMP's threads do not survive a fork either, and torch would wait for them."""
    if os.getpid() != _FIRST_PROCESS and (torch := sys.modules.get("torch")):
        torch.set_num_threads(1)


@contextmanager
def taking_turns(at: AbstractContextManager[bool] = NETWORK) -> Iterator[None]:
    with at:
        one_thread_after_a_fork()
        yield
