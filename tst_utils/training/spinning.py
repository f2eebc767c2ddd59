"""Keep OpenMP's waiting threads from spinning while other jobs need the cores.

Spinning is 10 to 20% faster on a quiet machine, and twice as slow as sleeping on a busy one. OMP_WAIT_POLICY is read
once, when torch loads. But GNU OpenMP also stops spinning whenever it has more threads than there are cores, so a team
of idle threads is kept for as long as the machine is crowded. No result depends on it.
"""

import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator

import psutil
import torch

USERS_SETTINGS = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME")
WATCH_SECONDS = 0.5
SPARE_CORES = 0.3  # Others may take this much of our cores unnoticed, as the kernel does when it writes a checkpoint.


def _cores_that_others_use(cores: set[int]) -> Iterator[float]:
    def spent() -> float:
        busy = (times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
        return sum(times.user + times.nice + times.system for times in busy) - time.process_time()

    while True:
        before, started = spent(), time.monotonic()
        time.sleep(WATCH_SECONDS)
        yield (spent() - before) / (time.monotonic() - started)


def _keep_idle_team(start_team: Callable[[], object], crowded: Iterator[bool]) -> None:
    start_team()
    while next(crowded, False):
        pass


def watch(start_team: Callable[[], object], crowded: Iterator[bool]) -> None:
    for is_crowded in crowded:
        if is_crowded:
            # A team ends with the thread that started it.
            keeper = threading.Thread(target=_keep_idle_team, args=(start_team, crowded), daemon=True)
            keeper.start()
            keeper.join()


def team_starter(size: int) -> Callable[[], object] | None:
    """Runs a function that does nothing on `size` threads of torch's own OpenMP. None if that is not GNU's."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return parallel and functools.partial(parallel, ctypes.CDLL(None).getpid, None, size, 0)


@functools.cache
def spin_only_when_alone() -> bool:
    """Start watching, unless the user has chosen how threads wait. Returns whether it has started."""
    threads = torch.get_num_threads()
    if threads == 1 or not psutil.LINUX or any(name in os.environ for name in USERS_SETTINGS):
        return False
    cores = os.sched_getaffinity(0)
    if (start_team := team_starter(len(cores) + 1)) is None:
        return False
    crowded = (used > max(len(cores) - threads, 0) + SPARE_CORES for used in _cores_that_others_use(cores))
    threading.Thread(target=watch, args=(start_team, crowded), daemon=True).start()
    return True
