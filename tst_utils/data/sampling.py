"""Seeded samples that keep the classes in proportion."""

import numpy as np

from tst_utils.storage.digests import derive_seed

TEST_FRACTION = 0.2


def stratified_order(labels: np.ndarray, *purpose: str | int) -> np.ndarray:
    """A random order in which every prefix has the classes in their overall proportions."""
    # NumPy promises that the raw stream never changes, so a stored run keeps its split.
    shuffled = np.random.PCG64(derive_seed("split", *purpose)).random_raw(len(labels)).argsort(kind="stable")
    grouped = labels[shuffled].argsort(kind="stable")
    counts = np.bincount(labels)
    position = np.empty(len(labels))
    rank_in_class = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    position[grouped] = (rank_in_class + 0.5) / np.repeat(counts, counts)
    return shuffled[position.argsort(kind="stable")]


def random_order(count: int, *purpose: str | int) -> np.ndarray:
    """For judging fits. Stratified parts share the sample's chance class shares, and reward a fit for learning them."""
    return stratified_order(np.zeros(count, np.int64), *purpose)


def stratified_sample(labels: np.ndarray, limit: int | None, seed: int) -> np.ndarray:
    if limit is None or limit >= len(labels):
        return np.arange(len(labels))
    return np.sort(stratified_order(labels, seed, "limit")[:limit])


def stratified_split(labels: np.ndarray, fraction: float, *purpose: str | int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted rows of that fraction, and those of the rest."""
    order = stratified_order(labels, *purpose)
    cut = round(len(order) * fraction)
    return np.sort(order[:cut]), np.sort(order[cut:])
