"""Files of named arrays: .npz, .npy, .safetensors, and PyTorch's own. None of them is unpickled beyond its tensors."""

import math
import pickle
import zipfile
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
from numpy.lib import format as npy

from tst_utils.config import limits
from tst_utils.data.columns import Column, Table, row_of
from tst_utils.errors import TstError, reading

ARRAY_SUFFIXES = (".npz", ".npy", ".safetensors", ".pt", ".pth")
SAFETENSORS_TYPES = {"F": "f", "I": "i", "U": "u"}


def _claimed_bytes(stream: IO[bytes]) -> int:
    """By an .npy header, which NumPy would believe. A row of nothing still costs memory later."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    return math.prod(max(1, size) for size in (*shape, dtype.itemsize))


def _npy(path: Path) -> dict[str, np.ndarray | None]:
    with path.open("rb") as stream:
        limits.TABLE_BYTES.check(str(path), _claimed_bytes(stream))
    return {path.stem: np.load(path, allow_pickle=False)}


def _npz(path: Path) -> dict[str, np.ndarray | None]:
    """None for a pickled array, which matters only if it is needed."""
    with zipfile.ZipFile(path) as archive:
        claimed = sum(_claimed_bytes(archive.open(name)) for name in archive.namelist() if name.endswith(".npy"))
        limits.TABLE_BYTES.check(f"{path}, unpacked,", claimed, sum(member.file_size for member in archive.infolist()))
    arrays: dict[str, np.ndarray | None] = {}
    with np.load(path, allow_pickle=False) as file:
        for name in file.files:
            try:
                arrays[name] = np.asarray(file[name])
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                arrays[name] = None
    return arrays


def _safetensors(path: Path) -> dict[str, np.ndarray | None]:
    arrays: dict[str, np.ndarray | None] = {}
    for name, tensor in sorted(safetensors.deserialize(path.read_bytes())):
        kind = tensor["dtype"]
        if kind == "BF16":  # NumPy lacks it. It is the upper half of a float32.
            values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            code = "?" if kind == "BOOL" else f"<{SAFETENSORS_TYPES[kind[0]]}{int(kind[1:]) // 8}"
            values = np.frombuffer(tensor["data"], code)
        arrays[name] = values.reshape(tensor["shape"])
    return arrays


def _plain(values: Any) -> np.ndarray | None:
    if hasattr(values, "detach"):
        return (values.double() if values.is_floating_point() else values).detach().numpy()
    if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        parts = [np.atleast_1d(np.asarray(_plain(part))) for part in values]
        is_rows = parts[0].ndim == 1 and parts[0].dtype.kind == "f" and len({part.shape for part in parts}) == 1
        return np.stack(parts) if is_rows else np.concatenate(parts)  # Else they are batches.
    return np.asarray(values) if isinstance(values, list | tuple) else None


def _pytorch(path: Path) -> dict[str, np.ndarray | None]:
    try:
        import torch
    except ImportError:
        raise TstError(f"Reading {path} needs PyTorch. Install it, or save the arrays as .npz.") from None
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise TstError(
            f"{path} is damaged, or holds more than tensors and lists, so that loading it could run code. "
            "Save a dict of tensors, or an .npz file."
        ) from None
    if isinstance(content, list | tuple) and len(content) == 2:
        content = {f"arr_{position}": values for position, values in enumerate(content)}
    named = content if isinstance(content, dict) else {path.stem: content}
    return {str(name): _plain(values) for name, values in named.items()}


def read_arrays(path: Path) -> Table:
    """The columns may differ in length. One that is pickled has no rows."""
    suffix = path.suffix.lower()
    with reading(path, f"It must be a whole {suffix} file of plain numeric arrays, not compressed again."):
        limits.TABLE_BYTES.check(str(path), path.stat().st_size)
        arrays = {".npz": _npz, ".npy": _npy, ".safetensors": _safetensors}.get(suffix, _pytorch)(path)
    place = partial(row_of, path)
    columns = [
        Column(name, np.empty(0, object) if values is None else values, place)
        for name, values in arrays.items()
        if values is None or values.ndim
    ]
    return Table(str(path), columns)
