"""Models from timm, with their own preprocessing and class names."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tst_utils.data.preprocessing import Geometry, Preprocessing
from tst_utils.errors import TstError
from tst_utils.models.backbones.feature_extractor import Backbone
from tst_utils.models.backbones.given_weights import narrow_to_gray, with_given_weights
from tst_utils.models.backbones.pretrained import Pretrained, check_size, loading, with_library_classes
from tst_utils.models.backbones.supplied import NOTHING_SUPPLIED, Supplied, for_each_channel

EMBEDDING_STEP = 128  # Every CLIP embedding's width is a multiple of it.


def _timm() -> Any:
    try:
        import timm
    except ImportError:
        raise TstError("timm: models need the timm library. Run `pip install timm`.") from None
    return timm


def timm_preprocessing(model: str, settings: dict[str, Any]) -> Preprocessing:
    _, height, width = settings["input_size"]
    crop_mode = settings["crop_mode"]
    if crop_mode != "squash" and (crop_mode != "center" or height != width):
        raise TstError(
            f"{model} uses a kind of crop that is not supported: {crop_mode}, {height}x{width}. "
            "To calibrate it with another, pass --image-size, --mean and --std."
        )
    sides = int(height / settings["crop_pct"]), int(width / settings["crop_pct"])
    resize = sides if crop_mode == "squash" else sides[0]
    geometry = Geometry((height, width), resize, settings["interpolation"], round_crop=True)
    return Preprocessing(geometry, for_each_channel(tuple(settings["mean"])), for_each_channel(tuple(settings["std"])))


def tower_objection(architecture: str, config: dict[str, Any], classes: tuple[str, ...]) -> str | None:
    """timm keeps a CLIP tower's projection where a classifier would be, and only the model's name shows it."""
    is_tower = re.search("clip|pe_core", f"{architecture}.{config.get('tag')}")
    is_unnamed = all(re.fullmatch(r"(LABEL_)?\d+", name) for name in classes)
    if not (is_tower and is_unnamed and len(classes) % EMBEDDING_STEP == 0):
        return None
    return (
        f"It is an image tower without a classifier: its {len(classes)} outputs are an embedding. "
        "Use a fine-tuned model, or train one with train_base.py. If they are classes, name them with --classes."
    )


def _imagenet_classes(network: Any) -> tuple[str, ...]:
    subset = _timm().data.infer_imagenet_subset(network)
    info = _timm().data.ImageNetInfo(subset) if subset else None
    return tuple(info.index_to_description(label) for label in range(network.num_classes)) if info else ()


def _backbone(name: str, network: Any, supplied: Supplied) -> Backbone:
    settings = _timm().data.resolve_model_data_config(network)
    preprocessing = supplied.preprocessing_over(functools.partial(timm_preprocessing, f"timm:{name}", settings))
    return Backbone(network, preprocessing, hints=supplied.hints)


def load_timm(name: str, supplied: Supplied = NOTHING_SUPPLIED) -> Pretrained:
    timm = _timm()
    with loading(f"timm:{name}"):
        if model_args := _model_args(name):  # Without them it is one of timm's own, which are within the limits.
            check_size(f"timm:{name}", lambda: timm.create_model(name, pretrained=False))
        sized = _size_args(name, supplied)
        build = functools.partial(timm.create_model, name, pretrained=not supplied.flags.weights, **sized)
        if supplied.flags.weights:
            network: Any = with_given_weights(lambda outputs: _with_classifier(build, outputs), supplied)
        else:
            network = build()
        has_classifier = bool(network.num_classes)
        if not has_classifier:
            network = build(num_classes=2)
        network.model_args = model_args | sized
    backbone = _backbone(name, network, supplied)
    if ":" in name:
        _check_rebuilt(name, backbone)
    if not has_classifier:
        return Pretrained(backbone, None)
    config = network.pretrained_cfg
    if supplied.flags.weights:
        loaded = with_library_classes(backbone, _imagenet_classes(network), supplied)
    elif backbone.reading.columns == 1:
        loaded = Pretrained.unnamed(backbone)
    else:
        numbers = map(str, range(network.num_classes))
        loaded = Pretrained(backbone, tuple(config.get("label_names") or _imagenet_classes(network) or numbers))
    objection = tower_objection(config["architecture"], config, loaded.classes or ())
    return replace(loaded, objection=None if supplied.classes else objection)


def _with_classifier(build: Callable[..., Any], outputs: int | None) -> nn.Module:
    """Even where the name is that of weights without one."""
    network = build(num_classes=outputs)
    return network if network.num_classes else build(num_classes=2)


def _size_args(name: str, supplied: Supplied) -> dict[str, Any]:
    """A transformer is built for one size of image."""
    if not supplied.size:
        return {}
    with torch.device("meta"):
        config = _timm().create_model(name, pretrained=False).pretrained_cfg
    is_other_size = config.get("fixed_input_size") and tuple(config["input_size"][1:]) != supplied.size
    return {"img_size": list(supplied.size)} if is_other_size else {}


def _model_args(name: str) -> dict[str, Any]:
    """How a published or saved model departs from its architecture, such as in its pooling."""
    source, place = _timm().models.parse_model_name(name)
    if source == "hf-hub":
        return _timm().models.load_model_config_from_hf(place)[2]
    return json.loads((Path(place) / "config.json").read_text()).get("model_args", {}) if source else {}


@torch.no_grad()
def _check_rebuilt(name: str, backbone: Backbone) -> None:
    """A stored model is built again from its name and arguments, so those must give the same network."""
    network: Any = backbone.network
    rebuilt = empty_timm(timm_architecture(name, network), network.num_classes, network.model_args)
    narrow_to_gray(rebuilt, network.state_dict())
    probe = torch.randn(1, 3, *backbone.preprocessing.geometry.size, generator=torch.Generator().manual_seed(0))
    with loading(f"timm:{name}"):
        rebuilt.load_state_dict(network.state_dict())
        ours, theirs = (backbone.reading.scores(module, probe) for module in (rebuilt.eval(), network))
        if not torch.allclose(ours, theirs, 1e-4, 1e-5):
            raise TstError(f"timm:{name} cannot be stored: its architecture and model_args build another network.")


def timm_architecture(name: str, network: Any) -> str:
    """A name that builds the network again without the Hub or the folder that it came from."""
    return network.pretrained_cfg["architecture"] if ":" in name else name


def empty_timm(architecture: str, classes: int, model_args: dict[str, Any]) -> nn.Module:
    ours = {"pretrained": False, "checkpoint_path": None, "num_classes": classes}
    with loading(f"timm:{architecture}"):
        build = functools.partial(_timm().create_model, architecture, **model_args | ours)
        if model_args:
            check_size(f"timm:{architecture}", build)
        network = build()
    network.model_args = model_args
    return network
