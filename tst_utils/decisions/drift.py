"""Whether new images are drawn like the held-out ones: a two-sample test for each signal (Rabanser et al., 2019)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import kolmogorov

from tst_utils.storage.digests import derive_seed

FALSE_ALARMS = 0.01  # Of all the tests together. Every check meets the same held-out images, so 5% would be too many.
SMALLEST_DRIFT = 0.05  # A large sample makes trifles significant.
PERMUTATIONS = 2000
DECIMALS = 4  # Equal values must stay equal, whatever runtime computed them.
PREDICTED_CLASSES = "predicted classes"


@dataclass(frozen=True)
class Change:
    size: float
    """0 where the two sets agree, and 1 where they do not overlap."""
    p_value: float
    direction: str
    """Of the new values: higher, lower, or for classes, changed."""

    def is_drift(self, tests: int) -> bool:
        return self.p_value <= FALSE_ALARMS / tests and self.size >= SMALLEST_DRIFT


def change_in_values(old: np.ndarray, new: np.ndarray) -> Change:
    """By the Kolmogorov-Smirnov test. scipy.stats has it, but cannot be imported where torch is blocked."""
    old, new = np.sort(old.round(DECIMALS)), np.sort(new.round(DECIMALS))
    points = np.concatenate([old, new])
    gaps = np.searchsorted(old, points, "right") / len(old) - np.searchsorted(new, points, "right") / len(new)
    widest = float(gaps[np.abs(gaps).argmax()])
    p_value = kolmogorov(abs(widest) * np.sqrt(len(old) * len(new) / len(points)))
    return Change(abs(widest), float(p_value), "higher" if widest > 0 else "lower")


def change_in_classes(old: np.ndarray, new: np.ndarray) -> Change:
    """From counts by class. Chi-square is judged by permutation, since many classes have few images."""
    present = old + new > 0
    both, images = (old + new)[present], int(new.sum())
    shuffled = np.random.default_rng(derive_seed("permutations")).multivariate_hypergeometric(
        both, images, PERMUTATIONS
    )
    counts = np.vstack([new[present], shuffled])
    gaps = counts / images - (both - counts) / old.sum()
    chi_square = (gaps**2 / both).sum(1)
    total_variation = np.abs(gaps).sum(1) / 2
    beyond_chance = max(0.0, float(total_variation[0] - total_variation[1:].mean()))
    return Change(beyond_chance, float(np.mean(chi_square >= chi_square[0] * (1 - 1e-9))), "changed")


def changes_in_signals(old: Mapping[str, np.ndarray], new: Mapping[str, np.ndarray]) -> dict[str, Change]:
    return {name: change_in_values(old[name], values) for name, values in new.items() if name in old}


def drifted(changes: Mapping[str, Change]) -> list[str]:
    """With Bonferroni's correction, the largest change first."""
    names = [name for name, change in changes.items() if change.is_drift(len(changes))]
    return sorted(names, key=lambda name: -changes[name].size)
