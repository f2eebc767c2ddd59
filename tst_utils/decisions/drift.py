"""Whether new images are drawn like the held-out ones: a two-sample test for each signal (Rabanser et al., 2019)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import kolmogorov, rel_entr

from tst_utils.storage.digests import derive_seed

FALSE_ALARMS = 0.01  # Of all signals, and again of all classes. Every check meets the same held-out images.
SMALLEST_DRIFT = 0.05  # A large sample makes trifles significant.
SMALLEST_CLASS_DRIFT = 1 / 3  # Of the larger of a class's two shares.
PERMUTATIONS, TIE = 2000, 1e-9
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


def change_in_values(old: np.ndarray, new: np.ndarray, weights: np.ndarray | None = None) -> Change:
    """By the Kolmogorov-Smirnov test, with `weights` of the old values. scipy.stats fails where torch is blocked."""
    weights = np.ones(len(old)) if weights is None else weights[np.argsort(old)]
    old, new = np.sort(old.round(DECIMALS)), np.sort(new.round(DECIMALS))
    points, below = np.concatenate([old, new]), np.append(0, weights.cumsum()) / weights.sum()
    gaps = below[np.searchsorted(old, points, "right")] - np.searchsorted(new, points, "right") / len(new)
    widest = float(gaps[np.abs(gaps).argmax()])
    p_value = kolmogorov(abs(widest) / np.sqrt(np.sum(weights**2) / weights.sum() ** 2 + 1 / len(new)))
    return Change(abs(widest), float(p_value), "higher" if widest > 0 else "lower")


def change_in_classes(old: np.ndarray, new: np.ndarray) -> tuple[Change, dict[int, Change]]:
    """The change of all counts by class, and the classes that drifted against their own share, the surest first.

    Both are judged by permutation, since many classes have few images: all by chi-square, and each class by its
    likelihood ratio against the largest of any class (Westfall and Young, 1993).
    """
    present = np.flatnonzero(old + new)
    both, images = (old + new)[present], int(new.sum())
    generator = np.random.default_rng(derive_seed("permutations"))
    counts = np.vstack([new[present], generator.multivariate_hypergeometric(both, images, PERMUTATIONS)])
    before, after, pooled = (both - counts) / old.sum(), counts / images, both / both.sum()
    chi_square = ((after - before) ** 2 / both).sum(1)
    total_variation = np.abs(after - before).sum(1) / 2
    beyond_chance = max(0.0, float(total_variation[0] - total_variation[1:].mean()))
    ratios = old.sum() * _divergence(before, pooled) + images * _divergence(after, pooled)
    p_values = np.mean(ratios.max(1, keepdims=True) >= ratios[0] - TIE, 0)
    sizes = (after[0] - before[0]) / np.maximum(after[0], before[0])
    classes = {
        int(present[at]): Change(float(abs(sizes[at])), float(p_values[at]), "higher" if sizes[at] > 0 else "lower")
        for at in np.argsort(-ratios[0], kind="stable")
        if p_values[at] <= FALSE_ALARMS and abs(sizes[at]) >= SMALLEST_CLASS_DRIFT
    }
    return Change(beyond_chance, float(np.mean(chi_square >= chi_square[0] * (1 - TIE))), "changed"), classes


def _divergence(share: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return rel_entr(share, expected) + rel_entr(1 - share, 1 - expected)


def changes_in_signals(
    old: Mapping[str, np.ndarray], new: Mapping[str, np.ndarray], weights: np.ndarray | None = None
) -> dict[str, Change]:
    return {name: change_in_values(old[name], values, weights) for name, values in new.items() if name in old}


def drifted(changes: Mapping[str, Change]) -> list[str]:
    """With Bonferroni's correction, the largest change first."""
    names = [name for name, change in changes.items() if change.is_drift(len(changes))]
    return sorted(names, key=lambda name: -changes[name].size)
