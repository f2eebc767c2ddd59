"""Shifted test sets: CIFAR-10-C and CIFAR-100-C, or synthetic corruptions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tst_utils.config.names import SEVERITIES, corruption_names
from tst_utils.data.corruptions import CorruptedSet
from tst_utils.data.download import download, file_md5, unpack_folder
from tst_utils.data.groups import stratified_sample
from tst_utils.data.images import ImageSet
from tst_utils.data.splits import DataAccess
from tst_utils.errors import NotAvailable, TstError, reading
from tst_utils.storage.arrays import map_array
from tst_utils.storage.cache import mark_used
from tst_utils.storage.files import require_disk, waiting_lock

ShiftSets = dict[tuple[str, int], ImageSet]


@dataclass(frozen=True)
class Benchmark:
    name: str
    url: str
    size: int
    md5: str
    classes: int


BENCHMARKS = {
    "cifar10": Benchmark(
        "CIFAR-10-C",
        "https://zenodo.org/records/2535967/files/CIFAR-10-C.tar",
        2_918_471_680,
        "56bf5dcef84df0e2308c6dcbcbbd8499",
        10,
    ),
    "cifar100": Benchmark(
        "CIFAR-100-C",
        "https://zenodo.org/records/3555552/files/CIFAR-100-C.tar",
        2_918_473_216,
        "11f0ed0f1191edbf9fa23466ae6021d3",
        100,
    ),
}


def synthetic_sets(test: ImageSet, corruptions: Sequence[str]) -> ShiftSets:
    names = corruption_names(corruptions, None)
    return {(name, severity): CorruptedSet.of(test, name, severity) for name in names for severity in SEVERITIES}


def official_sets(dataset: str, corruptions: Sequence[str], access: DataAccess, may_download: bool) -> ShiftSets:
    if dataset not in BENCHMARKS:
        raise NotAvailable(f"{dataset} has no official shifted test set. Pass --shift synthetic.")
    names = corruption_names(corruptions, dataset)
    folder = benchmark_folder(dataset, access, may_download)
    remedy = f"Unpack the archive again, or remove {folder} and pass --shift official."
    with reading(folder / "labels.npy", remedy):
        labels = np.load(folder / "labels.npy").astype(np.int64).reshape(len(SEVERITIES), -1)
        if labels.min() < 0 or labels.max() >= BENCHMARKS[dataset].classes:
            raise ValueError(f"its labels are not those of {dataset}")
    rows = stratified_sample(labels[0], access.limit, access.split_seed)
    sets = {}
    for name in names:
        with reading(folder / f"{name}.npy", remedy):
            store = map_array(folder / f"{name}.npy")
            if store.dtype != np.uint8 or store.shape != (labels.size, 32, 32, 3):
                raise ValueError(f"it holds {store.dtype} of {store.shape}, not uint8 of {(labels.size, 32, 32, 3)}")
        for block, severity in enumerate(SEVERITIES):
            sets[name, severity] = ImageSet(store, block * labels.shape[1] + rows, labels[block, rows])
    return sets


def benchmark_folder(dataset: str, access: DataAccess, may_download: bool) -> Path:
    """All processes must call this. One fetches, and all get its outcome."""
    return access.processes.main_first(lambda: _find_or_fetch(BENCHMARKS[dataset], access, may_download))


def _find_or_fetch(benchmark: Benchmark, access: DataAccess, may_download: bool) -> Path:
    ours = access.cache / "downloads" / benchmark.name
    theirs = [access.data / benchmark.name] if access.data else []
    if access.data and access.data.name == benchmark.name:
        theirs.append(access.data)
    if found := next((folder for folder in (*theirs, ours) if folder.is_dir()), None):
        if found == ours:
            mark_used(ours)
        return found
    their_archive = next((path for folder in theirs if (path := folder.with_suffix(".tar")).is_file()), None)
    if not (their_archive or may_download):
        raise NotAvailable(
            f"{benchmark.name} is not at hand. Pass --shift official to download it (2.9 GB), put it in --data-dir, "
            "or pass --shift synthetic."
        )
    with waiting_lock(ours):
        if ours.is_dir():
            return ours
        archive = their_archive or ours.with_suffix(".tar")
        fetched = sum(path.stat().st_size for path in ours.parent.glob(f"{benchmark.name}.tar*"))
        require_disk(ours.parent, benchmark.size * (1 if their_archive else 2) - fetched, benchmark.name)
        if their_archive and file_md5(their_archive) != benchmark.md5:
            raise TstError(f"{their_archive} has the wrong md5 checksum. Download it again from {benchmark.url}.")
        if not archive.exists():
            try:
                download(benchmark.url, archive, benchmark.size, benchmark.md5)
            except NotAvailable as error:
                raise NotAvailable(
                    f"{error}\nOr put {archive.name} in --data-dir, or pass --shift synthetic."
                ) from error
        unpack_folder(archive, ours)
        if not their_archive:
            archive.unlink()
    return ours
