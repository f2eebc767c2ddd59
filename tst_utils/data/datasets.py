"""The built-in data sets: what the paper does with each, and how each is found and read."""

import errno
import io
import pickle
import tarfile
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.console import say
from tst_utils.data.classes import respelt
from tst_utils.data.download import retrying_hub_requests
from tst_utils.data.image_tables import built_in_parquet, missing_shards
from tst_utils.data.images import ArraySource, EncodedSource, FileSource, Source
from tst_utils.data.pixels import Encoded
from tst_utils.errors import NotAvailable, TstError, first_line, reading, some
from tst_utils.storage.files import digest

# The CIFAR and SVHN files that torchvision downloads, read in place.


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


# Tiny ImageNet's official archive, zipped or unpacked, read in place.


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


IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DEMO_SAMPLE = Path(__file__).parent / "demo_sample" / "fashion-mnist.npz"


@dataclass(frozen=True)
class DatasetSpec:
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    side: int = 32
    val_fraction: float = 0.2
    splits: tuple[str, ...] = ("train", "test")
    sizes: tuple[int, int, int] | None = None
    """Images in train, val and test, for planning without the data."""
    ood: tuple[str, ...] = ()
    hub_id: str | None = None
    hub_folder: str = "data"
    original_files: Callable[[Path, str], Source | None] = lambda root, split: None
    """Reads a split from the data set's original files under a folder, if they are there."""


DATASETS = {
    "cifar10": DatasetSpec(
        mean=(0.4914, 0.4822, 0.4465),
        std=(0.247, 0.243, 0.261),
        sizes=(40_000, 10_000, 10_000),
        ood=("svhn", "cifar100"),
        hub_id="uoft-cs/cifar10",
        hub_folder="plain_text",
        original_files=cifar10_files,
    ),
    "cifar100": DatasetSpec(
        mean=(0.5074, 0.4867, 0.4411),
        std=(0.2011, 0.1987, 0.2025),
        val_fraction=0.05,
        sizes=(47_500, 2_500, 10_000),
        ood=("svhn", "cifar10"),
        hub_id="uoft-cs/cifar100",
        hub_folder="cifar100",
        original_files=cifar100_files,
    ),
    "svhn": DatasetSpec(
        mean=(0.4914, 0.4822, 0.4465),
        std=(0.2023, 0.1994, 0.2010),
        sizes=(58_606, 14_651, 26_032),
        hub_id="ufldl-stanford/svhn",
        hub_folder="cropped_digits",
        original_files=svhn_files,
    ),
    "tiny-imagenet": DatasetSpec(
        side=64,
        sizes=(100_000, 5_000, 5_000),
        splits=("train", "val"),
        hub_id="zh-plus/tiny-imagenet",
        original_files=tiny_imagenet_files,
    ),
    "demo": DatasetSpec(mean=(0.21,) * 3, std=(0.33,) * 3, sizes=(3_996, 999, 2_970), ood=("demo-held-out",)),
}


def dataset_spec(name: str) -> DatasetSpec:
    """A built-in set's facts, or the defaults for a user's data."""
    return DATASETS.get(name, DatasetSpec())


def demo_source(part: str) -> Source:
    with np.load(DEMO_SAMPLE) as sample:
        gray = np.pad(sample[f"{part}_images"], ((0, 0), (2, 2), (2, 2)))
        classes = tuple(sample["classes"].tolist())
        return ArraySource(f"demo ({part})", gray[..., None].repeat(3, -1), sample[f"{part}_labels"], classes)


def built_in_source(name: str, split: str, data_dir: Path | None, may_fetch: bool) -> Source:
    spec = DATASETS[name]
    if name == "demo":
        return demo_source(split)
    pattern = f"{'valid' if split == 'val' else split}-*.parquet"
    if data_dir is not None:
        if data_dir.is_file() and name != "tiny-imagenet":
            raise NotAvailable(f"--data-dir must be a folder for {name}, and {data_dir} is a file.")
        for root in (data_dir / name, data_dir / name.upper(), data_dir):
            if source := spec.original_files(root, split):
                return source
            # Every Hub set has files called train-*.parquet, so only a folder's name says which set it holds.
            folders = [root / spec.hub_folder, root] if root.name == name else []
            if spec.hub_folder != "data":
                folders.append(root / spec.hub_folder)
            for folder in folders:
                if files := sorted(folder.glob(pattern)):
                    return _from_parquet(files)
    if spec.hub_id is None:
        raise NotAvailable(f"{name} is not on the Hub. Pass --data-dir DIR, where DIR has its files.")
    return _from_parquet(_hub_files(name, spec.hub_id, f"{spec.hub_folder}/{pattern}", data_dir, may_fetch))


def _from_parquet(files: list[Path]) -> Source:
    source = built_in_parquet(files)
    source.classes = respelt(source.classes)
    return source


def _hub_files(name: str, hub_id: str, pattern: str, data_dir: Path | None, may_fetch: bool) -> list[Path]:
    """Only this split's files: SVHN's `extra` alone is 1 GB."""
    from huggingface_hub import snapshot_download

    problem = "it has no such files"
    for offline in (True, False) if may_fetch else (True,):
        try:
            if not offline:
                say(f"Fetching {pattern} of {hub_id} from the Hub.")
            with retrying_hub_requests():
                folder = snapshot_download(
                    hub_id, repo_type="dataset", allow_patterns=pattern, local_files_only=offline
                )
        except Exception as error:
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                raise
            problem = first_line(error.__cause__ or error)
            continue
        if (files := sorted(Path(folder).glob(pattern))) and not missing_shards(files):
            return files
    raise NotAvailable(
        f"{name} is not {f'in {data_dir}' if data_dir else 'on disk'}, and the Hub did not give {hub_id} ({problem}).\n"
        f"Pass --data-dir DIR, where DIR has {name}/{pattern} or the data set's original files."
    )
