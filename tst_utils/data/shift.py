"""Shifted test sets: CIFAR-10-C and CIFAR-100-C, or synthetic corruptions."""

import hashlib
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tst_utils.config.names import SEVERITIES, corruption_names
from tst_utils.console import progress, say, size_on_disk
from tst_utils.data.corruptions import CorruptedSet
from tst_utils.data.groups import stratified_sample
from tst_utils.data.images import ImageSet
from tst_utils.data.splits import DatasetLoader
from tst_utils.errors import NotAvailable, TstError, first_line, reading
from tst_utils.storage.arrays import map_array
from tst_utils.storage.cache import mark_used
from tst_utils.storage.files import atomic_path, require_disk, waiting_lock
from tst_utils.version import VERSION

TIMEOUT_SECONDS = 60
TRANSFERS = 3  # How often a transfer that breaks off is taken up. urllib3 repeats a request that is refused.
BLOCK_BYTES = 1 << 16

ShiftSets = dict[tuple[str, int], ImageSet]
"""The test images under each corruption and severity."""


@dataclass(frozen=True)
class Benchmark:
    """The published archive of a data set's corrupted test images."""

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


def official_sets(dataset: str, corruptions: Sequence[str], loader: DatasetLoader, may_download: bool) -> ShiftSets:
    if dataset not in BENCHMARKS:
        raise NotAvailable(f"{dataset} has no official shifted test set. Pass --shift synthetic.")
    names = corruption_names(corruptions, dataset)
    folder = benchmark_folder(dataset, loader, may_download)
    remedy = f"Unpack the archive again, or remove {folder} and pass --shift official."
    with reading(folder / "labels.npy", remedy):
        labels = np.load(folder / "labels.npy").astype(np.int64).reshape(len(SEVERITIES), -1)
        if labels.min() < 0 or labels.max() >= BENCHMARKS[dataset].classes:
            raise ValueError(f"its labels are not those of {dataset}")
    rows = stratified_sample(labels[0], loader.limit, loader.split_seed)
    sets = {}
    for name in names:
        with reading(folder / f"{name}.npy", remedy):
            store = map_array(folder / f"{name}.npy")
            if store.dtype != np.uint8 or store.shape != (labels.size, 32, 32, 3):
                raise ValueError(f"it holds {store.dtype} of {store.shape}, not uint8 of {(labels.size, 32, 32, 3)}")
        for block, severity in enumerate(SEVERITIES):
            sets[name, severity] = ImageSet(store, block * labels.shape[1] + rows, labels[block, rows])
    return sets


def benchmark_folder(dataset: str, loader: DatasetLoader, may_download: bool) -> Path:
    """The folder with a data set's corrupted test images. All processes must call this, and one fetches it."""
    return loader.processes.main_first(lambda: _find_or_fetch(BENCHMARKS[dataset], loader, may_download))


def _find_or_fetch(benchmark: Benchmark, loader: DatasetLoader, may_download: bool) -> Path:
    ours = loader.cache / "downloads" / benchmark.name
    theirs = [loader.data / benchmark.name] if loader.data else []
    if loader.data and loader.data.name == benchmark.name:
        theirs.append(loader.data)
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
        if their_archive and _md5(their_archive) != benchmark.md5:
            raise TstError(f"{their_archive} has the wrong md5 checksum. Download it again from {benchmark.url}.")
        if not archive.exists():
            _download(benchmark, archive)
        _unpack(archive, ours)
        if not their_archive:
            archive.unlink()
    return ours


def _download(benchmark: Benchmark, path: Path) -> None:
    """Fetch an archive to `path`. What arrived before a failure is kept, and the next call asks for the rest."""
    import requests

    url, part = benchmark.url, path.with_name(f"{path.name}.part")
    otherwise = f"\nOr put {path.name} in --data-dir, or pass --shift synthetic."
    part.touch()
    say(f"Downloading {url} ({size_on_disk(benchmark.size)}).")
    problem = "the connection closed early"
    for _ in range(TRANSFERS):
        if part.stat().st_size >= benchmark.size:
            break
        try:
            _fetch_rest(url, part, benchmark.size)
        except requests.HTTPError as error:
            raise NotAvailable(f"Cannot download {url}: {first_line(error)}.{otherwise}") from error
        except requests.RequestException as error:
            problem = first_line(error)
    if (have := part.stat().st_size) < benchmark.size:
        raise NotAvailable(
            f"The download of {url} stopped at {size_on_disk(have)} ({problem}). Run again to resume.{otherwise}"
        )
    if _md5(part) != benchmark.md5:
        part.unlink()
        raise NotAvailable(f"The download of {url} has the wrong md5 checksum, and was removed. Run again.{otherwise}")
    part.replace(path)


def _fetch_rest(url: str, part: Path, size: int) -> None:
    import requests
    from requests.adapters import HTTPAdapter
    from urllib3 import Retry

    # A machine without a network fails to connect, and should soon learn that: so fewer tries there.
    passing = (408, 429, 500, 502, 503, 504)
    retry = Retry(total=6, connect=2, read=2, status_forcelist=passing, backoff_factor=0.5, raise_on_status=False)
    headers = {"User-Agent": f"tst-calibration/{VERSION}", "Accept-Encoding": "identity"}
    if have := part.stat().st_size:
        headers["Range"] = f"bytes={have}-"
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=retry))
        with session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
            response.raise_for_status()
            resumed = response.status_code == 206  # Any other success sends the file from its start.
            with part.open("ab" if resumed else "wb") as file, progress("download", size, have * resumed) as bar:
                for block in response.iter_content(BLOCK_BYTES):
                    bar.advance(file.write(block))
                    if file.tell() > size:
                        return


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _unpack(archive: Path, folder: Path) -> None:
    """Unpack an archive's regular files side by side into `folder`, whatever their paths in it."""
    with atomic_path(folder) as scratch, reading(archive, "Download it again."), tarfile.open(archive) as tar:
        scratch.mkdir()
        files = [member.replace(name=Path(member.name).name) for member in tar if member.isfile()]
        tar.extractall(scratch, files, filter="data")
