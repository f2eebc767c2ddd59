"""Start PyTorch, which takes seconds. So a command does it only where it needs it, and after checking its flags."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tst_utils.training.runtime import Runtime


def new_runtime(cpu: bool = False) -> "Runtime":
    """A runtime that leaves the process's settings alone, as the Python API must."""
    from tst_utils.training.runtime import Runtime

    return Runtime(cpu)


def start_runtime(repeatable: bool = False, cpu: bool = False) -> "Runtime":
    """A runtime for the command line, which also tunes the process."""
    from tst_utils.training.runtime import tune_process

    tune_process(repeatable)
    return new_runtime(cpu)
