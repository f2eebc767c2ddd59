"""Which files are images, and how one becomes RGB pixels as a viewer shows them."""

import functools
import importlib
import io
import os
import re
import struct
import unicodedata
import warnings
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tst_utils.config.names import printable
from tst_utils.console import say, warn
from tst_utils.data.preprocessing import Geometry
from tst_utils.errors import TstError, first_line
from tst_utils.parallel import SharedContext

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".avif"}
    | {".jp2", ".heic", ".heif"}
)
SYSTEM_FILES = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"})
MAX_PIXELS = 256_000_000  # The largest phone cameras take 200 million.
MAX_FILE_BYTES = 1 << 30
MAX_ASPECT_RATIO = 1000  # Scaling the shorter side of a thinner strip would exhaust memory.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "HEIF")
HEIF_DECODERS = ("pillow_heif", "pi_heif")
HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
DARK_SHARE = 1 / 4  # Of the range: 14 bits in a file of 16.
BLANK_CONTRAST = 16
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# The kinds of warning about an image that can be read, with what each says and its remedy.
DARK, BLANK, CLIPPED, PAGES = "dark", "blank", "clipped", "pages"
STORED = "It is set when training or calibrating, and stored with the model."
SENTENCES = {
    DARK: (
        "use at most a quarter of their range of values, and so are nearly black",
        f"--value-range gives the values of black and white, such as 0 4095 for 12 bits. {STORED}",
    ),
    BLANK: (
        "are blank, since what is not transparent has the background's colour",
        f"--background sets another, such as black. {STORED}",
    ),
    CLIPPED: ("have values outside --value-range", "Those count as black or white."),
    PAGES: ("have several pages or frames", "Only the first is read."),
}

Encoded = bytes | Path
"""An image file, or its content."""
Decodable = Encoded | Image.Image | np.ndarray
"""An array is an image that is already resized and cropped for the model."""
Decoded = tuple[Image.Image, list[str]]
"""An RGB image, and the kinds of warning about it."""


class DamagedImage(TstError):
    """One image cannot be used. The message says why; the caller knows which."""


def decode(image: Decodable, geometry: Geometry) -> tuple[np.ndarray, list[str]]:
    """An image's pixels as a model takes them, and the kinds of warning about it."""
    if isinstance(image, np.ndarray):
        return image, []
    rgb, remarks = open_image(image, geometry)
    return geometry.apply(rgb), remarks


def open_image(encoded: Encoded | Image.Image, geometry: Geometry) -> Decoded:
    """An image in RGB, at its own size. `geometry` has the value range and the background."""
    try:
        if isinstance(encoded, Image.Image):  # Pillow reads its pixels only now.
            return _to_rgb(encoded, geometry)
        size = encoded.stat().st_size if isinstance(encoded, Path) else len(encoded)
        if not 0 < size <= MAX_FILE_BYTES:
            raise DamagedImage(f"over the limit of {MAX_FILE_BYTES >> 30} GiB a file" if size else "the file is empty")
        with PILLOW_UNLIMITED:
            return _open_file(encoded, geometry)
    except DamagedImage:
        raise
    except Exception as error:  # Decoders raise many types.
        raise DamagedImage(getattr(error, "strerror", None) or first_line(error)) from error


def _open_file(encoded: Encoded, geometry: Geometry) -> Decoded:
    try:
        return _open_whole_file(encoded, geometry)
    except (OSError, SyntaxError, ValueError) as error:
        if mended := _repaired(encoded.read_bytes() if isinstance(encoded, Path) else encoded):
            with suppress(OSError, SyntaxError, ValueError):
                first, *others = (_open_whole_file(content, geometry) for content in mended)
                if all(other[0].tobytes() == first[0].tobytes() for other in others):
                    return first
        if not isinstance(error, UnidentifiedImageError):
            raise
        if _is_heif(encoded) and "HEIF" not in _readable_formats():
            raise DamagedImage("a HEIC image needs its decoder. Run `pip install pillow-heif`") from None
        raise DamagedImage("not an image in a known format") from None


def _open_whole_file(encoded: Encoded, geometry: Geometry) -> Decoded:
    with Image.open(
        encoded if isinstance(encoded, Path) else io.BytesIO(encoded), formats=_readable_formats()
    ) as image:
        return _to_rgb(image, geometry)


