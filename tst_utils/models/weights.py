"""A user's file of weights, loaded into a network. Nothing that a pickle names is imported or run."""

import pickle
import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tst_utils.errors import TstError, reading, some, unknown_name
from tst_utils.models.supplied import SuppliedSettings
from tst_utils.storage.tensors import Tensors, load_tensors, load_weights

SAVE_WEIGHTS = "Where you trust it, load it and save the weights alone: torch.save(model.state_dict(), 'weights.pth')"
DEEPEST = 8  # Levels of nesting that are searched. A pickle may hold itself.

Place = tuple[str, ...]
"""The keys that lead to a tensor in nested dicts and lists."""


def with_given_weights(build: Callable[[int | None], nn.Module], supplied: SuppliedSettings) -> nn.Module:
    """The network with the weights of --weights, and with as many outputs and channels as those have.

    `build` takes the number of outputs, or None for the network's default.
    """
    path, network = supplied.flags.weights, build(None)
    assert path is not None
    weights = _weights_for(network, path, supplied)
    if outputs := _outputs_in(weights, network):
        network = build(outputs)
    narrow_to_gray(network, weights)
    if halves := {str(tensor.dtype) for tensor in weights.values()} & {"torch.float16", "torch.bfloat16"}:
        supplied.note(f"{path.name} holds {some(sorted(halves))}. The network runs in float32.")
    # Only training reads these counts, and early checkpoints lack them.
    counts = {name: count for name, count in network.state_dict().items() if name.endswith("num_batches_tracked")}
    load_weights(network.float(), counts | weights, path)
    return network


def narrow_to_gray(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give a library's network a first convolution of one channel, if that is what the weights have."""
    for name, layer in network.named_modules():
        stored = weights.get(f"{name}.weight")
        if isinstance(layer, nn.Conv2d) and layer.in_channels == 3 and layer.groups == 1:
            if stored is not None and stored.shape[1:2] == (1,):
                layer.in_channels, layer.weight = 1, nn.Parameter(layer.weight[:, :1].clone())
            return


def _outputs_in(weights: Tensors, network: nn.Module) -> int | None:
    """The number of outputs that the weights have, or None if that is the network's own."""
    pairs = [(weights[name].shape, own.shape) for name, own in network.state_dict().items() if name in weights]
    rows = [theirs[0] for theirs, ours in pairs if theirs and theirs != ours and theirs[1:] == ours[1:]]
    return rows[-1] if rows else None


# Find the weights among a checkpoint's wrappers.


def _weights_for(network: nn.Module, path: Path, supplied: SuppliedSettings) -> Tensors:
    """The one set of tensors in the file that is named like the network's, without prefixes such as `module.`."""
    stored, key = _read_tensors(path), supplied.flags.weights_key
    tensors = {_dotted(place): tensor for place, tensor in stored.items()}
    wanted = dict(network.named_parameters())
    prefixes = _prefixes(tensors, wanted)
    if not prefixes:
        raise TstError(
            f"No key of {path} matches the model: it has {some(list(tensors))}, and the model {some(list(wanted))}. "
            "Check --model."
        )
    if key:
        prefix = _prefix_named(key, tensors, wanted, prefixes)
        within = tuple(rival for rival in prefixes if len(rival) > len(prefix))
        return _under(prefix, {name: tensor for name, tensor in tensors.items() if not name.startswith(within)})
    prefix, *rivals = prefixes
    weights = _under(prefix, tensors)
    if not all(_are_equal(weights, _under(rival, tensors)) for rival in rivals):
        keys = [rival.rstrip(".") or "." for rival in prefixes]
        raise TstError(f"{path} has several sets of weights: {some(keys, 6)}. Pick one with --weights-key.")
    section = next(place[:-1] for place in stored if _dotted(place).startswith(prefix))
    others = [place for place in stored if not _dotted(place).startswith(tuple(prefixes))]
    if beside := [place[-1] for place in others if place[:-1] == section]:
        raise TstError(
            f"{path} has keys that the model lacks: {some(beside)}. "
            f"If they take no part in classifying, pass --weights-key {prefix.rstrip('.')}."
        )
    if others:
        sections = list(dict.fromkeys(place[0] for place in others))
        supplied.note(f"Of {path.name}, the weights in {prefix.rstrip('.')} are used, and not {some(sections)}.")
    return weights


def _prefixes(names: Collection[str], wanted: Collection[str]) -> list[str]:
    """The prefixes under which the most of the wanted names stand."""
    splits = ((name, dot.end()) for name in names for dot in re.finditer(r"^|\.", name))
    counts = Counter(name[:start] for name, start in splits if name[start:] in wanted)
    most = max(counts.values(), default=0)
    return [prefix for prefix, count in counts.items() if count == most]


def _prefix_named(key: str, tensors: Tensors, wanted: Collection[str], known: list[str]) -> str:
    """The prefix that --weights-key means. It may stop short of wrappers, and a dot alone is the top level."""
    start = _dotted((key.rstrip("."), "")).lstrip(".")
    inner = _prefixes(_under(start, tensors), wanted)
    if "" not in inner and len(inner) != 1:
        raise unknown_name("--weights-key", key, [prefix.rstrip(".") or "." for prefix in known])
    return start + min(inner, key=len)


def _dotted(place: Place) -> str:
    """The place as a dotted name, without the wrapper of torch.compile, which can stand around any part."""
    return ".".join(place).replace("_orig_mod.", "")


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _are_equal(one: Tensors, other: Tensors) -> bool:
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


# Read a checkpoint without running it.


def _read_tensors(path: Path) -> dict[Place, Tensor]:
    """Every tensor in the file, by its place."""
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


def _entries(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    yield place, value
    if isinstance(value, Mapping | list | tuple) and len(place) < DEEPEST:
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _entries(inner, (*place, str(key)))


def _unpickled(path: Path) -> Any:
    named: list[str] = []
    try:
        if zipfile.is_zipfile(path):  # Early versions of torch wrote bare pickles.
            with zipfile.ZipFile(path) as archive:
                if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                    raise TstError(f"{path} is TorchScript, which is code. {SAVE_WEIGHTS}. Or export it to ONNX.")
            named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_StandIn, name) for name in named]):
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise TstError(
            f"{path} is no checkpoint, or holds objects that a weights-only load refuses. {SAVE_WEIGHTS}."
        ) from error


class _Inert(type):
    """A metaclass under which calling a class does nothing. A pickle calls what it names, or else its `__new__`."""

    def __call__(cls: Any, *arguments: object) -> object:
        return object.__new__(cls)


class _StandIn(metaclass=_Inert):
    """The stand-in for every class and function that a checkpoint names, as among Lightning's hyper-parameters."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()  # The one type to which a weights-only load gives both items and attributes.

    def __setstate__(self, state: object) -> None:
        """Ignore the object's state, of which nothing is needed."""
