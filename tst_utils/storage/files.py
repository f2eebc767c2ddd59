"""Atomic writes and locks."""

import csv
import filecmp
import itertools
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from tst_utils.config.names import check_weights_path
from tst_utils.errors import TstError
from tst_utils.system.console import size_on_disk
from tst_utils.system.processes import Processes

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


def numbered(path: Path) -> Iterator[Path]:
    """NAME, NAME-2, NAME-3 and so on."""
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{path.name}-{number}")


def write_atomically(path: Path, content: str | bytes) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def write_new_folder(folder: Path, write: Callable[[Path], None]) -> None:
    """The folder must be new or empty, or hold already what `write` would put there."""
    check_weights_path(folder)
    remove_partial_files(folder.parent, "")
    if not (folder.exists() and any(folder.iterdir())):
        with atomic_path(folder) as scratch:
            write(scratch)
        return
    with scratch_beside(folder.resolve()) as scratch:
        write(scratch)
        names = [path.relative_to(scratch) for path in scratch.rglob("[!.]*") if path.is_file()]
        same, _, _ = filecmp.cmpfiles(scratch, folder, names, shallow=False)
    if len(same) < len(names):
        raise TstError(f"{folder} is not empty. Choose a new folder.")


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with (
        atomic_path(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file, lineterminator="\n").writerows([_inert(cell) for cell in row] for row in rows)


def _inert(cell: object) -> object:
    """Keep a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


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


@contextmanager
def writing(folder: Path, processes: Processes) -> Iterator[None]:
    """As `sole_writer`, for a job of any number of processes."""
    check_weights_path(folder)
    with ExitStack() as stack:
        processes.on_main(lambda: stack.enter_context(sole_writer(folder)))
        if not all(processes.gather(folder.is_dir())):
            raise TstError(f"Not every machine sees {folder}. Put it on a shared file system.")
        yield
        processes.barrier()  # The lock is held until every process is done.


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
