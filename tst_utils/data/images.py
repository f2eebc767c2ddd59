"""Labelled images, before and after decoding."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import xxhash
from PIL import Image

from tst_utils.data.preprocessing import Geometry
from tst_utils.errors import TstError
from tst_utils.storage.digests import digest

BLOCK_IMAGES = 64


class Block(NamedTuple):
    """Some consecutive images, decoded."""

    pixels: np.ndarray
    damaged: dict[int, str]
    """By position, why an image cannot be read. It stays black."""
    remarks: dict[int, list[str]]
    """By position, what is odd about an image that can."""

    @classmethod
    def joined(cls, blocks: "list[Block]") -> "Block":
        whole, start = cls(np.concatenate([block.pixels for block in blocks]), {}, {}), 0
        for block in blocks:
            whole.damaged.update({start + position: reason for position, reason in block.damaged.items()})
            whole.remarks.update({start + position: kinds for position, kinds in block.remarks.items()})
            start += len(block.pixels)
        return whole


def fingerprints_of(images: Iterable[np.ndarray]) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(np.ascontiguousarray(image).data) for image in images), np.uint64)


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Images of one size. `store[rows]` are uint8 of (images, height, width, 3); the store is often memory-mapped."""

    store: np.ndarray
    rows: np.ndarray
    labels: np.ndarray
    remarks: Mapping[int, list[str]] = field(default_factory=dict, kw_only=True)
    """By row of the store."""
    groups: np.ndarray | None = field(default=None, kw_only=True)
    """Images with the same number are not independent. None where all are."""

    @classmethod
    def whole(cls, store: np.ndarray, labels: np.ndarray) -> Self:
        return cls(store, np.arange(len(store)), labels.astype(np.int64))

    @classmethod
    def joined(cls, sets: "list[ImageSet]") -> Self:
        """Of sets that share their store."""
        rows, labels, groups = (
            np.concatenate([getattr(images, name) for images in sets]) for name in ("rows", "labels", "grouping")
        )
        return cls(sets[0].store, rows, labels, groups=groups)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def grouping(self) -> np.ndarray:
        return np.arange(len(self)) if self.groups is None else self.groups

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.store[self.rows[start:stop]]

    def blocks(self, geometry: Geometry | None = None) -> Iterator[np.ndarray]:
        """At a model's input size, which built-in sets are not stored at."""
        for start in range(0, len(self), BLOCK_IMAGES):
            block = self.read(start, start + BLOCK_IMAGES)
            if geometry and block.shape[1:3] != geometry.size:
                block = np.stack([geometry.apply(Image.fromarray(image)) for image in block])
            yield block

    def subset(self, positions: np.ndarray) -> Self:
        groups = None if self.groups is None else self.groups[positions]
        return replace(self, rows=self.rows[positions], labels=self.labels[positions], groups=groups)

    @cached_property
    def fingerprints(self) -> np.ndarray:
        """A 64-bit digest of each image's pixels."""
        return fingerprints_of(self.store[row] for row in self.rows)

    @cached_property
    def digest(self) -> str:
        """Of the pixels, in order."""
        blocks = (np.ascontiguousarray(self.read(start, start + 256)) for start in range(0, len(self), 256))
        return digest(self.store.shape[1:], *(digest(block.data) for block in blocks))


class Source(ABC):
    """One split as it is stored: the labels are known, and the pixels are read only for the rows asked for."""

    notes: tuple[str, ...] = ()
    """How the user's data was read, for a report."""
    shown_as = ("", "")
    """The start of its files' paths, and what a message has in its place."""
    group_ids: Mapping[str, np.ndarray] = {}
    """By a column's name, a digest of each row's id there, or 0 where it has none."""
    groups: np.ndarray | None = None
    """A number for each row's patient, video or the like, which means the same in all splits of the data."""

    def __init__(self, name: str, labels: np.ndarray, classes: tuple[str, ...]) -> None:
        if not len(labels):
            raise TstError(f"{name} holds no images.")
        if labels.min() < 0 or labels.max() >= len(classes):
            raise TstError(f"{name} has labels from {labels.min()} to {labels.max()}, but {len(classes)} classes.")
        self.name, self.labels, self.classes = name, labels.astype(np.int64), classes

    @abstractmethod
    def load(self, rows: np.ndarray, geometry: Geometry, cache: Path) -> tuple[ImageSet, dict[int, str]]:
        """The images of the sorted `rows`, and what is wrong with any of them, by position."""

    @abstractmethod
    def stream(self, geometry: Geometry) -> Iterator[Block]:
        """All the images, once and past the cache."""

    @abstractmethod
    def content_digest(self, rows: np.ndarray, cache: Path) -> str:
        """Of these rows' images as they are stored, without decoding them."""

    def describe(self, row: int) -> str:
        return f"{self.name}, row {row}"


class ArraySource(Source):
    def __init__(self, name: str, images: np.ndarray, labels: np.ndarray, classes: tuple[str, ...]) -> None:
        super().__init__(name, labels, classes)
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[-1] != 3 or len(images) != len(labels):
            raise TstError(f"{name} has {len(labels)} labels for {images.dtype} images of shape {images.shape}.")
        self._images = np.ascontiguousarray(images)

    def load(self, rows: np.ndarray, geometry: Geometry, cache: Path) -> tuple[ImageSet, dict[int, str]]:
        return ImageSet(self._images, rows, self.labels[rows]), {}

    def stream(self, geometry: Geometry) -> Iterator[Block]:
        return (Block(pixels, {}, {}) for pixels in ImageSet.whole(self._images, self.labels).blocks(geometry))

    def content_digest(self, rows: np.ndarray, cache: Path) -> str:
        return ImageSet(self._images, rows, self.labels[rows]).digest


def number_classes(names: list[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Labels and classes for one class name an image."""
    classes = sorted_classes(set(names))
    index = {name: label for label, name in enumerate(classes)}
    return np.array([index[name] for name in names], dtype=np.int64), classes


def sorted_classes(names: set[str]) -> tuple[str, ...]:
    numeric = all(name.isdecimal() for name in names)
    return tuple(sorted(names, key=lambda name: (int(name) if numeric else 0, name)))
