"""The cache: its entries, pruning, and the digests that it remembers. Everything in it can be rebuilt."""

import math
import os
import re
import stat
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tst_utils.storage.files import digest, file_digest, remove, remove_partial_files, write_atomically

KINDS = ("images", "features", "downloads", "archives", "digests")
ENTRY_NAME = re.compile(
    r"[0-9a-f]{32}\.(npy|json|txt|unpacked|[0-9a-f]{32}\.known|\d+-\d+\.shard)|CIFAR-100?-C(\.tar(\.part)?)?"
)
SETTLED_SECONDS = 2  # The coarsest clocks of file systems tick this often.


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    last_used: float


def cache_root(chosen: Path | None) -> Path:
    """The cache's folder: that of --cache-dir, of TST_CACHE_DIR, or the user's own."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tst"
    return chosen or Path(os.environ.get("TST_CACHE_DIR") or default)


def mark_used(path: Path) -> None:
    """Note that an entry is in use, since pruning goes by last use."""
    if os.access(path, os.W_OK):
        os.utime(path)


def files_digest(paths: Sequence[Path], root: Path, most_bytes: float = math.inf) -> str:
    """A digest of the files' contents, in order. They are read again only after the file system has seen a change.

    That goes by the time of the last change of status too, which `cp -p` and `touch` cannot set back.
    """
    states = [_state(path) for path in paths]
    stamps = [state and (state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in states]
    note = root / "digests" / f"{digest([str(path.absolute()) for path in paths], stamps)}.txt"
    with suppress(FileNotFoundError):
        if re.fullmatch(b"[0-9a-f]{32}", remembered := note.read_bytes()):
            mark_used(note)
            return remembered.decode()
    # A file that has only just changed could change again within the same tick, unseen.
    settled = all(state.st_ctime < time.time() - SETTLED_SECONDS for state in states if state)
    usable = [state is not None and state.st_size <= most_bytes for state in states]
    found = digest([file_digest(path) if ok else "unreadable" for path, ok in zip(paths, usable, strict=True)])
    if settled:
        with suppress(OSError):  # The note only saves time, and a shared cache may be read-only.
            write_atomically(note, found)
    return found


def _state(path: Path) -> os.stat_result | None:
    """A file's status, or None for what cannot be read as a file."""
    with suppress(OSError, ValueError):
        state = path.stat()
        if stat.S_ISREG(state.st_mode) and os.access(path, os.R_OK):
            return state
    return None


def entries(root: Path) -> list[Entry]:
    """The cache's entries, least recently used first. Locks and files that are still being written are none."""
    found = []
    for path in (path for kind in KINDS for path in root.glob(f"{kind}/*")):
        try:
            last_used = path.stat().st_mtime
            size = sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]))
        except FileNotFoundError:  # A running job has just renamed it.
            continue
        if ENTRY_NAME.fullmatch(path.name):
            found.append(Entry(path, size, last_used))
    return sorted(found, key=lambda entry: entry.last_used)


def prune(root: Path, most_bytes: float | None, unused_seconds: float | None) -> list[Entry]:
    """Remove what is older than `unused_seconds`, then the least recently used until `most_bytes` are left."""
    for kind in KINDS:
        remove_partial_files(root / kind)
    present = entries(root)
    total, removed = sum(entry.size for entry in present), []
    for entry in present:
        too_old = unused_seconds is not None and time.time() - entry.last_used > unused_seconds
        if too_old or (most_bytes is not None and total > most_bytes):
            remove(entry.path)
            total -= entry.size
            removed.append(entry)
    return removed
