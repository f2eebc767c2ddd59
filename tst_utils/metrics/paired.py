"""Whether one model's losses are lower than another's on the same images."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import stdtrit


@dataclass(frozen=True)
class Gain:
    value: float
    """The fall in the mean loss."""
    noise: float
    """How large a gain chance alone could give, by a one-sided t-test at 95%."""

    @classmethod
    def of(cls, losses: np.ndarray, over: np.ndarray) -> Self:
        gains = over - losses
        standard_error = gains.std(ddof=1) / math.sqrt(len(gains))
        return cls(float(gains.mean()), float(stdtrit(len(gains) - 1, 0.95) * standard_error))

    @property
    def is_beyond_noise(self) -> bool:
        return self.value > self.noise
