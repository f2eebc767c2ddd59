"""The built-in data sets in the files that their authors distribute, read in place.

Each reader gives one split, or None if the files are not in the folder `root`.
"""

import io
import pickle
import tarfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.data.images import ArraySource, EncodedSource, ImageFiles, Source, StoredImages
from tst_utils.data.pixels import Encoded
from tst_utils.errors import TstError, reading, some
from tst_utils.storage.files import digest


def cifar10_files(root: Path, split: str) -> Source | None:
    batches = [f"data_batch_{number}" for number in range(1, 6)] if split == "train" else ["test_batch"]
    return _cifar(root, "cifar-10-batches-py", "cifar-10-python.tar.gz", ["batches.meta", *batches], "label")


def cifar100_files(root: Path, split: str) -> Source | None:
    return _cifar(root, "cifar-100-python", "cifar-100-python.tar.gz", ["meta", split], "fine_label")


def _cifar(root: Path, folder: str, archive: str, files: list[str], label: str) -> Source | None:
    """The images of some batches, from their folder or its archive. The first of the `files` names the classes."""
    folders = [place for place in (root / folder, root) if (place / files[0]).is_file()]
    if not (folders or (root / archive).is_file()):
        return None
    place = folders[0] if folders else root / archive
    with reading(place, "Download it again."):
        meta, *batches = (_ArraysOnly(io.BytesIO(raw), encoding="latin1").load() for raw in _contents(place, files))
        images = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        labels = np.concatenate([batch[f"{label}s"] for batch in batches])
        return ArraySource(str(place), images, labels, tuple(meta[f"{label}_names"]))


def _contents(place: Path, files: list[str]) -> list[bytes]:
    """The bytes of some files in a folder or a tar archive."""
    if place.is_dir():
        return [(place / name).read_bytes() for name in files]
    with tarfile.open(place) as archive:
        wanted = (member for member in archive if Path(member.name).name in files)
        found = {Path(member.name).name: file.read() for member in wanted if (file := archive.extractfile(member))}
    return [found[name] for name in files]


class _ArraysOnly(pickle.Unpickler):
    """A reader of CIFAR's pickles that builds their arrays, and refuses to call anything else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in {("numpy", "ndarray"), ("numpy", "dtype"), ("_codecs", "encode")}:
            return super().find_class(module, name)
        if module in ("numpy.core.multiarray", "numpy._core.multiarray") and name == "_reconstruct":
            return super().find_class("numpy._core.multiarray", name)
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def svhn_files(root: Path, split: str) -> Source | None:
    if not (path := root / f"{split}_32x32.mat").is_file():
        return None
    import scipy.io

    with reading(path, "Download it again."):
        content = scipy.io.loadmat(path)
        digits = content["y"].ravel() % 10  # The files call the digit 0 class 10.
        return ArraySource(str(path), content["X"].transpose(3, 0, 1, 2), digits, tuple("0123456789"))


def tiny_imagenet_files(root: Path, split: str) -> Source | None:
    for folder in (root, root / "tiny-imagenet-200"):
        if (folder / "wnids.txt").is_file():
            return _tiny_imagenet_folder(folder, split)
    archives = (root, root / "tiny-imagenet-200.zip")
    return next((_tiny_imagenet_zip(path, split) for path in archives if path.is_file()), None)


def _tiny_imagenet_folder(folder: Path, split: str) -> Source:
    with reading(folder):
        found = (path.relative_to(folder).as_posix() for path in (folder / split).rglob("*"))
        names, labels, classes = _tiny_imagenet_index(folder, split, found, lambda name: (folder / name).read_bytes())
    return EncodedSource(ImageFiles(str(folder / split), [str(folder / name) for name in names]), labels, classes)


def _tiny_imagenet_zip(path: Path, split: str) -> Source:
    with reading(path, "It must be Tiny ImageNet's zip archive, whole."), zipfile.ZipFile(path) as archive:
        lists = [name for name in archive.namelist() if Path(name).name == "wnids.txt"]
        if not lists:
            raise TstError(f"{path} has no wnids.txt, so it is not Tiny ImageNet's archive.")
        prefix = lists[0].removesuffix("wnids.txt")
        found = (name.removeprefix(prefix) for name in archive.namelist())
        names, labels, classes = _tiny_imagenet_index(path, split, found, lambda name: archive.read(prefix + name))
        return EncodedSource(_ZipMembers(path, [archive.getinfo(prefix + name) for name in names]), labels, classes)


def _tiny_imagenet_index(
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


class _ZipMembers(StoredImages):
    def __init__(self, path: Path, members: list[zipfile.ZipInfo]) -> None:
        self.name, self._path, self._members = str(path), path, members

    def encoded(self, rows: np.ndarray) -> Iterable[Encoded]:
        with reading(self._path, "Download it again."), zipfile.ZipFile(self._path) as archive:
            yield from (archive.read(self._members[row]) for row in rows)

    def content_digest(self, rows: np.ndarray, cache: Path) -> str:
        return digest([(self._members[row].CRC, self._members[row].file_size) for row in rows])

    def describe(self, row: int) -> str:
        return f"{self._path}, {self._members[row].filename}"
