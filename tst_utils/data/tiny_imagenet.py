"""Tiny ImageNet's official archive, zipped or unpacked, read in place."""

import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from tst_utils.data.decoding import EncodedSource, FileSource
from tst_utils.data.images import Source
from tst_utils.data.pixels import Encoded
from tst_utils.errors import TstError, reading, some
from tst_utils.storage.digests import digest

FOLDER = "tiny-imagenet-200"


class ZipSource(EncodedSource):
    def __init__(
        self, path: Path, members: list[zipfile.ZipInfo], labels: np.ndarray, classes: tuple[str, ...]
    ) -> None:
        super().__init__(str(path), labels, classes)
        self._path, self._members = path, members

    def encoded(self, rows: np.ndarray) -> Iterable[Encoded]:
        with reading(self._path, "Download it again."), zipfile.ZipFile(self._path) as archive:
            yield from (archive.read(self._members[row]) for row in rows)

    def content_digest(self, rows: np.ndarray, cache: Path) -> str:
        return digest([(self._members[row].CRC, self._members[row].file_size) for row in rows])

    def describe(self, row: int) -> str:
        return f"{self._path}, {self._members[row].filename}"


def _index(
    place: Path, split: str, names: Iterable[str], read: Callable[[str], bytes]
) -> tuple[list[str], np.ndarray, tuple[str, ...]]:
    """The split's images in an order that does not depend on the layout, their labels, and the classes."""
    classes = tuple(read("wnids.txt").decode("utf-8-sig").split())
    paths = (name.split("/") for name in names if name.lower().endswith(".jpeg"))
    images = sorted(
        (parts for parts in paths if parts[0] == split and parts[-1][0] != "."), key=lambda parts: parts[-1]
    )
    if split == "train":
        wnids = {parts[-1]: parts[1] for parts in images}
    else:
        lines = read("val/val_annotations.txt").decode("utf-8-sig").splitlines()
        wnids = {cells[0]: cells[1] for line in lines if (cells := line.split())}
        if unmatched := sorted(wnids.keys() ^ {parts[-1] for parts in images}):
            raise TstError(f"In {place}, val_annotations.txt and the images disagree on {some(unmatched)}.")
    images = [parts for parts in images if wnids[parts[-1]] in classes]
    labels = np.array([classes.index(wnids[parts[-1]]) for parts in images])
    if absent := [wnid for label, wnid in enumerate(classes) if label not in labels]:
        raise TstError(f"{place} has no {split} images of {some(absent)}, which wnids.txt lists.")
    return ["/".join(parts) for parts in images], labels, classes


def tiny_imagenet_files(root: Path, split: str) -> Source | None:
    for folder in (root, root / FOLDER):
        if (folder / "wnids.txt").is_file():
            return _from_folder(folder, split)
    return next((_from_zip(path, split) for path in (root, root / f"{FOLDER}.zip") if path.is_file()), None)


def _from_folder(folder: Path, split: str) -> Source:
    with reading(folder):
        found = (path.relative_to(folder).as_posix() for path in (folder / split).rglob("*"))
        names, labels, classes = _index(folder, split, found, lambda name: (folder / name).read_bytes())
    return FileSource(str(folder / split), [str(folder / name) for name in names], labels, classes)


def _from_zip(path: Path, split: str) -> Source:
    with reading(path, "It must be Tiny ImageNet's zip archive, whole."), zipfile.ZipFile(path) as archive:
        lists = [name for name in archive.namelist() if Path(name).name == "wnids.txt"]
        if not lists:
            raise TstError(f"{path} has no wnids.txt, so it is not Tiny ImageNet's archive.")
        prefix = lists[0].removesuffix("wnids.txt")
        found = (name.removeprefix(prefix) for name in archive.namelist())
        names, labels, classes = _index(path, split, found, lambda name: archive.read(prefix + name))
        return ZipSource(path, [archive.getinfo(prefix + name) for name in names], labels, classes)
