"""What the values of --shift and --corruptions name."""

from collections.abc import Sequence

from tst_utils.config.names import locate_dataset
from tst_utils.errors import unknown_name

SHIFT_KINDS = ("auto", "none", "official", "synthetic")
SEVERITIES = (1, 2, 3, 4, 5)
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


def corruption_names(wanted: Sequence[str], dataset: str | None) -> list[str]:
    """Of the official benchmark for `dataset`, or of the synthetic corruptions if that is None."""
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
