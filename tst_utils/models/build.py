"""Backbones by their --model names, to train or as trained, and their files in a folder."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tst_utils.config.inputs import ModelSettings
from tst_utils.config.names import check_model_size, is_library_model, wrn_shape
from tst_utils.config.stages import BaseConfig
from tst_utils.console import say
from tst_utils.data.classes import with_crab_respelt
from tst_utils.data.datasets import dataset_spec
from tst_utils.data.preprocessing import Geometry, Preprocessing
from tst_utils.errors import TstError, checking
from tst_utils.models import networks, pretrained
from tst_utils.models.backbone import Backbone
from tst_utils.models.devices import seeded_randomness
from tst_utils.models.onnx_classifier import OnnxClassifier, load_onnx
from tst_utils.models.supplied import NOTHING_SUPPLIED, PretrainedModel, SuppliedSettings
from tst_utils.models.weights import narrow_to_gray, with_given_weights
from tst_utils.parallel import ALONE, Processes
from tst_utils.plugins import blaming, takes
from tst_utils.registry import BACKBONES
from tst_utils.storage.arrays import arrays_digest
from tst_utils.storage.files import atomic_path, digest, file_digest, write_atomically
from tst_utils.storage.ownership import CLASSIFIER_ONNX, USERS_ONNX
from tst_utils.storage.tensors import load_tensors, load_weights, save_tensors

FIXED_SIDES = {"cnn": 32, "vit-b16": 224}
LIBRARIES: dict[str, Callable[[str, SuppliedSettings], PretrainedModel]] = {
    "hf": partial(pretrained.load_transformers, asks_order=True),
    "timm": pretrained.load_timm,
    "torchvision": pretrained.load_torchvision,
}
COUNT_NAMES = ("num_classes", "classes", "n_classes", "num_labels", "num_outputs")
"""The usual names of the parameter by which a user's builder takes the number of classes."""


# A backbone to train


def new_backbone(config: BaseConfig, classes: tuple[str, ...], processes: Processes = ALONE) -> Backbone:
    """A backbone to train. Random weights come from torch's global generator."""
    if is_library_model(config.model):
        backbone = _adapted(
            load_pretrained(config.model, processes, SuppliedSettings(note=say)), config.image_size, classes
        )
        backbone.preprocessing = backbone.preprocessing.with_pixels(config)
        return backbone
    spec = dataset_spec(config.dataset)
    side = config.image_size or FIXED_SIDES.get(config.model, spec.side)
    if side != FIXED_SIDES.get(config.model, side):
        raise TstError(f"{config.model} takes images of {FIXED_SIDES[config.model]} pixels only. Drop --image-size.")
    build = partial(_build_network, config.model, len(classes), config.full_recipe.bn_momentum)
    network = processes.main_first(build) if config.pretrained else build()
    if config.resolved().init == "paper":
        networks.initialise_as_published(config.model, network)
    preprocessing = Preprocessing(Geometry((side, side)), spec.mean, spec.std).with_pixels(config)
    backbone = Backbone(network, preprocessing, is_users_code=bool(BACKBONES.reference(config.model)))
    backbone.check_trainable()
    if (outputs := backbone.classes) != len(classes):
        raise TstError(f"The model {config.model} has {outputs} outputs, and the data {len(classes)} classes.")
    name_outputs(backbone, classes)
    return backbone


def _build_network(model: str, classes: int, bn_momentum: float = 0.1) -> nn.Module:
    """A built-in network or a user's, with its initial weights."""
    check_model_size(model)
    if shape := wrn_shape(model):
        return networks.wide_resnet(classes, *shape, bn_momentum)
    build = BACKBONES.load(model)
    return _call_builder(model, build, classes) if takes(build, classes) else _call_builder(model, build)


def _adapted(loaded: PretrainedModel, side: int | None, classes: tuple[str, ...]) -> Backbone:
    """A library's model, changed to take images of this side and to tell these classes apart."""
    backbone = loaded.backbone
    if side:
        geometry = Geometry((side, side), interpolation=backbone.preprocessing.geometry.interpolation)
        backbone = Backbone(backbone.network, replace(backbone.preprocessing, geometry=geometry))
    backbone.check_trainable()
    # An equal count of other classes is no reason to keep the classifier.
    if with_crab_respelt(loaded.classes or ()) != with_crab_respelt(classes) or backbone.interface.columns == 1:
        backbone.replace_classifier(len(classes))  # Not timm's reset_classifier, which can also reset the pooling.
        name_outputs(backbone, classes)
    return backbone


