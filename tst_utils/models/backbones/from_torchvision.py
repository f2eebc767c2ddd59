"""Classifiers from torchvision, with its weights or the user's."""

import functools
import os
from typing import Any
from unittest import mock

from torch import nn

from tst_utils.data.preprocessing import Preprocessing
from tst_utils.errors import TstError, unknown_name
from tst_utils.models.backbones.feature_extractor import Backbone
from tst_utils.models.backbones.given_weights import with_given_weights
from tst_utils.models.backbones.pretrained import Pretrained, loading, with_library_classes
from tst_utils.models.backbones.supplied import Supplied

# The arguments that a builder sets by its pretrained weights. A network keeps each as an attribute.
MODEL_ARGS = ("aux_logits", "transform_input", "image_size")


def _models(name: str) -> Any:
    from torchvision import models

    if name not in (classifiers := models.list_models(models)):
        raise unknown_name("torchvision classifier", name, classifiers)
    return models


def empty_torchvision(name: str, outputs: int | None, model_args: dict[str, Any]) -> nn.Module:
    arguments = {key: model_args[key] for key in MODEL_ARGS if key in model_args}
    if "aux_logits" in arguments:
        arguments["init_weights"] = False  # Or it warns.
    network = _models(name).get_model(name, weights=None, num_classes=outputs or 1000, **arguments)
    network.model_args = model_args
    return network


def _preprocessing_of(weights: Any) -> Preprocessing:
    own = weights.transforms()
    resize, interpolation = own.resize_size[0], own.interpolation.value
    return Preprocessing.of(own.crop_size[0], own.mean, own.std, resize=resize, interpolation=interpolation)


def _with_pretrained_weights(name: str, weights: Any) -> nn.Module:
    # The variable is torch's own way to make a load weights-only whose call is in another library.
    with loading(f"torchvision:{name}"), mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
        network = _models(name).get_model(name, weights=weights, progress=False)
    network.model_args = {key: getattr(network, key) for key in MODEL_ARGS if hasattr(network, key)}
    return network


def load_torchvision(name: str, supplied: Supplied) -> Pretrained:
    choices = _models(name).get_model_weights(name)
    weights = choices.DEFAULT
    if not supplied.flags.weights:
        preprocessing = supplied.preprocessing_over(functools.partial(_preprocessing_of, weights))
        backbone = Backbone(_with_pretrained_weights(name, weights), preprocessing, hints=supplied.hints)
        return Pretrained(backbone, tuple(weights.meta["categories"]))
    if name in ("googlenet", "inception_v3"):
        raise TstError(
            f"Weights do not show whether torchvision:{name} was built with transform_input. "
            "Build it as you trained it, in a function for --model py:FILE.py:NAME."
        )
    # The first weights have the recipe that fine-tuning usually follows, such as a crop of 224 from 256.
    preprocessing = supplied.preprocessing_over(functools.partial(_preprocessing_of, next(iter(choices))))
    model_args = {"image_size": preprocessing.geometry.size[0]} if name.startswith("vit_") else {}
    network = with_given_weights(lambda outputs: empty_torchvision(name, outputs, model_args), supplied)
    backbone = Backbone(network, preprocessing, hints=supplied.hints)
    return with_library_classes(backbone, weights.meta["categories"], supplied)
