"""A backbone's features of some labelled images, and work on them in chunks of bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tst_utils.data.groups import GroupedRows, stratified_sample

CHUNK_IMAGES = 512
REFERENCE_IMAGES = 4096


def chunk_rows(images: int) -> list[slice]:
    return [slice(start, start + CHUNK_IMAGES) for start in range(0, images, CHUNK_IMAGES)]


@dataclass(frozen=True)
class FeatureSet(GroupedRows):
    values: np.ndarray
    """(images, D), often memory-mapped. For another framework's predictions, the logits themselves."""
    labels: np.ndarray
    groups: np.ndarray | None = None

    def subset(self, rows: np.ndarray | slice) -> "FeatureSet":
        return FeatureSet(self.values[rows], self.labels[rows], None if self.groups is None else self.groups[rows])

    def chunks(self) -> Iterator["FeatureSet"]:
        return map(self.subset, chunk_rows(len(self)))

    def reference_rows(self) -> np.ndarray:
        """A stratified sample that is small enough to store with a model."""
        return stratified_sample(self.labels, REFERENCE_IMAGES, 0)

    def reference(self) -> np.ndarray:
        return self.values[self.reference_rows()]


def joined_sets(sets: Sequence[FeatureSet]) -> FeatureSet:
    """Several sets as one. A group's number must mean the same in each."""
    if len(filled := [images for images in sets if len(images)]) == 1:
        return filled[0]
    columns = zip(*((images.values, images.labels, images.grouping) for images in sets), strict=True)
    return FeatureSet(*map(np.concatenate, columns))


def in_chunks(function: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """`function(values)` in bounded memory. It fills one array, since one kept from each chunk would split the heap."""
    whole = np.empty(0)
    for rows in chunk_rows(len(values)):
        part = function(values[rows])
        if rows.start == 0:
            whole = np.empty((len(values), *part.shape[1:]), part.dtype)
        whole[rows] = part
    return whole