def _to_rgb(image: Image.Image, geometry: Geometry) -> Decoded:
    """The image upright, with 8 bits a channel, and over the background where it is transparent."""
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise DamagedImage(
            f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels or sides of {MAX_ASPECT_RATIO}:1"
        )
    remarks = [PAGES] if _has_pages(image) else []
    # Pillow keeps only the upper 8 bits of 16-bit colour, and only the tiles say that there were more.
    was_deep = image.mode == "RGB" and any("RGB;16" in str(tile[3]) for tile in getattr(image, "tile", ()))
    zero_is_white = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    image.load()
    if (turn := _turn(image)) is not None:
        image = image.transpose(turn)
    if image.mode.startswith(("I", "F")) or was_deep:
        image = _to_eight_bits(image, geometry, zero_is_white, remarks)
    if image.has_transparency_data:
        image = _over_background(image.convert("RGBA"), geometry, remarks)
    return (image if image.mode == "RGB" else image.convert("RGB")), remarks


def _has_pages(image: Image.Image) -> bool:
    """Whether a file has several pictures. The preview or the depth map in a phone's JPEG does not count."""
    with suppress(Exception):  # A fault in a later page does not harm the first.
        return image.format != "MPO" and getattr(image, "is_animated", False)
    return False


def _turn(image: Image.Image) -> Image.Transpose | None:
    """The turn that EXIF data asks for. Pillow's `exif_transpose` writes that data anew, and fails on odd entries."""
    with suppress(Exception):  # Viewers show such an image as it is stored.
        return UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _to_eight_bits(image: Image.Image, geometry: Geometry, zero_is_white: bool, remarks: list[str]) -> Image.Image:
    values = np.asarray(image, dtype=np.float32) * (257 if image.mode == "RGB" else 1)
    least, most = values.min(), values.max()
    if np.isnan(most):
        raise DamagedImage("some of its values are NaN")
    usual = 1 if image.mode == "F" else 255 if image.mode == "I" and most <= 255 else 65535
    black, white = geometry.value_range or (0, usual)
    if not black <= least <= most <= white:
        if geometry.value_range is None:
            raise DamagedImage(
                f"its values run from {least:g} to {most:g}, outside 0 to {white}. "
                "Give those of black and white with --value-range, when training or calibrating"
            )
        remarks.append(CLIPPED)
    elif geometry.value_range is None and 0 < most <= DARK_SHARE * white:
        remarks.append(DARK)
    pixels = ((values.clip(black, white) - black) * (255 / (white - black))).round().astype(np.uint8)
    return Image.fromarray(255 - pixels if zero_is_white else pixels)


def _over_background(image: Image.Image, geometry: Geometry, remarks: list[str]) -> Image.Image:
    flat = Image.alpha_composite(Image.new("RGBA", image.size, geometry.background or "white"), image)
    if np.min(image.getchannel("A").getextrema()) < 128 and np.ptp(flat.getextrema(), axis=1).max() < BLANK_CONTRAST:
        remarks.append(BLANK)
    return flat


@functools.cache
def _readable_formats() -> list[str]:
    Image.init()
    for name in HEIF_DECODERS:
        with suppress(ImportError):
            importlib.import_module(name).register_heif_opener()
    return [name for name in FORMATS if name in Image.OPEN]


@contextmanager
def _without_pillows_limit() -> Iterator[None]:
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit


PILLOW_UNLIMITED = SharedContext(_without_pillows_limit)
"""A context without Pillow's limit on pixels. Ours is higher, and `_to_rgb` checks it from the header."""


def _is_heif(encoded: Encoded) -> bool:
    with encoded.open("rb") if isinstance(encoded, Path) else io.BytesIO(encoded) as file:
        start = file.read(12)
    return start[4:8] == b"ftyp" and start[8:] in HEIF_BRANDS


# Files that Pillow refuses although every pixel is there. Its LOAD_TRUNCATED_IMAGES would invent missing pixels too.


PNG_START = b"\x89PNG\r\n\x1a\n"
PNG_CHUNKS_THAT_SHOW = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND")
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
JPEG_FRAMES = (b"\xff\xc0\0", b"\xff\xc1\0", b"\xff\xc2\0")
JPEG_SCAN = rb"\xff\xda\0.([\1-\4])"
FILLER_BYTES = 64


