"""Settings of the commands that are made of several stages."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tst_utils.config import names
from tst_utils.config.names import Precision
from tst_utils.config.settings import Settings
from tst_utils.config.stages import Locations
from tst_utils.errors import TstError


@dataclass(frozen=True, kw_only=True)
class DemoConfig(Settings):
    """Run all three steps on a small sample of Fashion-MNIST, offline, in a few minutes."""

    out: Path = Path("runs/demo")
    """The run's folder."""
    epochs: int = 30
    """Of the base model."""
    limit: int | None = None
    """Use at most this many images from each split."""
    cache_dir: Path | None = None
    """Holds the features. Default: TST_CACHE_DIR, or ~/.cache/tst."""

    def validate(self) -> None:
        self.at_least(1, "epochs", "limit")


@dataclass(frozen=True, kw_only=True)
class StudyConfig(Locations):
    """Run a study: train its bases and heads, evaluate them, and report beside the published figures."""

    POSITIONAL = ("study",)

    study: str
    """A YAML file, or cifar10, cifar100, cnn, vit, architectures, head-depth, train-samples, focal, latent-dim, paper."""
    out: Path = Path("runs/studies")
    """Studies in one folder share their bases and heads."""
    dry_run: bool = False
    """List what is done and what is left, without loading data."""
    model: str | None = None
    """Use this model for every base."""
    dataset: str | None = None
    """Use this data set for every base."""
    limit: int | None = None
    """Use at most this many images from each split."""
    epochs: int | None = None
    """Train every base for this many epochs, and no head for more."""
    head_epochs: int | None = None
    """Train every head for this many epochs."""
    seeds: tuple[str, ...] | None = None
    """The heads' seeds."""
    shift: Literal["auto", "none", "official", "synthetic"] | None = None
    """Replaces the study's shifted data."""
    ood: tuple[str, ...] | None = None
    """Replaces the study's OOD sets."""
    precision: Precision | None = None
    """Of every base."""
    set: tuple[str, ...] = ()
    """Any other setting, such as base.lr=1e-3, head.views=8 or evaluation.bins=15."""
    base: tuple[str, ...] = ()
    """Adopt trained bases, as NAME=RUN or NAME=FILE.safetensors. With one base, NAME= may be left out."""

    def validate(self) -> None:
        self.at_least(1, "limit", "epochs", "head_epochs")
        names.parse_seeds(self.seeds or "0")
        if self.model:
            names.check_model(self.model)
        for entry in self.set:
            if "=" not in entry or entry.partition(".")[0] not in ("base", "head", "evaluation"):
                raise TstError(f"--set takes base.NAME=VALUE, head.NAME=VALUE or evaluation.NAME=VALUE, not '{entry}'.")
