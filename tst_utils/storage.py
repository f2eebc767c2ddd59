"""Atomic writes, locks, digests and versioned records."""

import csv
import io
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import xxhash
import yaml

from tst_utils.console import size_on_disk
from tst_utils.errors import TstError, reading

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or a folder, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield scratch
        for file in [scratch, *scratch.rglob("*")]:
            if file.is_file():
                with file.open("r+b") as stream:
                    os.fsync(stream.fileno())
        if scratch.is_dir() and path.exists():
            # A rename cannot replace a folder, so the old one steps aside until the new one is in place.
            old = path.rename(path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"))
            scratch.rename(path)
            remove(old)
        else:
            scratch.replace(path)
    except OSError as error:
        if error.filename in (None, str(scratch)):
            error.filename = str(path)
        raise
    finally:
        remove(scratch)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_inert(cell) for cell in row] for row in rows)
    write_atomically(path, text.getvalue())


def _inert(cell: object) -> object:
    """Keep a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def write_record(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    record = {"format": kind, "format_version": version, **content}
    text = json.dumps(record) if path.suffix == ".json" else yaml.safe_dump(record, sort_keys=False, allow_unicode=True)
    write_atomically(path, text)


def read_record(path: Path, kind: str, version: int) -> dict[str, Any]:
    with reading(path):
        text = path.read_text(encoding="utf-8")
        record = json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
    if not isinstance(record, dict) or record.pop("format", None) != kind:
        raise TstError(f"{path} is damaged, or is not in the format '{kind}'.")
    found = record.pop("format_version", None)
    if found != version:
        raise TstError(f"{path} has format version {found}, and this release reads version {version}. Upgrade tst.")
    return record


class _StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"'{repeated[0]}' is given twice")
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    """A file that a person wrote."""
    with reading(path, "Mend the file."), path.open("rb") as stream:
        try:
            content = yaml.load(stream, _StrictLoader)
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise TstError(f"{path}{line} is not valid YAML: {error.problem}.") from error
    if not isinstance(content, dict):
        raise TstError(f"{path} must hold lines of the form `name: value`.")
    return content


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Hold `folder` against other writers. The operating system frees the lock of a killed process."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise TstError(f"Another job is writing to {folder}. Wait for it to end, or use another folder.") from None
    try:
        yield
    finally:
        unused = is_new and all(path.name == ".lock" for path in folder.iterdir())
        lock.release()
        if unused:
            remove(folder)


def remove_partial_files(folder: Path) -> None:
    """Clear what a killed writer left. Only the folder's sole writer may call this."""
    for path in list(folder.rglob(f".*{PARTIAL_SUFFIX}")):
        remove(path)


def waiting_lock(path: Path) -> filelock.BaseFileLock:
    """A lock on one cache entry: the second job waits, then finds the work done."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(path.with_name(f".{path.name}.lock"))


def require_disk(folder: Path, needed: int, purpose: str) -> None:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise TstError(
            f"{purpose} needs {size_on_disk(needed)} in {folder}, which has {size_on_disk(free)} free. "
            "Free some space (see `tst cache`), or choose another disk with --cache-dir or --out."
        )


def digest(*parts: Any) -> str:
    """A digest of buffers and of plain values that JSON can hold."""
    state = xxhash.xxh3_128()
    for part in parts:
        data = part if isinstance(part, bytes | memoryview) else json.dumps(part, sort_keys=True).encode()
        state.update(xxhash.xxh3_128_digest(data))
    return state.hexdigest()


def file_digest(path: Path) -> str:
    state = xxhash.xxh3_128()
    with reading(path), path.open("rb") as stream:
        while block := stream.read(1 << 20):
            state.update(block)
    return state.hexdigest()


def derive_seed(*parts: str | int) -> int:
    """A seed for one purpose, so that nothing random depends on what ran before it or beside it."""
    return int(digest(*parts)[:15], 16)


def cache_root(chosen: Path | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tst"
    return chosen or Path(os.environ.get("TST_CACHE_DIR") or default)
