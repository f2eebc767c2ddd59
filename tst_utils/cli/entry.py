"""How `tst` and the three scripts run: read the flags, call the command, and end with a message and a status.

Torch loads only after the flags are checked.
"""

import ast
import atexit
import dataclasses
import difflib
import errno
import gc
import inspect
import io
import itertools
import os
import pkgutil
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, Optional, TypeVar

import tyro

from tst_utils.cli.commands import COMMANDS
from tst_utils.commands.startup import new_runtime, start_runtime
from tst_utils.config.flags import GROUPS, Flag
from tst_utils.config.options import Settings, flag, hint_parts
from tst_utils.console import survive_closed_pipes, write_lines
from tst_utils.errors import AnswersNothing, CheckFailed, Finding, TstError, unknown_name
from tst_utils.libraries import naming_missing_libraries
from tst_utils.version import VERSION

if TYPE_CHECKING:
    from tst_utils.training.runtime import Runtime

S = TypeVar("S", bound=Settings)

CONFIG_HELP = "A YAML file of `name: value` lines that sets any of these. Flags win over it."
METAVARS = {int: "INT", float: "FLOAT", str: "TEXT", Path: "PATH"}


def main() -> None:
    """The `tst` command."""
    survive_closed_pipes()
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
    except SystemExit as stop:  # tyro has printed the help, or what the flags lack.
        return int(stop.code or 0)


def read_flags(settings: type[S]) -> S:
    """A script's settings, from its command line. --help and a mistake end the process."""
    survive_closed_pipes()
    parsed: list[S] = []
    if status := _status_of(lambda: parsed.append(parse(settings, sys.argv[1:], Path(sys.argv[0]).name))):
        sys.exit(status)
    return parsed[0]


def run_script(script: Callable[[S, "Runtime"], None], settings: S) -> NoReturn:
    """Run a script's `main` as `tst` runs a command."""
    _exit_after(lambda: script(settings, start_runtime()))


def _command(name: str, words: Sequence[str], program: str) -> None:
    if name not in COMMANDS:
        raise unknown_name("command", name, COMMANDS)
    settings, action = COMMANDS[name]
    config = parse(settings, words, program)
    pkgutil.resolve_name(action)(config)


# From flags and a --config file to settings.


def parse(settings: type[S], words: Sequence[str], program: str) -> S:
    """The settings that a command line gives. For --help, or a missing flag or value, tyro prints and exits."""
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    _check_flag_names(settings, words)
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


def _check_flag_names(settings: type[Settings], words: Sequence[str]) -> None:
    """Name a misspelt flag. Before a positional argument, tyro would only say that the argument is missing."""
    fields = [field for field in dataclasses.fields(settings) if field.name not in settings.POSITIONAL]
    known = ["config", "help", *(field.name for field in fields)]
    known += [f"no_{field.name}" for field in fields if bool in hint_parts(field.type)]
    for word in words:
        if word.startswith("--") and (name := word[2:].replace("-", "_")) not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {flag(nearest[0])}?" if nearest else "See --help."
            raise TstError(f"Unknown flag {word}. {hint}")


def _config_file(words: Sequence[str]) -> dict[str, Any]:
    if "--config" not in words[:-1]:
        return {}
    from tst_utils.storage.formats import read_yaml  # A fifth of the time that --help would take.

    return read_yaml(Path(words[words.index("--config") + 1]))


def _flags(settings: type[Settings], defaults: dict[str, Any], with_help: bool) -> Any:
    """The settings as a dataclass for tyro, which gives each dataclass nested in it a heading in --help."""
    notes = _field_docstrings(settings) if with_help else {}
    by_name = {field.name: field for field in dataclasses.fields(settings)}
    own = [name for name in inspect.get_annotations(settings) if name in by_name]
    groups: dict[str, list[Any]] = {title: [] for title in ("", vars(settings).get("GROUP", ""), *GROUPS)}
    for name in dict.fromkeys([*settings.POSITIONAL, *settings.FIRST, *own, *by_name]):
        parts = hint_parts(by_name[name].type)
        shared = next((part for part in parts if isinstance(part, Flag)), Flag())
        help_text = f"{shared.help} {notes.get(name, '')}".strip()
        hint: Any = Annotated[_tyro_hint(settings, name, parts), tyro.conf.arg(help=help_text)]
        default = dataclasses.field(default=defaults.get(name, by_name[name].default))
        groups[_heading(settings, name, shared)].append((name, hint, default))
    config: Any = Annotated[str, tyro.conf.arg(help=CONFIG_HELP, metavar="PATH", help_behavior_hint="")]
    fields = [*groups.pop(""), ("config", config, dataclasses.field(default=""))]
    for title, members in groups.items():
        if members:
            group = dataclasses.make_dataclass(title, members, namespace={"__doc__": " "}, kw_only=True)
            hint = Annotated[group, tyro.conf.OmitArgPrefixes, tyro.conf.arg(name=title)]
            # Without a help, tyro would search source files for one on every run.
            fields.append((f"{title}_flags", hint, dataclasses.field(metadata={"help": ""})))
    return dataclasses.make_dataclass("Flags", fields, kw_only=True)


def _heading(settings: type[Settings], name: str, shared: Flag) -> str:
    """The heading of a flag in --help. The first flags have none."""
    if name in (*settings.POSITIONAL, *settings.FIRST):
        return ""
    declared_in = next(base for base in reversed(settings.__mro__) if name in inspect.get_annotations(base))
    return shared.group or vars(declared_in).get("GROUP", "")


def _tyro_hint(settings: type[Settings], name: str, parts: tuple[Any, ...]) -> Any:
    """The type under which tyro reads a flag. It passes on words, and leaves it to the settings to convert them."""
    if bool in parts:
        return Annotated[Optional[bool], tyro.conf.DisallowNone]  # noqa: UP045 (for `|`, tyro takes 0.05 s longer)
    choices = [part for part in parts if type(part) in (str, int)]
    spelled: dict[str, Any] = {str(choice): choice for choice in choices}
    if type(None) in parts and "none" not in choices:  # It undoes a value of --config, and must not pass for none.
        spelled["None"] = None
    is_list, is_positional = tuple in parts, name in settings.POSITIONAL

    def read(words: list[str]) -> Any:
        return spelled.get(words[0], words[0]) if len(words) == 1 else words

    if registry := settings.REGISTRIES.get(name):
        choices = registry.choices
    kinds = [METAVARS[part] for part in parts if part in METAVARS and not registry]
    shown = name.upper() if is_positional else "|".join([*kinds, *map(str, choices)])
    spec = tyro.constructors.PrimitiveConstructorSpec(
        nargs="*" if is_list else 1,
        metavar=f"{shown}..." if is_list else shown,
        instance_from_str=read,
        is_instance=lambda value: True,
        str_from_instance=lambda value: list(map(str, value if isinstance(value, tuple) else [value])),
    )
    return Annotated[object, spec, tyro.conf.Positional] if is_positional else Annotated[object, spec]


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
        write_lines("Stopped. Training and calibrating go on from their last finished step.", sys.stderr)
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
