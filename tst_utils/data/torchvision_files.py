"""The CIFAR and SVHN files that torchvision downloads, read in place."""

import io
import pickle
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.data.images import ArraySource, Source
from tst_utils.errors import reading


class _ArraysOnly(pickle.Unpickler):
    """CIFAR is distributed as pickles. This builds their arrays, and refuses to call anything else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in {("numpy", "ndarray"), ("numpy", "dtype"), ("_codecs", "encode")}:
            return super().find_class(module, name)
        if module in ("numpy.core.multiarray", "numpy._core.multiarray") and name == "_reconstruct":
            return super().find_class("numpy._core.multiarray", name)
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


@dataclass(frozen=True)
class CifarFiles:
    folder: str
    archive: str
    batches: dict[str, list[str]]
    meta: str
    prefix: str

    def __call__(self, root: Path, split: str) -> Source | None:
        places = [place for place in (root / self.folder, root) if (place / self.meta).is_file()]
        if not (places or (root / self.archive).is_file()):
            return None
        place = places[0] if places else root / self.archive
        with reading(place, "Download it again."):
            meta, *batches = (
                _ArraysOnly(io.BytesIO(raw), encoding="latin1").load() for raw in self._read(place, split)
            )
            images = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            labels = np.concatenate([batch[f"{self.prefix}labels"] for batch in batches])
            return ArraySource(f"{place} ({split})", images, labels, tuple(meta[f"{self.prefix}label_names"]))

    def _read(self, place: Path, split: str) -> list[bytes]:
        names = [self.meta, *self.batches[split]]
        if place.is_dir():
            return [(place / name).read_bytes() for name in names]
        with tarfile.open(place) as archive:
            wanted = (member for member in archive if Path(member.name).name in names)
            found = {Path(member.name).name: file.read() for member in wanted if (file := archive.extractfile(member))}
        return [found[name] for name in names]


cifar10_files = CifarFiles(
    "cifar-10-batches-py",
    "cifar-10-python.tar.gz",
    {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]},
    "batches.meta",
    "",
)
cifar100_files = CifarFiles(
    "cifar-100-python", "cifar-100-python.tar.gz", {"train": ["train"], "test": ["test"]}, "meta", "fine_"
)


def svhn_files(root: Path, split: str) -> Source | None:
    if not (path := root / f"{split}_32x32.mat").is_file():
        return None
    import scipy.io

    with reading(path, "Download it again."):
        content = scipy.io.loadmat(path)
        digits = content["y"].ravel() % 10  # The files call the digit 0 class 10.
        return ArraySource(str(path), content["X"].transpose(3, 0, 1, 2), digits, tuple("0123456789"))
