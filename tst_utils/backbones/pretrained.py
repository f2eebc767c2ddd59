"""Models from transformers and timm, with their own preprocessing and class names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from tst_utils.backbones.backbone import Backbone
from tst_utils.data.preprocessing import Geometry, Preprocessing
from tst_utils.errors import NotAvailable, TstError, first_line, some


@dataclass(frozen=True)
class Pretrained:
    backbone: Backbone
    classes: tuple[str, ...] | None
    """What its outputs mean. None if the checkpoint has no classifier."""


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (TstError, MemoryError):
        raise
    except Exception as error:
        raise NotAvailable(
            f"Cannot load the model {name}: {first_line(error)}.\n"
            "Check the name; without the Hub, save the model elsewhere and pass hf:FOLDER or timm:local-dir:FOLDER."
        ) from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its loading reports and bars would bury ours. What they would say is checked below."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def load_transformers(source: str, preprocessing: Preprocessing | None = None, **options: Any) -> Pretrained:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    with _loading(f"hf:{source}"), quiet_transformers():
        network, report = AutoModelForImageClassification.from_pretrained(
            source, dtype=torch.float32, output_loading_info=True, trust_remote_code=False, **options
        )
        if preprocessing is None:
            preprocessing = _from_processor(source, AutoImageProcessor.from_pretrained(source, trust_remote_code=False))
    backbone = Backbone(network, preprocessing)
    missing = sorted(report["missing_keys"])
    if body := [key for key in missing if not key.startswith(f"{backbone.classifier_name}.")]:
        raise TstError(f"The checkpoint of hf:{source} lacks {some(body)}, which would stay random.")
    names = network.config.id2label
    return Pretrained(backbone, None if missing else tuple(str(names[label]) for label in sorted(names)))


def _from_processor(source: str, processor: Any) -> Preprocessing:
    """Restate an image processor as plain values, and check the result against the processor itself."""
    settings = processor.to_dict()
    size, crop = settings["size"], settings.get("crop_size") if settings.get("do_center_crop") else None
    resize = size.get("shortest_edge") or (size["height"], size["width"])
    final = (crop["height"], crop["width"]) if crop else (resize, resize) if isinstance(resize, int) else resize
    if settings.get("crop_pct") and not crop and isinstance(resize, int):  # ConvNeXt's rule, which ResNets share.
        resize = int(resize / settings["crop_pct"]) if resize < 384 else final
    scale = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    mean, std = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else (0, 1)
    preprocessing = Preprocessing(
        Geometry(final, resize, Image.Resampling(settings["resample"]).name.lower()),
        *(tuple(round(float(value / scale), 12) for value in np.broadcast_to(values, 3)) for values in (mean, std)),
    )
    tiles = np.random.default_rng(0).integers(0, 256, (12, 17, 3), dtype=np.uint8)
    probe = Image.fromarray(tiles).resize((421, 300), Image.Resampling.BILINEAR)
    theirs = processor(probe, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0).numpy()
    theirs = (theirs * preprocessing.std + preprocessing.mean) * 255
    ours = preprocessing.geometry.apply(probe)
    if ours.shape != theirs.shape or np.abs(ours - theirs).mean() > 0.5:
        raise TstError(f"The image processor of hf:{source} does more than resize, crop and normalise RGB images.")
    return preprocessing


def _timm() -> Any:
    try:
        import timm
    except ImportError:
        raise TstError("timm: models need the timm library. Run `pip install timm`.") from None
    return timm


def load_timm(name: str) -> Pretrained:
    timm = _timm()
    with _loading(f"timm:{name}"):
        network = timm.create_model(name, pretrained=True)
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
    if not network.num_classes:
        network.reset_classifier(2)
        return Pretrained(Backbone(network, preprocessing), None)
    classes = network.pretrained_cfg.get("label_names") or [str(label) for label in range(network.num_classes)]
    if "label_names" not in network.pretrained_cfg and (subset := timm.data.infer_imagenet_subset(network)):
        info = timm.data.ImageNetInfo(subset)
        classes = [info.index_to_description(label, detailed=False) for label in range(network.num_classes)]
    return Pretrained(Backbone(network, preprocessing), tuple(classes))


def timm_architecture(name: str, network: Any) -> str:
    """A name that builds the network again without the Hub or the folder that it came from."""
    return network.pretrained_cfg["architecture"] if ":" in name else name


def empty_timm(architecture: str, classes: int) -> nn.Module:
    with _loading(f"timm:{architecture}"):
        return _timm().create_model(architecture, pretrained=False, num_classes=classes)
