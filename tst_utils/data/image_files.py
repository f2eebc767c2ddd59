"""Which files under a folder are images."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from tst_utils.data.pixels import starts_like_an_image

IMAGE_SUFFIXES = frozenset(
    {
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".png",
        ".webp",
        ".tif",
        ".tiff",
        ".bmp",
        ".gif",
        ".ppm",
        ".pgm",
        ".avif",
        ".jp2",
    }
    | {".heic", ".heif"}
)
SYSTEM_FILES = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"})


def entries(folder: Path) -> Iterator[Path]:
    """Only the names are held, since a million paths would take a gigabyte."""
    names = [name for name in os.listdir(folder) if name[0] != "." and name.lower() not in SYSTEM_FILES]  # noqa: PTH208
    names.sort(key=lambda name: unicodedata.normalize("NFC", name))
    return (folder / name for name in names)


def walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    ancestors = ancestors or frozenset(parent.resolve() for parent in Path(os.path.abspath(folder)).parents)  # noqa: PTH100
    if (real := folder.resolve()) in ancestors:  # A link back to a parent.
        return
    for path in entries(folder):
        yield from walk(path, ancestors | {real}) if path.is_dir() else [path]


def has_image_suffix(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_image(path: Path) -> bool:
    """By its extension, or without one, by its first bytes. `scan.001` has none."""
    if has_image_suffix(path):
        return True
    if (path.suffix[1:2].isalpha() and len(path.suffix) <= 5) or not path.is_file():
        return False
    return starts_like_an_image(path)


def each_image(folder: Path) -> Iterator[Path]:
    return filter(is_image, walk(folder))


def image_files(folder: Path) -> list[Path]:
    return list(each_image(folder))


def loose_images(folder: Path) -> Iterator[Path]:
    return filter(is_image, entries(folder))
