"""Atomic writes, locks, digests and versioned records."""

import csv
import io
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import xxhash
import yaml

from tst_utils.config import limits
from tst_utils.errors import TstError, reading
from tst_utils.storage.yaml_text import read_yaml
from tst_utils.system.console import size_on_disk

PARTIAL_SUFFIX = ".partial"


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A free name that is cleared afterwards. Its lock tells it from what a killed process left behind."""
    scratch = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    lock = _scratch_lock(scratch)
    try:
        with lock:
            try:
                yield scratch
            finally:
                remove(scratch)
    except OSError as error:
        if error.filename in (None, str(scratch), lock.lock_file):
            error.filename = str(path)
        raise
    finally:
        remove(Path(lock.lock_file))


def _scratch_lock(scratch: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(scratch.with_name(f"{scratch.name}.lock"))


def remove_partial_files(folder: Path, pattern: str = "**/") -> None:
    """Clear what killed writers left under `folder`. A writer that is still at work holds its lock, and is spared."""
    for path in list(folder.glob(f"{pattern}.{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}*")):
        scratch = path.with_name(path.name.removesuffix(".lock"))
        lock = _scratch_lock(scratch)
        with suppress(filelock.Timeout, PermissionError), lock.acquire(blocking=False):
            remove(scratch)
            remove(Path(lock.lock_file))


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or a folder, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_partial_files(path.parent, "")
    with scratch_beside(path) as scratch:
        yield scratch
        for file in [scratch, *scratch.rglob("*")]:
            if file.is_file():
                with file.open("r+b") as stream:
                    os.fsync(stream.fileno())
        if scratch.is_dir() and path.exists():
            # A rename cannot replace a folder, so the old one steps aside until the new one is in place.
            with scratch_beside(path) as old:
                path.rename(old)
                scratch.rename(path)
        else:
            scratch.replace(path)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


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
        record = json.loads(path.read_bytes()) if path.suffix == ".json" else read_yaml(path, limits.RECORD_BYTES)
    if not isinstance(record, dict) or record.pop("format", None) != kind:
        raise TstError(f"{path} is damaged, or is not in the format '{kind}'.")
    found = record.pop("format_version", None)
    if found != version:
        raise TstError(f"{path} has format version {found!r}, and this release reads version {version}. Upgrade tst.")
    return record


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
