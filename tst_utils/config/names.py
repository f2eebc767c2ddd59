"""The names that flags take, known here so that a misspelling is caught before torch loads."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from tst_utils.errors import TstError, unknown_name

LossName = Literal["ce", "fl", "fla"]
Criterion = Literal["loss", "nll", "accuracy", "ece", "last"]
Precision = Literal["auto", "fp32", "fp16", "bf16"]
CalibratorName = Literal["temperature-truncated", "vector-scaling", "shift-temperature", "ensemble"]

DATASETS = ("cifar10", "cifar100", "svhn", "tiny-imagenet", "demo")
OOD_SETS = (*DATASETS, "demo-held-out")
MODELS = ("cnn", "resnet50", "efficientnet-b5", "vit-b16")
BASE_MODEL, TEMPERATURE = "base", "temperature"
MAX_SEEDS = 10_000


def wrn_shape(model: str) -> tuple[int, int] | None:
    """Depth and width of `wrn-D-K`; None for any other name."""
    if not (match := re.fullmatch(r"wrn-(\d+)-(\d+)", model)):
        return None
    depth, width = map(int, match.groups())
    if depth < 10 or depth % 6 != 4 or width < 1:
        raise TstError(f"'{model}' is no WRN: the depth must be 10, 16, 22, 28, ... and the width at least 1.")
    return depth, width


def check_model(model: str) -> None:
    if not (model in MODELS or wrn_shape(model) or re.fullmatch(r"(hf|timm):.+", model)):
        raise unknown_name("model", model, [*MODELS, "wrn-28-10", "wrn-D-K", "hf:ID_OR_FOLDER", "timm:NAME"])


def check_trained_model(model: str) -> None:
    if not (model.startswith(("hf:", "timm:")) or (Path(model) / "config.yaml").is_file()):
        raise TstError(f"--model takes hf:ID_OR_FOLDER, timm:NAME or a run's folder. Did you mean hf:{model}?")


def is_hub_id(name: str) -> bool:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or Path(name).suffix.lower() in (".csv", ".tsv", ".parquet"):
        return False
    return not Path(name).parent.exists()  # With a folder of that name here, it is a mistyped path.


def locate_dataset(name: str, built_in: Iterable[str] = DATASETS) -> str:
    """A built-in name or a Hub id as it is, and a path made absolute so that a run finds it from anywhere."""
    path = Path(name).expanduser()
    if name in built_in:
        return name
    if name and path.exists():
        return str(path.absolute())
    if is_hub_id(name):
        return name
    if len(path.parts) > 1 or path.suffix:
        raise TstError(f"{name} does not exist. Give a folder, a table of paths and labels, or a Hub id.")
    nearby = difflib.get_close_matches(name, [entry.name for entry in Path().iterdir()], n=1)
    raise unknown_name("data set or folder", name, [*built_in, *nearby, "FOLDER", "HUB_ID"])


def same_dataset(one: str, other: str) -> bool:
    """Of two located data sets, whatever the spelling of their paths."""
    return one == other or (Path(one).is_absolute() and Path(one).resolve() == Path(other).resolve())


def check_ood(dataset: str, ood: Iterable[str]) -> None:
    for name in set(ood) - {"auto", "none"}:
        if same_dataset(locate_dataset(name, OOD_SETS), dataset):
            raise TstError(f"--ood {name} is the model's own data. Name another set, or none.")


def check_folder_name(kind: str, name: str) -> None:
    if not name or name != name.strip() or name.startswith(".") or len(name) > 80 or re.search(r"[/\\\x00-\x1f]", name):
        raise TstError(f"{name!r} cannot name a {kind}: use up to 80 characters, with no slash and no leading dot.")


def parse_seeds(parts: Iterable[str]) -> tuple[int, ...]:
    """`0-9`, `0,3,5` and `0-2 7` all name sets of seeds."""
    seeds: set[int] = set()
    for part in ",".join(parts).split(","):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or span.stop - span.start > MAX_SEEDS:
            raise TstError(f"--seeds takes numbers and rising ranges of up to {MAX_SEEDS}, such as 0-9, not '{part}'.")
        seeds.update(span)
    return tuple(sorted(seeds))


def format_seeds(seeds: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for seed in sorted(seeds):
        if spans and spans[-1][1] == seed - 1:
            spans[-1][1] = seed
        else:
            spans.append([seed, seed])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)
