"""Tensors and a network's weights, to and from the disk."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tst_utils.errors import TstError, some
from tst_utils.storage.arrays import load_arrays, save_arrays

Tensors = dict[str, Tensor]


def read_only_tensor(array: np.ndarray) -> Tensor:
    """A view of a memory-mapped array, which the caller must not write to."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on the device, without waiting for it: only a copy from pinned memory joins its queue."""
    return tensor if tensor.device.type == device.type else tensor.pin_memory().to(device, non_blocking=True)


def snapshot(tensors: Mapping[str, Tensor]) -> Tensors:
    """Contiguous copies on the CPU: safetensors refuses channels-last and shared memory."""
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
        for name, tensor in tensors.items()
    }


def save_tensors(path: Path, tensors: Mapping[str, Tensor], info: dict[str, Any] | None = None) -> None:
    save_arrays(path, snapshot(tensors), "torch", info)


def load_tensors(path: Path) -> Tensors:
    return load_arrays(path, "torch")


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], source: Path | str) -> None:
    """Load strictly, and say in one line what does not fit."""
    expected = module.state_dict()
    problems = {
        "missing": sorted(expected.keys() - weights.keys()),
        "extra": sorted(weights.keys() - expected.keys()),
        "wrong shape": [
            f"{name} is {tuple(weights[name].shape)}, not {tuple(tensor.shape)}"
            for name, tensor in expected.items()
            if name in weights and weights[name].shape != tensor.shape
        ],
        "not finite": [name for name, tensor in weights.items() if not tensor.isfinite().all()],
    }
    if found := "; ".join(f"{kind}: {some(names)}" for kind, names in problems.items() if names):
        raise TstError(
            f"The weights in {source} do not fit the model ({found}). Check --model and the classes. "
            "Build a network that you changed in a function, for --model py:FILE.py:NAME."
        )
    module.load_state_dict(weights)
