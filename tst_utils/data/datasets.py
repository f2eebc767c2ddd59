"""The built-in data sets: what the paper does with each, and how each is found and read."""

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
from tst_utils.data.as_is import AS_IS_SETTINGS, read_parquet_as_is
from tst_utils.data.classes import with_crab_respelt
from tst_utils.data.hub import is_disk_full, missing_shards
from tst_utils.data.images import ArraySource, ImageFiles, Source, StoredImages
from tst_utils.errors import NotAvailable, TstError, first_line, reading, some
from tst_utils.storage.files import digest

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DEMO_SAMPLE = Path(__file__).parent / "demo_sample" / "fashion-mnist.npz"


@dataclass(frozen=True)
class DatasetSpec:
    """How a data set is normalised, split and tested, and where the Hub has it."""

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


# The files that the sets' authors distribute, read in place. A reader gives one split, or None if `root` lacks them.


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
    return Source(ImageFiles(str(folder / split), [str(folder / name) for name in names]), labels, classes)


def _tiny_imagenet_zip(path: Path, split: str) -> Source:
    with reading(path, "It must be Tiny ImageNet's zip archive, whole."), zipfile.ZipFile(path) as archive:
        lists = [name for name in archive.namelist() if Path(name).name == "wnids.txt"]
        if not lists:
            raise TstError(f"{path} has no wnids.txt, so it is not Tiny ImageNet's archive.")
        prefix = lists[0].removesuffix("wnids.txt")
        found = (name.removeprefix(prefix) for name in archive.namelist())
        names, labels, classes = _tiny_imagenet_index(path, split, found, lambda name: archive.read(prefix + name))
        return Source(_ZipMembers(path, [archive.getinfo(prefix + name) for name in names]), labels, classes)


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

    def encoded(self, rows: np.ndarray) -> Iterable[bytes]:
        with reading(self._path, "Download it again."), zipfile.ZipFile(self._path) as archive:
            yield from (archive.read(self._members[row]) for row in rows)

    def content_digest(self, rows: np.ndarray, cache: Path) -> str:
        return digest([(self._members[row].CRC, self._members[row].file_size) for row in rows])

    def describe(self, row: int) -> str:
        return f"{self._path}, {self._members[row].filename}"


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
    """The `train`, `test` or `held_out` images of the sample of Fashion-MNIST that ships in the package."""
    with np.load(DEMO_SAMPLE) as sample:
        gray = np.pad(sample[f"{part}_images"], ((0, 0), (2, 2), (2, 2)))
        classes = tuple(sample["classes"].tolist())
        return ArraySource(f"demo ({part})", gray[..., None].repeat(3, -1), sample[f"{part}_labels"], classes)


def built_in_source(name: str, split: str, data_dir: Path | None, may_fetch: bool) -> Source:
    """One split of a built-in data set: from its original files or parquet files in `data_dir`, or from the Hub."""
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
                    return built_in_parquet(files)
    if spec.hub_id is None:
        raise NotAvailable(f"{name} is not on the Hub. Pass --data-dir DIR, where DIR has its files.")
    return built_in_parquet(_hub_files(name, spec.hub_id, f"{spec.hub_folder}/{pattern}", data_dir, may_fetch))


def built_in_parquet(files: list[Path]) -> Source:
    """One split of a built-in data set, from its parquet files."""
    source = read_parquet_as_is(files, AS_IS_SETTINGS).sources["train"]
    source.classes = with_crab_respelt(source.classes)
    return source


def _hub_files(name: str, hub_id: str, pattern: str, data_dir: Path | None, may_fetch: bool) -> list[Path]:
    """One split's files, from the Hub's cache or else from the Hub. SVHN's unused `extra` alone is 1 GB."""
    from huggingface_hub import snapshot_download

    problem = "it has no such files"
    for offline in (True, False) if may_fetch else (True,):
        try:
            if not offline:
                say(f"Fetching {pattern} of {hub_id} from the Hub.")
            folder = snapshot_download(hub_id, repo_type="dataset", allow_patterns=pattern, local_files_only=offline)
        except Exception as error:
            if is_disk_full(error):
                raise
            problem = first_line(error.__cause__ or error)
            continue
        if (files := sorted(Path(folder).glob(pattern))) and not missing_shards(files):
            return files
    raise NotAvailable(
        f"{name} is not {f'in {data_dir}' if data_dir else 'on disk'}, and the Hub did not give {hub_id} ({problem}).\n"
        f"Run again, or pass --data-dir DIR, where DIR has {name}/{pattern} or the data set's original files."
    )
