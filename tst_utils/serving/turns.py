"""Threads and forked processes that share a model."""

import ctypes
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Threads take turns: features are caught by a hook on the shared network, and Pillow's and cuDNN's settings are global.
_ONE_AT_A_TIME = threading.RLock()
_FIRST_PROCESS = os.getpid()
_THREAD_OWNERS: weakref.WeakSet[object] = weakref.WeakSet()


def never_free_after_a_fork(owner: object) -> None:
    """For an object that joins its threads when it is freed. A child lacks them, and would wait for ever."""
    _THREAD_OWNERS.add(owner)


def _begin_child() -> None:
    for owner in _THREAD_OWNERS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # A plain reference would be dropped at exit.
    _ONE_AT_A_TIME.release()


if hasattr(os, "register_at_fork"):
    # A fork takes its turn too. Else the child would inherit a lock, and a hook, of a thread that it does not have.
    os.register_at_fork(
        before=_ONE_AT_A_TIME.acquire, after_in_parent=_ONE_AT_A_TIME.release, after_in_child=_begin_child
    )


def one_thread_after_a_fork() -> None:
    """OpenMP's threads do not survive a fork either, and torch would wait for them."""
    if os.getpid() != _FIRST_PROCESS:
        torch.set_num_threads(1)


@contextmanager
def taking_turns() -> Iterator[None]:
    with _ONE_AT_A_TIME:
        one_thread_after_a_fork()
        yield
