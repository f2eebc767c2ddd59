"""Sharing work among processes and threads, and keeping a model usable after a fork."""

import collections
import ctypes
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

from tst_utils.errors import TstError

T = TypeVar("T")
Item = TypeVar("Item")
STREAMED_AT_ONCE = 256  # Results of each process.
FATAL_ONLY = 4  # A log level of onnxruntime.


class Processes:
    """The processes of a job, and ways to share work. This is one alone; `Runtime` is any number of them."""

    rank = 0
    world = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's value, in order of rank. Each waits here for the others."""
        return [value]

    def barrier(self) -> None:
        """Wait for the others, and for every earlier exchange to end."""

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's items. Nothing is padded, so nothing is counted twice."""
        return items[self.rank :: self.world]

    def together(self, work: Callable[[], T]) -> list[T]:
        """Run `work` everywhere and gather the results. An error on one process is raised on all."""
        try:
            outcome: T | TstError | OSError = work()
        except (TstError, OSError) as error:
            outcome = error
        results = []
        for result in self.gather(outcome):
            if isinstance(result, TstError | OSError):
                raise result
            results.append(result)
        return results

    def map(self, work: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
        """The result of every item, in order and on every process. Each process works on its share."""
        shares = self.together(lambda: [work(item) for item in self.share(items)])
        return [shares[position % self.world][position // self.world] for position in range(len(items))]

    def stream(self, work: Callable[[Iterable[Item]], Iterator[T]], items: Iterable[Item]) -> Iterator[T]:
        """The results of `map`, in bounded memory.

        `work` gives one result for each item. Every process must read to the end.
        """
        own = work(itertools.islice(items, self.rank, None, self.world))
        step = STREAMED_AT_ONCE if self.world > 1 else 1
        while any(shares := self.together(lambda: list(itertools.islice(own, step)))):
            yield from (share[row] for row in range(step) for share in shares if row < len(share))

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on the first process and give everyone its result."""
        return self.together(lambda: [work()] if self.is_main else [])[0][0]

    def main_first(self, work: Callable[[], T]) -> T:
        """Run `work` on the first process, then on the others, which find what it fetched. Errors are shared."""
        results: list[T] = []
        self.together(lambda: results.append(work()) if self.is_main else None)
        self.together(lambda: None if self.is_main else results.append(work()))
        return results[0]


ALONE = Processes()


# Threads


def map_ahead(pool: Executor, work: Callable[[Item], T], items: Iterable[Item], ahead: int) -> Iterator[T]:
    """The results of `pool.map`, with at most `ahead` items waiting. `pool.map` would take them all at once."""
    pending: collections.deque[Future[T]] = collections.deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


def map_in_threads(work: Callable[[Item], T], items: Iterable[Item], threads: int, ahead: int = 0) -> Iterator[T]:
    """The results of `map`, from a pool of threads.

    Two items wait for each thread, and `ahead` more. With 0 threads, the caller's own does the work.
    """
    if not threads:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from map_ahead(pool, work, items, 2 * threads + ahead)


class SharedContext:
    """A context that threads share: the first to come enters it, and the last to go leaves it."""

    def __init__(self, context: Callable[[], AbstractContextManager[None]]) -> None:
        self._context, self._entered = context, ExitStack()
        self._lock, self._inside = threading.Lock(), 0
        if hasattr(os, "register_at_fork"):  # Else a child could inherit the lock of a thread that it does not have.
            release = self._lock.release
            os.register_at_fork(before=self._lock.acquire, after_in_parent=release, after_in_child=release)

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._entered.enter_context(self._context())
            self._inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._entered.close()


# A model that threads and forked processes share


# Threads take turns: features are caught by a hook on the shared network, and cuDNN's settings are global.
NETWORK_LOCK = threading.RLock()
POSTPROCESSOR_LOCK = threading.RLock()  # A user's calibrator need not be safe in threads.
_FIRST_PROCESS = os.getpid()
_SESSIONS: weakref.WeakSet[object] = weakref.WeakSet()


def one_thread_after_a_fork() -> None:
    """In a forked child, give torch one thread: it would wait for OpenMP's, which do not survive a fork."""
    if os.getpid() != _FIRST_PROCESS and (torch := sys.modules.get("torch")):
        torch.set_num_threads(1)


@contextmanager
def taking_turns(at: AbstractContextManager[bool] = NETWORK_LOCK) -> Iterator[None]:
    """Hold a lock on a shared model, and make torch safe to call."""
    with at:
        one_thread_after_a_fork()
        yield


def open_session(content: bytes, cores: int | None = None) -> Any:
    """An onnxruntime session on the CPU that survives a fork.

    `cores` that one run may use are given for a session that several threads run at once, while others decode.
    """
    # Else importing onnxruntime starts a thread that uploads telemetry, and for which a forked child waits at its exit.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_ONLY  # Its errors are raised too.
    if cores:
        options.intra_op_num_threads = cores
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    _SESSIONS.add(session)
    return session


def _never_free_sessions() -> None:
    """Leak a forked child's sessions. Freeing one joins its threads, which the child lacks, and so never ends."""
    for session in _SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))  # A plain reference would be dropped at exit.


if hasattr(os, "register_at_fork"):
    # A fork takes its turn too. Else the child would inherit a lock, and a hook, of a thread that it does not have.
    for lock in (NETWORK_LOCK, POSTPROCESSOR_LOCK):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    os.register_at_fork(after_in_child=_never_free_sessions)
