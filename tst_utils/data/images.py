"""Labelled images: a `Source` is a split as it is stored, and an `ImageSet` is its images decoded to uint8 RGB."""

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
from tst_utils.data.groups import GroupedRows
from tst_utils.data.pixels import MAX_FILE_BYTES, DamagedImage, Decodable, decode
from tst_utils.data.preprocessing import Geometry
from tst_utils.errors import TstError, some
from tst_utils.machine import usable_cores
from tst_utils.parallel import map_ahead
from tst_utils.storage.arrays import cached_array
from tst_utils.storage.cache import files_digest, mark_used
from tst_utils.storage.files import digest, write_atomically

BLOCK_IMAGES = 64
MOST_WORKERS = 8
DECODER_VERSION = 2  # Part of the cache's keys. Raise it when a file would give other pixels.


@dataclass(frozen=True, eq=False)
class ImageSet(GroupedRows):
    """Images of one size. `store[rows]` are uint8 of (images, height, width, 3); the store is often memory-mapped."""

    store: np.ndarray
    rows: np.ndarray
    labels: np.ndarray
    remarks: Mapping[int, list[str]] = field(default_factory=dict, kw_only=True)
    """The kinds of warning about an image, by its row in the store."""
    groups: np.ndarray | None = field(default=None, kw_only=True)

    @classmethod
    def whole(cls, store: np.ndarray, labels: np.ndarray) -> Self:
        return cls(store, np.arange(len(store)), labels.astype(np.int64))

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.store[self.rows[start:stop]]

    def blocks(self, geometry: Geometry | None = None) -> Iterator[np.ndarray]:
        """The pixels, a block at a time. Built-in sets are stored at their own size, and `geometry` resizes them."""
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
        return fingerprints_of(self.store[row] for row in self.rows)

    @cached_property
    def digest(self) -> str:
        """One digest of all the pixels, in order."""
        blocks = (np.ascontiguousarray(self.read(start, start + 256)) for start in range(0, len(self), 256))
        return digest(self.store.shape[1:], *(digest(block.data) for block in blocks))


def fingerprints_of(images: Iterable[np.ndarray]) -> np.ndarray:
    """A 64-bit digest of each image's pixels."""
    return np.fromiter((xxhash.xxh3_64_intdigest(np.ascontiguousarray(image).data) for image in images), np.uint64)


def appearance(pixels: np.ndarray) -> dict[str, np.ndarray]:
    """Plain measures of how each uint8 image looks, in grey levels. Sharpness is a ratio.

    A network is trained to ignore them, so they show drift before its output does.
    """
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


class Block(NamedTuple):
    """Some consecutive images, decoded."""

    pixels: np.ndarray
    damaged: dict[int, str]
    """Why an image cannot be read, by its position. It stays black."""
    remarks: dict[int, list[str]]
    """The kinds of warning about an image that can be read, by its position."""

    @classmethod
    def joined(cls, blocks: "list[Block]") -> "Block":
        whole, start = cls(np.concatenate([block.pixels for block in blocks]), {}, {}), 0
        for block in blocks:
            whole.damaged.update({start + position: reason for position, reason in block.damaged.items()})
            whole.remarks.update({start + position: kinds for position, kinds in block.remarks.items()})
            start += len(block.pixels)
        return whole


