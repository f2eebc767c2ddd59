"""Image files to uint8 RGB, in worker processes and in bounded memory."""

import collections
import functools
import io
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from tst_utils.data.images import BLOCK_IMAGES, Block, ImageSet, Source
from tst_utils.data.preprocessing import Geometry
from tst_utils.errors import TstError, first_line, some
from tst_utils.storage.cache import files_digest
from tst_utils.storage.digests import digest
from tst_utils.storage.mapped_array import cached_array
from tst_utils.system.console import progress
from tst_utils.system.machine import usable_cores

MAX_PIXELS = 256_000_000  # The largest phone cameras take 200 million.
MAX_FILE_BYTES = 1 << 30
MAX_ASPECT_RATIO = 1000  # Scaling the shorter side of a thinner strip would exhaust memory.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
DECODER_VERSION = 1
MOST_WORKERS = 8

Encoded = bytes | Path


class DamagedImage(TstError):
    """One image cannot be used. The message says why; the caller knows which."""


@functools.cache
def _readable_formats() -> list[str]:
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


@contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """Ours is higher, and `to_rgb` checks it from the header."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def as_encoded(image: object) -> Encoded | Image.Image:
    """Of an image that a program gave."""
    if not isinstance(image, str | Path | bytes | Image.Image):
        raise TstError(f"Expected a path, an image file's bytes or a PIL image, not {type(image).__name__}.")
    return Path(image) if isinstance(image, str) else image


def open_image(encoded: Encoded | Image.Image) -> Image.Image:
    try:
        if isinstance(encoded, Image.Image):  # Pillow reads its pixels only now.
            return to_rgb(encoded)
        size = encoded.stat().st_size if isinstance(encoded, Path) else len(encoded)
        if not 0 < size <= MAX_FILE_BYTES:
            raise DamagedImage(f"over the limit of {MAX_FILE_BYTES >> 30} GiB a file" if size else "the file is empty")
        file = encoded if isinstance(encoded, Path) else io.BytesIO(encoded)
        with _without_pillows_limit(), Image.open(file, formats=_readable_formats()) as image:
            return to_rgb(image)
    except DamagedImage:
        raise
    except UnidentifiedImageError:
        raise DamagedImage("not an image in a known format") from None
    except Exception as error:  # Decoders raise many types.
        raise DamagedImage(getattr(error, "strerror", None) or first_line(error)) from error


def to_rgb(image: Image.Image) -> Image.Image:
    """The image as a viewer shows it: upright, 8 bits a channel, and over white where it is transparent."""
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise DamagedImage(
            f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels or sides of {MAX_ASPECT_RATIO}:1"
        )
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, dtype=np.float32)
        white = 1 if image.mode == "F" else 255 if image.mode == "I" and values.max() <= 255 else 65535
        if not (values.min() >= 0 and values.max() <= white):
            raise DamagedImage(f"its {image.mode}-mode values lie outside 0 to {white}; convert it to 8 or 16 bits")
        image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _decode_block(block: Sequence[Encoded | Image.Image], geometry: Geometry) -> Block:
    pixels, damaged = np.zeros((len(block), *geometry.size, 3), np.uint8), {}
    for position, encoded in enumerate(block):
        try:
            pixels[position] = geometry.apply(open_image(encoded))
        except DamagedImage as error:
            damaged[position] = str(error)
    return Block(pixels, damaged)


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
    with _without_pillows_limit(), _pool(workers) as pool:
        pending: collections.deque[Future[Block]] = collections.deque()
        for block in blocks:
            pending.append(pool.submit(_decode_block, block, geometry))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


class EncodedSource(Source):
    """A source of image files. They are decoded once, into the cache."""

    @abstractmethod
    def encoded(self, rows: np.ndarray) -> Iterable[Encoded]: ...

    def stream(self, geometry: Geometry) -> Iterator[Block]:
        return decode_blocks(self.encoded(np.arange(len(self.labels))), len(self.labels), geometry)

    def load(self, rows: np.ndarray, geometry: Geometry, cache: Path) -> tuple[ImageSet, dict[int, str]]:
        def blocks() -> Iterator[np.ndarray]:
            with progress("decoding images", len(rows)) as bar:
                for block in decode_blocks(self.encoded(rows), len(rows), geometry):
                    yield block.pixels
                    bar.advance(len(block.pixels))

        key = digest(DECODER_VERSION, self.content_digest(rows, cache), geometry.to_dict())
        path = cache / "images" / f"{key}.npy"
        for _ in range(2):
            store = cached_array(path, len(rows), blocks)
            black = np.flatnonzero(store.reshape(len(store), -1).max(axis=1) == 0)
            damaged, wrongly_black = {}, []
            for position, encoded in zip(black, self.encoded(rows[black]) if len(black) else (), strict=True):
                try:
                    if geometry.apply(open_image(encoded)).any():
                        wrongly_black.append(self.describe(rows[position]))
                except DamagedImage as error:
                    damaged[int(position)] = f"{self.describe(rows[position])}: {error}"
            if not wrongly_black:
                return ImageSet.whole(store, self.labels[rows]), damaged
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
        return self._paths[row]
