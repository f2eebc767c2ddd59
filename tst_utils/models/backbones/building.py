"""From a --model name to a backbone, and from a backbone to a folder and back."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from tst_utils.config.names import check_model, check_model_size, wrn_shape
from tst_utils.config.stage_settings import BaseConfig
from tst_utils.data.catalog import dataset_spec
from tst_utils.data.preprocessing import Geometry, Preprocessing
from tst_utils.errors import TstError, checking
from tst_utils.models.backbones import architectures
from tst_utils.models.backbones.feature_extractor import Backbone
from tst_utils.models.backbones.from_timm import empty_timm, load_timm, timm_architecture
from tst_utils.models.backbones.from_transformers import load_transformers, quiet_transformers
from tst_utils.models.backbones.pretrained import Pretrained
from tst_utils.storage.files import atomic_path, digest, file_digest
from tst_utils.storage.tensors import load_tensors, load_weights, save_tensors
from tst_utils.system.retries import retrying_hub_requests
from tst_utils.training.runtime import runtime

VIT_B16 = "google/vit-base-patch16-224-in21k"
NETWORKS: dict[str, Callable[[int], nn.Module]] = {
    "cnn": architectures.SmallCnn,
    "resnet50": architectures.resnet50,
    "efficientnet-b5": architectures.efficientnet_b5,
}
FIXED_SIDES = {"cnn": 32, "vit-b16": 224}


def _built_in(model: str, classes: int, bn_momentum: float = 0.1) -> nn.Module:
    check_model_size(model)
    shape = wrn_shape(model)
    return architectures.wide_resnet(classes, *shape, bn_momentum) if shape else NETWORKS[model](classes)


def _fetching(load: Callable[[], Pretrained]) -> Pretrained:
    with retrying_hub_requests():
        return runtime().main_first(load)


def load_pretrained(model: str) -> Pretrained:
    library, _, name = model.partition(":")
    return _fetching(lambda: load_timm(name) if library == "timm" else load_transformers(name))


def new_backbone(config: BaseConfig, classes: tuple[str, ...]) -> Backbone:
    """A backbone to train. Random weights come from torch's global generator."""
    if ":" in config.model:
        loaded = load_pretrained(config.model)
        if config.image_size:
            own = loaded.backbone.preprocessing
            geometry = Geometry((config.image_size,) * 2, interpolation=own.geometry.interpolation)
            loaded = replace(loaded, backbone=Backbone(loaded.backbone.network, replace(own, geometry=geometry)))
        return _for_classes(loaded, classes)
    spec = dataset_spec(config.dataset)
    side = config.image_size or FIXED_SIDES.get(config.model, spec.side)
    if side != FIXED_SIDES.get(config.model, side):
        raise TstError(f"{config.model} takes images of {FIXED_SIDES[config.model]} pixels only. Drop --image-size.")
    preprocessing = Preprocessing(Geometry((side, side)), spec.mean, spec.std)
    if config.model == "vit-b16":
        return _for_classes(_fetching(lambda: load_transformers(VIT_B16, preprocessing)), classes)
    return Backbone(_built_in(config.model, len(classes), config.bn_momentum), preprocessing)


def _for_classes(loaded: Pretrained, classes: tuple[str, ...]) -> Backbone:
    """Keep the classifier only for the same classes: an equal count of other classes is no reason to."""
    backbone = loaded.backbone
    network: Any = backbone.network
    if loaded.classes == classes:
        return backbone
    own = backbone.classifier
    network.set_submodule(backbone.classifier_name, nn.Linear(own.in_features, len(classes), own.bias is not None))
    if not _is_transformers(network):
        network.num_classes = len(classes)  # Not reset_classifier, which can also reset the pooling.
        return backbone
    network.num_labels = len(classes)
    network.config.id2label = dict(enumerate(classes))
    network.config.label2id = {name: label for label, name in enumerate(classes)}
    return backbone


def _is_transformers(network: nn.Module) -> bool:
    return hasattr(network, "save_pretrained") and hasattr(network, "config")


def save_backbone(backbone: Backbone, model: str, folder: Path) -> dict[str, Any]:
    """Write the weights into `folder`, and return the plain values that `load_backbone` needs."""
    network: Any = backbone.network
    if _is_transformers(network):
        architecture = "transformers"
        with atomic_path(folder / "model") as scratch, quiet_transformers():
            state = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
            network.save_pretrained(scratch, state_dict=state)
            for file in scratch.iterdir():  # safetensors ignores the umask.
                file.chmod((scratch / "config.json").stat().st_mode)
    else:
        library, _, name = model.partition(":")
        architecture = f"timm:{timm_architecture(name, network)}" if library == "timm" else model
        save_tensors(folder / "model.safetensors", network.state_dict())
    return {
        "architecture": architecture,
        "model_args": getattr(network, "model_args", {}),
        "outputs": backbone.classifier.out_features,
        "preprocessing": backbone.preprocessing.to_dict(),
        "digest": _stored_digest(folder, architecture),
    }


def _stored_digest(folder: Path, architecture: str) -> str:
    files = sorted((folder / "model").glob("*.safetensors")) if architecture == "transformers" else []
    return digest([file_digest(file) for file in files or [folder / "model.safetensors"]])


def has_its_weights(stored: dict[str, Any], folder: Path) -> bool:
    try:
        return _stored_digest(folder, stored["architecture"]) == stored["digest"]
    except TstError:
        return False


def load_backbone(stored: dict[str, Any], folder: Path) -> Backbone:
    with checking(f"the record of {folder}"):
        architecture, preprocessing = stored["architecture"], Preprocessing.from_dict(stored["preprocessing"])
    if _stored_digest(folder, architecture) != stored["digest"]:
        raise TstError(f"The model's weights in {folder} are damaged or were replaced. Restore them from a good copy.")
    if architecture == "transformers":
        return load_transformers(str(folder / "model"), preprocessing, use_safetensors=True).backbone
    weights, outputs = load_tensors(folder / "model.safetensors"), stored["outputs"]
    if not any(tensor.shape[:1] == (outputs,) for tensor in weights.values()):
        raise TstError(f"The record of {folder} gives `outputs` as {outputs!r}, which its weights do not have.")
    if architecture.startswith("timm:"):
        network = empty_timm(architecture.removeprefix("timm:"), outputs, stored.get("model_args", {}))
    else:
        check_model(architecture)
        network = _built_in(architecture, outputs)
    load_weights(network, weights, folder / "model.safetensors")
    return Backbone(network, preprocessing)
