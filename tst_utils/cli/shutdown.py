"""Exit handlers that leave out the slow and the unsafe parts of Python's shutdown."""

import atexit
import gc
import io
import os
import sys
from contextlib import suppress
from typing import NoReturn

BUFFERED_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def skip_last_collection() -> None:
    """Collecting torch's objects takes most of a second. It would also flush the files that users' code left open."""
    for file in [item for item in gc.get_objects() if type(item) in BUFFERED_FILES]:
        with suppress(OSError, ValueError):  # It is closed, or its reader has left.
            file.flush()
    gc.freeze()


def skip_teardown(status: int) -> NoReturn:
    """A gloo thread that frees a tensor during Python's teardown aborts the process.

    `destroy_process_group` does not end those threads: torch keeps the group in its functions' default arguments.
    """
    atexit.unregister(skip_teardown)
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