def decode_blocks(encoded: Iterable[Decodable], count: int, geometry: Geometry) -> Iterator[Block]:
    """Decode `count` images in order and in bounded memory, in worker processes if there are many."""
    stream = iter(encoded)
    blocks = iter(lambda: list(itertools.islice(stream, BLOCK_IMAGES)), [])
    work = partial(_decode_block, geometry=geometry)
    workers = min(usable_cores(), MOST_WORKERS, count // (2 * BLOCK_IMAGES))
    if workers < 2:
        yield from map(work, blocks)
        return
    with _pool(workers) as pool:
        yield from map_ahead(pool, work, blocks, 2 * workers)


def _decode_block(block: Sequence[Decodable], geometry: Geometry) -> Block:
    pixels, damaged, remarks = np.zeros((len(block), *geometry.size, 3), np.uint8), {}, {}
    for position, encoded in enumerate(block):
        try:
            pixels[position], remarks[position] = decode(encoded, geometry)
        except DamagedImage as error:
            damaged[position] = str(error)
    return Block(pixels, damaged, {position: kinds for position, kinds in remarks.items() if kinds})


def _pool(workers: int) -> Executor:
    """Forked processes, or threads where forking is unsafe: a spawned process would run the caller's script again."""
    if sys.platform == "linux":
        return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker)
    return ThreadPoolExecutor(workers)


def _start_worker() -> None:
    """Leave signals to the parent, and die with it: an orphan would hold on to the locks that it inherited."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class StoredImages(ABC):
    """Images that have yet to be decoded, without labels: files, a column of a table, an array or a zip's members."""

    name: str

    @abstractmethod
    def encoded(self, rows: np.ndarray) -> Iterable[Decodable]:
        """The images of the sorted `rows`, as `decode` takes them."""

    @abstractmethod
    def content_digest(self, rows: np.ndarray, cache: Path) -> str:
        """A digest of these rows' images. Runs store it, so it must never change."""

    def describe(self, row: int) -> str:
        """Where a row's image is, for a message."""
        return f"{self.name}, row {row}"


class ImageFiles(StoredImages):
    def __init__(self, name: str, paths: Sequence[str]) -> None:
        self.name, self._paths = name, paths  # As text, which takes a third of the memory.

    def encoded(self, rows: np.ndarray) -> Iterable[Path]:
        return (Path(self._paths[row]) for row in rows)

    def content_digest(self, rows: np.ndarray, cache: Path) -> str:
        return files_digest(list(self.encoded(rows)), cache, MAX_FILE_BYTES)

    def describe(self, row: int) -> str:
        return self._paths[row]


class ImageArray(StoredImages):
    def __init__(self, name: str, pixels: np.ndarray) -> None:
        self.name, self._pixels = name, pixels

    def encoded(self, rows: np.ndarray) -> Iterable[Image.Image]:
        return (Image.fromarray(self._pixels[row]) for row in rows)

    def content_digest(self, rows: np.ndarray, cache: Path) -> str:
        return digest(self._pixels.shape[1:], fingerprints_of(self._pixels[row] for row in rows).data)


