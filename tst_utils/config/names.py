"""The names of models, data sets, shifts, folders and seeds, checked before torch loads."""

import difflib
import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from tst_utils import limits
from tst_utils.errors import TstError, unknown_name
from tst_utils.plugins import is_reference, name_in
from tst_utils.registry import BACKBONES, BASE_MODEL, CALIBRATORS, TEMPERATURE

Criterion = Literal["loss", "nll", "accuracy", "ece", "last"]
Precision = Literal["auto", "fp32", "fp16", "bf16"]
PredictionKind = Literal["auto", "logits", "probs"]

DATASETS = ("cifar10", "cifar100", "svhn", "tiny-imagenet", "demo")
OOD_SETS = (*DATASETS, "demo-held-out")
IN_MEMORY = "the data in memory"  # Stands for a program's own images, where a name or a path would.
HUB_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
TRAINED_MODELS = "hf:ID_OR_FOLDER, timm:NAME, torchvision:NAME, py:FILE.py:NAME, FILE.onnx or a run's folder"
RUN_RECORD = "config.yaml"
NOT_IN_A_NAME = r"[/\\\x00-\x1f\ud800-\udfff]"

SHIFT_KINDS = ("auto", "none", "official", "synthetic")
SEVERITIES = (1, 2, 3, 4, 5)
# The corruptions: our own, the benchmark's usual 15, all of its 19, and those that the paper used.
SYNTHETIC = ("noise", "blur", "contrast", "brightness", "pixelate", "jpeg", "elastic")
STANDARD = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
OFFICIAL = (*STANDARD, "speckle_noise", "gaussian_blur", "spatter", "saturate")
PAPER = {
    "cifar10": tuple(name for name in STANDARD if name not in ("gaussian_noise", "zoom_blur")),
    "cifar100": tuple(name for name in OFFICIAL if name != "fog"),
}


# Models.


def wrn_shape(model: str) -> tuple[int, int] | None:
    """Depth and width of `wrn-D-K`; None for any other name."""
    if not (match := re.fullmatch(r"wrn-(\d{1,99})-(\d{1,99})", model)):
        return None
    depth, width = map(int, match.groups())
    if depth < 10 or depth % 6 != 4 or width < 1:
        raise TstError(f"'{model}' is no WRN: the depth must be 10, 16, 22, 28, ... and the width at least 1.")
    return depth, width


def wrn_parameters(depth: int, width: int) -> int:
    """The parameters of a WRN's 3x3 convolutions, which are nearly all that it has."""
    blocks = (depth - 4) // 6
    return 9 * (16 * width) ** 2 * (42 * blocks - 12)


def check_model_size(model: str) -> None:
    if shape := wrn_shape(model):
        limits.WRN_DEPTH.check(model, shape[0])
        limits.WRN_PARAMETERS.check(model, wrn_parameters(*shape))


def is_library_model(model: str) -> bool:
    return bool(re.fullmatch(r"(hf|timm):.+", model))


def check_model(model: str) -> None:
    if not (wrn_shape(model) or is_library_model(model)):
        BACKBONES.check(model)


def holds_a_run(folder: Path) -> bool:
    return (folder / RUN_RECORD).is_file()


def is_network_name(model: str) -> bool:
    """Whether a --model names a trained network, and not a run's folder."""
    is_onnx = model.lower().endswith(".onnx") and not Path(model).is_dir()
    return is_library_model(model) or is_onnx or model.startswith(("torchvision:", "py:"))


def check_trained_model(model: str) -> None:
    if model.startswith("py:") and not BACKBONES.reference(model):
        raise TstError(f"{model} must name the function or the class that builds the network: py:FILE.py:NAME.")
    if is_network_name(model) or holds_a_run(Path(model)):
        return
    hint = f"Did you mean {'py' if is_reference(model) else 'hf'}:{model}?"
    if model.isidentifier():
        hint = f"Did you mean timm:{model} or torchvision:{model}?"
    if Path(model).suffix.lower() in (".pth", ".pt", ".ckpt", ".safetensors", ".bin"):
        hint = f"Name the network so, and pass {model} as --weights."
    raise TstError(f"--model takes {TRAINED_MODELS}. {hint}")


# Rows of the results.


def row_name(head: str | None, calibrator: str) -> str:
    """The name of a calibrated head in the results, which --head takes too."""
    label = CALIBRATORS.label(calibrator)
    return f"{head}+{label}" if head else label


def split_row_name(row: str) -> tuple[str, str]:
    """A row's head, which may be empty, and its calibrator."""
    head, _, calibrator = row.rpartition("+")
    return head, calibrator


def setting_label(name: str, value: object) -> str:
    """A setting as part of a base's name, such as `fl`, `augmix`, `augment-off` or `mixup0.2`."""
    if isinstance(value, str):
        label = Path(name_in(value) if is_reference(value.removeprefix("py:")) else value.replace(":", "/")).name
        return f"{name}-{label}" if label in ("on", "off", "auto") or name in ("select", "init") else label
    if isinstance(value, float):
        value = repr(value).removesuffix(".0")
    if isinstance(value, list | tuple):
        value = "-".join(map(str, value))
    return f"{name.replace('_', '-')}{Path(str(value)).name}"


def check_calibrators(names: Sequence[str]) -> None:
    """Check that each is known, and that no two share a label, since each gives a row of the results."""
    labels = {BASE_MODEL, TEMPERATURE, *names}
    for name in names:
        CALIBRATORS.check(name)
        label = CALIBRATORS.label(name)
        if name not in CALIBRATORS and (label in CALIBRATORS or label.casefold() in labels):
            raise TstError(f"'{label}' of {name} names another row of the results. Rename it.")
        labels.add(label.casefold())


