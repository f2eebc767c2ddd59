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
from tst_utils.plugins import named_code
from tst_utils.registry import Registry

# Slow, and a study's grid builds thousands of settings.
_type_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    POSITIONAL: ClassVar[tuple[str, ...]] = ()
    REGISTRIES: ClassVar[Mapping[str, Registry]] = {}
    """By setting, the registry that has its choices. Such a setting may name a user's code instead."""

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
        """Trust is given for one command, so it is never stored."""
        names = [field.name for field in dataclasses.fields(self) if field.name != "trust_code"]
        return {name: _plain(getattr(self, name)) for name in names}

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
        """A user's code is known by its content and not by its path, so `code_edits` compares that."""
        ours, theirs = self.to_dict(), stored.to_dict()
        for name, registry in self.REGISTRIES.items():
            if self.references(name) and _labels(registry, ours[name]) == _labels(registry, theirs[name]):
                ours[name] = theirs[name]
        names = [name for name in ours if name not in ignoring and ours[name] != theirs[name]]
        return [f"{flag(name)} is {_shown(theirs[name])} there and {_shown(ours[name])} here" for name in names]

    def references(self, name: str) -> list[str]:
        """The user's code that this setting names."""
        value = getattr(self, name)
        found = map(self.REGISTRIES[name].reference, value if isinstance(value, tuple) else [value])
        return [reference for reference in found if reference]

    def code_digests(self) -> dict[str, str]:
        """By setting, a digest of the user's code that it names. Several are joined by spaces."""
        named = {name: named_code(self.references(name)) for name in self.REGISTRIES}
        return {name: " ".join(digests) for name, digests in named.items() if digests}

    def named_code(self) -> dict[str, str]:
        """All the user's code that these settings name, by its digests."""
        return named_code(reference for name in self.REGISTRIES for reference in self.references(name))

    def with_code_of(self, other: Self) -> Self:
        """The same code, where it lies now."""
        return dataclasses.replace(self, **{name: getattr(other, name) for name in self.REGISTRIES})

    def with_located_code(self) -> Self:
        return dataclasses.replace(self, **self.locate_code(vars(self)))

    @classmethod
    def locate_code(cls, values: Mapping[str, Any], beside: Path | None = None) -> dict[str, Any]:
        """The values, with absolute paths to the user's code."""
        located = dict(values)
        for name in cls.REGISTRIES.keys() & values.keys():
            locate, value = functools.partial(cls.REGISTRIES[name].located, beside=beside), values[name]
            located[name] = tuple(map(locate, value)) if isinstance(value, tuple) else locate(value)
        return located

    def code_edits(self, stored_digests: Mapping[str, str]) -> list[str]:
        digests = self.code_digests()
        edited = [name for name in digests if stored_digests.get(name) != digests[name]]
        return [f"the code that {flag(name)} names has changed" for name in edited]


def _labels(registry: Registry, value: str | list[str]) -> list[str]:
    return [registry.label(name) for name in (value if isinstance(value, list) else [value])]


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def coerce(name: str, value: Any, hint: Any) -> Any:
    """Give `value` the type of `hint`. YAML, for one, reads `1e-3` as text."""
    if hasattr(value, "tolist"):  # A scalar or an array of NumPy, pandas or torch.
        value = value.tolist()
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        words = [word for option in options[1:] for word in typing.get_args(option)]  # Such as `none` for a number.
        return value if value is None or value in words else coerce(name, value, options[0])
    if origin is Literal:
        if isinstance(value, bool):  # YAML reads a bare on or off as a truth value.
            value = "on" if value else "off"
        if value not in options:
            raise unknown_name(flag(name), str(value), map(str, options))
        return value
    if origin is tuple:
        items = value if isinstance(value, list | tuple | range) else [value]
        values = [coerce(name, item, options[0]) for item in items]
        return tuple(values if options[0] is float else dict.fromkeys(values))  # Means may well be equal.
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
    if callable(value):
        wanted += ', such as "FILE.py:NAME" for your own code'
    raise TstError(f"{flag(name)} must be {wanted}, not {reprlib.repr(value)}.")


def _shown(value: object) -> str:
    return "not given" if value in (None, []) else str(value)
