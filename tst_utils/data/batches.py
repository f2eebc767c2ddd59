"""From uint8 images to a model's input: a batch at a time, on the device, with no host sync."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from tst_utils.console import say, size_on_disk
from tst_utils.data.images import ImageSet
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.storage.files import derive_seed
from tst_utils.storage.tensors import read_only_tensor, send

PADDING = 4
# torch's antialias selects Pillow's kernels, also when enlarging. Its bicubic keeps the overshoot of its first pass.
TORCH_MODES = {"nearest": "nearest-exact", "bilinear": "bilinear"}


class Batches:
    """Images kept as uint8 on `home`, which is the device where they fit, and made into input a batch at a time.

    It takes the place of a DataLoader, whose workers cannot keep up with a GPU on small images.
    """

    def __init__(
        self, images: ImageSet, preprocessing: Preprocessing, home: torch.device, device: torch.device
    ) -> None:
        self.home, self._device = home, device
        if home.type != device.type:
            say(f"{size_on_disk(images.store.nbytes)} of images do not fit on the GPU, so each batch is sent to it.")
        if home.type != "cpu":  # The store may hold other splits too.
            images = ImageSet.whole(images.read(0, len(images)), images.labels)
        self._store = read_only_tensor(images.store).to(home)
        self._rows = torch.from_numpy(images.rows).to(home)
        self._labels = torch.from_numpy(images.labels).to(home)
        self._to_input = ToInput(preprocessing, device)

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, positions: Tensor, draws: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A batch's input and labels. `positions`, and the whole set's augmentation `draws`, are on `self.home`."""
        images = send(self._store.index_select(0, self._rows[positions]), self._device)
        pixels = self._to_input(images, None if draws is None else send(draws[positions], self._device))
        return pixels, send(self._labels[positions], self._device)


class ToInput:
    """Augments, resizes and normalises uint8 images, to channels-last float32 of (count, 3, height, width)."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        self._geometry, self._bgr = preprocessing.geometry, preprocessing.bgr
        mean, std = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
        # Tiled along a row, since a broadcast over three values defeats vectorisation.
        self._scale = (1 / (255 * std)).repeat(self._geometry.size[1], 1).to(device)
        self._offset = (-mean / std).repeat(self._geometry.size[1], 1).to(device)

    def __call__(self, images: Tensor, draws: Tensor | None = None) -> Tensor:
        pixels = (images if draws is None else _augment(images, draws)).float()
        if tuple(pixels.shape[1:3]) != self._geometry.size:
            pixels = self._resize_and_crop(pixels)
        pixels.mul_(self._scale).add_(self._offset)
        return (pixels.flip(3) if self._bgr else pixels).permute(0, 3, 1, 2)

    def _resize_and_crop(self, pixels: Tensor) -> Tensor:
        geometry = self._geometry
        size = geometry.resized(*pixels.shape[1:3])
        resized = _resize(pixels.permute(0, 3, 1, 2), size, geometry.interpolation)
        (top, left), (height, width) = geometry.corner(*size), geometry.size
        cropped = F.pad(resized, (-left, left + width - size[1], -top, top + height - size[0]))
        return cropped.permute(0, 2, 3, 1).contiguous().round_().clamp_(0, 255)


def draw_augmentation(count: int, *purpose: str | int) -> Tensor:
    """The crop's top, its left and whether to flip, for each of `count` images."""
    generator = np.random.default_rng(derive_seed("augmentation", *purpose))
    return torch.from_numpy(generator.integers(0, [2 * PADDING + 1, 2 * PADDING + 1, 2], size=(count, 3)))


def _augment(images: Tensor, draws: Tensor) -> Tensor:
    """Pad uint8 images of (count, height, width, 3) with black, then crop and flip each as `draws` says."""
    count, height, width, channels = images.shape
    top, left, flip = draws.unbind(1)
    positions = torch.arange(count, device=images.device)
    padded = F.pad(images, (0, 0, PADDING, PADDING, PADDING, PADDING))
    # A row of a crop is one run of bytes, and copying runs is several times faster than indexing pixel by pixel.
    run_from_pixel = padded.flatten().unfold(0, width * channels, channels)
    rows = (positions * padded.shape[1] + top)[:, None] + torch.arange(height, device=images.device)
    cropped = run_from_pixel.index_select(0, (rows * padded.shape[2] + left[:, None]).flatten()).view(images.shape)
    return torch.cat([cropped, cropped.flip(2)]).index_select(0, positions + flip * count)


def _resize(pixels: Tensor, size: tuple[int, int], interpolation: str) -> Tensor:
    """Resize pixels of (count, 3, height, width) with any of Pillow's filters, on their own device."""
    if mode := TORCH_MODES.get(interpolation):
        return F.interpolate(pixels, size, mode=mode, antialias=interpolation != "nearest")
    down, across = (
        _filter_weights(*sides, interpolation, pixels.device) for sides in zip(pixels.shape[2:], size, strict=True)
    )
    return down.T @ (pixels @ across).round_().clamp_(0, 255)  # Pillow goes back to bytes between its two passes.


@functools.lru_cache(maxsize=32)
def _filter_weights(source: int, target: int, interpolation: str, device: torch.device) -> Tensor:
    """Pillow's filter along one axis, as a matrix of (source, target): what it makes of the identity."""
    identity = Image.fromarray(np.eye(source, dtype=np.float32))
    weights = np.asarray(identity.resize((target, source), Image.Resampling[interpolation.upper()]))
    with torch.inference_mode(False):
        return torch.tensor(weights).to(device)
