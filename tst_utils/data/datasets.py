"""The built-in data sets: what the paper does with each, and how each is found and read."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tst_utils.console import say
from tst_utils.data.as_is import AS_IS_SETTINGS, read_parquet_as_is
from tst_utils.data.classes import with_crab_respelt
from tst_utils.data.hub import is_disk_full, missing_shards
from tst_utils.data.images import ArraySource, Source
from tst_utils.data.original_files import cifar10_files, cifar100_files, svhn_files, tiny_imagenet_files
from tst_utils.errors import NotAvailable, first_line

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
