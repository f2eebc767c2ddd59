"""From a --model name to a backbone."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from tst_utils.config.names import check_model_size, is_library_model, wrn_shape
from tst_utils.config.stage_settings import BaseConfig
from tst_utils.data.catalog import dataset_spec
from tst_utils.data.class_matching import respelt
from tst_utils.data.preprocessing import Geometry, Preprocessing
from tst_utils.errors import TstError
from tst_utils.models.backbones import architectures
from tst_utils.models.backbones.feature_extractor import Backbone
from tst_utils.models.backbones.from_code import call_builder, load_from_code
from tst_utils.models.backbones.from_onnx import load_onnx
from tst_utils.models.backbones.from_timm import load_timm
from tst_utils.models.backbones.from_torchvision import load_torchvision
from tst_utils.models.backbones.from_transformers import is_transformers, load_transformers
from tst_utils.models.backbones.pretrained import Pretrained
from tst_utils.models.backbones.supplied import NOTHING_SUPPLIED, Supplied
from tst_utils.registry import BACKBONES
from tst_utils.system.processes import ALONE, Processes
from tst_utils.system.retries import retrying_hub_requests
from tst_utils.system.user_code import takes

FIXED_SIDES = {"cnn": 32, "vit-b16": 224}
LIBRARIES: dict[str, Callable[[str, Supplied], Pretrained]] = {
    "hf": partial(load_transformers, asks_order=True),
    "timm": load_timm,
    "torchvision": load_torchvision,
}

T = TypeVar("T")


def build_network(model: str, classes: int, bn_momentum: float = 0.1) -> nn.Module:
    check_model_size(model)
    if shape := wrn_shape(model):
        return architectures.wide_resnet(classes, *shape, bn_momentum)
    build = BACKBONES.load(model)
    return call_builder(model, build, classes) if takes(build, classes) else call_builder(model, build)


def _fetching(load: Callable[[], T], processes: Processes) -> T:
    with retrying_hub_requests():
        return processes.main_first(load)


def load_pretrained(model: str, processes: Processes = ALONE, supplied: Supplied = NOTHING_SUPPLIED) -> Pretrained:
    library, _, name = model.partition(":")
    if library == "py":
        return load_from_code(model, supplied)
    if library not in LIBRARIES:
        return load_onnx(Path(model).expanduser(), supplied)
    return _fetching(lambda: LIBRARIES[library](name, supplied), processes)


def new_backbone(config: BaseConfig, classes: tuple[str, ...], processes: Processes = ALONE) -> Backbone:
    """A backbone to train. Random weights come from torch's global generator."""
    if is_library_model(config.model):
        backbone = _adapted(load_pretrained(config.model, processes), config.image_size, classes)
        backbone.preprocessing = backbone.preprocessing.with_pixels(config)
        return backbone
    spec = dataset_spec(config.dataset)
    side = config.image_size or FIXED_SIDES.get(config.model, spec.side)
    if side != FIXED_SIDES.get(config.model, side):
        raise TstError(f"{config.model} takes images of {FIXED_SIDES[config.model]} pixels only. Drop --image-size.")
    build = partial(build_network, config.model, len(classes), config.full_recipe.bn_momentum)
    network = _fetching(build, processes) if config.pretrained else build()
    if config.resolved().init == "paper":
        architectures.initialise_as_published(config.model, network)
    preprocessing = Preprocessing(Geometry((side, side)), spec.mean, spec.std).with_pixels(config)
    backbone = Backbone(network, preprocessing, foreign=bool(BACKBONES.reference(config.model)))
    backbone.check_trainable()
    if (outputs := backbone.classes) != len(classes):
        raise TstError(f"The model {config.model} has {outputs} outputs, and the data {len(classes)} classes.")
    _name_outputs(backbone, classes)
    return backbone


def _adapted(loaded: Pretrained, side: int | None, classes: tuple[str, ...]) -> Backbone:
    backbone = loaded.backbone
    if side:
        geometry = Geometry((side, side), interpolation=backbone.preprocessing.geometry.interpolation)
        backbone = Backbone(backbone.network, replace(backbone.preprocessing, geometry=geometry))
    backbone.check_trainable()
    # An equal count of other classes is no reason to keep the classifier.
    if respelt(loaded.classes or ()) != respelt(classes) or backbone.reading.columns == 1:
        backbone.replace_classifier(len(classes))  # Not timm's reset_classifier, which can also reset the pooling.
        _name_outputs(backbone, classes)
    return backbone


def _name_outputs(backbone: Backbone, classes: tuple[str, ...]) -> None:
    """Where the network's library keeps its own account of them."""
    network: Any = backbone.network
    if is_transformers(backbone):
        network.num_labels = len(classes)
        network.config.problem_type = None
        network.config.id2label = dict(enumerate(classes))
        network.config.label2id = {name: label for label, name in enumerate(classes)}
    elif hasattr(network, "pretrained_cfg"):
        network.num_classes = len(classes)