# Files, folders and classes.


def is_utf8(name: str) -> bool:
    """Whether a file's name is UTF-8. Python gives other bytes as lone surrogates."""
    return not re.search("[\ud800-\udfff]", name)


def printable(name: str) -> str:
    """The name, with each byte that is not UTF-8 written as an escape."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def check_weights_path(path: Path) -> None:
    if not is_utf8(str(path)):
        raise TstError(f"The name of {printable(str(path))} is not UTF-8, which files of weights need. Rename it.")


def check_folder_name(kind: str, name: str) -> None:
    if not name or name != name.strip() or name.startswith(".") or len(name) > 80 or re.search(NOT_IN_A_NAME, name):
        raise TstError(f"{name!r} cannot name a {kind}: use up to 80 characters, with no slash and no leading dot.")


def check_classes(classes: object) -> tuple[str, ...]:
    """The classes of a stored record."""
    if not (isinstance(classes, list) and len(classes) > 1):
        raise TstError("`classes` must be a list of at least two names.")
    if odd := [name for name in classes if not isinstance(name, str)]:
        raise TstError(f"`classes` must hold text, not {reprlib.repr(odd[0])}. Put it in quotes.")
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise TstError(f"`classes` has '{repeated[0]}' more than once.")
    return tuple(classes)


# Data sets.


def is_hub_id(name: str) -> bool:
    if not re.fullmatch(rf"{HUB_REPOSITORY}(:[^:/]+)?", name):
        return False
    if Path(name).suffix.lower() in (".csv", ".tsv", ".parquet", ".zip", ".jsonl", ".xlsx", ".npz"):
        return False
    return not Path(name).parent.exists()  # With a folder of that name here, it is a mistyped path.


def locate_dataset(name: str, built_in: Iterable[str] = DATASETS) -> str:
    """A built-in name or a Hub id as it is, and a path made absolute so that a run finds it from anywhere."""
    path = Path(name).expanduser()
    if name in (*built_in, IN_MEMORY):
        return name
    if name and path.exists():
        return str(path.absolute())
    if is_hub_id(name):
        return name
    if len(path.parts) > 1 or path.suffix:
        raise TstError(f"{name} does not exist. Give a folder, a table of paths and labels, or a Hub id.")
    nearby = difflib.get_close_matches(name, [entry.name for entry in Path().iterdir()], n=1)
    raise unknown_name("data set or folder", name, [*built_in, *nearby, "FOLDER", "HUB_ID"])


def locate_images(images: str, data: Path) -> str:
    """A table's `--images`. One in the table's folder stays relative, so that the two can move together."""
    beside, here = (data if data.is_dir() else data.parent) / images, Path(images).expanduser()
    return images if beside.is_dir() or not here.is_dir() else str(here.absolute())


def same_dataset(one: str, other: str) -> bool:
    """Whether two located data sets are the same, whatever the spelling of their paths."""
    return one == other or (Path(one).is_absolute() and Path(one).resolve() == Path(other).resolve())


def named_ood(ood: Iterable[str]) -> list[str]:
    """The sets that --ood asks for by name."""
    return [name for name in ood if name not in ("auto", "none")]


def check_ood(dataset: str, ood: Iterable[str]) -> None:
    for name in named_ood(ood):
        if same_dataset(locate_dataset(name, OOD_SETS), dataset):
            raise TstError(f"--ood {name} is the model's own data. Name another set, or none.")


# Seeds.


def parse_seeds(parts: Iterable[str]) -> tuple[int, ...]:
    """The seeds that text such as `0-9`, `0,3,5` or `0-2 7` names."""
    seeds: set[int] = set()
    for part in ",".join(parts).split(","):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise TstError(f"--seeds takes numbers and rising ranges, such as 0-9, not '{part}'.")
        seeds.update(span[: limits.SEEDS.most + 1])
        limits.SEEDS.check("--seeds", len(seeds))
    return tuple(sorted(seeds))


def format_seeds(seeds: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for seed in sorted(seeds):
        if spans and spans[-1][1] == seed - 1:
            spans[-1][1] = seed
        else:
            spans.append([seed, seed])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


# Shifts and corruptions.


def corruption_names(wanted: Sequence[str], dataset: str | None) -> list[str]:
    """The corruptions that `wanted` names: official ones for `dataset`, or synthetic ones if that is None."""
    known = OFFICIAL if dataset else SYNTHETIC
    groups = {"all": known, "standard": STANDARD if dataset else known, "paper": PAPER[dataset] if dataset else known}
    names: list[str] = []
    for name in wanted:
        if name not in (*groups, *known):
            raise unknown_name(f"{'official' if dataset else 'synthetic'} corruption", name, [*groups, *known])
        names += groups.get(name, [name])
    return list(dict.fromkeys(names))


def locate_shift(requested: str) -> str:
    return locate_dataset(requested, SHIFT_KINDS)


def shift_kind(requested: str, dataset: str) -> str:
    """What a --shift value means for this data set: none, official, synthetic, or `given` for a user's images."""
    if requested not in SHIFT_KINDS:
        return "given"
    if requested != "auto":
        return requested
    if dataset in PAPER:
        return "official"
    return "synthetic" if dataset == "demo" else "none"


def shift_corruptions(requested: str, wanted: Sequence[str], dataset: str) -> list[str]:
    kind = shift_kind(requested, dataset)
    if kind == "synthetic":
        return corruption_names(wanted, None)
    return corruption_names(wanted, dataset) if kind == "official" and dataset in PAPER else []