def _repaired(content: bytes) -> list[bytes]:
    """Mended copies of a file. They count only if all give the same pixels.

    A JPEG gets its end marker after different fillers, so that a pixel which is missing would differ.
    """
    if content.startswith(JPEG_START) and _has_every_scan(content):
        return [content + filler * FILLER_BYTES + JPEG_END for filler in (b"\x00", b"\x5a", b"\xb7")]
    mended = _without_text_chunks(content) if content.startswith(PNG_START) else None
    return [mended] if mended else []


def _has_every_scan(jpeg: bytes) -> bool:
    """Whether a JPEG has all its scans. A progressive one that is cut between two decodes, to a blurred picture."""
    frame = jpeg[max(jpeg.rfind(marker) for marker in JPEG_FRAMES) :]  # An earlier one is the thumbnail's.
    finished = 0
    for scan in re.finditer(JPEG_SCAN, frame, re.DOTALL):
        channels = scan[1][0]
        if len(band := frame[scan.end() + 2 * channels :][:3]) == 3 and not band[2] & 15:  # No lower bits follow.
            finished += channels * (band[1] - band[0] + 1)
    return len(frame) > 9 and finished >= 64 * frame[9]


def _without_text_chunks(content: bytes) -> bytes | None:
    """A PNG with only the chunks that its picture depends on, or None if one of those is damaged."""
    kept, start = [PNG_START], len(PNG_START)
    while start + 12 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, start)
        chunk = content[start : start + length + 12]
        if kind in PNG_CHUNKS_THAT_SHOW:
            if zlib.crc32(chunk[4:-4]).to_bytes(4) != chunk[-4:]:
                return None
            kept.append(chunk)
        start += len(chunk)
    return b"".join(kept)


# Warnings and errors about a whole set of images. Each kind is said once.


class ImageWarnings:
    """Warnings about a whole set of images: a count and an example of each kind."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, image: str, kinds: Iterable[str]) -> None:
        for kind in kinds:
            self._counts[kind] += 1
            self._examples.setdefault(kind, printable(image))

    def sentences(self) -> list[str]:
        return [
            f"{self._counts[kind]:,} of the images, such as {self._examples[kind]}, {fact}. {remedy}"
            for kind, (fact, remedy) in SENTENCES.items()
            if kind in self._counts
        ]


class FirstImageWarnings:
    """Warnings about images that come one at a time, where the first of each kind stands for all."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn(self, image: str, kinds: Iterable[str]) -> None:
        for kind in sorted(set(kinds) - self._said):
            self._said.add(kind)
            fact, remedy = SENTENCES[kind]
            warn(f"{printable(image)}, and perhaps later images, {fact}. {remedy}")


def report_damaged(problems: list[str], skip: bool) -> None:
    listing = "".join(f"\n  {problem}" for problem in sorted(problems))
    if problems and not skip:
        raise TstError(f"Cannot read {len(problems)} of the images. Mend them, or pass --skip-damaged:{listing}")
    if problems:
        say(f"Skipping {len(problems)} of the images:{listing}")


# Which files under a folder are images.


def entries(folder: Path) -> Iterator[Path]:
    """A folder's entries in order, without hidden and system files. A million paths at once would take a gigabyte."""
    names = [name for name in os.listdir(folder) if name[0] != "." and name.lower() not in SYSTEM_FILES]  # noqa: PTH208
    names.sort(key=lambda name: unicodedata.normalize("NFC", name))
    return (folder / name for name in names)


def walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files below a folder, in order and through links."""
    ancestors = ancestors or frozenset(parent.resolve() for parent in Path(os.path.abspath(folder)).parents)  # noqa: PTH100
    if (real := folder.resolve()) in ancestors:  # A link back to a parent.
        return
    for path in entries(folder):
        yield from walk(path, ancestors | {real}) if path.is_dir() else [path]


def has_image_suffix(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_image(path: Path) -> bool:
    """Whether a file is an image: by its extension, or by its first bytes if it has none, as `scan.001`."""
    if has_image_suffix(path):
        return True
    if (path.suffix[1:2].isalpha() and len(path.suffix) <= 5) or not path.is_file():
        return False
    with suppress(Exception), PILLOW_UNLIMITED, Image.open(path, formats=_readable_formats()):
        return True
    with suppress(OSError):
        return _is_heif(path)
    return False


def each_image(folder: Path) -> Iterator[Path]:
    return filter(is_image, walk(folder))


def image_files(folder: Path) -> list[Path]:
    return list(each_image(folder))


def loose_images(folder: Path) -> Iterator[Path]:
    return filter(is_image, entries(folder))
