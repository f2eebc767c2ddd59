"""Views that the shift-aware temperature is fitted on.

None is noise, blur, contrast, brightness, pixelation, JPEG or an elastic warp. So its figures under synthetic
shift are for kinds of corruption that the fit never saw.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image, ImageOps

from tst_utils.data.images import ImageSet
from tst_utils.storage.digests import derive_seed, digest

DISTORTIONS_VERSION = 2
VIEWS = 4
WEAKEST = 0.4  # Milder views look like clean images, and would only teach the fit to soften those.

Rng = np.random.Generator


def _rotate(image: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    return np.asarray(Image.fromarray(image).rotate(60 * strength * rng.choice([-1, 1])))


def _solarize(image: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    return np.asarray(ImageOps.solarize(Image.fromarray(image), int(255 * (1 - 0.8 * strength))))


def _posterize(image: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    return np.asarray(ImageOps.posterize(Image.fromarray(image), 4 - int(3.99 * strength)))


def _tint(image: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    cast = rng.standard_normal(3)
    return image + 60 * strength * (cast - cast.mean())


def _occlude(image: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    height, width = (int(side * (0.2 + 0.5 * strength)) for side in image.shape[:2])
    top, left = rng.integers(0, [image.shape[0] - height + 1, image.shape[1] - width + 1])
    covered = image.copy()
    covered[top : top + height, left : left + width] = rng.integers(0, 256, 3)
    return covered


def _stripes(image: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    phase = np.tensordot(rng.uniform(-np.pi, np.pi, 2) * 32 / len(image), np.indices(image.shape[:2]), 1)
    return image + 40 * strength * np.sin(phase)[..., None]


def _double_exposure(image: np.ndarray, strength: float, rng: Rng) -> np.ndarray:
    return image * (1 - 0.6 * strength) + image[::-1, ::-1] * (0.6 * strength)


DISTORTIONS: tuple[Callable[[np.ndarray, float, Rng], np.ndarray], ...] = (
    _rotate,
    _solarize,
    _posterize,
    _tint,
    _occlude,
    _stripes,
    _double_exposure,
)


def kinds_in_view(view: int, images: int) -> np.ndarray:
    """Each image's position in DISTORTIONS."""
    return np.random.default_rng(derive_seed("kinds of distortion", view)).integers(len(DISTORTIONS), size=images)


@dataclass(frozen=True, eq=False)
class DistortedSet(ImageSet):
    """Each image under one distortion of random kind and strength."""

    view: int
    clean_digest: str

    def read(self, start: int, stop: int) -> np.ndarray:
        images, seed = super().read(start, stop), derive_seed("distortion", self.view)
        kinds = kinds_in_view(self.view, len(self))
        for position, image in enumerate(images, start):
            rng = np.random.default_rng([seed, position])
            image[...] = DISTORTIONS[kinds[position]](image, rng.uniform(WEAKEST, 1), rng).round().clip(0, 255)
        return images

    @cached_property
    def digest(self) -> str:
        return digest(DISTORTIONS_VERSION, self.clean_digest, "distorted", self.view)


def distorted_views(clean: ImageSet, views: int) -> dict[str, ImageSet]:
    return {
        f"distorted view {n}": DistortedSet(clean.store, clean.rows, clean.labels, n, clean.digest)
        for n in range(views)
    }
