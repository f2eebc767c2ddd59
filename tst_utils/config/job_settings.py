"""Settings of the commands that are made of several stages."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from tst_utils.config import limits, names
from tst_utils.config.names import Precision, PredictionKind
from tst_utils.config.promise import DEFAULT_ERROR_RATE, PromiseSettings
from tst_utils.config.settings import Settings, flag
from tst_utils.config.stage_settings import DEFAULT_BINS, FolderSettings, checked_bins
from tst_utils.errors import TstError, unknown_name
from tst_utils.registry import CALIBRATORS, Registry

IMAGE_SETTINGS = (
    *("model", "data", "latent_dims", "members", "shift_aware", "shift", "ood", "keep_all_classes"),
    *("skip_damaged", "precision"),
)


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
class StudyConfig(FolderSettings):
    """Run a study: train its bases and heads, evaluate them, and report beside the published figures."""

    POSITIONAL = ("study",)

    study: str
    """FILE.yaml, paper, cifar10, cifar100, cnn, vit, architectures, head-depth, train-samples, focal, latent-dim."""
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
    shift: str | None = None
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


@dataclass(frozen=True, kw_only=True)
class CalibrateConfig(PromiseSettings, FolderSettings):
    """Calibrate your model on your images, or its stored predictions, and write the result with its report."""

    REGISTRIES: ClassVar[Mapping[str, Registry]] = {"calibrators": CALIBRATORS}

    model: str | None = None
    """hf:ID_OR_FOLDER, timm:NAME, or a run's folder."""
    data: str | None = None
    """Class folders, a table of paths and labels, parquet files, or a Hub id. Use images that the model never saw."""
    predictions: Path | None = None
    """In place of --model and --data: labelled predictions, in a file that `tst score` reads. It needs no torch."""
    out: Path
    """A new folder for the calibrated model and its report."""
    kind: PredictionKind = "auto"
    """Of --predictions. auto goes by the array's name, or by whether rows sum to 1."""
    calibrators: tuple[str, ...] = ()
    """More candidates, which come after the built-in scalings."""
    error_rate: float = DEFAULT_ERROR_RATE
    """At most this share of the answers may be wrong."""
    per_class: bool = False
    """Promise the error rate and the coverage for every class."""
    latent_dims: tuple[int, ...] = (32, 64, 128)
    """The Z of the TST and V-TST candidates. With no value, no head is tried."""
    members: int = 3
    """The seeds of a head that are averaged in its ensemble."""
    shift_aware: bool = False
    """Serve a temperature that depends on the image: better under shift, a little worse on clean images."""
    shift: Literal["none", "synthetic"] = "none"
    """synthetic also reports on 35 corrupted copies of the test images."""
    ood: tuple[str, ...] = ("none",)
    """Data sets or folders on which to report OOD detection."""
    keep_all_classes: bool = False
    """Keep all of the model's classes, even if the data has images of only half of them or fewer."""
    limit: int | None = None
    """Use a seeded, stratified sample of at most this many images from each split."""
    split_seed: int = 0
    """Seeds the splits that the data lacks, and the folds."""
    skip_damaged: bool = False
    """Leave out image files that cannot be read, instead of stopping."""
    precision: Precision = "fp32"
    """Of the backbone's pass. The served model runs in fp32, so that is the default here too."""

    def validate(self) -> None:
        super().validate()
        self._check_inputs()
        names.check_calibrators(self.calibrators)
        self.at_least(1, "members", "limit")
        self.at_least(0, "split_seed")
        if min(self.latent_dims, default=1) < 1:
            raise TstError(f"--latent-dims takes numbers of at least 1, not {list(self.latent_dims)}.")

    def _check_inputs(self) -> None:
        if self.predictions is None:
            if self.model is None or self.data is None:
                raise TstError("Say what to calibrate: --model with --data, or --predictions FILE.")
            if self.kind != "auto":
                raise TstError("--kind applies to --predictions only.")
            return
        for name in IMAGE_SETTINGS:
            if getattr(self, name) not in (getattr(CalibrateConfig, name), ()):
                raise TstError(f"{flag(name)} is for a model with images, and does not go with --predictions.")

    def check_limits(self) -> None:
        limits.LATENT_DIM.check("--latent-dims", *self.latent_dims)
        limits.CANDIDATE_VALUES.check("--latent-dims", len(self.latent_dims))
        limits.MEMBERS.check("--members", self.members)
        limits.ENSEMBLE_SIZE.check("--members with --latent-dims", *(self.members * z**2 for z in self.latent_dims))


@dataclass(frozen=True, kw_only=True)
class FitConfig(PromiseSettings):
    """Of `tst_utils.fit`."""

    REGISTRIES: ClassVar[Mapping[str, Registry]] = {"method": CALIBRATORS}

    method: str = "auto"
    split_seed: int = 0

    def validate(self) -> None:
        super().validate()
        self.at_least(0, "split_seed")
        if self.method == "auto":
            return
        if self.method not in CALIBRATORS and not CALIBRATORS.reference(self.method):
            raise unknown_name("method", self.method, ["auto", *CALIBRATORS.choices])
        names.check_calibrators([self.method])


@dataclass(frozen=True, kw_only=True)
class ServingOptions(PromiseSettings, FolderSettings):
    head: str | None = None
    """For a run: base, temperature (the default), a calibrator, a head's NAME (its first seed) or NAME+ensemble."""

    def check_no_head(self, folder: Path) -> None:
        if self.head:
            raise TstError(f"--head applies to a run. {folder} is a calibrated model, with its own calibrator.")


