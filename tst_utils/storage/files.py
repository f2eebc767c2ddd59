"""How files are written (atomically, under locks, through links and pipes), and their digests.

`ownership` says where they may go.
"""

import csv
import filecmp
import io
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import xxhash

from tst_utils.config.names import check_weights_path
from tst_utils.console import escaped, size_on_disk
from tst_utils.errors import TstError, reading
from tst_utils.parallel import Processes

PARTIAL_SUFFIX = ".partial"
UNFINISHED_MARKER = ".unfinished"
MODEL_RECORD = "calibrated.yaml"


def write_atomically(path: Path, content: str | bytes) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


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
            _replace(path, scratch)


def _replace(path: Path, new: Path) -> None:
    if path.is_file():
        shutil.copymode(path, new)
    new.replace(path)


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


def real_path(path: Path) -> Path:
    """The path with its links followed, also to what does not exist yet."""
    with suppress(FileNotFoundError, NotADirectoryError):
        path.stat()  # A loop of links gives an OSError here, where `resolve` would give a RuntimeError.
    return path.resolve()


def standard_stream(path: Path) -> int | None:
    """The descriptor of standard output or error if the path leads there, even where that is a file."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def is_stream(path: Path) -> bool:
    """Whether the path leads to standard output or error, a pipe or a device."""
    return bool(standard_stream(path)) or (path.exists() and not (path.is_file() or path.is_dir()))


@contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    """Open a file that the user asked for. A link, a pipe or a device is written through, and a file atomically."""
    if is_stream(path):
        descriptor = standard_stream(path)
        with open(descriptor or path, "wb", closefd=not descriptor) as stream:
            yield stream
        return
    with atomic_path(real_path(path)) as scratch:
        scratch.touch(0o600 if path.exists() else 0o666)  # Private until it takes the mode of what it replaces.
        with scratch.open("wb") as stream:
            yield stream


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def numbered(path: Path) -> Iterator[Path]:
    """The paths NAME, NAME-2, NAME-3 and so on."""
    yield path
    for number in itertools.count(2):
        yield path.with_name(f"{path.name}-{number}")


def files_in(place: Path) -> list[Path]:
    """The files under a folder, or the file itself."""
    return [path for path in (place, *place.rglob("*")) if path.is_file()]


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A free name inside the folder, for `move_files`. The folder itself stays: it may be `.`, a link or a mount."""
    remove_partial_files(folder, "")
    with scratch_beside(folder / "new") as scratch:
        yield scratch


def move_files(source: Path, folder: Path, last: str = "") -> None:
    """Move the files of `source` into `folder`, each over the one of its name. The folder's other files stay."""
    for file in sorted(files_in(source), key=lambda file: (file.name == last, file)):
        target = folder / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        _replace(target, file)


def is_free(folder: Path) -> bool:
    """Whether the folder is new, holds only hidden files, or holds what a killed `write_new_folder` left."""
    return (folder / UNFINISHED_MARKER).exists() or not any(folder.glob("[!.]*"))


def write_new_folder(folder: Path, write: Callable[[Path], None], make_room: Callable[[], None] | None = None) -> None:
    """Write a model's folder. Without `make_room`, it must be free, or hold already what `write` would put there."""
    check_weights_path(folder)
    with sole_writer(folder), scratch_in(folder) as scratch:
        write(scratch)
        if not (make_room or is_free(folder)):
            names = [file.relative_to(scratch) for file in files_in(scratch)]
            if len(filecmp.cmpfiles(scratch, folder, names, shallow=False)[0]) < len(names):
                raise TstError(f"{folder} is not empty. Choose a new folder, or with `tst export`, pass --overwrite.")
            return
        (folder / UNFINISHED_MARKER).touch()
        if make_room:
            make_room()
        move_files(scratch, folder, last=MODEL_RECORD)  # A folder that has its record is whole.
        (folder / UNFINISHED_MARKER).unlink()


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with open_output(path) as stream, io.TextIOWrapper(stream, "utf-8", "backslashreplace", newline="") as file:
        if file.isatty():
            rows = ([escaped(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
        csv.writer(file, lineterminator="\n").writerows([_inert(cell) for cell in row] for row in rows)


def _inert(cell: object) -> object:
    """Keep a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Hold `folder` against other writers. The operating system frees the lock of a killed process."""
    if folder.exists() and not folder.is_dir():
        raise TstError(f"{folder} is a file, and a folder is needed. Choose another name.")
    is_new = not folder.exists()
    real_path(folder).mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise TstError(f"Another job is writing to {folder}. Wait for it to end, or use another folder.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # A folder that was used is not empty.
            Path(lock.lock_file).unlink()
            if is_new:
                real_path(folder).rmdir()
        lock.release()


@contextmanager
def writing(folder: Path, processes: Processes) -> Iterator[None]:
    """Hold `folder` against other writers, for a job of any number of processes."""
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
    """Raise TstError unless the folder's disk has this many bytes free."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise TstError(
            f"{purpose} needs {size_on_disk(needed)} in {folder}, which has {size_on_disk(free)} free. "
            "Free some space (see `tst cache`), or choose another disk with --cache-dir or --out."
        )


# Digests of values and files, and the seeds that derive from them.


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
