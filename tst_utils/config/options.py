"""The base of all settings, and the one place where pydantic checks a value and its complaint is put in our words."""

import dataclasses
import functools
import reprlib
import typing
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from tst_utils.errors import TstError, unknown_name
from tst_utils.plugins import named_code
from tst_utils.registry import Registry

if TYPE_CHECKING:
    from pydantic import TypeAdapter
    from pydantic_core import ErrorDetails

# What a value must be, by the type of pydantic's error.
WANTED = {
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "a whole number"),
    **dict.fromkeys(("float_type", "float_parsing", "finite_number"), "a finite number"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "true or false"),
    **dict.fromkeys(("dict_type", "model_type"), "a set of `name: value` lines"),
    "string_type": "text",
    "path_type": "a path",
    "list_type": "a list",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "less_than": "below {lt:g}",
    "less_than_equal": "at most {le:,.0f}",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is a flag, and its docstring the help. Building one checks the fields' types and ranges."""

    POSITIONAL: ClassVar[tuple[str, ...]] = ()
    FIRST: ClassVar[tuple[str, ...]] = ()
    """The flags that most people need, with which --help starts."""
    GROUP: ClassVar[str] = ""
    """The heading in --help of the other flags that this class adds. Without one of its own, they come first too."""
    REGISTRIES: ClassVar[Mapping[str, Registry]] = {}
    """By setting, the registry that has its choices. Such a setting may name a user's code instead."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is not field.default:
                object.__setattr__(self, field.name, coerce(field.name, value, field.type))
        self.validate()

    def validate(self) -> None:
        """Raise TstError for what a field's type cannot rule out, such as flags that do not go together."""

    def check_limits(self) -> None:
        """Raise TstError for new work that is too large. What is already stored opens whatever its size."""

    @classmethod
    def of(cls, settings: "Settings") -> Self:
        """The part of a command's settings that this class has."""
        shared = {field.name for field in dataclasses.fields(cls)} & vars(settings).keys()
        return cls(**{name: getattr(settings, name) for name in shared})

    @classmethod
    def refuse(cls, settings: "Settings", reason: str, but: tuple[str, ...] = ()) -> None:
        """Raise TstError if a flag of this class was given. Where it does not apply, it must not pass in silence."""
        for field in dataclasses.fields(cls):
            if field.name not in but and getattr(settings, field.name, field.default) != field.default:
                raise TstError(f"{flag(field.name)} {reason}.")

    # To and from files.

    def to_dict(self) -> dict[str, Any]:
        """The plain values that are stored and digested. Trust is given for one command, so it is left out."""
        names = [field.name for field in dataclasses.fields(self) if field.name != "trust_code"]
        return {name: _plain(getattr(self, name)) for name in names}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(**cls.typed(values))

    @classmethod
    def typed(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Some settings as a file gives them, each checked for its name, type and range."""
        hints = {field.name: field.type for field in dataclasses.fields(cls)}
        renamed = {str(name).lstrip("-").replace("-", "_"): value for name, value in values.items()}
        for name in renamed.keys() - hints:
            raise unknown_name("setting", name, hints)
        return {name: coerce(name, value, hints[name]) for name, value in renamed.items()}

    def differences(self, stored: "Settings", ignoring: Collection[str]) -> list[str]:
        """A phrase for each setting that differs. A user's code may have moved, so only its name counts here."""
        ours, theirs = self.to_dict(), stored.to_dict()
        for name, registry in self.REGISTRIES.items():
            if self.references(name) and _labels(registry, ours[name]) == _labels(registry, theirs[name]):
                ours[name] = theirs[name]
        names = [name for name in ours if name not in ignoring and ours[name] != theirs[name]]
        return [f"{flag(name)} is {_shown(theirs[name])} there and {_shown(ours[name])} here" for name in names]

    # Settings that name a user's code.

    def references(self, name: str) -> list[str]:
        """The user's code that this setting names."""
        value = getattr(self, name)
        found = map(self.REGISTRIES[name].reference, value if isinstance(value, tuple) else [value])
        return [reference for reference in found if reference]

    def named_code(self) -> dict[str, str]:
        """All the user's code that these settings name, by its digests."""
        return named_code(reference for name in self.REGISTRIES for reference in self.references(name))

    def code_digests(self) -> dict[str, str]:
        """A digest of the user's code for each setting that names some. Several are joined by spaces."""
        named = {name: named_code(self.references(name)) for name in self.REGISTRIES}
        return {name: " ".join(digests) for name, digests in named.items() if digests}

    def with_code_of(self, other: Self) -> Self:
        """These settings, with the paths to the user's code that `other` has."""
        return dataclasses.replace(self, **{name: getattr(other, name) for name in self.REGISTRIES})

    def with_located_code(self) -> Self:
        """These settings, with absolute paths to the user's code."""
        return dataclasses.replace(self, **self.locate_code(vars(self)))

    @classmethod
    def locate_code(cls, values: Mapping[str, Any], beside: Path | None = None) -> dict[str, Any]:
        """The values, with absolute paths to the user's code. The folder `beside` is looked in first."""
        located = dict(values)
        for name in cls.REGISTRIES.keys() & values.keys():
            locate, value = functools.partial(cls.REGISTRIES[name].located, beside=beside), values[name]
            located[name] = tuple(map(locate, value)) if isinstance(value, tuple) else locate(value)
        return located


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _labels(registry: Registry, value: str | list[str]) -> list[str]:
    return [registry.label(name) for name in (value if isinstance(value, list) else [value])]


def _shown(value: object) -> str:
    return "not given" if value in (None, []) else str(value)


def coerce(name: str, value: Any, hint: Any) -> Any:
    """A setting's value with the type of `hint`, from what a flag, a YAML file or a Python caller gives."""
    parts = hint_parts(hint)
    value = _as_python(value, parts)
    if tuple in parts and value is not None:
        value = [_as_python(item, parts) for item in (value if isinstance(value, list | tuple | range) else [value])]
    value = validated(value, hint, flag(name))  # Not strictly: YAML, for one, reads 1e-3 as text.
    if isinstance(value, tuple):
        values = [item.expanduser() if isinstance(item, Path) else item for item in value]
        return tuple(values if float in parts else dict.fromkeys(values))  # Means may well be equal.
    return value.expanduser() if isinstance(value, Path) else value


def _as_python(value: Any, parts: tuple[Any, ...]) -> Any:
    if hasattr(value, "tolist"):  # A scalar or an array of NumPy, pandas or torch.
        value = value.tolist()
    if isinstance(value, bool) and "on" in parts:  # YAML reads a bare on or off as a truth value.
        return "on" if value else "off"
    if isinstance(value, bool) and not {int, float, Literal}.isdisjoint(parts):  # pydantic would take true for 1.
        return str(value)
    is_text = str in parts and Path not in parts and (type(value) is int or isinstance(value, Path))
    return str(value) if is_text else value


def hint_parts(hint: Any) -> tuple[Any, ...]:
    """The types, the choices and the annotations that a type hint is made of, at any depth."""
    inner = (part for argument in typing.get_args(hint) for part in hint_parts(argument))
    return typing.get_origin(hint) or hint, *inner


def validated(value: Any, hint: Any, name: str = "", strict: bool = False) -> Any:
    """The value as pydantic reads it for `hint`. A complaint calls it `name`, or else by its key in a record."""
    from pydantic import ValidationError  # About 0.07 s, which --help is spared.

    try:
        return _adapter(hint).validate_python(value, strict=strict)
    except ValidationError as error:
        raise TstError(_complaint(error.errors()[0], name)) from None


@functools.cache
def _adapter(hint: Any) -> "TypeAdapter[Any]":
    from pydantic import ConfigDict, TypeAdapter

    return TypeAdapter(hint, config=None if hasattr(hint, "model_config") else ConfigDict(allow_inf_nan=False))


def _complaint(error: "ErrorDetails", name: str) -> str:
    name = name or f"`{next((key for key in reversed(error['loc']) if isinstance(key, str)), error['input'])}`"
    kind, given, bounds = error["type"], error["input"], error.get("ctx", {})
    if kind == "missing":
        return f"{name} is missing."
    if kind == "extra_forbidden":
        return f"{name} is not a known entry. Mend its name, or remove it."
    if kind == "literal_error":
        choices = bounds["expected"].replace("'", "").replace(" or ", ", ").split(", ")
        return str(unknown_name(name, str(given), choices))
    if kind not in WANTED:
        return f"{name}: {error['msg']}."
    message = f"{name} must be {WANTED[kind].format(**bounds)}, not {reprlib.repr(given)}."
    if bounds.get("lt") == 1 and 1 < float(given) < 100:
        return f"{message} For {float(given):g}%, write {float(given) / 100:g}."
    return f'{message} Name your own code as "FILE.py:NAME".' if callable(given) else message