@dataclass(frozen=True, kw_only=True)
class PredictConfig(ServingOptions):
    """Give each image's label and confidence, its shortlist, and the decision: answer, review or reject."""

    POSITIONAL = ("folder", "images")

    folder: Path
    """A calibrated model, or a run."""
    images: tuple[Path, ...]
    """Image files and folders of them; or files of predictions, if the folder was calibrated from predictions."""
    kind: PredictionKind = "auto"
    """Of predictions. auto: the array's name, or else the kind that was calibrated."""
    json: bool = False
    """Print one JSON object a line."""
    csv: Path | None = None
    """Write a table with a row for each image to this file."""
    skip_damaged: bool = False
    """End with status 0 even if some images cannot be read."""

    def validate(self) -> None:
        super().validate()
        if not self.images:
            raise TstError("Name at least one image or folder: tst predict MODEL IMAGE_OR_FOLDER...")
        if self.json and self.csv:
            raise TstError("Choose one of --json and --csv.")
        if self.csv and (self.csv.is_dir() or self.csv.resolve() in [path.resolve() for path in self.images]):
            raise TstError(f"--csv takes the name of a file to write, and {self.csv} is a folder or an input.")


@dataclass(frozen=True, kw_only=True)
class ExportConfig(ServingOptions):
    """Export a calibrated model or a run to ONNX or to a folder, with its thresholds or with new ones."""

    POSITIONAL = ("folder",)

    folder: Path
    """A calibrated model, or a run."""
    onnx: Path | None = None
    """Write this ONNX file, with a dynamic batch size, and check it in onnxruntime."""
    out: Path | None = None
    """Write a calibrated model's folder, which needs neither the run nor its data."""

    def validate(self) -> None:
        super().validate()
        if not (self.onnx or self.out):
            raise TstError("Say what to write: --onnx FILE or --out FOLDER.")
        if self.onnx and self.onnx.is_dir():
            raise TstError(f"--onnx takes a file's name, and {self.onnx} is a folder.")


@dataclass(frozen=True, kw_only=True)
class CheckConfig(FolderSettings):
    """Check a calibrated model on new images: drift and estimated accuracy, and with labels, its promise."""

    POSITIONAL = ("folder", "data")

    folder: Path
    """A calibrated model."""
    data: str
    """A folder of unlabelled images, or labelled data as `tst calibrate` takes it; or a file of predictions."""
    split: Literal["train", "val", "test"] | None = None
    """Default: the last of these that the data has."""
    unlabelled: bool = False
    """Pass over any labels, such as folders whose names are not meant as classes."""
    kind: PredictionKind = "auto"
    """Of predictions. auto: the array's name, or else the kind that was calibrated."""
    json: bool = False
    """Print one JSON object."""
    out: Path | None = None
    """Write a page to this folder, with the most unusual images."""
    fail_on_drift: bool = False
    """End with exit status 3 if the images drifted."""
    reweight: Path | None = None
    """Write a model that is adjusted to the new class shares to this folder."""
    skip_damaged: bool = False
    """Leave out image files that cannot be read, instead of stopping."""

    def validate(self) -> None:
        for name in ("out", "reweight"):
            if (place := getattr(self, name)) and place.exists() and not place.is_dir():
                raise TstError(f"{flag(name)} takes a folder, and {place} is a file.")
        if self.out and self.reweight:
            outer, inner = sorted([self.out.resolve(), self.reweight.resolve()])
            if inner.is_relative_to(outer):
                raise TstError("--out and --reweight need a folder each, and neither inside the other.")
        if self.out and self.out.resolve().is_relative_to(Path(self.data).expanduser().resolve()):
            raise TstError(f"{self.out} lies in {self.data}, where its pictures would count as images. Move --out.")


@dataclass(frozen=True, kw_only=True)
class FeaturesConfig(FolderSettings):
    """Write a model's features, logits, labels and paths to an .npz file."""

    POSITIONAL = ("model",)

    model: str
    """A run, a calibrated model, hf:ID_OR_FOLDER or timm:NAME."""
    out: Path
    """The .npz file. `tst score` and `tst calibrate --predictions` read it."""
    data: str | None = None
    """Labelled images as `tst calibrate` takes them, or a folder of unlabelled ones. Default: the run's own data."""
    split: Literal["train", "val", "test"] | None = None
    """Default: the last of these that the data has."""
    limit: int | None = None
    """Use a seeded, stratified sample of at most this many images."""
    skip_damaged: bool = False
    """Leave out image files that cannot be read, instead of stopping."""
    precision: Precision = "fp32"
    """Of the backbone's pass."""

    def validate(self) -> None:
        self.at_least(1, "limit")
        if self.out.suffix != ".npz" or self.out.is_dir():
            raise TstError(f"--out takes the name of an .npz file, not {self.out}.")


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(Settings):
    """Give the metrics, intervals and reliability diagram of predictions from any framework."""

    POSITIONAL = ("predictions",)

    predictions: Path
    """An .npz file with `labels` and `logits` or `probs`, or a table with a `label` column and one column a class."""
    kind: PredictionKind = "auto"
    """auto goes by the array's name, or by whether rows sum to 1."""
    bins: int = DEFAULT_BINS
    """Bins of ECE and MCE."""
    json: bool = False
    """Print one JSON object."""
    out: Path | None = None
    """The folder for the report and the diagram. Default: runs/score-NAME, or none with --json."""

    def validate(self) -> None:
        checked_bins(self.bins)


@dataclass(frozen=True, kw_only=True)
class CacheConfig(Settings):
    """Show the cache's size, and prune it."""

    cache_dir: Path | None = None
    """Default: TST_CACHE_DIR, or ~/.cache/tst."""
    max_gb: float | None = None
    """Remove the least recently used entries until this much is left. 0 empties the cache."""
    unused_days: float | None = None
    """Remove entries that have not been used for this many days."""

    def validate(self) -> None:
        self.at_least(0, "max_gb", "unused_days")
