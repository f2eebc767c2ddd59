"""How near an image's features lie to those of the training images."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tst_utils.metrics.ood import NEIGHBOURS


class Neighbours(nn.Module):
    bank: Tensor

    def __init__(self, features: Tensor) -> None:
        super().__init__()
        self.register_buffer("bank", F.normalize(features))
        self.k = max(1, min(NEIGHBOURS, len(features) - 1))

    def forward(self, features: Tensor, skip: int = 0) -> Tensor:
        """Cosine similarities to the k nearest, nearest first. An image of the bank skips 1: itself."""
        return torch.topk(F.normalize(features) @ self.bank.T, self.k + skip).values[:, skip:]
