"""A network that a program holds. One from transformers or timm brings its own classes and preprocessing."""

import copy
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch import nn

from tst_utils.console import Description
from tst_utils.data.given_images import is_a
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.errors import TstError
from tst_utils.models import pretrained
from tst_utils.models.backbone import Backbone
from tst_utils.models.devices import CPU, seeded_randomness
from tst_utils.models.supplied import PretrainedModel, SuppliedSettings
from tst_utils.models.weights import narrow_to_gray


def plain_copy(module: nn.Module) -> nn.Module:
    """A float32 copy on the CPU, without the wrappers of training. The caller's module stays as it is."""
    network = extract_model_from_parallel(copy.deepcopy(module), keep_fp32_wrapper=False, keep_torch_compile=False)
    network = network.to(CPU, torch.float32).eval()
    return network.merge_and_unload(safe_merge=True) if hasattr(network, "merge_and_unload") else network


def library_module(network: Any, supplied: SuppliedSettings) -> tuple[PretrainedModel, str | None] | None:
    """A library's network as a model, with the name to store its weights under. None for a user's own network.

    There is no name if the library builds another network from its config, as after a change of its layers.
    """
    is_of_transformers, config = is_a(network, "PreTrainedModel"), getattr(network, "pretrained_cfg", {})
    if is_of_transformers:
        name, preprocessing = f"hf:{type(network).__name__}", _transformers_preprocessing(network, supplied)
    elif "architecture" in config and network.num_classes:
        name, network.model_args = f"timm:{config['architecture']}", _timm_size_args(network)
        preprocessing = pretrained.timm_preprocessing(name, network, supplied)
    else:
        return None
    backbone = Backbone(network, preprocessing, is_users_code=True, hints=supplied.hints)
    if not (supplied.preprocessing or supplied.size):
        supplied.note(Description(f"The preprocessing is the library's for {name}. If yours differs, pass it."))

    # A new last layer leaves the library's count of classes behind.
    if is_of_transformers:
        if not backbone.has_features:  # Such as a bare encoder, whose outputs are no classes.
            return None
        network.config.num_labels = backbone.interface.columns
        classes = pretrained.transformers_classes(network.config)
        problem = pretrained.problem_in_config(network.config, supplied.classes or classes)
        if len(classes) == 1:
            network.config.problem_type = None  # With most, transformers refuses to load a single logit.
    else:
        network.num_classes = backbone.interface.columns
        classes = pretrained.timm_classes(network)
        problem = None if supplied.classes else pretrained.problem_of_tower(config["architecture"], config, classes)
    if len(classes) != backbone.classes:
        classes = tuple(map(str, range(backbone.classes)))
    if not (twin := _rebuilt(backbone, supplied)):
        supplied.note(f"The library does not build this {name} again from its config, so it is stored as ONNX alone.")
    return PretrainedModel(twin or backbone, classes, why_no_classifier=problem), name if twin else None


def _timm_size_args(network: Any) -> dict[str, Any]:
    """The argument of a transformer that was built for another image size, which its config is given too."""
    channels, *usual = network.pretrained_cfg["input_size"]
    size = list(getattr(getattr(network, "patch_embed", None), "img_size", None) or usual)
    network.pretrained_cfg = network.pretrained_cfg | {"input_size": (channels, *size)}
    return {} if size == usual else {"img_size": size}


def _transformers_preprocessing(network: Any, supplied: SuppliedSettings) -> Preprocessing:
    try:
        return pretrained.transformers_preprocessing(network.name_or_path, network.config, supplied, asks_order=False)
    except TstError as error:
        raise TstError(f"Pass the model's image processor as `preprocessing`. {error}") from error


@torch.no_grad()
def _rebuilt(backbone: Backbone, supplied: SuppliedSettings) -> Backbone | None:
    """The same weights in a network that its library has built, if that gives the same logits."""
    network: Any = backbone.network
    try:
        with seeded_randomness(0, CPU), pretrained.quiet_transformers():
            if is_a(network, "PreTrainedModel"):
                fresh = pretrained.empty_transformers(network.config)
            else:
                fresh = pretrained.empty_timm(
                    network.pretrained_cfg["architecture"], network.num_classes, network.model_args
                )
            narrow_to_gray(fresh, network.state_dict())
            fresh.load_state_dict(network.state_dict())
            twin = Backbone(fresh, backbone.preprocessing, hints=supplied.hints)
            probe = torch.randn(2, 3, *backbone.preprocessing.geometry.size)
            return twin if torch.allclose(twin(probe), backbone(probe), 1e-4, 1e-4) else None
    except (TstError, RuntimeError, ValueError):
        return None
