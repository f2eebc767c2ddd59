"""How `tst` and the three scripts run: read the flags, call the command, and end with a message and a status.

Torch loads only after the flags are checked.
"""

import ast
import atexit
import dataclasses
import errno
import gc
import inspect
import io
import itertools
import os
import pkgutil
import signal
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TypeVar

import tyro

from tst_utils.cli.startup import new_runtime, start_runtime
from tst_utils.config.flags import GROUPS, Flag
from tst_utils.config.options import Settings, hint_parts
from tst_utils.console import outlast_readers, write_lines
from tst_utils.errors import AnswersNothing, CheckFailed, Finding, TstError, unknown_name
from tst_utils.libraries import naming_missing_libraries
from tst_utils.version import VERSION

if TYPE_CHECKING:
    from tst_utils.training.runtime import Runtime

S = TypeVar("S", bound=Settings)

CONFIG_HELP = "A YAML file of `name: value` lines that sets any of these. Flags win over it."


def main() -> None:
    """The `tst` command."""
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


def run_command(name: str, words: Sequence[str], program: str) -> int:
    """Run one command in this process, and return its exit status."""
    try:
        return _status_of(partial(_command, name, words, program))
    except SystemExit as stop:  # tyro has printed the help, or what is wrong with the flags.
        return int(stop.code or 0)


def read_flags(settings: type[S]) -> S:
    """A script's settings, from its command line. --help and a mistake end the process."""
    outlast_readers()
    parsed: list[S] = []
    if status := _status_of(lambda: parsed.append(parse(settings, sys.argv[1:], Path(sys.argv[0]).name))):
        sys.exit(status)
    return parsed[0]


def run_script(script: Callable[[S, "Runtime"], None], settings: S) -> NoReturn:
    """Run a script's `main` as `tst` runs a command."""
    _exit_after(lambda: script(settings, start_runtime()))


def _command(name: str, words: Sequence[str], program: str) -> None:
    from tst_utils.cli.commands import COMMANDS

    if name not in COMMANDS:
        raise unknown_name("command", name, COMMANDS)
    settings, action = COMMANDS[name]
    config = parse(settings, words, program)
    (pkgutil.resolve_name(action) if isinstance(action, str) else action)(config)


# From flags and a --config file to settings.


def parse(settings: type[S], words: Sequence[str], program: str) -> S:
    """The settings that a command line gives. For --help, or flags that it cannot read, tyro prints and exits."""
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    flags = _flags(settings, settings.typed(_config_file(words)), with_help="--help" in words or "-h" in words)
    with _hiding_a_blocked_torch():
        parsed = tyro.cli(flags, args=words, prog=program, description=settings.__doc__)
    values: dict[str, Any] = {}
    for name, value in vars(parsed).items():
        values |= vars(value) if dataclasses.is_dataclass(value) else {name: value}
    del values["config"]
    config = settings(**values)
    config.check_limits()
    return config


def _config_file(words: Sequence[str]) -> dict[str, Any]:
    if "--config" not in words[:-1]:
        return {}
    from tst_utils.storage.formats import read_yaml  # A fifth of the time that --help would take.

    return read_yaml(Path(words[words.index("--config") + 1]))


