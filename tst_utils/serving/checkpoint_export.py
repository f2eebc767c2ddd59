"""A calibrated model as a plain checkpoint of its own library, with the calibrator folded into the last layer."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from tst_utils.calibrators.base import LastLayer
from tst_utils.calibrators.linear import as_last_layer
from tst_utils.config.inputs import ModelSettings
from tst_utils.console import warn
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.errors import TstError
from tst_utils.models import pretrained
from tst_utils.models.backbone import Backbone
from tst_utils.models.build import load_pretrained, name_outputs, save_transformers
from tst_utils.models.modules import plain_copy
from tst_utils.models.supplied import SuppliedSettings
from tst_utils.serving.model import RECALIBRATE, CalibratedModel
from tst_utils.serving.torch_backend import TorchBackend
from tst_utils.storage.files import write_atomically, write_new_folder
from tst_utils.storage.tensors import save_tensors

TOLERANCE = 1e-4  # In a probability.
PROBE_SIZES = ((421, 300), (251, 333), (302, 300), (300, 307))


def export_checkpoint(model: CalibratedModel, folder: Path, overwrite: bool) -> list[str]:
    """Write the folder, once its library has loaded it and agrees. Returns what to tell the user."""
    backend = model.backend
    assert isinstance(backend, TorchBackend)
    library, name = _library_of(backend)
    backbone = _with_last_layer(backend.backbone, layer := _linear_layer(model, backend), model.classes)

    def write(scratch: Path) -> None:
        scratch.mkdir(exist_ok=True)
        supplied = SuppliedSettings()
        if library == "hf":
            _write_transformers(backbone, scratch)
        elif library == "timm":
            _write_timm(backbone, model.classes, scratch)
        else:
            save_tensors(weights := scratch / "model.safetensors", backbone.network.state_dict())
            facts = {"architecture": name, "classes": model.classes, "preprocessing": model.preprocessing.to_dict()}
            write_atomically(scratch / "config.json", json.dumps(facts, indent=2))
            supplied = SuppliedSettings(ModelSettings(weights=weights), model.classes, model.preprocessing)
        source = {"hf": scratch, "timm": f"local-dir:{scratch}"}.get(library, name)
        _check(load_pretrained(f"{library}:{source}", supplied=supplied).backbone, backend.backbone, layer)

    write_new_folder(folder, write, (lambda: None) if overwrite else None)
    call = {
        "hf": f"pipeline('image-classification', {str(folder)!r})",
        "timm": f"timm.create_model({f'local-dir:{folder}'!r}, pretrained=True)",
    }.get(library, f"torchvision's {name}(num_classes={len(model.classes)}), from model.safetensors")
    return [f"Wrote {folder}. It gives calibrated probabilities in {call}.", *_caveats(model, backend)]


def _library_of(backend: TorchBackend) -> tuple[str, str]:
    library, _, name = str(backend.architecture).partition(":")
    if pretrained.is_transformers(backend.backbone):
        library = "hf"
    if library not in ("hf", "timm", "torchvision") or not backend.backbone.has_features:
        raise TstError(
            "--checkpoint is for a transformers, timm or torchvision network that ends in a linear layer. "
            "Any model can be exported with --onnx."
        )
    return library, name


def _linear_layer(model: CalibratedModel, backend: TorchBackend) -> LastLayer:
    linear = backend.postprocessor.linear
    if not (layer := as_last_layer(backend.postprocessor.classifier) or (linear and linear.layer)):
        remedy = RECALIBRATE if model.source else "Pass --head temperature."
        raise TstError(f"The calibrator {model.method} is not linear, and no linear one is stored with it. {remedy}")
    return replace(layer, bias=layer.bias + np.array(model.thresholds.class_bias, np.float32))


def _caveats(model: CalibratedModel, backend: TorchBackend) -> Iterator[str]:
    yield "The decisions, the OOD verdict, the promise and mirroring do not travel with a checkpoint."
    if linear := backend.postprocessor.linear:
        yield (
            f"{model.method} is not linear, so the checkpoint has {linear.method} instead. On the report's "
            f"{linear.images:,} test images its NLL is {linear.nll:.4f} against {linear.served_nll:.4f}, "
            f"a change of {linear.nll - linear.served_nll:+.4f}."
        )
    if pretrained.is_transformers(backend.backbone) and not hasattr(backend.backbone.network.config, "pretrained_cfg"):
        yield "Load its image processor with backend='pil'. torchvision's resizing can move a probability."
    if backend.backbone.mirror:
        yield "It was calibrated with --mirror. For these probabilities, average the logits with the mirror image's."


@torch.no_grad()
def _with_last_layer(original: Backbone, layer: LastLayer, classes: tuple[str, ...]) -> Backbone:
    backbone = Backbone(plain_copy(original.network), original.preprocessing)
    backbone.replace_classifier(len(classes))
    name_outputs(backbone, classes)
    parts = backbone.layers  # A distilled model averages two.
    for part, weight in zip(
        parts, torch.tensor(layer.weight).split([own.weight.shape[1] for own in parts], 1), strict=True
    ):
        part.weight.copy_(len(parts) * weight.reshape(part.weight.shape))
        if part.bias is not None:
            part.bias.copy_(torch.tensor(layer.bias))
    return backbone


def _write_transformers(backbone: Backbone, folder: Path) -> None:
    network: Any = backbone.network
    if hasattr(network.config, "pretrained_cfg"):  # It wraps a timm model, whose image processor reads this.
        network.config.pretrained_cfg = _timm_settings(network.config.pretrained_cfg, backbone.preprocessing)
    else:
        write_atomically(folder / "preprocessor_config.json", json.dumps(_processor(backbone.preprocessing), indent=2))
    save_transformers(network, folder)


def _processor(preprocessing: Preprocessing) -> dict[str, Any]:
    """The config of an image processor that resizes, crops and normalises, and does nothing else."""
    geometry = preprocessing.geometry
    resize = geometry.resize or geometry.size
    return {
        "image_processor_type": "MobileViTImageProcessor" if preprocessing.bgr else "BitImageProcessor",
        "size": {"shortest_edge": resize} if isinstance(resize, int) else {"height": resize[0], "width": resize[1]},
        "resample": int(Image.Resampling[geometry.interpolation.upper()]),
        "do_center_crop": True,
        "crop_size": {"height": geometry.size[0], "width": geometry.size[1]},
        "do_normalize": True,
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }


def _write_timm(backbone: Backbone, classes: tuple[str, ...], folder: Path) -> None:
    network: Any = backbone.network
    settings = _timm_settings(network.pretrained_cfg, backbone.preprocessing)
    config = {
        "architecture": settings.pop("architecture"),
        "num_classes": len(classes),
        "num_features": network.num_features,
        "label_names": classes,
        "model_args": {name: value for name, value in network.model_args.items() if name != "num_classes"},
        "pretrained_cfg": settings | {"num_classes": len(classes)},
    }
    write_atomically(folder / "config.json", json.dumps(config, indent=2))
    save_tensors(folder / "model.safetensors", network.state_dict())


def _timm_settings(earlier: dict[str, Any], preprocessing: Preprocessing) -> dict[str, Any]:
    """A `pretrained_cfg` with this preprocessing, and without the source and the classes of other weights."""
    geometry = preprocessing.geometry
    resize = np.ravel(geometry.resize or geometry.size)[0].item()
    share = geometry.size[0] / resize
    kept = {
        key: earlier[key] for key in ("architecture", "first_conv", "classifier", "fixed_input_size") if key in earlier
    }
    return kept | {
        "input_size": [3, *geometry.size],
        "interpolation": geometry.interpolation,
        "crop_pct": share if int(geometry.size[0] / share) == resize else math.nextafter(share, 0),  # It rounds down.
        "crop_mode": "center" if isinstance(geometry.resize, int) else "squash",
        "mean": preprocessing.mean,
        "std": preprocessing.std,
    }


@torch.no_grad()
def _check(loaded: Backbone, original: Backbone, layer: LastLayer) -> None:
    """Compare the checkpoint, as its library loads it, with the model on made-up photos."""
    photos = pretrained.probe_photos(PROBE_SIZES)

    def inputs(preprocessing: Preprocessing) -> np.ndarray:
        return preprocessing.normalised(np.stack([preprocessing.geometry.apply(photo) for photo in photos]))

    ours, theirs = original.preprocessing, loaded.preprocessing
    cropping_alike = replace(theirs, geometry=replace(theirs.geometry, round_crop=ours.geometry.round_crop))
    if not np.allclose(inputs(cropping_alike), inputs(ours), atol=1e-4):
        raise TstError("The library has no image processor with this model's preprocessing. Export it with --onnx.")
    if not np.allclose(inputs(theirs), inputs(ours), atol=1e-4):
        warn("Where a photo's margins are odd, the library crops it one pixel off from the calibrated model.")
    pixels = torch.tensor(inputs(ours))
    features = original.logits_and_features(pixels)[1][:, : original.width]
    difference = (loaded(pixels).softmax(1) - torch.tensor(layer(features.numpy())).softmax(1)).abs().max()
    if not difference <= TOLERANCE:
        raise TstError(f"As a checkpoint, a probability is off by {difference:.1e}. Export the model with --onnx.")
