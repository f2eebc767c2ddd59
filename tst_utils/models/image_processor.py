"""The preprocessing of a transformers image processor as plain values, checked against the processor itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from tst_utils.data.preprocessing import Geometry, Preprocessing
from tst_utils.errors import TstError

USUAL_CROP = 224 / 256
PROBE_SIZES = ((421, 300), (251, 333), (64, 64))  # A processor's output may depend on the image's shape.


def from_processor(source: str, processor: Any, gray: bool = False) -> Preprocessing:
    """The preprocessing that gives the processor's own pixels. `source` names its model in a refusal."""
    mode, bgr = "L" if gray else "RGB", not gray and gives_bgr(source, processor)
    order = slice(None, None, -1 if bgr else 1)
    tiles = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 17, 3), dtype=np.uint8))
    probes = [tiles.resize(size, Image.Resampling.BILINEAR).convert(mode) for size in PROBE_SIZES]
    with _refusing(source, processor):
        mean, std = _normalisation(processor, mode, order)
        theirs = np.stack([(_processed(processor, probe)[..., order] * std + mean) * 255 for probe in probes])
        for geometry in _geometries(processor.to_dict(), (theirs.shape[1], theirs.shape[2])):
            ours = np.stack([geometry.apply(probe.convert("RGB")) for probe in probes])
            if np.abs(ours - theirs).mean((1, 2, 3)).max() <= 0.5:
                return Preprocessing(geometry, mean, std, bgr)
        raise ValueError("No resize and crop gives its pixels.")


def gives_bgr(source: str, processor: Any) -> bool:
    """Whether the processor puts red last."""
    with _refusing(source, processor):
        return bool((_centre(processor, "RGB", "red") - _centre(processor, "RGB", "black")).argmax() == 2)


@contextmanager
def _refusing(source: str, processor: Any) -> Iterator[None]:
    """Turn any failure into a refusal, since a processor that makes patches or tokens fails in ways of its own."""
    try:
        yield
    except Exception as error:
        raise TstError(
            f"The image processor of hf:{source}, {type(processor).__name__}, does more than resize, crop and "
            "normalise images to one size. Calibrate the model's stored outputs with --predictions, or run it on "
            "other pixels than its own with --image-size, --mean and --std."
        ) from error


def _normalisation(processor: Any, mode: str, order: slice) -> list[tuple[float, ...]]:
    """The mean and deviation that the processor states if it keeps to them, and else those of black and white."""
    settings = processor.to_dict()
    black, white = (_centre(processor, mode, colour)[order] for colour in ("black", "white"))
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


def _centre(processor: Any, mode: str, colour: str) -> np.ndarray:
    """What a plain colour becomes in the centre, since a corner may be padding."""
    image = _processed(processor, Image.new(mode, PROBE_SIZES[0], colour))
    return image[image.shape[0] // 2, image.shape[1] // 2]


def _processed(processor: Any, image: Image.Image) -> np.ndarray:
    return processor(image, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0).double().numpy()
