"""Flags and --config files to settings."""

import contextlib
import dataclasses
import difflib
import inspect
import io
import re
import sys
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import tyro

from tst_utils.config.commands import ErrorRate
from tst_utils.config.options import Settings, flag
from tst_utils.errors import TstError, unknown_name

S = TypeVar("S", bound=Settings)

CONFIG_HELP = "A YAML file of `name: value` lines that sets any of these. Flags win over it."


def parse(settings: type[S], words: Sequence[str], program: str) -> S:
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    _check_names(settings, words)
    command_line = _command_line(settings, settings.typed(_config_file(words)))
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint), _hiding_a_blocked_torch():
            parsed = tyro.cli(command_line, args=words, prog=program, description=settings.__doc__)
    except SystemExit as stop:
        if not stop.code:
            raise
        raise TstError(f"{_one_line(complaint.getvalue())}. See `{program} --help`.") from None
    config = settings(**{name: value for name, value in vars(parsed).items() if name != "config"})
    config.check_limits()
    return config


@contextlib.contextmanager
def _hiding_a_blocked_torch() -> Iterator[None]:
    """None in `sys.modules` is Python's way to block an import, but tyro takes it for a torch that is loaded."""
    blocked = {"torch": sys.modules.pop("torch")} if sys.modules.get("torch", True) is None else {}
    try:
        yield
    finally:
        sys.modules.update(blocked)


def _config_file(words: Sequence[str]) -> dict[str, Any]:
    if "--config" not in words[:-1]:
        return {}
    from tst_utils.storage.formats import read_yaml  # A fifth of the time that --help would take.

    return read_yaml(Path(words[words.index("--config") + 1]))


def _command_line(settings: type[Settings], defaults: dict[str, Any]) -> Any:
    """The settings as tyro should see them: with a file's values as defaults, and --config beside them."""
    hints = typing.get_type_hints(settings)
    fields: list[Any] = []
    for field in dataclasses.fields(settings):
        hint = hints[field.name]
        if field.name in settings.POSITIONAL:
            hint = Annotated[hint, tyro.conf.Positional, tyro.conf.arg(metavar=_metavar(field.name, hint))]
        if hint in (bool | None, ErrorRate | None):  # None only stands for a flag that is absent.
            hint = Annotated[hint, tyro.conf.DisallowNone]
        if registry := settings.REGISTRIES.get(field.name):
            hint = Annotated[hint, tyro.conf.arg(metavar=f"{{{','.join(registry.choices)}}}")]
        if field.name in defaults or hint is not hints[field.name]:
            fields.append((field.name, hint, dataclasses.field(default=defaults.get(field.name, field.default))))
    fields.append(("config", Annotated[Path | None, tyro.conf.arg(help=CONFIG_HELP)], dataclasses.field(default=None)))
    unchecked = {"__post_init__": lambda self: None}
    flags: Any = dataclasses.make_dataclass(
        "Flags", fields, bases=(settings,), namespace=unchecked, frozen=True, kw_only=True
    )
    # A dataclass lists inherited fields first, but the help should start with the command's own.
    own = {name: flags.__dataclass_fields__[name] for name in inspect.get_annotations(settings)}
    flags.__dataclass_fields__ = own | flags.__dataclass_fields__
    return flags


def _metavar(name: str, hint: Any) -> str:
    return f"{name.upper()}..." if typing.get_origin(hint) is tuple else name.upper()


def _check_names(settings: type[Settings], words: Sequence[str]) -> None:
    """Catch a misspelt flag or choice here, to suggest the nearest one in a single line."""
    hints = typing.get_type_hints(settings)
    known = {flag(f.name): hints[f.name] for f in dataclasses.fields(settings) if f.name not in settings.POSITIONAL}
    known |= {f"--no-{name[2:]}": bool for name, hint in known.items() if hint in (bool, bool | None)} | {
        "--config": Path,
        "--help": bool,
    }
    for word, following in zip(words, [*words[1:], None], strict=False):
        if not word.startswith("--"):
            continue
        name = word.replace("_", "-")
        if name not in known:
            nearest = difflib.get_close_matches(name[2:], [other[2:] for other in known], n=1)
            raise TstError(f"Unknown flag {word}. " + (f"Did you mean --{nearest[0]}?" if nearest else "See --help."))
        if (choices := _choices(known[name])) and following is not None and following not in choices:
            raise unknown_name(name, following, choices)


def _choices(hint: Any) -> list[str]:
    options = typing.get_args(hint)
    if typing.get_origin(hint) is Literal:
        return [str(option) for option in options]
    return _choices(options[0]) if options else []


def _one_line(complaint: str) -> str:
    """The gist of tyro's boxed message."""
    plain = re.sub(r"\x1b\[[\d;]*m|[\u2500-\u257f•]", " ", complaint)
    title, *lines = [line.strip() for line in plain.splitlines() if line.strip()]
    text = re.split(r"For full helptext|Argument helptext|Got errors", " ".join(" ".join(lines).split()))[0].rstrip(
        ". "
    )
    text = re.sub(r"no type matching \{None\}\|(\w+) could be instantiated from", r"expected \1, got", text)
    return text if ":" in text or "--" in text else f"{title}: {text}"
