"""Load torch, once a command's flags are known to be good."""

from typing import TYPE_CHECKING

from tst_utils.errors import TstError, first_line

if TYPE_CHECKING:
    from tst_utils.training.runtime import Runtime


def tune_torch(repeatable: bool = False) -> None:
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise TstError(f"This needs PyTorch, which cannot be imported: {first_line(error)}.") from error
    from tst_utils.training.tuning import tune_process

    tune_process(repeatable)


def new_runtime() -> "Runtime":
    from tst_utils.training.runtime import Runtime

    return Runtime()


def start_runtime() -> "Runtime":
    tune_torch()
    return new_runtime()
