"""A user's own code, named by a reference: FILE.py:NAME or MODULE:NAME. Only `load_code` runs any of it."""

import ast
import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from tst_utils.errors import TstError, first_line, unknown_name


@dataclass(frozen=True)
class Trust:
    """Which of the code that a stored folder names may run."""

    everything: bool = False
    digests: frozenset[str] = frozenset()
    """Of the code that the user has named in this command."""


NO_TRUST = Trust()


def is_reference(text: str) -> bool:
    return bool(re.fullmatch(r"(.+\.py|[^\W\d][\w.]*):[^\W\d]\w*", text))


def name_in(reference: str) -> str:
    return reference.rpartition(":")[2]


def file_in(reference: str) -> Path | None:
    """None for MODULE:NAME."""
    place = reference.rpartition(":")[0]
    return Path(place).expanduser() if place.endswith(".py") else None


def locate_code(reference: str, beside: Path | None = None) -> str:
    """With an absolute path, so that a run finds it from anywhere. The folder `beside` is looked in first."""
    if file := file_in(reference):
        if beside and (beside / file).is_file():
            file = beside / file
        reference = f"{file.absolute()}:{name_in(reference)}"
    if not source_files(reference):
        place = reference.rpartition(":")[0]
        raise TstError(f"{place} does not exist." if file else f"There is no module {place}. Did you mean {place}.py?")
    return reference


def _module_file(module: str) -> Path | None:
    """Found a package at a time, since `find_spec` would import the packages above it."""
    top, *inner = module.split(".")
    spec = importlib.util.find_spec(top)
    for name in inner:
        spec = spec and importlib.machinery.PathFinder.find_spec(name, spec.submodule_search_locations or [])
    return Path(spec.origin) if spec and spec.origin else None


def _imported_names(file: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # `load_code` reports these.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module:
                yield node.module


def source_files(reference: str) -> list[Path]:
    """The code's file, then the files beside it that it imports. Empty if it is gone."""
    first = file_in(reference) or _module_file(reference.rpartition(":")[0])
    files = [first] if first and first.is_file() else []
    for file in files:  # The list grows as it is read.
        for name in _imported_names(file):
            neighbour = file.with_name(f"{name}.py")
            if neighbour.is_file() and neighbour not in files:
                files.append(neighbour)
    return files


def _files_digest(files: list[Path], name: str = "") -> str:
    # A cryptographic hash, since a match decides that code may run.
    parts = [hashlib.sha256(file.read_bytes()).digest() for file in files]
    return hashlib.sha256(b"".join([*parts, name.encode()])).hexdigest()[:32]


def code_digest(reference: str) -> str | None:
    """The same wherever the files lie. None if they are gone."""
    files = source_files(reference)
    return _files_digest(files, name_in(reference)) if files else None


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turn a failure in a user's code into a message that has its line. A built-in's failure stays a traceback."""
    try:
        yield
    except (TstError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        if not is_reference(name):
            raise
        files = source_files(name)
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) in files]
        place = f" in line {frames[-1].lineno} of {Path(frames[-1].filename).name}" if frames else ""
        raise TstError(f"{name} failed{place}: {type(error).__name__}: {first_line(error)}.") from error


def _module_name(files: list[Path]) -> str:
    return f"user_code_{_files_digest(files)}"


def _run_file(files: list[Path]) -> ModuleType:
    """Once for each content. While it runs it can import the files beside it, as under `python FILE.py`."""
    file, *neighbours = files
    name = _module_name(files)
    if name in sys.modules:
        return sys.modules[name]
    for neighbour in neighbours:
        if getattr(sys.modules.get(neighbour.stem), "__file__", None) == str(neighbour):
            del sys.modules[neighbour.stem]  # It may have been edited since.
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    sys.path.insert(0, str(file.parent))
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(str(file.parent))
    return module


def load_code(reference: str) -> Any:
    reference = locate_code(reference)
    place, _, name = reference.rpartition(":")
    with blaming(reference):
        module = _run_file(source_files(reference)) if file_in(reference) else importlib.import_module(place)
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise unknown_name(f"name in {place}:", name, defined)
    return getattr(module, name)


def digest_as_run(reference: str) -> str:
    """For storing a result with its code. A file that was edited since it ran would not be that code."""
    files = source_files(reference)
    if not files or (file_in(reference) and _module_name(files) not in sys.modules):
        raise TstError(f"{reference} has changed since it ran, so its result cannot be stored with it. Run it again.")
    return _files_digest(files, name_in(reference))


def takes(function: Callable[..., Any], *arguments: object, **keywords: object) -> bool:
    """Whether the call would match the function's signature."""
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True
