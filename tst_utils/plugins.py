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
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from tst_utils.errors import TstError, first_line, unknown_name

OUR_PACKAGE = __name__.partition(".")[0]
PROBE_IMAGES = 5  # In the batch on which a user's code is tried.


@dataclass(frozen=True)
class Trust:
    """Which of the code that a stored folder names may run."""

    everything: bool = False
    named: Mapping[str, str] = field(default_factory=dict)
    """The references that the user has named in this command, by their digests."""


NO_TRUST = Trust()


def is_reference(text: str) -> bool:
    return bool(re.fullmatch(r"(.+\.py|[^\W\d][\w.]*):[^\W\d]\w*", text))


def name_in(reference: str) -> str:
    return reference.rpartition(":")[2]


def file_in(reference: str) -> Path | None:
    """The file of FILE.py:NAME, or None for MODULE:NAME."""
    place = reference.rpartition(":")[0]
    return Path(place).expanduser() if place.endswith(".py") else None


def locate_code(reference: str, beside: Path | None = None) -> str:
    """The reference with an absolute path, so that a run finds it from anywhere. `beside` is looked in first."""
    if file := file_in(reference):
        if beside and (beside / file).is_file():
            file = beside / file
        reference = f"{file.absolute()}:{name_in(reference)}"
    if not source_files(reference):
        place = reference.rpartition(":")[0]
        raise TstError(f"{place} does not exist." if file else f"There is no module {place}. Did you mean {place}.py?")
    return reference


def _module_file(module: str) -> Path | None:
    """A module's file, found a package at a time, since `find_spec` would import the packages above it."""
    top, *inner = module.split(".")
    spec = importlib.util.find_spec(top)
    for name in inner:
        spec = spec and importlib.machinery.PathFinder.find_spec(name, spec.submodule_search_locations or [])
    return Path(spec.origin) if spec and spec.origin else None


def _code_root(reference: str) -> Path | None:
    """The folder that the code's own imports count from. None if its module is gone."""
    if file := file_in(reference):
        return file.parent
    top = _module_file(re.split("[.:]", reference)[0])
    return top and (top.parent.parent if top.name == "__init__.py" else top.parent)


def _imported_paths(file: Path, root: Path) -> Iterator[Path]:
    """Where each module that the file imports would lie, without its suffix. Packages on the way count too."""
    with suppress(SyntaxError, ValueError):  # `load_code` reports these.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            start = file.parents[level - 1] if 0 < level <= len(file.parents) else root
            for alias in node.names:
                parts = f"{package}.{alias.name}".strip(".").split(".")
                if parts[0] != OUR_PACKAGE:
                    yield from (start.joinpath(*parts[: count + 1]) for count in range(len(parts)))


def source_files(reference: str) -> list[Path]:
    """The code's file, then the files under its folder that it imports. Empty if it is gone."""
    first = file_in(reference) or _module_file(reference.rpartition(":")[0])
    if not (first and first.is_file()):
        return []
    files, root = [first], _code_root(reference) or first.parent
    if "site-packages" in root.parts:  # A library's imports would be thousands of files.
        return files
    for file in files:  # The list grows as it is read.
        for path in _imported_paths(file, root):
            for found in (path / "__init__.py", path.with_name(f"{path.name}.py")):
                if found.is_file() and found.is_relative_to(root) and found not in files:
                    files.append(found)
    return files


def _files_digest(files: list[Path], name: str = "") -> str:
    # A cryptographic hash, since a match decides that code may run.
    parts = [hashlib.sha256(file.read_bytes()).digest() for file in files]
    return hashlib.sha256(b"".join([*parts, name.encode()])).hexdigest()[:32]


def code_digest(reference: str) -> str | None:
    """A digest of the code's files, which is the same wherever they lie. None if they are gone."""
    files = source_files(reference)
    return _files_digest(files, name_in(reference)) if files else None


def named_code(references: Iterable[str]) -> dict[str, str]:
    """The references with absolute paths, by their digests."""
    return {str(code_digest(located)): located for located in map(locate_code, references)}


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


@contextmanager
def _importing_from(folder: Path, files: list[Path]) -> Iterator[None]:
    """Let these files be imported afresh, and then forget them: another idea may have a utils.py of its own."""
    tops = {file.relative_to(folder).parts[0].removesuffix(".py") for file in files}

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}

    before, writes_no_bytecode = take_out(), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # It would outlive an edit of the same size within the same second.
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = writes_no_bytecode
        take_out()
        sys.modules.update(before)


def _run_file(files: list[Path]) -> ModuleType:
    """The module that the first file makes. It runs once for each content."""
    file, *imported = files
    name = f"user_code_{_files_digest(files)}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)  # A dataclass looks for its module while it is made.
        module.__file__ = str(file)
        try:
            with _importing_from(file.parent, imported):
                exec(compile(file.read_bytes(), file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def load_code(reference: str) -> Any:
    """Run the user's code, and return the object that the reference names."""
    reference = locate_code(reference)
    place, _, name = reference.rpartition(":")
    with blaming(reference):
        module = _run_file(source_files(reference)) if file_in(reference) else importlib.import_module(place)
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise unknown_name(f"name in {place}:", name, defined)
    return getattr(module, name)


def takes(function: Callable[..., Any], *arguments: object, **keywords: object) -> bool:
    """Whether the call would match the function's signature."""
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True
