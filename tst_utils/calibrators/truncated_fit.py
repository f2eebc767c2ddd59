"""Temperature scaling as the published code fits it. It stops far short, and is for comparison only."""

from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tst_utils.calibrators.interface import FitData
from tst_utils.calibrators.temperature import Temperature

START = 1.5


class TruncatedTemperature(Temperature):
    """p = softmax(logits / T), with T after 50 L-BFGS steps of rate 0.01 from 1.5."""

    @classmethod
    @torch.enable_grad()
    def fit(cls, data: FitData) -> Self:
        logits, labels = torch.tensor(data.logits, dtype=torch.float32), torch.tensor(data.labels)
        temperature = torch.tensor([START], requires_grad=True)
        optimizer = torch.optim.LBFGS([temperature], lr=0.01, max_iter=50)

        def loss() -> Tensor:
            optimizer.zero_grad()
            value = F.cross_entropy(logits / temperature, labels)
            value.backward()
            return value

        optimizer.step(loss)
        if not temperature.item() > 0:
            data.note(f"The published temperature fit left the positive numbers, so its start of {START} stays.")
            return cls(np.array(START))
        return cls(np.array(temperature.item()))