class Source:
    """One split as it is stored: some `rows` of stored images, or all, with their labels. Nothing is decoded yet."""

    notes: tuple[str, ...] = ()
    """How the user's data was read, for a report."""
    unread_splits: str | None = None
    """The warning about a file beside the images that may hold their splits and was not read, if there is one."""
    shown_as = ("", "")
    """The start of its files' paths, and what a message has in its place."""
    group_ids: Mapping[str, np.ndarray] = {}
    """For each column of ids, by its name, a digest of each row's id, or 0 where the row has none."""
    groups: np.ndarray | None = None
    """A number for each row's patient, video or the like, which means the same in all splits of the data."""

    def __init__(
        self, images: StoredImages, labels: np.ndarray, classes: tuple[str, ...], rows: np.ndarray | None = None
    ) -> None:
        self.name, self.labels, self.classes = images.name, labels.astype(np.int64), classes
        self._images, self._rows = images, np.arange(len(labels)) if rows is None else rows
        if not len(labels):
            raise TstError(f"{self.name} holds no images.")
        if labels.min() < 0 or labels.max() >= len(classes):
            raise TstError(f"{self.name} has labels from {labels.min()} to {labels.max()}, but {len(classes)} classes.")

    def describe(self, row: int) -> str:
        return self._images.describe(self._rows[row]).replace(*self.shown_as, 1)

    def content_digest(self, rows: np.ndarray, cache: Path) -> str:
        return self._images.content_digest(self._rows[rows], cache)

    def stream(self, geometry: Geometry) -> Iterator[Block]:
        """All the images, decoded past the cache."""
        return decode_blocks(self._images.encoded(self._rows), len(self._rows), geometry)

    def load(self, rows: np.ndarray, geometry: Geometry, cache: Path) -> tuple[ImageSet, dict[int, str]]:
        """The images of the sorted `rows`, decoded once into the cache, and the damaged ones' faults by position."""
        key = digest(DECODER_VERSION, self.content_digest(rows, cache), geometry.to_dict())
        path, remarks_file = cache / "images" / f"{key}.npy", cache / "images" / f"{key}.json"
        for _ in range(2):
            store = cached_array(path, len(rows), partial(self._decode, rows, geometry, remarks_file))
            damaged, wrongly_black = self._check_black_images(store, rows, geometry)
            if not wrongly_black:
                return replace(ImageSet.whole(store, self.labels[rows]), remarks=_stored_remarks(remarks_file)), damaged
            path.unlink(missing_ok=True)  # A passing fault, or a decoder that has since been installed.
        raise TstError(f"{some(wrongly_black)} can be read only some of the time. Check the disk and free memory.")

    def _decode(self, rows: np.ndarray, geometry: Geometry, remarks_file: Path) -> Iterator[np.ndarray]:
        remarks = []
        with progress("decoding images", len(rows)) as bar:
            for number, block in enumerate(decode_blocks(self._images.encoded(self._rows[rows]), len(rows), geometry)):
                remarks += [(number * BLOCK_IMAGES + position, kinds) for position, kinds in block.remarks.items()]
                yield block.pixels
                bar.advance(len(block.pixels))
        if remarks:
            write_atomically(remarks_file, json.dumps(remarks))

    def _check_black_images(
        self, store: np.ndarray, rows: np.ndarray, geometry: Geometry
    ) -> tuple[dict[int, str], list[str]]:
        """The faults of the damaged images, which the cache holds as black, and those that now decode after all."""
        black = np.flatnonzero(store.reshape(len(store), -1).max(axis=1) == 0).tolist()
        encoded = self._images.encoded(self._rows[rows[black]]) if black else ()
        damaged, wrongly_black = {}, []
        for position, image in zip(black, encoded, strict=True):
            try:
                if decode(image, geometry)[0].any():
                    wrongly_black.append(self.describe(rows[position]))
            except DamagedImage as error:
                damaged[position] = f"{self.describe(rows[position])}: {error}"
        return damaged, wrongly_black


def _stored_remarks(file: Path) -> dict[int, list[str]]:
    with suppress(FileNotFoundError, ValueError):
        remarks = dict(json.loads(file.read_bytes()))
        mark_used(file)
        return remarks
    return {}


class ArraySource(Source):
    """A built-in split whose uint8 RGB pixels are at hand. They are loaded at their own size, and need no cache."""

    def __init__(self, name: str, pixels: np.ndarray, labels: np.ndarray, classes: tuple[str, ...]) -> None:
        pixels = np.ascontiguousarray(pixels)
        super().__init__(ImageArray(name, pixels), labels, classes)
        if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[-1] != 3 or len(pixels) != len(labels):
            raise TstError(f"{name} has {len(labels)} labels for {pixels.dtype} images of shape {pixels.shape}.")
        self._all = ImageSet.whole(pixels, labels)

    def content_digest(self, rows: np.ndarray, cache: Path) -> str:
        return self._all.subset(rows).digest

    def stream(self, geometry: Geometry) -> Iterator[Block]:
        return (Block(pixels, {}, {}) for pixels in self._all.blocks(geometry))

    def load(self, rows: np.ndarray, geometry: Geometry, cache: Path) -> tuple[ImageSet, dict[int, str]]:
        return self._all.subset(rows), {}
