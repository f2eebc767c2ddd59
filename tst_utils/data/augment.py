"""Random crops and flips, TrivialAugment and AugMix, on a batch of uint8 images on its own device.

Each image has its own draws. They are made on the host, which can so sort a batch by operation and never waits for the
device. The operations and their ranges are torchvision's, which draws once for a whole batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tst_utils.storage.files import derive_seed
from tst_utils.storage.tensors import send

PADDING = 4
AUGMIX_CHAINS, AUGMIX_DEPTH = 3, 3


@dataclass(frozen=True)
class Augmentation:
    """The draws for some images. Index it like them, and call it on them."""

    kind: str
    """A value of --augment: on, trivial or augmix. The last two follow the crop and the flip."""
    crops: np.ndarray
    """Each image's top, left and whether to flip."""
    operations: np.ndarray
    """Positions in OPERATIONS, of (images, chains, depth)."""
    magnitudes: np.ndarray
    weights: np.ndarray
    """Of (images, chains). What is left of 1 goes to the image as it was."""

    @classmethod
    def draw(cls, kind: str, images: int, *purpose: str | int) -> Self:
        generator = np.random.default_rng(derive_seed("augmentation", *purpose))
        crops = generator.integers(0, [2 * PADDING + 1, 2 * PADDING + 1, 2], size=(images, 3))
        shape = {"on": (images, 0, 0), "trivial": (images, 1, 1), "augmix": (images, AUGMIX_CHAINS, AUGMIX_DEPTH)}[kind]
        operations, magnitudes = _draw_operations(AUGMIX if kind == "augmix" else TRIVIAL, shape, generator)
        weights = np.ones(shape[:2])
        if kind == "augmix":
            operations[np.arange(AUGMIX_DEPTH) > generator.integers(AUGMIX_DEPTH, size=(*shape[:2], 1))] = IDENTITY
            weights = generator.dirichlet(np.ones(AUGMIX_CHAINS), images) * generator.random((images, 1))
        return cls(kind, crops, operations, magnitudes, weights.astype(np.float32))

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return type(self)(self.kind, self.crops[rows], self.operations[rows], self.magnitudes[rows], self.weights[rows])

    def __call__(self, images: Tensor) -> Tensor:
        """Images of (count, height, width, 3), augmented, as float32 from 0 to 255."""
        images = _crop_and_flip(images, _beside(images, self.crops))
        if self.kind == "on":
            return images.float()
        count, chains, depth = self.operations.shape
        planes = images.permute(0, 3, 1, 2).contiguous()
        chained = planes.repeat_interleave(chains, 0)
        for step in range(depth):
            _operate(chained, self.operations[..., step].ravel(), self.magnitudes[..., step].ravel(), self.kind)
        changes = chained.unflatten(0, (count, chains)).float().sub_(planes[:, None])
        mixed = changes.mul_(_beside(images, self.weights)[..., None, None, None]).sum(1).add_(planes)
        return mixed.permute(0, 2, 3, 1).contiguous()


def _beside(images: Tensor, values: np.ndarray) -> Tensor:
    return send(torch.from_numpy(values), images.device)


def _crop_and_flip(images: Tensor, draws: Tensor) -> Tensor:
    """Pad images of (count, height, width, 3) with black, then crop and flip each as `draws` says."""
    count, height, width, channels = images.shape
    top, left, flip = draws.unbind(1)
    positions = torch.arange(count, device=images.device)
    padded = F.pad(images, (0, 0, PADDING, PADDING, PADDING, PADDING))
    # A row of a crop is one run of bytes, and copying runs is several times faster than indexing pixel by pixel.
    run_from_pixel = padded.flatten().unfold(0, width * channels, channels)
    rows = (positions * padded.shape[1] + top)[:, None] + torch.arange(height, device=images.device)
    cropped = run_from_pixel.index_select(0, (rows * padded.shape[2] + left[:, None]).flatten()).view(images.shape)
    return torch.cat([cropped, cropped.flip(2)]).index_select(0, positions + flip * count)


# The operations. Each takes uint8 images of (count, 3, height, width), and a magnitude for each.


def _operate(images: Tensor, operations: np.ndarray, magnitudes: np.ndarray, kind: str) -> None:
    """Give each image its own operation, in place."""
    for position, name in enumerate(OPERATIONS):
        if position != IDENTITY and len(chosen := np.flatnonzero(operations == position)):
            rows = _beside(images, chosen)
            if name in MOVES:
                changed = _moved(images.index_select(0, rows), name, magnitudes[chosen], kind)
            else:
                amounts = _beside(images, magnitudes[chosen, None, None, None])
                changed = RECOLOURINGS[name](images.index_select(0, rows), amounts)
            images.index_copy_(0, rows, changed.to(torch.uint8))


