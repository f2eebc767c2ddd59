"""Models from transformers, with their own preprocessing and class names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from tst_utils.data.preprocessing import Geometry, Preprocessing
from tst_utils.errors import TstError, some
from tst_utils.models.backbones.feature_extractor import Backbone
from tst_utils.models.backbones.pretrained import Pretrained, check_size, loading

VIT_B16 = "google/vit-base-patch16-224-in21k"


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
    from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

    with loading(f"hf:{source}"), quiet_transformers():
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        check_size(f"hf:{source}", lambda: AutoModelForImageClassification.from_config(config, trust_remote_code=False))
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


def vit_b16(classes: int) -> nn.Module:
    backbone = load_transformers(VIT_B16, Preprocessing.of(224, [0.5] * 3, [0.5] * 3)).backbone
    backbone.replace_classifier(classes)
    return backbone.network


def is_transformers(backbone: Backbone) -> bool:
    """Never for a user's code, whose subclass transformers would not build again."""
    return not backbone.foreign and hasattr(backbone.network, "save_pretrained") and hasattr(backbone.network, "config")


def _from_processor(source: str, processor: Any) -> Preprocessing:
    """Restate an image processor as plain values, and check the result against the processor itself."""
    settings = processor.to_dict()
    size, crop = settings["size"], settings.get("crop_size") if settings.get("do_center_crop") else None
    resize = size.get("shortest_edge") or (size["height"], size["width"])
    final = (resize, resize) if isinstance(resize, int) else resize
    if crop:
        final = crop["height"], crop["width"]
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
