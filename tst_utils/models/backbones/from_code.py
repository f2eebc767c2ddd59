"""A trained network that a user's code builds."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tst_utils.errors import TstError
from tst_utils.models.backbones.feature_extractor import Backbone
from tst_utils.models.backbones.given_weights import with_given_weights
from tst_utils.models.backbones.pretrained import Pretrained
from tst_utils.models.backbones.supplied import Supplied
from tst_utils.models.devices import seeded_randomness
from tst_utils.registry import BACKBONES
from tst_utils.storage.safetensors_io import arrays_digest
from tst_utils.system.user_code import blaming, takes

COUNT_NAMES = ("num_classes", "classes", "n_classes", "num_labels", "num_outputs")


def call_builder(model: str, build: Callable[..., Any], *arguments: int, **keywords: int) -> nn.Module:
    if isinstance(build, nn.Module) or not takes(build, *arguments, **keywords):
        raise TstError(f"The model {model} must be a function or a class that takes the number of classes, or nothing.")
    with blaming(BACKBONES.reference(model) or model):
        network = build(*arguments, **keywords)
    if not isinstance(network, nn.Module):
        raise TstError(f"The model {model} must return an nn.Module, not {type(network).__name__}.")
    return network


def _build(model: str, default_outputs: int, outputs: int | None) -> nn.Module:
    """An optional parameter gets the count only if it is named for it: it may as well be a width."""
    build, count = BACKBONES.load(model), outputs or default_outputs
    parameters = inspect.signature(build).parameters if callable(build) else {}
    name = next((name for name in COUNT_NAMES if name in parameters), None)
    if takes(build) and not (name and outputs):
        return call_builder(model, build)
    return call_builder(model, build, **{name: count}) if name else call_builder(model, build, count)


def _with_its_own_weights(model: str, build: Callable[[None], nn.Module]) -> nn.Module:
    digests = set()
    for seed in (0, 1):
        with seeded_randomness(seed, torch.device("cpu")):
            network = build(None)
        digests.add(arrays_digest(network.state_dict()))
    if len(digests) > 1:
        raise TstError(f"{model} builds a network with random weights. Pass the trained ones with --weights.")
    return network.float()


def load_from_code(model: str, supplied: Supplied) -> Pretrained:
    preprocessing = supplied.whole_preprocessing()
    build = functools.partial(_build, model, supplied.hints.classes or 2)
    network = with_given_weights(build, supplied) if supplied.flags.weights else _with_its_own_weights(model, build)
    return Pretrained.unnamed(Backbone(network, preprocessing, foreign=True, hints=supplied.hints))
