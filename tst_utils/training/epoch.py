"""An epoch of stage 1: the images of each step, their augmentation and their mixup, and each process's share.

All of it follows from the seed and the epoch. So it is the same for any number of processes, and after a resume.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tst_utils.config.stages import BaseConfig
from tst_utils.data.augment import Augmentation
from tst_utils.data.batches import Batches
from tst_utils.models.losses import Loss
from tst_utils.parallel import Processes
from tst_utils.storage.files import derive_seed
from tst_utils.storage.tensors import send


class Batch(NamedTuple):
    """What one process trains on in a step."""

    pixels: Tensor
    labels: Tensor
    blended_labels: Tensor | None = None
    """With mixup, the label of the image that is blended into each."""
    blended_share: Tensor | None = None
    """One number for the step. It is at most a half, so `labels` are those of the image that shows most."""


class Epochs:
    """The batches of a run."""

    def __init__(self, config: BaseConfig, train_set: Batches, loss: Loss, processes: Processes) -> None:
        self._config, self._train_set, self._loss, self._processes = config, train_set, loss, processes
        self.images = loss.in_whole_sets(len(train_set))
        self.batch_size = loss.in_whole_sets(config.full_recipe.batch_size)
        self.steps = math.ceil(self.images / self.batch_size)

    def draw(self, epoch: int) -> None:
        """Begin this epoch."""
        config = self._config
        self._order = self._loss.draw_order(self._train_set.labels, derive_seed(config.seed, "order", epoch)).numpy()
        self._augmentation = None
        if config.augmented:
            drawn = Augmentation.draw(config.augmentation, self.images, config.seed, epoch)
            # Sets repeat images, so their draws go with a place in the order, and not with an image.
            self._augmentation = drawn if self._loss.set_size > 1 else drawn[self._order]
        if config.mixup:
            generator = np.random.default_rng(derive_seed(config.seed, "mixup", epoch))
            shares = torch.from_numpy(generator.beta(config.mixup, config.mixup, self.steps)).float()
            self._blended_shares = send(torch.minimum(shares, 1 - shares), self._train_set.device)

    def own_share(self, step: int) -> tuple[Batch, float]:
        """This process's part of a step's batch, and the factor that makes its summed loss part of the batch's mean."""
        world, set_size = self._processes.world, self._loss.set_size
        batch = np.arange(step * self.batch_size, min((step + 1) * self.batch_size, self.images))
        shares = even_parts(len(batch), world, set_size)
        if self._processes.rank < len(shares):
            rows, factor = shares[self._processes.rank], world / len(batch)  # `world` undoes the mean over processes.
        else:  # It must still join the exchange of gradients, so it runs other rows with a factor of 0.
            rows, factor = slice(0, 2 * set_size), 0.0
        if not self._config.mixup:
            return Batch(*self._take(batch[rows])), factor
        # Mixup (Zhang et al., 2018). The order is random, so each image is blended with the one before it.
        pixels, labels = self._take(np.append(batch[rows.start - 1], batch[rows]))
        share = self._blended_shares[step]
        return Batch(torch.lerp(pixels[1:], pixels[:-1], share), labels[1:], labels[:-1], share), factor

    def _take(self, places: np.ndarray) -> tuple[Tensor, Tensor]:
        return self._train_set.take(self._order[places], self._augmentation and self._augmentation[places])


def even_parts(images: int, parts: int, set_size: int) -> list[slice]:
    """Up to so many runs of whole sets, of nearly equal length. None is empty."""
    each, longer = divmod(images // set_size, parts)
    ends = [set_size * (part * each + min(part, longer)) for part in range(parts + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(ends) if start < stop]