def name_outputs(backbone: Backbone, classes: tuple[str, ...]) -> None:
    """Write the classes into the account that the network's library keeps of them."""
    network: Any = backbone.network
    if pretrained.is_transformers(backbone):
        network.num_labels = len(classes)
        network.config.problem_type = None
        network.config.id2label = dict(enumerate(classes))
        network.config.label2id = {name: label for label, name in enumerate(classes)}
    elif hasattr(network, "pretrained_cfg"):
        network.num_classes = len(classes)


# A trained model to calibrate


def load_pretrained(
    model: str, processes: Processes = ALONE, supplied: SuppliedSettings = NOTHING_SUPPLIED
) -> PretrainedModel:
    """The trained model that a name stands for: a library's, one that a user's code builds, or an ONNX file."""
    library, _, name = model.partition(":")
    if library == "py":
        return _load_from_code(model, supplied)
    if library not in LIBRARIES:
        return load_onnx(Path(model).expanduser(), supplied)
    return processes.main_first(lambda: LIBRARIES[library](name, supplied))


def _load_from_code(model: str, supplied: SuppliedSettings) -> PretrainedModel:
    preprocessing = supplied.whole_preprocessing()
    build = partial(_build_users_network, model, supplied.hints.classes or 2)
    network = with_given_weights(build, supplied) if supplied.flags.weights else _with_its_own_weights(model, build)
    return PretrainedModel.unnamed(Backbone(network, preprocessing, is_users_code=True, hints=supplied.hints))


def _build_users_network(model: str, default_outputs: int, outputs: int | None) -> nn.Module:
    """A user's network with this many outputs, or for None as its builder makes it by default."""
    build, count = BACKBONES.load(model), outputs or default_outputs
    parameters = inspect.signature(build).parameters if callable(build) else {}
    # An optional parameter gets the count only if it is named for it: it may as well be a width.
    name = next((name for name in COUNT_NAMES if name in parameters), None)
    if takes(build) and not (name and outputs):
        return _call_builder(model, build)
    return _call_builder(model, build, **{name: count}) if name else _call_builder(model, build, count)


def _with_its_own_weights(model: str, build: Callable[[None], nn.Module]) -> nn.Module:
    """The network of a builder that loads its weights itself, which two seeds then agree on."""
    digests = set()
    for seed in (0, 1):
        with seeded_randomness(seed, torch.device("cpu")):
            network = build(None)
        digests.add(arrays_digest(network.state_dict()))
    if len(digests) > 1:
        raise TstError(f"{model} builds a network with random weights. Pass the trained ones with --weights.")
    return network.float()


def _call_builder(model: str, build: Callable[..., Any], *arguments: int, **keywords: int) -> nn.Module:
    if isinstance(build, nn.Module) or not takes(build, *arguments, **keywords):
        raise TstError(f"The model {model} must be a function or a class that takes the number of classes, or nothing.")
    with blaming(BACKBONES.reference(model) or model):
        network = build(*arguments, **keywords)
    if not isinstance(network, nn.Module):
        raise TstError(f"The model {model} must return an nn.Module, not {type(network).__name__}.")
    return network


# A backbone in a folder


def save_backbone(backbone: Backbone, model: str, folder: Path) -> dict[str, Any]:
    """Write the weights into `folder`, and return the plain values that `load_backbone` needs."""
    network: Any = backbone.network
    interface = backbone.interface
    if pretrained.is_transformers(backbone):
        architecture = "transformers"
        with atomic_path(folder / "model") as scratch:
            save_transformers(network, scratch)
    elif isinstance(network, OnnxClassifier):
        architecture = USERS_ONNX
        write_atomically(folder / CLASSIFIER_ONNX, network.content)
    else:
        library, _, name = model.partition(":")
        architecture = f"timm:{pretrained.timm_architecture(name, network)}" if library == "timm" else model
        save_tensors(folder / "model.safetensors", network.state_dict())
    return {
        "architecture": architecture,
        "model_args": {} if backbone.is_users_code else getattr(network, "model_args", {}),
        "outputs": interface.columns,
        **({} if backbone.has_features else {"output_name": interface.output, "output_kind": interface.kind}),
        **({"mirror": True} if backbone.mirror else {}),
        **({"taps": _described_hooks(backbone)} if backbone.hooks else {}),
        "preprocessing": backbone.preprocessing.to_dict(),
        "digest": _stored_digest(folder, architecture),
    }


