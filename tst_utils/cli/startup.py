"""Load torch, once a command's flags are known to be good."""

import os
from typing import TYPE_CHECKING

from tst_utils.parallel import ALONE, Processes

if TYPE_CHECKING:
    from tst_utils.training.runtime import Runtime


def tune_torch(repeatable: bool = False) -> None:
    from tst_utils.training.runtime import tune_process

    tune_process(repeatable)


def new_runtime(cpu: bool = False) -> "Runtime":
    from tst_utils.training.runtime import Runtime

    return Runtime(cpu)


def start_runtime(repeatable: bool = False, cpu: bool = False) -> "Runtime":
    tune_torch(repeatable)
    return new_runtime(cpu)


def launched_processes() -> Processes:
    """One process needs no runtime, and so no torch."""
    return start_runtime(repeatable=True) if int(os.environ.get("WORLD_SIZE") or 1) > 1 else ALONE
