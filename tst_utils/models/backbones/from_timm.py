"""Models from timm, with their own preprocessing and class names."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tst_utils.data.preprocessing import Geometry, Preprocessing
from tst_utils.errors import TstError
from tst_utils.models.backbones.feature_extractor import Backbone
from tst_utils.models.backbones.pretrained import Pretrained, check_size, loading


def _timm() -> Any:
    try:
        import timm
    except ImportError:
        raise TstError("timm: models need the timm library. Run `pip install timm`.") from None
    return timm


def load_timm(name: str) -> Pretrained:
    timm = _timm()
    with loading(f"timm:{name}"):
        if model_args := _model_args(name):  # Without them it is one of timm's own, which are within the limits.
            check_size(f"timm:{name}", lambda: timm.create_model(name, pretrained=False))
        network = timm.create_model(name, pretrained=True)
        has_classifier = bool(network.num_classes)
        if not has_classifier:
            network = timm.create_model(name, pretrained=True, num_classes=2)
        network.model_args = model_args
        settings = timm.data.resolve_model_data_config(network)
    _, height, width = settings["input_size"]
    if settings["crop_mode"] not in ("center", "squash") or height != width:
        raise TstError(
            f"timm:{name} uses a kind of crop that is not supported: {settings['crop_mode']}, {height}x{width}."
        )
    side = int(height / settings["crop_pct"])
    resize = (side, side) if settings["crop_mode"] == "squash" else side
    geometry = Geometry((height, width), resize, settings["interpolation"], round_crop=True)
    preprocessing = Preprocessing(geometry, tuple(settings["mean"]), tuple(settings["std"]))
    if ":" in name:
        _check_rebuilt(name, network, height)
    if not has_classifier:
        return Pretrained(Backbone(network, preprocessing), None)
    classes = network.pretrained_cfg.get("label_names") or [str(label) for label in range(network.num_classes)]
    if "label_names" not in network.pretrained_cfg and (subset := timm.data.infer_imagenet_subset(network)):
        info = timm.data.ImageNetInfo(subset)
        classes = [info.index_to_description(label, detailed=False) for label in range(network.num_classes)]
    return Pretrained(Backbone(network, preprocessing), tuple(classes))


def _model_args(name: str) -> dict[str, Any]:
    """How a published or saved model departs from its architecture, such as in its pooling."""
    source, place = _timm().models.parse_model_name(name)
    if source == "hf-hub":
        return _timm().models.load_model_config_from_hf(place)[2]
    return json.loads((Path(place) / "config.json").read_text()).get("model_args", {}) if source else {}


@torch.no_grad()
def _check_rebuilt(name: str, network: Any, side: int) -> None:
    """A stored model is built again from its name and arguments, so those must give the same network."""
    rebuilt = empty_timm(timm_architecture(name, network), network.num_classes, network.model_args)
    probe = torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0))
    with loading(f"timm:{name}"):
        rebuilt.load_state_dict(network.state_dict())
        if not torch.allclose(rebuilt.eval()(probe), network.eval()(probe), 1e-4, 1e-5):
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