def _moved(images: Tensor, name: str, magnitudes: np.ndarray, kind: str) -> Tensor:
    """The images sheared from their corner, shifted or rotated, with black around them."""
    height, width = images.shape[2:]
    across = name.endswith("x")
    own, other = (0, 1) if across else (1, 0)
    # From a pixel of the result to its source, both as (x, y, 1) from the centre.
    matrices = np.tile(np.eye(2, 3, dtype=np.float32), (len(images), 1, 1))
    if name == "rotate":
        cos, sin = np.cos(np.radians(magnitudes)), np.sin(np.radians(magnitudes))
        matrices[:, :, :2] = np.stack([cos, -sin, sin, cos], 1).reshape(-1, 2, 2)
    elif name.startswith("shear"):
        matrices[:, own, other], matrices[:, own, 2] = magnitudes, magnitudes * (width, height)[other] / 2
    else:  # AugMix shifts by a share of the side, and TrivialAugment by pixels.
        matrices[:, own, 2] = -np.trunc(magnitudes * ((width, height)[own] if kind == "augmix" else 1))
    to_unit_square = np.array([[2 / width], [2 / height]], np.float32)
    x, y, offset = _beside(images, matrices * to_unit_square)[..., None, None].unbind(2)
    xs, ys = (torch.arange(side, device=images.device) - (side - 1) / 2 for side in (width, height))
    grid = (x * xs + (y * ys[:, None] + offset)).permute(0, 2, 3, 1)
    mode = "bilinear" if kind == "augmix" else "nearest"
    return F.grid_sample(images.float(), grid, mode, align_corners=False).round_()


def _away_from(plain: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """The operation that moves an image away from a plainer version of it or, with a negative amount, toward that."""
    return lambda images, amounts: torch.lerp(plain(images).float(), images.float(), 1 + amounts).clamp_(0, 255)


def _torchvision(name: str, images: Tensor, *arguments: float) -> Tensor:
    from torchvision.transforms.v2 import functional  # Slow to import.

    return getattr(functional, name)(images, *arguments)


def _gray(images: Tensor) -> Tensor:
    return _torchvision("rgb_to_grayscale", images)


def _smoothed(images: Tensor) -> Tensor:
    """Pillow's SMOOTH filter. torchvision's builds a kernel on the host for each call, and so waits for the device."""
    pixels = images.float()
    rows = pixels[..., :-2] + pixels[..., 1:-1] + pixels[..., 2:]
    inner = pixels[..., 1:-1, 1:-1]
    inner.copy_(((rows[..., :-2, :] + rows[..., 1:-1, :] + rows[..., 2:, :] + 4 * inner) / 13).round_())
    return pixels


MOVES = ("shear-x", "shear-y", "shift-x", "shift-y", "rotate")
RECOLOURINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "posterize": lambda images, bits: images & (256 - 2 ** (8 - bits)).to(torch.uint8),
    "solarize": lambda images, share: torch.where(images >= 255 * share, 255 - images, images),
    "autocontrast": lambda images, _: _torchvision("autocontrast", images),
    "equalize": lambda images, _: _torchvision("equalize", images),
    "brightness": _away_from(torch.zeros_like),
    "colour": _away_from(_gray),
    "contrast": _away_from(lambda images: _gray(images).float().mean((2, 3), keepdim=True)),
    "sharpness": _away_from(_smoothed),
}
OPERATIONS = ("identity", *MOVES, *RECOLOURINGS)
IDENTITY = OPERATIONS.index("identity")


# The policies: each operation's magnitudes, which are equally likely.


def _either_sign(most: float, levels: int) -> np.ndarray:
    return np.outer([1, -1], np.linspace(0, most, levels)).ravel()


# Müller and Hutter (2021), in its wide form: one operation an image.
TRIVIAL = {
    **dict.fromkeys(("identity", "autocontrast", "equalize"), np.zeros(1)),
    **dict.fromkeys(("shear-x", "shear-y", "brightness", "colour", "contrast", "sharpness"), _either_sign(0.99, 31)),
    **dict.fromkeys(("shift-x", "shift-y"), _either_sign(32, 31)),
    "rotate": _either_sign(135, 31),
    "posterize": np.linspace(8, 2, 31).round(),
    "solarize": np.linspace(1, 0, 31),
}
# Hendrycks et al. (2020), at severity 3: the lowest three of ten levels. As in their paper, brightness, colour,
# contrast and sharpness are left out, since CIFAR-10-C tests them.
AUGMIX = {
    **dict.fromkeys(("autocontrast", "equalize"), np.zeros(1)),
    **dict.fromkeys(("shear-x", "shear-y"), _either_sign(0.3 * 2 / 9, 3)),
    **dict.fromkeys(("shift-x", "shift-y"), _either_sign(1 / 3 * 2 / 9, 3)),
    "rotate": _either_sign(30 * 2 / 9, 3),
    "posterize": np.linspace(4, 0, 10)[:3].round(),
    "solarize": np.linspace(1, 0, 10)[:3],
}


def _draw_operations(
    policy: dict[str, np.ndarray], shape: tuple[int, ...], generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    levels = math.lcm(*map(len, policy.values()))
    table = np.stack([np.resize(magnitudes, levels) for magnitudes in policy.values()]).astype(np.float32)
    chosen = generator.integers(len(policy), size=shape)
    positions = np.array([OPERATIONS.index(name) for name in policy], np.int8)
    return positions[chosen], table[chosen, generator.integers(levels, size=shape)]
