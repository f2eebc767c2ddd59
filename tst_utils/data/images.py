"""Labelled images, before and after they are decoded to uint8 RGB."""

import itertools
import json
import multiprocessing
import os
import signal
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import xxhash
from PIL import Image

from tst_utils.console import progress
from tst_utils.data.pixels import MAX_FILE_BYTES, DamagedImage, Encoded, open_image
from tst_utils.data.preprocessing import Geometry
from tst_utils.errors import TstError, some
from tst_utils.machine import usable_cores
from tst_utils.parallel import map_ahead
from tst_utils.storage.arrays import cached_array
from tst_utils.storage.cache import files_digest, mark_used
from tst_utils.storage.files import digest, write_atomically

# Labelled images, before and after decoding.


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


# Image files to uint8 RGB, in worker processes and in bounded memory.


DECODER_VERSION = 2
MOST_WORKERS = 8


def _decode_block(block: Sequence[Encoded | Image.Image], geometry: Geometry) -> Block:
    pixels, damaged, remarks = np.zeros((len(block), *geometry.size, 3), np.uint8), {}, {}
    for position, encoded in enumerate(block):
        try:
            image, remarks[position] = open_image(encoded, geometry)
            pixels[position] = geometry.apply(image)
        except DamagedImage as error:
            damaged[position] = str(error)
    return Block(pixels, damaged, {position: kinds for position, kinds in remarks.items() if kinds})


def _start_worker() -> None:
    """Leave signals to the parent, and die with it: an orphan would hold on to the locks that it inherited."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _pool(workers: int) -> Executor:
    """Where forking is unsafe, threads: a spawned process would run the caller's script again."""
    if sys.platform == "linux":
        return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker)
    return ThreadPoolExecutor(workers)


def decode_blocks(encoded: Iterable[Encoded | Image.Image], count: int, geometry: Geometry) -> Iterator[Block]:
    stream = iter(encoded)
    blocks = iter(lambda: list(itertools.islice(stream, BLOCK_IMAGES)), [])
    workers = min(usable_cores(), MOST_WORKERS, count // (2 * BLOCK_IMAGES))
    if workers < 2:
        yield from (_decode_block(block, geometry) for block in blocks)
        return
    with _pool(workers) as pool:
        yield from map_ahead(pool, partial(_decode_block, geometry=geometry), blocks, 2 * workers)


def _stored_remarks(images: Path) -> dict[int, list[str]]:
    with suppress(FileNotFoundError, ValueError):
        remarks = dict(json.loads(images.with_suffix(".json").read_bytes()))
        mark_used(images.with_suffix(".json"))
        return remarks
    return {}


class EncodedSource(Source):
    """A source of image files. They are decoded once, into the cache."""

    @abstractmethod
    def encoded(self, rows: np.ndarray) -> Iterable[Encoded]: ...

    def stream(self, geometry: Geometry) -> Iterator[Block]:
        return decode_blocks(self.encoded(np.arange(len(self.labels))), len(self.labels), geometry)

    def load(self, rows: np.ndarray, geometry: Geometry, cache: Path) -> tuple[ImageSet, dict[int, str]]:
        def blocks() -> Iterator[np.ndarray]:
            remarks = []
            with progress("decoding images", len(rows)) as bar:
                for number, block in enumerate(decode_blocks(self.encoded(rows), len(rows), geometry)):
                    remarks += [(number * BLOCK_IMAGES + position, kinds) for position, kinds in block.remarks.items()]
                    yield block.pixels
                    bar.advance(len(block.pixels))
            if remarks:
                write_atomically(path.with_suffix(".json"), json.dumps(remarks))

        key = digest(DECODER_VERSION, self.content_digest(rows, cache), geometry.to_dict())
        path = cache / "images" / f"{key}.npy"
        for _ in range(2):
            store = cached_array(path, len(rows), blocks)
            black = np.flatnonzero(store.reshape(len(store), -1).max(axis=1) == 0)
            damaged, wrongly_black = {}, []
            for position, encoded in zip(black, self.encoded(rows[black]) if len(black) else (), strict=True):
                try:
                    if geometry.apply(open_image(encoded, geometry)[0]).any():
                        wrongly_black.append(self.describe(rows[position]))
                except DamagedImage as error:
                    damaged[int(position)] = f"{self.describe(rows[position])}: {error}"
            if not wrongly_black:
                return replace(ImageSet.whole(store, self.labels[rows]), remarks=_stored_remarks(path)), damaged
            path.unlink(missing_ok=True)  # A passing fault, or a decoder that has since been installed.
        raise TstError(f"{some(wrongly_black)} can be read only some of the time. Check the disk and free memory.")


class FileSource(EncodedSource):
    def __init__(self, name: str, paths: Sequence[str], labels: np.ndarray, classes: tuple[str, ...]) -> None:
        super().__init__(name, labels, classes)
        self._paths = paths  # As text, which takes a third of the memory.

    def encoded(self, rows: np.ndarray) -> Iterable[Encoded]:
        return (Path(self._paths[row]) for row in rows)

    def content_digest(self, rows: np.ndarray, cache: Path) -> str:
        return files_digest([Path(self._paths[row]) for row in rows], cache, MAX_FILE_BYTES)

    def describe(self, row: int) -> str:
        return self._paths[row].replace(*self.shown_as, 1)


class SomeRows(EncodedSource):
    """Of another source, with labels of their own."""

    def __init__(
        self, name: str, whole: EncodedSource, rows: np.ndarray, labels: np.ndarray, classes: tuple[str, ...]
    ) -> None:
        super().__init__(name, labels, classes)
        self._whole, self._rows = whole, rows

    def encoded(self, rows: np.ndarray) -> Iterable[Encoded]:
        return self._whole.encoded(self._rows[rows])

    def content_digest(self, rows: np.ndarray, cache: Path) -> str:
        return self._whole.content_digest(self._rows[rows], cache)

    def describe(self, row: int) -> str:
        return self._whole.describe(self._rows[row])


# Plain measures of an image's look. A network is trained to ignore them, so they show drift before its output does.


def appearance(pixels: np.ndarray) -> dict[str, np.ndarray]:
    """Of uint8 images of (count, height, width, 3), in grey levels. Sharpness is a ratio."""
    red, green, blue = (pixels[..., channel].astype(np.float32) for channel in range(3))
    grey = (red + green + blue) / 3
    contrast = grey.std((1, 2))
    edges = sum(np.abs(np.diff(grey, axis=axis)).sum((1, 2)) for axis in (1, 2)) / grey[0].size
    return {
        "brightness": grey.mean((1, 2)),
        "contrast": contrast,
        "sharpness": edges / (contrast + 1),
        "saturation": (np.abs(red - green) + np.abs(green - blue) + np.abs(blue - red)).mean((1, 2)) / 2,
    }


def appearance_of(images: ImageSet, geometry: Geometry) -> dict[str, np.ndarray]:
    parts = [appearance(block) for block in images.blocks(geometry)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
