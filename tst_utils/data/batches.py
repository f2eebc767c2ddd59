"""From uint8 images to a model's input: a batch at a time, on the device, with no host sync."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from tst_utils.console import say, size_on_disk
from tst_utils.data.augment import Augmentation
from tst_utils.data.images import ImageSet
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.storage.tensors import read_only_tensor, send

# torch's antialias selects Pillow's kernels, also when enlarging. Its bicubic keeps the overshoot of its first pass.
TORCH_MODES = {"nearest": "nearest-exact", "bilinear": "bilinear"}


class Batches:
    """Images kept as uint8 on `home`, which is the device where they fit, and made into input a batch at a time.

    It takes the place of a DataLoader, whose workers cannot keep up with a GPU on small images.
    """

    def __init__(
        self, images: ImageSet, preprocessing: Preprocessing, home: torch.device, device: torch.device
    ) -> None:
        self._home, self.device = home, device
        if home.type != device.type:
            say(f"{size_on_disk(images.store.nbytes)} of images do not fit on the GPU, so each batch is sent to it.")
        if home.type != "cpu":  # The store may hold other splits too.
            images = ImageSet.whole(images.read(0, len(images)), images.labels)
        self._store = read_only_tensor(images.store).to(home)
        self._rows, self.labels = images.rows, images.labels
        self._to_input = ToInput(preprocessing, device)

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, positions: np.ndarray, augmentation: Augmentation | None = None) -> tuple[Tensor, Tensor]:
        """The input and the labels of these images."""
        images = self._store.index_select(0, send(torch.from_numpy(self._rows[positions]), self._home))
        labels = send(torch.from_numpy(self.labels[positions]), self.device)
        return self._to_input(send(images, self.device), augmentation), labels


class ToInput:
    """Augments, resizes and normalises uint8 images, to channels-last float32 of (count, 3, height, width)."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device) -> None:
        self._geometry, self._bgr = preprocessing.geometry, preprocessing.bgr
        mean, std = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
        # Tiled along a row, since a broadcast over three values defeats vectorisation.
        self._scale = (1 / (255 * std)).repeat(self._geometry.size[1], 1).to(device)
        self._offset = (-mean / std).repeat(self._geometry.size[1], 1).to(device)

    def __call__(self, images: Tensor, augmentation: Augmentation | None = None) -> Tensor:
        pixels = augmentation(images) if augmentation else images.float()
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
