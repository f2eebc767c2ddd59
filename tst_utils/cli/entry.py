"""The `tst` command and the three scripts: parse, call, print. Torch loads only after the flags are checked."""

import atexit
import errno
import pkgutil
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TypeVar

from tst_utils.cli.shutdown import skip_last_collection, skip_teardown
from tst_utils.cli.startup import new_runtime, start_runtime
from tst_utils.config.options import Settings
from tst_utils.console import outlast_readers, write_lines
from tst_utils.errors import AnswersNothing, CheckFailed, Finding, TstError, unknown_name
from tst_utils.libraries import naming_missing_libraries
from tst_utils.version import VERSION

if TYPE_CHECKING:
    from tst_utils.training.runtime import Runtime

S = TypeVar("S", bound=Settings)


def _stop(number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt(number)


def _status_of(work: Callable[[], object]) -> int:
    """Do the work, and turn what a user can mend into a message and an exit status."""
    try:
        with naming_missing_libraries():
            work()
    except KeyboardInterrupt as interrupt:
        write_lines("Stopped. The same command goes on from the last finished step.", sys.stderr)
        return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
    except TstError as error:
        write_lines(f"error: {error}", sys.stderr)
        return 2
    except Finding as finding:
        return finding.status
    except BrokenPipeError:  # The pipe was all that it had to write, and the reader left.
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno is None:
            raise
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = " Free some space, and the same command goes on from the last finished step." if full else ""
        write_lines(f"error: {error.strerror}{f': {error.filename}' if error.filename else ''}.{remedy}", sys.stderr)
        return 2
    return 0


def _command(name: str, words: Sequence[str], program: str) -> None:
    from tst_utils.cli.commands import COMMANDS
    from tst_utils.cli.parsing import parse

    if name not in COMMANDS:
        raise unknown_name("command", name, COMMANDS)
    settings, action = COMMANDS[name]
    config = parse(settings, words, program)
    (pkgutil.resolve_name(action) if isinstance(action, str) else action)(config)


def run_command(name: str, words: Sequence[str], program: str) -> int:
    return _status_of(partial(_command, name, words, program))


def _exit_after(work: Callable[[], object]) -> NoReturn:
    signal.signal(signal.SIGTERM, _stop)
    atexit.register(skip_last_collection)
    status = _status_of(work)
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        if status in (0, CheckFailed.status, AnswersNothing.status):
            new_runtime().barrier()  # The others may still be reading from this process.
            distributed.destroy_process_group()
        atexit.register(skip_teardown, status)
    sys.exit(status)


def read_flags(settings: type[S]) -> S:
    """A script's settings, from its command line. --help and a mistake end the process."""
    from tst_utils.cli.parsing import parse

    outlast_readers()
    parsed: list[S] = []
    if status := _status_of(lambda: parsed.append(parse(settings, sys.argv[1:], Path(sys.argv[0]).name))):
        sys.exit(status)
    return parsed[0]


def run_script(script: Callable[[S, "Runtime"], None], settings: S) -> NoReturn:
    """Run a script's `main` as `tst` runs a command."""
    _exit_after(lambda: script(settings, start_runtime()))


def main() -> None:
    from tst_utils.cli.commands import COMMANDS

    outlast_readers()
    name, *words = sys.argv[1:] or ["--help"]
    if name == "--version":
        print(f"tst {VERSION}")
    elif name in ("-h", "--help"):
        print("usage: tst COMMAND [--help]\n\nCalibrated image classifiers by two-stage training.\n")
        for command, (settings, _) in COMMANDS.items():
            print(f"  {command:<12}{(settings.__doc__ or '').splitlines()[0]}")
    else:
        name = name.replace("_", "-")
        _exit_after(partial(_command, name, words, f"tst {name}"))
