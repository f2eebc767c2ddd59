"""The cache's file: a memory-mapped .npy array followed by a checksum, which NumPy ignores."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import xxhash

from tst_utils.storage.cache import mark_used
from tst_utils.storage.files import atomic_path, require_disk, waiting_lock
from tst_utils.system.console import warn

CHECKSUM_BYTES = 16


def write_array(path: Path, length: int, blocks: Iterable[np.ndarray]) -> None:
    """Stream `blocks` of rows to disk, so that the whole array is never in memory."""
    checksum = xxhash.xxh3_128()
    written = 0
    with atomic_path(path) as scratch, scratch.open("w+b") as stream:
        for block in blocks:
            if not written:
                require_disk(path.parent, length * block[0].nbytes, "The cache")
                header = {"descr": block.dtype.str, "fortran_order": False, "shape": (length, *block.shape[1:])}
                np.lib.format.write_array_header_1_0(stream, header)
                stream.seek(0)
                checksum.update(stream.read())
            data = np.ascontiguousarray(block).data.cast("B")
            stream.write(data)
            checksum.update(data)
            written += len(block)
        if written != length:
            raise RuntimeError(f"Expected {length} rows for {path}, got {written}")
        stream.write(checksum.digest())


def read_array(path: Path) -> np.ndarray | None:
    """The array, or None if it is absent. A damaged file is removed, so that its owner rebuilds it."""
    try:
        checksum = xxhash.xxh3_128()
        with path.open("rb") as stream:
            left = os.fstat(stream.fileno()).st_size - CHECKSUM_BYTES
            while left > 0 and (block := stream.read(min(left, 1 << 20))):
                checksum.update(block)
                left -= len(block)
            whole = stream.read() == checksum.digest()
        if whole:
            mark_used(path)
            return map_array(path)
    except FileNotFoundError:
        return None
    warn(f"{path} is damaged and will be rebuilt.")
    path.unlink(missing_ok=True)
    return None


def map_array(path: Path) -> np.ndarray:
    # Read-only: Linux refuses a copy-on-write map that is larger than its memory.
    return np.asarray(np.load(path, mmap_mode="r"))


def cached_array(path: Path, length: int, blocks: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
    """Read the array, building it first if need be. Of several jobs that want it, one builds it."""
    if (array := read_array(path)) is not None:
        return array
    with waiting_lock(path):
        if not path.exists():
            write_array(path, length, blocks())
        return map_array(path)
