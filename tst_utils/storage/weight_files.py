"""A user's file of weights. A pickle is loaded weights-only, so nothing that it names is imported or run."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tst_utils.errors import TstError, reading
from tst_utils.storage.tensors import load_tensors

SAVE_WEIGHTS = "Where you trust it, load it and save the weights alone: torch.save(model.state_dict(), 'weights.pth')"
DEEPEST = 8

Place = tuple[str, ...]
"""The keys that lead to a tensor in nested dicts and lists."""


class _Inert(type):
    """A pickle calls a function, or a class with arguments, this way. Other objects it makes with `__new__`."""

    def __call__(cls: Any, *arguments: object) -> object:
        return object.__new__(cls)


class _StandIn(metaclass=_Inert):
    """Takes the place of every class and function that a checkpoint names, as among Lightning's hyper-parameters."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()  # The one type to which a weights-only load gives both items and attributes.

    def __setstate__(self, state: object) -> None:
        """Nothing of it is needed."""


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _unpickled(path: Path) -> Any:
    if _is_torchscript(path):
        raise TstError(f"{path} is TorchScript, which is code. {SAVE_WEIGHTS}. Or export it to ONNX.")
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        with torch.serialization.safe_globals([(_StandIn, name) for name in named]):
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise TstError(
            f"{path} is no checkpoint, or holds objects that a weights-only load refuses. {SAVE_WEIGHTS}."
        ) from error


def _entries(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    yield place, value
    if isinstance(value, Mapping | list | tuple) and len(place) < DEEPEST:
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _entries(inner, (*place, str(key)))


def read_weight_file(path: Path) -> dict[Place, Tensor]:
    """Every tensor in it."""
    with reading(path, "It must be a whole file from torch.save, or a .safetensors file."):
        content = load_tensors(path) if path.suffix.lower() == ".safetensors" else _unpickled(path)
    entries = list(_entries(content))
    tensors = {place: value.detach() for place, value in entries if place and isinstance(value, Tensor)}
    has_module = any(getattr(value, "_modules", None) or getattr(value, "_parameters", None) for _, value in entries)
    has_weights = any(place[-1].endswith("weight") for place in tensors)
    if has_module and not has_weights:
        raise TstError(f"{path} is a whole pickled module, and loading that would run code. {SAVE_WEIGHTS}.")
    if not tensors:
        raise TstError(f"{path} holds no named tensors. {SAVE_WEIGHTS}.")
    return tensors
