"""Named arrays or tensors in a safetensors file, with plain values and a checksum. Nothing here is pickled."""

import json
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import safetensors

from tst_utils.config.names import check_weights_path
from tst_utils.errors import TstError, reading
from tst_utils.storage.digests import digest
from tst_utils.storage.files import write_atomically

T = TypeVar("T")
Library = Literal["numpy", "torch"]


def _raw_bytes(values: Any) -> memoryview:
    if isinstance(values, np.ndarray):
        return values.reshape(-1).view(np.uint8).data
    uint8 = sys.modules["torch"].uint8  # Whoever has a tensor has loaded torch.
    return values.detach().cpu().contiguous().reshape(-1).view(uint8).numpy().data


def arrays_digest(arrays: Mapping[str, Any]) -> str:
    """The same for an array and for a tensor of its values."""
    parts = []
    for name, values in sorted(arrays.items()):
        dtype = "torch." + str(values.dtype).removeprefix("torch.")
        parts.append(digest(name, dtype, list(values.shape), _raw_bytes(values)))
    return digest(*parts)


def save_arrays(path: Path, arrays: Mapping[str, Any], library: Library, info: dict[str, Any] | None = None) -> None:
    """The arrays must be contiguous."""
    metadata = {"tst": json.dumps({**(info or {}), "checksum": arrays_digest(arrays)})}
    # Written by us, since save_file ignores the umask and hides the errno of a full disk.
    write_atomically(path, pkgutil.resolve_name(f"safetensors.{library}:save")(dict(arrays), metadata))


def load_info(path: Path) -> dict[str, Any]:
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


def prefixed(prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    return {f"{prefix}/{name}": values for name, values in arrays.items()}


def section(prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    start = f"{prefix}/"
    return {name.removeprefix(start): values for name, values in arrays.items() if name.startswith(start)}