def _flags(settings: type[Settings], defaults: dict[str, Any], with_help: bool) -> Any:
    """The settings as a dataclass for tyro, which gives each dataclass nested in it a heading in --help."""
    notes = _field_docstrings(settings) if with_help else {}
    hints = typing.get_type_hints(settings)  # Without their ranges, which the settings check.
    order = list(dict.fromkeys([*settings.POSITIONAL, *settings.FIRST, *inspect.get_annotations(settings), *hints]))
    groups: dict[str, list[Any]] = {title: [] for title in ("", vars(settings).get("GROUP", ""), *GROUPS)}
    for field in sorted(dataclasses.fields(settings), key=lambda field: order.index(field.name)):
        annotated: Any = field.type
        shared = next((part for part in hint_parts(annotated) if isinstance(part, Flag)), Flag())
        help_text = f"{shared.help} {notes.get(field.name, '')}".strip()
        hint = _tyro_hint(settings, field.name, hints[field.name], help_text)
        default = dataclasses.field(default=defaults.get(field.name, field.default))
        groups[_heading(settings, field.name, shared)].append((field.name, hint, default))
    fields = groups.pop("")
    fields.append(("config", Annotated[Path | None, tyro.conf.arg(help=CONFIG_HELP)], dataclasses.field(default=None)))
    for title, members in groups.items():
        if members:
            group = dataclasses.make_dataclass(title, members, namespace={"__doc__": " "}, kw_only=True)
            fields.append((f"{title}_flags", Annotated[group, tyro.conf.OmitArgPrefixes, tyro.conf.arg(name=title)]))
    return dataclasses.make_dataclass("Flags", fields, kw_only=True)


def _heading(settings: type[Settings], name: str, shared: Flag) -> str:
    """The heading of a flag in --help. The first flags have none."""
    if name in (*settings.POSITIONAL, *settings.FIRST):
        return ""
    declared_in = next(base for base in reversed(settings.__mro__) if name in inspect.get_annotations(base))
    return shared.group or vars(declared_in).get("GROUP", "")


def _tyro_hint(settings: type[Settings], name: str, hint: Any, help_text: str) -> Any:
    parts, metavar = hint_parts(hint), None
    if name in settings.POSITIONAL:
        hint, metavar = Annotated[hint, tyro.conf.Positional], name.upper() + "..." * (tuple in parts)
    if registry := settings.REGISTRIES.get(name):
        metavar = f"{{{','.join(registry.choices)}}}"
    if type(None) in parts and (bool in parts or "none" in parts):  # None only stands for a flag that is absent.
        hint = Annotated[hint, tyro.conf.DisallowNone]
    return Annotated[hint, tyro.conf.arg(help=help_text, metavar=metavar)]


def _field_docstrings(settings: type[Settings]) -> dict[str, str]:
    docstrings = {}
    for base in filter(dataclasses.is_dataclass, reversed(settings.__mro__)):
        definition: Any = ast.parse(inspect.getsource(base)).body[0]
        for pair in itertools.pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    docstrings[name] = text
    return docstrings


@contextmanager
def _hiding_a_blocked_torch() -> Iterator[None]:
    """None in `sys.modules` is Python's way to block an import, but tyro takes it for a torch that is loaded."""
    blocked = {"torch": sys.modules.pop("torch")} if sys.modules.get("torch", True) is None else {}
    try:
        yield
    finally:
        sys.modules.update(blocked)


# From the work's outcome to the end of the process.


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


def _exit_after(work: Callable[[], object]) -> NoReturn:
    signal.signal(signal.SIGTERM, _stop)
    atexit.register(_skip_last_collection)
    status = _status_of(work)
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        if status in (0, CheckFailed.status, AnswersNothing.status):
            new_runtime().barrier()  # The others may still be reading from this process.
            distributed.destroy_process_group()
        atexit.register(_skip_teardown, status)
    sys.exit(status)


def _stop(number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt(number)


def _skip_last_collection() -> None:
    """Spare the exit a collection of torch's objects, which takes most of a second.

    That collection would also flush the files that a user's code left open, so they are flushed here.
    """
    buffered = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in [item for item in gc.get_objects() if type(item) in buffered]:
        with suppress(OSError, ValueError):  # It is closed, or its reader has left.
            file.flush()
    gc.freeze()


def _skip_teardown(status: int) -> NoReturn:
    """End the process before Python's teardown, in which a gloo thread that frees a tensor would abort it.

    `destroy_process_group` does not end those threads: torch keeps the group in its functions' default arguments.
    """
    atexit.unregister(_skip_teardown)
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
