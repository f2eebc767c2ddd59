"""How an image becomes a model's input, as plain values that are stored with the weights."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal, Self

import numpy as np
from PIL import Image, ImageColor

from tst_utils import limits
from tst_utils.config.inputs import PixelSettings
from tst_utils.errors import TstError

LUMA = (0.299, 0.587, 0.114)  # The shares of red, green and blue in grey, as in Pillow and torchvision.
INTERPOLATIONS = ("nearest", "bilinear", "bicubic")
CHANNEL_RANGE = 1e9  # Far beyond any mean or deviation, and well within float32.


@dataclass(frozen=True)
class Geometry:
    """How an image is decoded, resized and cropped at its centre. Sizes are (height, width); padding is black."""

    size: tuple[int, int]
    resize: int | tuple[int, int] | None = None
    """The shorter side, or the exact size, before the crop. None resizes straight to `size`."""
    interpolation: str = "bicubic"
    round_crop: bool = False
    """Where margins are odd, torchvision rounds the crop's corner and transformers rounds it down."""
    value_range: tuple[float, ...] | None = None
    """The values of black and white in an image of more than 8 bits. None goes by the image's type."""
    background: str | None = None
    """The colour behind transparent pixels. None is white."""

    def __post_init__(self) -> None:
        resize = (self.resize,) * 2 if isinstance(self.resize, int) else self.resize or self.size
        if not (_are_sides(self.size) and _are_sides(resize)):
            raise TstError(
                f"`size` and `resize` must be positive numbers of pixels, not {self.size} and {self.resize}."
            )
        limits.IMAGE_SIDE.check("The model's input", *self.size, *resize)
        if str(self.interpolation).upper() not in Image.Resampling.__members__:
            raise TstError(f"`interpolation` must name a filter of Pillow's, not {self.interpolation!r}.")
        if not isinstance(self.round_crop, bool):
            raise TstError(f"`round_crop` must be true or false, not {self.round_crop!r}.")
        if self.value_range is not None and not _is_range(self.value_range):
            raise TstError(f"--value-range takes black and a higher white, such as 0 4095, not {self.value_range}.")
        if self.background is not None and not _is_colour(self.background):
            raise TstError(f"--background takes a colour, such as black or '#808080', not {self.background!r}.")

    def to_dict(self) -> dict[str, Any]:
        """The fields that are set, so that digests from before the optional ones stay the same."""
        return {name: value for name, value in asdict(self).items() if value is not None or name == "resize"}

    def resized(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.resize, int):
            return self.resize or self.size
        longer = int(self.resize * max(height, width) / min(height, width))
        return (self.resize, longer) if height <= width else (longer, self.resize)

    def corner(self, height: int, width: int) -> tuple[int, int]:
        whole = round if self.round_crop else int
        return whole((height - self.size[0]) / 2), whole((width - self.size[1]) / 2)

    def apply(self, image: Image.Image) -> np.ndarray:
        height, width = self.resized(image.height, image.width)
        if (height, width) != (image.height, image.width):
            image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        top, left = self.corner(height, width)
        if (height, width) != self.size:
            image = image.crop((left, top, left + self.size[1], top + self.size[0]))
        return np.asarray(image)


@dataclass(frozen=True)
class Preprocessing:
    """How an image is resized, cropped and normalised for a model. Build one with `Preprocessing.of`."""

    geometry: Geometry
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False
    """The channels are reversed last of all, so `mean` and `std` are still for red, green and blue."""

    def __post_init__(self) -> None:
        if not (_are_channel_values(self.mean, -CHANNEL_RANGE) and _are_channel_values(self.std, 1 / CHANNEL_RANGE)):
            raise TstError(f"`mean` must be three numbers and `std` three positive ones, not {self.mean}, {self.std}.")
        if not isinstance(self.bgr, bool):
            raise TstError(f"`bgr` must be true or false, not {self.bgr!r}.")

    @classmethod
    def of(
        cls,
        size: int | tuple[int, int],
        mean: Sequence[float],
        std: Sequence[float],
        *,
        resize: int | None = None,
        interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear",
    ) -> Self:
        """torchvision's Resize(resize), CenterCrop(size), ToTensor() and Normalize(mean, std), for RGB images.

        Without `resize`, the whole image is resized to `size`.
        """
        height, width = np.broadcast_to(size, 2).tolist()
        resize = np.asarray(resize).tolist()  # A NumPy number could not be stored.
        if (resize or max(height, width)) < max(height, width) or interpolation not in INTERPOLATIONS:
            raise TstError("Preprocessing needs a `resize` of at least `size`, and nearest, bilinear or bicubic.")
        geometry = Geometry((height, width), resize, interpolation, round_crop=True)
        return cls(geometry, tuple(map(float, mean)), tuple(map(float, std)))

    def normalised(self, images: np.ndarray) -> np.ndarray:
        """A model's float32 input of (count, 3, height, width) for uint8 images, as `ToInput` gives it."""
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        # Tiled along a row, since a broadcast over three values defeats vectorisation.
        scale, offset = (np.tile(values, (images.shape[2], 1)) for values in (1 / (255 * std), -mean / std))
        pixels = images * scale + offset
        return (pixels[..., ::-1].copy() if self.bgr else pixels).transpose(0, 3, 1, 2)

    def with_pixels(self, flags: PixelSettings) -> Self:
        """A copy with the value range and the background that flags ask for. One value is the range from 0."""
        value_range = (0.0, *flags.value_range) if len(flags.value_range) == 1 else flags.value_range
        geometry = replace(
            self.geometry,
            value_range=value_range or self.geometry.value_range,
            background=flags.background or self.geometry.background,
        )
        return replace(self, geometry=geometry)

    def to_dict(self) -> dict[str, Any]:
        values = self.geometry.to_dict() | {"mean": self.mean, "std": self.std} | ({"bgr": True} if self.bgr else {})
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        fields: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}
        mean, std, bgr = fields.pop("mean"), fields.pop("std"), fields.pop("bgr", False)
        return cls(Geometry(**fields), mean, std, bgr)


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _are_sides(values: Any) -> bool:
    return isinstance(values, tuple) and len(values) == 2 and all(_is_number(v, Integral) and v > 0 for v in values)


def _are_channel_values(values: Any, least: float) -> bool:
    return len(values) == 3 and all(_is_number(value, Real) and least < value < CHANNEL_RANGE for value in values)


def _is_range(values: Any) -> bool:
    is_pair = isinstance(values, tuple) and len(values) == 2 and all(_is_number(value, Real) for value in values)
    return is_pair and -math.inf < values[0] < values[1] < math.inf


def _is_colour(name: Any) -> bool:
    try:
        return isinstance(name, str) and len(ImageColor.getrgb(name)) == 3
    except ValueError:
        return False
