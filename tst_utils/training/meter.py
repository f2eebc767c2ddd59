"""An epoch's figures, collected without a host sync in any step."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tst_utils.metrics.outcomes import bin_of, sum_by_bin
from tst_utils.models.losses import log_probabilities

TRAINING_BINS = 10

Gather = Callable[[dict[str, np.ndarray]], list[dict[str, np.ndarray]]]


def _alone(own: dict[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    return [own]


class Meter:
    def __init__(self, images: int) -> None:
        """`images` counts those of all processes."""
        self._images, self._added = images, 0
        # Allocated once: a small tensor kept from every step splits the heap, and memory grows by a step's logits.
        self._columns: dict[str, Tensor] = {}

    @torch.no_grad()
    def add(self, logits: Tensor, labels: Tensor, **others: Tensor) -> None:
        """`logits` are (..., images, classes), and each of `others` is (..., images)."""
        log_probs = log_probabilities(logits)
        top, predicted = log_probs.max(-1)
        log_true = log_probs.gather(-1, labels.expand(top.shape).unsqueeze(-1)).squeeze(-1)
        self.extend({"top": top, "accuracy": predicted == labels, "nll": -log_true, **others})

    def extend(self, columns: dict[str, Tensor]) -> None:
        top = columns["top"]
        start, self._added = self._added, self._added + top.shape[-1]
        for name, values in columns.items():
            if name not in self._columns:
                self._columns[name] = top.new_empty(*top.shape[:-1], self._images)
            self._columns[name][..., start : self._added] = values

    def columns(self, gather: Gather = _alone) -> dict[str, np.ndarray]:
        """All that the processes have added so far."""
        own = {name: column[..., : self._added].cpu().numpy() for name, column in self._columns.items()}
        shares = [share for share in gather(own) if share]
        return {name: np.concatenate([share[name] for share in shares], -1) for name in shares[0]}

    def figures(self, gather: Gather = _alone) -> dict[str, np.ndarray]:
        """Means over the images that all processes added, and their ECE."""
        columns = {name: column.astype(np.float64) for name, column in self.columns(gather).items()}
        confidence = np.nan_to_num(np.exp(columns.pop("top")))
        if confidence.shape[-1] != self._images:
            raise RuntimeError(f"Counted {confidence.shape[-1]} images of {self._images}")
        gaps = sum_by_bin(bin_of(confidence, TRAINING_BINS), confidence - columns["accuracy"], TRAINING_BINS)
        means = {name: column.mean(-1) for name, column in columns.items()}
        return means | {"accuracy": 100 * means["accuracy"], "ece": 100 * np.abs(gaps).sum(-1) / self._images}
