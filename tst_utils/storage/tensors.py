"""Tensors on disk as safetensors, with plain values beside them. Nothing here is pickled."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from tst_utils.config.names import check_weights_path
from tst_utils.errors import TstError, reading, some
from tst_utils.storage.files import digest, write_atomically

Tensors = dict[str, Tensor]


def read_only_tensor(array: np.ndarray) -> Tensor:
    """A view of a memory-mapped array, which the caller must not write to."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def snapshot(tensors: Mapping[str, Tensor]) -> Tensors:
    """Contiguous copies on the CPU: safetensors refuses channels-last and shared memory."""
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
        for name, tensor in tensors.items()
    }


def save_tensors(path: Path, tensors: Mapping[str, Tensor], info: dict[str, Any] | None = None) -> None:
    plain = snapshot(tensors)
    metadata = {"tst": json.dumps({**(info or {}), "checksum": tensor_digest(plain)})}
    # Written by us, since save_file ignores the umask and hides the errno of a full disk.
    write_atomically(path, safetensors.torch.save(plain, metadata))


def load_info(path: Path) -> dict[str, Any]:
    check_weights_path(path)
    with reading(path), safetensors.safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get("tst", "{}"))


def load_tensors(path: Path) -> Tensors:
    check_weights_path(path)
    if not path.is_file():
        raise TstError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    with reading(path, "It must be a whole .safetensors file."):
        tensors = safetensors.torch.load_file(path)
    if (checksum := load_info(path).get("checksum")) and checksum != tensor_digest(tensors):
        raise TstError(f"{path} is damaged: its tensors do not match their checksum. Restore it from a good copy.")
    return tensors


def tensor_digest(tensors: Mapping[str, Tensor]) -> str:
    parts = []
    for name, tensor in sorted(tensors.items()):
        raw = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        parts.append(digest(name, str(tensor.dtype), list(tensor.shape), raw.data))
    return digest(*parts)


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], source: Path) -> None:
    """Load strictly, and say in one line what does not fit."""
    own = module.state_dict()
    problems = {
        "missing": sorted(own.keys() - weights.keys()),
        "extra": sorted(weights.keys() - own.keys()),
        "wrong shape": [
            f"{name} is {tuple(weights[name].shape)}, not {tuple(tensor.shape)}"
            for name, tensor in own.items()
            if name in weights and weights[name].shape != tensor.shape
        ],
        "not finite": [name for name, tensor in weights.items() if not tensor.isfinite().all()],
    }
    if found := "; ".join(f"{kind}: {some(names)}" for kind, names in problems.items() if names):
        raise TstError(f"The weights in {source} do not fit the model ({found}). Check --model and the classes.")
    module.load_state_dict(weights)


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def section(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {name.removeprefix(f"{prefix}/"): t for name, t in tensors.items() if name.startswith(f"{prefix}/")}
