"""Images kept as uint8, on the device where they fit, and turned into a model's input a batch at a time."""

import torch
from torch import Tensor

from tst_utils.data.images import ImageSet
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.data.transforms import ToInput
from tst_utils.storage.tensors import read_only_tensor, send
from tst_utils.system.console import say, size_on_disk


class Batches:
    """It takes the place of a DataLoader, whose workers cannot keep up with a GPU on small images."""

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
        """Input and labels. `positions`, and the whole set's augmentation `draws`, are on `self.home`."""
        images = send(self._store.index_select(0, self._rows[positions]), self._device)
        pixels = self._to_input(images, None if draws is None else send(draws[positions], self._device))
        return pixels, send(self._labels[positions], self._device)
