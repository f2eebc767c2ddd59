"""What all settings share: type checks, range checks, and the way to and from plain values."""

import dataclasses
import functools
import math
import reprlib
import types
import typing
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from tst_utils.errors import TstError, unknown_name

# Slow, and a study's grid builds thousands of settings.
_type_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    POSITIONAL: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        hints = _type_hints(type(self))
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, coerce(field.name, getattr(self, field.name), hints[field.name]))
        self.validate()

    def validate(self) -> None:
        """Raise TstError for a value out of range."""

    def check_limits(self) -> None:
        """Raise TstError for new work that is too large. What is already stored opens whatever its size."""

    def at_least(self, least: int, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and value < least:
                raise TstError(f"{flag(name)} must be at least {least}, not {value}.")

    def between(self, low: float, high: float, name: str, *, low_allowed: bool = False) -> None:
        value = getattr(self, name)
        if value is not None and not (low < value < high or (low_allowed and value == low)):
            upper = f" and below {high}" if high < math.inf else ""
            raise TstError(f"{flag(name)} must be {'at least' if low_allowed else 'above'} {low}{upper}, not {value}.")

    def to_dict(self) -> dict[str, Any]:
        return {field.name: _plain(getattr(self, field.name)) for field in dataclasses.fields(self)}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(**cls.typed(values))

    @classmethod
    def typed(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Some settings as a file gives them, checked for name and type."""
        hints, known = _type_hints(cls), [field.name for field in dataclasses.fields(cls)]
        renamed = {str(name).lstrip("-").replace("-", "_"): value for name, value in values.items()}
        for name in renamed.keys() - known:
            raise unknown_name("setting", name, known)
        return {name: coerce(name, value, hints[name]) for name, value in renamed.items()}

    def differences(self, stored: "Settings", ignoring: Collection[str]) -> list[str]:
        ours, theirs = self.to_dict(), stored.to_dict()
        names = [name for name in ours if name not in ignoring and ours[name] != theirs[name]]
        return [f"{flag(name)} is {theirs[name]} there and {ours[name]} here" for name in names]


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def coerce(name: str, value: Any, hint: Any) -> Any:
    """Give `value` the type of `hint`. YAML, for one, reads `1e-3` as text."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else coerce(name, value, options[0])
    if origin is Literal:
        if isinstance(value, bool):  # YAML reads a bare on or off as a truth value.
            value = "on" if value else "off"
        if value not in options:
            raise unknown_name(flag(name), str(value), map(str, options))
        return value
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(dict.fromkeys(coerce(name, item, options[0]) for item in items))
    if hint is Path and isinstance(value, str | Path):
        return Path(value).expanduser()
    if hint is str and type(value) in (str, int):
        return str(value)
    if hint is int and isinstance(value, str) and value.isdecimal():
        return int(value)
    if hint is float and type(value) in (str, int, float):
        try:
            if math.isfinite(number := float(value)):
                return number
        except ValueError:
            pass
    elif type(value) is hint:
        return value
    wanted = {int: "a whole number", float: "a finite number", bool: "true or false", Path: "a path"}.get(hint, "text")
    raise TstError(f"{flag(name)} must be {wanted}, not {reprlib.repr(value)}.")
