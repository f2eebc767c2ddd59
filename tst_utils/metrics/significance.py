"""Whether two methods differ, given that both the seeds and the test images might have been others.

The seeds' noise is the spread of their figures. The images' noise comes from a jackknife: the images are dealt into
blocks, and each figure is also taken with each block left out. That needs no image to be kept, and suits any metric.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtrit

from tst_utils.metrics.intervals import Interval
from tst_utils.storage.files import derive_seed

BLOCKS = 20
LEVEL = 0.05
LEAST_P = 1e-9


def blocks_of(grouping: np.ndarray) -> np.ndarray:
    """Each image's block. A group stays together, and sets of the same images, however corrupted, are dealt alike."""
    groups, group = np.unique(grouping, return_inverse=True)
    return (np.random.default_rng(derive_seed("blocks")).permutation(len(groups)) % BLOCKS)[group]


class Noise(NamedTuple):
    """One source of an estimate's variance, and the degrees of freedom with which that is known."""

    variance: float
    freedom: int


def seed_noise(values: Sequence[float] | np.ndarray) -> Noise:
    return Noise(float(np.var(values, ddof=1)) / len(values), len(values) - 1)


def image_noise(left_out: Sequence[float] | np.ndarray) -> Noise:
    return Noise(float(np.var(left_out)) * (len(left_out) - 1), len(left_out) - 1)


class Estimate(NamedTuple):
    """A figure or a difference, with its independent sources of noise.

    Each source gets its own Student's t (Banerjee, 1961). That keeps the level with as few as two seeds, where one t
    with pooled degrees of freedom does not.
    """

    value: float
    noises: Sequence[Noise]

    def _margin(self, level: float) -> float:
        return math.sqrt(sum(stdtrit(noise.freedom, level / 2) ** 2 * noise.variance for noise in self.noises))

    @property
    def interval(self) -> Interval:
        return Interval(self.value, self.value - self._margin(LEVEL), self.value + self._margin(LEVEL))

    @property
    def p_value(self) -> float:
        """Two-sided, for a true value of 0."""
        if self.value == 0 or self._margin(LEAST_P) < abs(self.value):
            return LEAST_P if self.value else 1.0
        return math.exp(brentq(lambda log_p: self._margin(math.exp(log_p)) - abs(self.value), math.log(LEAST_P), 0))


def holm(p_values: Sequence[float]) -> list[float]:
    """The p-values, corrected for their number (Holm, 1979)."""
    order = np.argsort(p_values)
    corrected = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return corrected[order.argsort()].tolist()
