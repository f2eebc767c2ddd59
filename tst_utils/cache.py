"""See and prune the cache. Everything in it can be rebuilt."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from tst_utils.storage import PARTIAL_SUFFIX, remove

KINDS = ("images", "features", "downloads")
ENTRY_NAME = re.compile(r"[0-9a-f]{32}\.(npy|\d+-\d+\.shard)|CIFAR-100?-C(\.tar(\.part)?)?")
ABANDONED_AFTER_SECONDS = 86400


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    last_used: float


def mark_used(path: Path) -> None:
    """Pruning goes by last use."""
    if os.access(path, os.W_OK):
        os.utime(path)


def entries(root: Path) -> list[Entry]:
    """The least recently used first. Locks, and files that a job may still be writing, are not entries."""
    found = []
    for path in (path for kind in KINDS for path in root.glob(f"{kind}/*")):
        try:
            last_used = path.stat().st_mtime
            size = sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]))
        except FileNotFoundError:  # A running job has just renamed it.
            continue
        abandoned = path.suffix == PARTIAL_SUFFIX and time.time() - last_used > ABANDONED_AFTER_SECONDS
        ours = ENTRY_NAME.fullmatch(path.name)
        if abandoned or ours:
            found.append(Entry(path, size, last_used))
    return sorted(found, key=lambda entry: entry.last_used)


def prune(root: Path, most_bytes: float | None, unused_seconds: float | None) -> list[Entry]:
    """Remove what is older than `unused_seconds`, then the least recently used until `most_bytes` are left."""
    present = entries(root)
    total, removed = sum(entry.size for entry in present), []
    for entry in present:
        too_old = unused_seconds is not None and time.time() - entry.last_used > unused_seconds
        if too_old or (most_bytes is not None and total > most_bytes):
            remove(entry.path)
            total -= entry.size
            removed.append(entry)
    return removed
