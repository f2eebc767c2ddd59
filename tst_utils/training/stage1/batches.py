"""Images kept as uint8, on the device where they fit, and turned into a model's input a batch at a time."""

import torch
from torch import Tensor

from tst_utils.data.images import ImageSet
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.data.transforms import ToInput
from tst_utils.models.devices import to_device
from tst_utils.system.console import say, size_on_disk
from tst_utils.training.runtime import Runtime


class Batches:
    def __init__(self, images: ImageSet, preprocessing: Preprocessing, runtime: Runtime) -> None:
        self._device = runtime.device
        self.home = self._device if runtime.has_room_for(images.store.nbytes) else torch.device("cpu")
        if self.home != self._device:
            say(f"{size_on_disk(images.store.nbytes)} of images do not fit on the GPU, so each batch is sent to it.")
        self._store = to_device(images.store, self.home)
        self._rows = torch.from_numpy(images.rows).to(self.home)
        self._labels = torch.from_numpy(images.labels).to(self.home)
        self._to_input = ToInput(preprocessing, self._device)

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, positions: Tensor, draws: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Input and labels. `positions`, and the whole set's augmentation `draws`, are on `self.home`."""
        images = self._send(self._store.index_select(0, self._rows[positions]))
        pixels = self._to_input(images, None if draws is None else self._send(draws[positions]))
        return pixels, self._send(self._labels[positions])

    def _send(self, tensor: Tensor) -> Tensor:
        return tensor if self.home == self._device else tensor.pin_memory().to(self._device, non_blocking=True)
