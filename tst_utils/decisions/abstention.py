"""The confidence below which to abstain: proved by Learn then Test (Angelopoulos et al., 2021)."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # Its parts load on first use, which serving never makes.

from tst_utils.decisions.thresholds import NEVER

STARTS = (1 / 8, 1 / 4, 1 / 2, 3 / 4)  # Shares of the images. They must not depend on the labels.
MOST_IMAGES = 10**15
RATES = np.arange(1, 1000) / 1000


def images_to_prove(error_rate: float, risk: float) -> int:
    """So many answers without an error prove the rate. Fewer prove nothing."""
    return math.ceil(min(math.log(risk) / math.log1p(-error_rate), MOST_IMAGES))


def _starts(images: int, error_rate: float, risk: float) -> list[int]:
    """One start is fragile where a few confident answers are wrong. With few images, several cost too much."""
    fewest = images_to_prove(error_rate, risk)
    if images < len(STARTS) * fewest:
        return [fewest]
    fewest = images_to_prove(error_rate, risk / len(STARTS))
    return [max(math.ceil(share * images), fewest) for share in STARTS]


@dataclass(frozen=True)
class Ladder:
    """Every threshold that some labelled images tell apart, from the strictest down. Equal confidences go together."""

    thresholds: np.ndarray
    answered: np.ndarray
    errors: np.ndarray

    @classmethod
    def of(cls, confidence: np.ndarray, correct: np.ndarray) -> Self:
        negated, level, counts = np.unique(-confidence, return_inverse=True, return_counts=True)
        errors = np.bincount(level, 1 - correct, len(counts)).cumsum().astype(np.int64)
        return cls(-negated, counts.cumsum(), errors)

    @property
    def images(self) -> int:
        return int(self.answered.max(initial=0))

    def _first_steps(self, error_rate: float, risk: float) -> np.ndarray:
        return np.searchsorted(self.answered, _starts(self.images, error_rate, risk))

    def proved(self, error_rate: float, risk: float) -> float:
        """A threshold whose true error exceeds the rate with a chance of at most `risk`.

        A threshold's p-value is the chance of so few errors if the true rate were `error_rate`. From each start, the
        thresholds are tested downwards until one fails. The starts share the risk, and a run of tests that reaches
        the next start hands its share on (the fallback procedure of Wiens, 2003).
        """
        p_values = scipy.special.bdtr(self.errors, self.answered, error_rate)
        starts = self._first_steps(error_rate, risk)
        loosest, level = NEVER, 0.0
        for start, end in zip(starts, [*starts[1:], len(p_values)], strict=True):
            level += risk / len(starts)
            failures = np.flatnonzero(p_values[start:end] > level)
            passed = failures[0] if len(failures) else end - start
            if passed:
                loosest = float(self.thresholds[start + passed - 1])
            if len(failures):
                level = 0.0
        return loosest

    def next_provable_rate(self, above: float, risk: float) -> float | None:
        """To a tenth of a percent. Each is tried, since the starts move with the rate and a looser one can fail."""
        for rate in RATES[above < RATES].tolist():
            steps = self._first_steps(rate, risk)
            steps = steps[steps < len(self.answered)]
            may_start = (scipy.special.bdtr(self.errors[steps], self.answered[steps], rate) <= risk).any()
            if may_start and self.proved(rate, risk) != NEVER:
                return rate
        return None

    def answered_at(self, threshold: float) -> int:
        return int(self.answered[self.thresholds >= threshold].max(initial=0))
