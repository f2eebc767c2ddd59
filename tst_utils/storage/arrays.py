"""Arrays on disk, with checksums and without pickles: safetensors, .npz, and memory-mapped .npy for the cache."""

import json
import os
import pkgutil
import sys
import zipfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import safetensors
import xxhash

from tst_utils.config.names import check_weights_path
from tst_utils.console import warn
from tst_utils.errors import TstError, reading
from tst_utils.storage.cache import mark_used
from tst_utils.storage.files import atomic_path, digest, open_output, require_disk, waiting_lock, write_atomically

CHECKSUM_BYTES = 16

T = TypeVar("T")
Library = Literal["numpy", "torch"]


def save_arrays(path: Path, arrays: Mapping[str, Any], library: Library, info: dict[str, Any] | None = None) -> None:
    """Write contiguous arrays or tensors as safetensors, with the plain values of `info` and a checksum."""
    metadata = {"tst": json.dumps({**(info or {}), "checksum": arrays_digest(arrays)})}
    # Written by us, since save_file ignores the umask and hides the errno of a full disk.
    write_atomically(path, pkgutil.resolve_name(f"safetensors.{library}:save")(dict(arrays), metadata))


def load_info(path: Path) -> dict[str, Any]:
    """The `info` that `save_arrays` stored, without reading the arrays."""
    check_weights_path(path)
    with reading(path), safetensors.safe_open(path, "numpy") as file:
        return json.loads((file.metadata() or {}).get("tst", "{}"))


def load_arrays(path: Path, library: Library) -> dict[str, Any]:
    check_weights_path(path)
    if not path.is_file():
        raise TstError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    with reading(path, "It must be a whole .safetensors file."):
        arrays = pkgutil.resolve_name(f"safetensors.{library}:load_file")(path)
    if (checksum := load_info(path).get("checksum")) and checksum != arrays_digest(arrays):
        raise TstError(f"{path} is damaged: its tensors do not match their checksum. Restore it from a good copy.")
    return arrays


def arrays_digest(arrays: Mapping[str, Any]) -> str:
    """A digest of named arrays, which is the same for tensors of the same values."""
    parts = []
    for name, values in sorted(arrays.items()):
        dtype = "torch." + str(values.dtype).removeprefix("torch.")
        parts.append(digest(name, dtype, list(values.shape), _raw_bytes(values)))
    return digest(*parts)


def _raw_bytes(values: Any) -> memoryview:
    if isinstance(values, np.ndarray):
        return values.reshape(-1).view(np.uint8).data
    uint8 = sys.modules["torch"].uint8  # Whoever has a tensor has loaded torch.
    return values.detach().cpu().contiguous().reshape(-1).view(uint8).numpy().data


def prefixed(prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    return {f"{prefix}/{name}": values for name, values in arrays.items()}


def section(prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    """The arrays that `prefixed` put under a prefix, by their own names."""
    start = f"{prefix}/"
    return {name.removeprefix(start): values for name, values in arrays.items() if name.startswith(start)}


def write_npz(path: Path, arrays: Mapping[str, Any], comment: bytes = b"") -> None:
    """Write what `np.savez` does, with a comment that says who made the archive."""
    with open_output(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.comment = comment
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values)


def comment_of(path: Path) -> bytes:
    """The comment that `write_npz` gave a file. It is empty for any other file."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.comment
    return b""


# The cache's file: a memory-mapped .npy array followed by a checksum, which NumPy ignores.


def cached_array(path: Path, length: int, blocks: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
    """Read the array, building it first if need be. Of several jobs that want it, one builds it."""
    if (array := read_array(path)) is not None:
        return array
    with waiting_lock(path):
        if not path.exists():
            write_array(path, length, blocks())
        return map_array(path)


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
