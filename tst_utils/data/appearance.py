"""Plain measures of an image's look. A network is trained to ignore them, so they show drift before its output does."""

import numpy as np

from tst_utils.data.images import ImageSet
from tst_utils.data.preprocessing import Geometry


def appearance(pixels: np.ndarray) -> dict[str, np.ndarray]:
    """Of uint8 images of (count, height, width, 3), in grey levels. Sharpness is a ratio."""
    red, green, blue = (pixels[..., channel].astype(np.float32) for channel in range(3))
    grey = (red + green + blue) / 3
    contrast = grey.std((1, 2))
    edges = sum(np.abs(np.diff(grey, axis=axis)).sum((1, 2)) for axis in (1, 2)) / grey[0].size
    return {
        "brightness": grey.mean((1, 2)),
        "contrast": contrast,
        "sharpness": edges / (contrast + 1),
        "saturation": (np.abs(red - green) + np.abs(green - blue) + np.abs(blue - red)).mean((1, 2)) / 2,
    }


def appearance_of(images: ImageSet, geometry: Geometry) -> dict[str, np.ndarray]:
    parts = [appearance(block) for block in images.blocks(geometry)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
