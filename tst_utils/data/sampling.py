"""Seeded samples that keep the classes in proportion."""

import numpy as np

from tst_utils.data.groups import one_of_each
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


def stratified_sample(labels: np.ndarray, limit: int | None, seed: int, groups: np.ndarray | None = None) -> np.ndarray:
    """An image of each group comes before any second one, since a sample of rows would favour large groups."""
    if limit is None or limit >= len(labels):
        return np.arange(len(labels))
    firsts = np.arange(len(labels)) if groups is None else one_of_each(groups, derive_seed("limit", seed))
    parts = firsts, np.setdiff1d(np.arange(len(labels)), firsts)
    return np.sort(np.concatenate([rows[stratified_order(labels[rows], seed, "limit")] for rows in parts])[:limit])


def stratified_split(
    labels: np.ndarray, fraction: float, *purpose: str | int, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted rows of that fraction of the groups, and those of the rest. By default each row is a group."""
    groups = np.arange(len(labels)) if groups is None else groups
    # Not the draw that proofs make, whose labels would then be balanced between the sides.
    members = one_of_each(groups, derive_seed("stratify", *purpose))
    order = members[stratified_order(labels[members], *purpose)]
    taken = np.isin(groups, groups[order[: round(len(order) * fraction)]])
    return np.flatnonzero(taken), np.flatnonzero(~taken)
