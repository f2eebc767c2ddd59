"""Seeded changes to images: corruptions to test on, and distortions to fit the shift-aware temperature on.

The corruptions imitate kinds in CIFAR-10-C, but are not that benchmark. No distortion is of any of those kinds, so a
calibrator's figures under synthetic shift are for changes that its fit never saw.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage

from tst_utils.data.images import ImageSet
from tst_utils.storage.files import derive_seed, digest

CORRUPTIONS_VERSION, DISTORTIONS_VERSION = 1, 2  # Part of the sets' digests. Raise one when its pixels change.
VIEWS = 4
WEAKEST = 0.4  # Milder views look like clean images, and would only teach the fit to soften those.

Rng = np.random.Generator
MakeRng = Callable[[], Rng]  # Most corruptions draw nothing, and need not pay for seeding one.


# A corruption takes one float32 image from 0 to 255. Lengths are in pixels of a 32x32 image, and scale with it.


def _noise(image: np.ndarray, strength: float, make_rng: MakeRng) -> np.ndarray:
    return image + 255 * strength * make_rng().standard_normal(image.shape, np.float32)


def _blur(image: np.ndarray, sigma: float, make_rng: MakeRng) -> np.ndarray:
    return ndimage.gaussian_filter(image, sigma * len(image) / 32, axes=(0, 1))


def _contrast(image: np.ndarray, factor: float, make_rng: MakeRng) -> np.ndarray:
    mean = image.mean((0, 1))
    return mean + (image - mean) * factor


def _brightness(image: np.ndarray, lift: float, make_rng: MakeRng) -> np.ndarray:
    return image + 255 * lift


def _pixelate(image: np.ndarray, factor: float, make_rng: MakeRng) -> np.ndarray:
    whole = Image.fromarray(image.astype(np.uint8))
    coarse = whole.resize((round(32 * factor),) * 2, Image.Resampling.BOX)
    return np.asarray(coarse.resize(whole.size, Image.Resampling.NEAREST))


def _jpeg(image: np.ndarray, quality: float, make_rng: MakeRng) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(image.astype(np.uint8)).save(file, "JPEG", quality=int(quality))
    return np.asarray(Image.open(file))


def _elastic(image: np.ndarray, shift: float, make_rng: MakeRng) -> np.ndarray:
    height, width = image.shape[:2]
    coarse = make_rng().standard_normal((2, 8, 8), np.float32) * shift * height / 32
    field = np.array([Image.fromarray(axis).resize((width, height), Image.Resampling.BICUBIC) for axis in coarse])
    grid = np.indices((height, width)) + field
    return np.stack([ndimage.map_coordinates(image[..., c], grid, order=1, mode="reflect") for c in range(3)], -1)


CORRUPTIONS: dict[str, tuple[Callable[[np.ndarray, float, MakeRng], np.ndarray], tuple[float, ...]]] = {
    "noise": (_noise, (0.04, 0.06, 0.08, 0.10, 0.13)),
    "blur": (_blur, (0.4, 0.6, 0.8, 1.0, 1.3)),
    "contrast": (_contrast, (0.75, 0.5, 0.4, 0.3, 0.15)),
    "brightness": (_brightness, (0.05, 0.1, 0.15, 0.2, 0.3)),
    "pixelate": (_pixelate, (0.9, 0.8, 0.65, 0.5, 0.4)),
    "jpeg": (_jpeg, (80, 60, 40, 25, 12)),
    "elastic": (_elastic, (0.4, 0.7, 1.0, 1.4, 1.9)),
}


@dataclass(frozen=True, eq=False)
class CorruptedSet(ImageSet):
    """Images that are changed as they are read, by their position alone, whatever the batches or processes."""

    change: Callable[[np.ndarray, int], np.ndarray]
    """Takes an image and its position."""
    identity: tuple[str | int, ...]
    """All that the pixels depend on."""

    @classmethod
    def of(cls, clean: ImageSet, corruption: str, severity: int) -> "CorruptedSet":
        (corrupt, levels), seed = CORRUPTIONS[corruption], derive_seed(corruption, severity)

        def change(image: np.ndarray, position: int) -> np.ndarray:
            make_rng = partial(np.random.default_rng, [seed, position])
            return corrupt(image.astype(np.float32), levels[severity - 1], make_rng)

        identity = CORRUPTIONS_VERSION, clean.digest, corruption, severity
        return cls(clean.store, clean.rows, clean.labels, change, identity)

    def read(self, start: int, stop: int) -> np.ndarray:
        images = super().read(start, stop)
        for position, image in enumerate(images, start):
            image[...] = self.change(image, position).round().clip(0, 255)
        return images

    @cached_property
    def digest(self) -> str:
        return digest(*self.identity)


# A distortion takes one uint8 image, and a strength of up to 1.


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
    """The distortion that each image gets in a view, as a position in DISTORTIONS."""
    return np.random.default_rng(derive_seed("kinds of distortion", view)).integers(len(DISTORTIONS), size=images)


def distorted_views(clean: ImageSet, views: int) -> dict[str, ImageSet]:
    """Versions of the images in which each has one distortion, of random kind and strength."""
    return {f"distorted view {view}": _distorted(clean, view) for view in range(views)}


def _distorted(clean: ImageSet, view: int) -> ImageSet:
    kinds, seed = kinds_in_view(view, len(clean)), derive_seed("distortion", view)

    def change(image: np.ndarray, position: int) -> np.ndarray:
        rng = np.random.default_rng([seed, position])
        return DISTORTIONS[kinds[position]](image, rng.uniform(WEAKEST, 1), rng)

    identity = DISTORTIONS_VERSION, clean.digest, "distorted", view
    return CorruptedSet(clean.store, clean.rows, clean.labels, change, identity)