def save_transformers(network: Any, folder: Path) -> None:
    vars(network.config).pop("label_names", None)  # A wrapped timm model's old classes, which would win over id2label.
    with pretrained.quiet_transformers():
        network.save_pretrained(
            folder, state_dict={name: own.contiguous() for name, own in network.state_dict().items()}
        )
    for file in folder.iterdir():  # safetensors ignores the umask.
        file.chmod((folder / "config.json").stat().st_mode)


def load_backbone(stored: dict[str, Any], folder: Path, trusted_code: str | None = None) -> Backbone:
    """The backbone that `save_backbone` wrote into `folder`, and described as `stored`.

    A user's network is built by `trusted_code` alone, whatever the record names.
    """
    backbone = _load_network(stored, folder, trusted_code).with_mirror(stored.get("mirror", False))
    if hooks := stored.get("taps"):
        backbone = backbone.with_hooks([hook["position"] for hook in hooks])
        if _described_hooks(backbone) != hooks:
            raise TstError(f"The record of {folder} has `taps` that its network lacks. Calibrate the model again.")
    return backbone


def has_its_weights(stored: dict[str, Any], folder: Path) -> bool:
    """Whether the folder holds the very weights that `stored` describes."""
    try:
        return _stored_digest(folder, stored["architecture"]) == stored["digest"]
    except TstError:
        return False


def _load_network(stored: dict[str, Any], folder: Path, trusted_code: str | None) -> Backbone:
    with checking(f"the record of {folder}"):
        architecture, preprocessing = stored["architecture"], Preprocessing.from_dict(stored["preprocessing"])
    if _stored_digest(folder, architecture) != stored["digest"]:
        raise TstError(f"The model's weights in {folder} are damaged or were replaced. Restore them from a good copy.")
    flags = ModelSettings(**{name: stored[name] for name in ("output_name", "output_kind") if name in stored})
    supplied = SuppliedSettings(flags, preprocessing=preprocessing)
    if architecture == "transformers":
        return pretrained.load_transformers(str(folder / "model"), supplied, use_safetensors=True).backbone
    if architecture == USERS_ONNX:
        return Backbone(OnnxClassifier((folder / CLASSIFIER_ONNX).read_bytes()), preprocessing, True, supplied.hints)
    weights, outputs = load_tensors(folder / "model.safetensors"), stored["outputs"]
    if not any(tensor.shape[:1] == (outputs,) for tensor in weights.values()):
        raise TstError(f"The record of {folder} gives `outputs` as {outputs!r}, which its weights do not have.")
    library, _, name = architecture.partition(":")
    if library == "timm":
        network = pretrained.empty_timm(name, outputs, stored.get("model_args", {}))
    elif library == "torchvision":
        network = pretrained.empty_torchvision(name, outputs, stored.get("model_args", {}))
    elif trusted_code:
        network = _build_network(BACKBONES.code_prefix + trusted_code, outputs)
    elif BACKBONES.reference(architecture):
        raise TstError(f"The record of {folder} gives `architecture` as code, which is not run from there.")
    else:
        network = _build_network(architecture, outputs)
    narrow_to_gray(network, weights)
    load_weights(network, weights, folder / "model.safetensors")
    return Backbone(network, preprocessing, is_users_code=bool(trusted_code), hints=supplied.hints)


def _described_hooks(backbone: Backbone) -> list[dict[str, int]]:
    return [{"position": hook.position, "channels": hook.channels} for hook in backbone.hooks]


def _stored_digest(folder: Path, architecture: str) -> str:
    files = sorted((folder / "model").glob("*.safetensors")) if architecture == "transformers" else []
    single = folder / (CLASSIFIER_ONNX if architecture == USERS_ONNX else "model.safetensors")
    return digest([file_digest(file) for file in files or [single]])
