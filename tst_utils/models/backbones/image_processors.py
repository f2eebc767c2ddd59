"""The preprocessing of a transformers image processor as plain values, checked against the processor itself."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from tst_utils.data.preprocessing import Geometry, Preprocessing
from tst_utils.errors import TstError
from tst_utils.models.backbones.from_timm import timm_preprocessing

USUAL_CROP = 224 / 256
PROBE_SIZE = (421, 300)


def _processed(processor: Any, image: Image.Image) -> np.ndarray:
    return processor(image, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0).double().numpy()


def _normalisation(processor: Any, mode: str) -> list[tuple[float, ...]]:
    """The mean and the deviation that it states if it keeps to them, and else those that black and white show."""
    settings = processor.to_dict()
    plain = [_processed(processor, Image.new(mode, PROBE_SIZE, name)) for name in ("black", "white")]
    black, white = (image[image.shape[0] // 2, image.shape[1] // 2] for image in plain)  # A corner may be padding.
    std = 1 / (white - black)
    chosen = np.broadcast_to([-black * std, std], (2, 3))
    scale = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    stated = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else (0, 1)
    exact = np.array([np.broadcast_to(values, 3) for values in stated]) / scale
    chosen = exact if np.allclose(exact, chosen, atol=1e-5) else chosen.round(6)
    return [tuple(round(float(value), 12) for value in values) for values in chosen]


def _geometries(settings: dict[str, Any], final: tuple[int, int]) -> Iterator[Geometry]:
    """The ways in which processors read their `size`: as it stands, or as the crop out of a larger image."""
    size, interpolation = settings["size"], Image.Resampling(settings["resample"]).name.lower()
    shorter = size.get("shortest_edge")
    yield Geometry(final, shorter or (size["height"], size["width"]), interpolation)
    for share in (settings.get("crop_pct") or USUAL_CROP, USUAL_CROP):
        yield Geometry(final, int((shorter or size["height"]) / share), interpolation)
    yield Geometry(final, final, interpolation)


def from_processor(source: str, processor: Any, gray: bool = False) -> Preprocessing:
    if hasattr(processor, "data_config"):
        return timm_preprocessing(f"hf:{source}", processor.data_config)
    tiles = np.random.default_rng(0).integers(0, 256, (12, 17, 3), dtype=np.uint8)
    probe = Image.fromarray(tiles).resize(PROBE_SIZE, Image.Resampling.BILINEAR).convert("L" if gray else "RGB")
    mean, std = _normalisation(processor, probe.mode)
    theirs = (_processed(processor, probe) * std + mean) * 255
    for geometry in _geometries(processor.to_dict(), (theirs.shape[0], theirs.shape[1])):
        if np.abs(geometry.apply(probe.convert("RGB")) - theirs).mean() <= 0.5:
            return Preprocessing(geometry, mean, std)
    raise TstError(f"The image processor of hf:{source} does more than resize, crop and normalise RGB images.")
