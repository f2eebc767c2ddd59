"""Settings of the `tst` commands other than the three scripts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from annotated_types import Ge, Lt

from tst_utils import limits
from tst_utils.config import flags, names
from tst_utils.config.flags import Count, ErrorRate, NonNegative, Rate
from tst_utils.config.inputs import (
    LABEL_FLAGS,
    DataSettings,
    ModelSettings,
    PixelSettings,
    PredictionSettings,
    ScoreSettings,
)
from tst_utils.config.options import Settings, flag
from tst_utils.config.stages import DEFAULT_BINS, FolderSettings
from tst_utils.errors import TstError, unknown_name
from tst_utils.registry import CALIBRATORS, Registry

DEFAULT_ERROR_RATE = 0.05
DEFAULT_CONFIDENCE = 0.95
DEFAULT_HEAD_DIMS = (32, 64, 128)

# The flags of `tst calibrate` that --predictions rules out, beside those for models, images and pixels.
IMAGE_SETTINGS = (
    *("model", "data", "latent_dims", "members", "shift_aware", "shift", "ood", "keep_all_classes"),
    *("skip_damaged", "precision", "full_heads", "mirror", "train_data"),
)


@dataclass(frozen=True)
class Promise:
    """What a user asks of a model's decisions."""

    error_rate: float | None = None
    """None where the model never abstains."""
    confidence: float = DEFAULT_CONFIDENCE
    coverage: float | None = None
    """None where a shortlist is the top class alone."""
    per_class: bool = False

    @property
    def is_empty(self) -> bool:
        return self.error_rate is None and self.coverage is None


NO_PROMISE = Promise()


@dataclass(frozen=True, kw_only=True)
class PromiseSettings(Settings):
    """The flags that ask for a promise, or change one."""

    GROUP = flags.PROMISE

    error_rate: ErrorRate | None = None
    """Default: the folder's own, or 0.05."""
    confidence: Annotated[float, Ge(0.5), Lt(1)] | None = None
    """How surely the error rate holds. Default: 0.95."""
    coverage: Rate | None = None
    """Give each image a shortlist of classes that holds the true one at this rate, such as 0.95."""
    per_class: flags.PerClass | None = None

    @property
    def changes_promise(self) -> bool:
        return any(value is not None for value in (self.error_rate, self.confidence, self.coverage, self.per_class))

    def promise(self, earlier: Promise = NO_PROMISE) -> Promise:
        """The promise that the flags ask for. What they do not give stays as in `earlier`."""
        error_rate = None if self.error_rate == "none" else self.error_rate or earlier.error_rate
        coverage = self.coverage or earlier.coverage
        per_class = earlier.per_class and bool(error_rate or coverage) if self.per_class is None else self.per_class
        promise = Promise(error_rate, self.confidence or earlier.confidence, coverage, per_class)
        if self.confidence and promise.error_rate is None:
            raise TstError("--confidence says how surely the error rate holds, so it needs --error-rate.")
        if promise.per_class and promise.is_empty:
            raise TstError("--per-class needs something to promise: --error-rate or --coverage.")
        return promise


@dataclass(frozen=True, kw_only=True)
class DemoConfig(Settings):
    """Train, evaluate, calibrate, predict and check on a sample of Fashion-MNIST, offline, in a few minutes."""

    FIRST = ("limit", "cache_dir")

    out: Path = Path("runs/demo")
    """The run's folder."""
    epochs: Count = 30
    """Train the base model for this many epochs."""
    limit: flags.Limit = None
    cache_dir: flags.CacheDir = None


@dataclass(frozen=True, kw_only=True)
class StudyConfig(FolderSettings):
    """Run a study: train its bases and heads, compare them, and report beside the published figures."""

    POSITIONAL = ("study",)
    FIRST = ("out", "dry_run", "model", "dataset", "limit")
    GROUP = "study"

    study: str
    """FILE.yaml, paper, baselines, future-work, latent-dim, three-seeds, or a part of the paper: cifar10, cifar100,
    cnn, vit, architectures, head-depth, train-samples, focal."""
    out: Path = Path("runs/studies")
    """Studies in one folder share their bases and heads."""
    dry_run: bool = False
    """List what is done and what is left, without loading data."""
    model: str | None = None
    """Use this model for every base."""
    dataset: str | None = None
    """Use this data set for every base."""
    limit: flags.Limit = None
    epochs: Count | None = None
    """Train every base for this many epochs, and no head for more."""
    head_epochs: Count | None = None
    """Train every head for this many epochs."""
    seeds: tuple[str, ...] | None = None
    """The heads' seeds."""
    shift: str | None = None
    """Replaces the study's shifted data."""
    ood: tuple[str, ...] | None = None
    """Replaces the study's OOD sets."""
    precision: flags.Precision | None = None
    """It applies to every base."""
    set: tuple[str, ...] = ()
    """Any other setting, such as head.views=8, evaluation.bins=15, or a grid such as 'base.loss=[ce, fl]'."""
    reference: flags.Reference = None
    base: tuple[str, ...] = ()
    """Adopt trained bases, as NAME=RUN or NAME=FILE.safetensors. With one base, NAME= may be left out."""

    def validate(self) -> None:
        names.parse_seeds(self.seeds or "0")
        if self.model:
            names.check_model(self.model)
        for entry in self.set:
            if "=" not in entry or entry.partition(".")[0] not in ("base", "head", "evaluation"):
                raise TstError(f"--set takes base.NAME=VALUE, head.NAME=VALUE or evaluation.NAME=VALUE, not '{entry}'.")


@dataclass(frozen=True, kw_only=True)
class FitConfig(PromiseSettings):
    """The settings of `tst_utils.fit`."""

    REGISTRIES: ClassVar[Mapping[str, Registry]] = {"method": CALIBRATORS}

    method: str = "auto"
    split_seed: flags.SplitSeed = 0

    def validate(self) -> None:
        if self.method == "auto":
            return
        if self.method not in CALIBRATORS and not CALIBRATORS.reference(self.method):
            raise unknown_name("method", self.method, ["auto", *CALIBRATORS.choices])
        names.check_calibrators([self.method])


@dataclass(frozen=True, kw_only=True)
class ServingOptions(PromiseSettings, FolderSettings):
    """How a calibrated model or a run is opened to give answers."""

    GROUP = flags.MODEL

    head: str | None = None
    """For a run: base, temperature (the default), a calibrator, a head's NAME (its first seed) or NAME+ensemble."""
    precision: flags.ServedPrecision | None = None
    """Default for a run: fp32. A calibrated model keeps that of `tst calibrate`."""

    def check_no_head(self, folder: Path) -> None:
        if self.head:
            raise TstError(f"--head applies to a run. {folder} is a calibrated model, with its own calibrator.")

    def check_precision(self, folder: Path, own: str) -> None:
        if self.precision not in (None, own):
            raise TstError(
                f"The thresholds of {folder} were proved in {own}, so it is served in that. Drop --precision, "
                f"or run `tst calibrate --precision {self.precision}` with a new --out."
            )


@dataclass(frozen=True, kw_only=True)
class ServedFolder(ServingOptions):
    """A command on one model."""

    POSITIONAL: ClassVar[tuple[str, ...]] = ("folder",)

    folder: Path
    """A calibrated model, as a folder, an exported .onnx file or hf:OWNER/NAME; or a run."""


@dataclass(frozen=True, kw_only=True)
class ServeConfig(ServedFolder):
    """Answer over HTTP: POST an image to /predict. GET /health says what is served."""

    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 lets in every machine that can reach this one, with no password."""
    port: Annotated[int, Ge(0), Lt(65536)] = 8000
    """0 takes a free one."""
    log: Path | None = None
    """Add each answer to this .jsonl file, which `tst check` reads."""
    queue: Count = 64
    """So many requests are held at a time. Further ones get the status 503."""
    device: flags.Device = None


@dataclass(frozen=True, kw_only=True)
class PushConfig(ServedFolder):
    """Upload a calibrated model to the Hugging Face Hub, with a card and without its report."""

    POSITIONAL = ("folder", "repository")

    repository: str
    """OWNER/NAME"""
    public: bool = False
    """Let anyone download it. It holds features of your images."""
    overwrite: bool = False
    """Also push to a repository that holds something other than a calibrated model."""

    def validate(self) -> None:
        if not re.fullmatch(names.HUB_REPOSITORY, self.repository):
            raise TstError(f"Name the repository as OWNER/NAME, not '{self.repository}'.")


@dataclass(frozen=True, kw_only=True)
class PredictConfig(ScoreSettings, ServedFolder):
    """Give each image's label and confidence. --json and --csv add its shortlist and its decision."""

    POSITIONAL = ("folder", "images")
    FIRST = ("skip_damaged",)

    device: flags.Device = None
    images: tuple[Path, ...]
    """Image files and folders of them; or files of predictions, if the folder was calibrated from predictions."""
    json: flags.Json = False
    """The JSON has a line for each image."""
    csv: Path | None = None
    """Write a table with a row for each image to this file."""
    overwrite: flags.Overwrite = False
    skip_damaged: flags.SkipDamaged = False

    def validate(self) -> None:
        if not self.images:
            raise TstError("Name at least one image or folder: tst predict MODEL IMAGE_OR_FOLDER...")
        if self.json and self.csv:
            raise TstError("Choose one of --json and --csv.")


@dataclass(frozen=True, kw_only=True)
class ExportConfig(ServedFolder):
    """Export a calibrated model or a run to ONNX, a folder or a plain checkpoint, with its thresholds or new ones."""

    onnx: Path | None = None
    """Write this ONNX file, with a dynamic batch size, and check it in onnxruntime."""
    with_preprocessing: bool = False
    """The ONNX file takes one uint8 RGB image of any size instead, and resizes it itself."""
    checkpoint: Path | None = None
    """Write a folder that transformers, timm or torchvision loads. It has the probabilities, and no decisions."""
    out: Path | None = None
    """Write a calibrated model's folder, which needs neither the run nor its data."""
    overwrite: flags.Overwrite = False
    """It also replaces another model in --out."""

    def validate(self) -> None:
        if not (self.onnx or self.out or self.checkpoint):
            raise TstError("Say what to write: --onnx FILE, --out FOLDER or --checkpoint FOLDER.")
        if self.with_preprocessing and not self.onnx:
            raise TstError("--with-preprocessing needs --onnx FILE.")
        if self.changes_promise and not (self.onnx or self.out):
            raise TstError("A checkpoint holds no promise. Drop its flags, or add --onnx or --out.")
        if self.checkpoint and self.out and self.checkpoint.resolve() == self.out.resolve():
            raise TstError("--out and --checkpoint need a folder each.")


@dataclass(frozen=True, kw_only=True)
class CheckConfig(PredictionSettings, DataSettings, FolderSettings):
    """Check a calibrated model on new images: drift and estimated accuracy, and with labels, its promise."""

    POSITIONAL = ("folder", "data")
    FIRST = ("json", "out", "fail_on_drift")
    GROUP = "check"

    device: flags.Device = None
    folder: Path
    """A calibrated model, as a folder, an exported .onnx file or hf:OWNER/NAME."""
    data: str
    """Unlabelled images, labelled data as `tst calibrate` takes it, a log of answers, or a file of predictions."""
    split: flags.Split = None
    unlabelled: bool = False
    """Pass over any labels, such as folders whose names are not meant as classes."""
    json: flags.Json = False
    out: Path | None = None
    """Write a page to this folder, with the most unusual images."""
    overwrite: flags.Overwrite = False
    fail_on_drift: bool = False
    """End with exit status 3 if the images drifted, or their labels show that the promise is broken."""
    reweight: Path | None = None
    """Write a model that is adjusted to the new class shares to this folder."""
    error_rate: ErrorRate | None = None
    """It applies to the model that --reweight writes. Default: the model's own."""
    skip_damaged: flags.SkipDamaged = False

    def validate(self) -> None:
        if self.error_rate and not self.reweight:
            raise TstError("--error-rate is for the model that --reweight writes. A check tests the model's own rate.")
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
class ScoreConfig(PredictionSettings):
    """Give the metrics, intervals and reliability diagram of predictions from any framework."""

    POSITIONAL = ("predictions",)

    predictions: Path
    """A table or a file of arrays, with the true classes and the logits or probabilities."""
    bins: flags.Bins = DEFAULT_BINS
    json: flags.Json = False
    out: Path | None = None
    """The folder for the report and the diagram. Default: runs/score-NAME, or none with --json."""


@dataclass(frozen=True, kw_only=True)
class CacheConfig(Settings):
    """Show the cache's size, and prune it."""

    FIRST = ("cache_dir",)

    cache_dir: flags.CacheDir = None
    max_gb: NonNegative | None = None
    """Remove the least recently used entries until this much is left. 0 empties the cache."""
    unused_days: NonNegative | None = None
    """Remove entries that have not been used for this many days."""


@dataclass(frozen=True, kw_only=True)
class CalibrateConfig(ModelSettings, PixelSettings, PredictionSettings, DataSettings, PromiseSettings, FolderSettings):
    """Calibrate your model on your images, or its stored predictions, and write the result with its report."""

    FIRST = ("model", "data", "predictions", "out", "error_rate", "coverage")
    GROUP = "calibration"
    REGISTRIES: ClassVar[Mapping[str, Registry]] = {"calibrators": CALIBRATORS}

    model: str | None = None
    """hf:ID_OR_FOLDER, timm:NAME, torchvision:NAME, py:FILE.py:NAME, FILE.onnx, or a run's folder."""
    data: str | None = None
    """Class folders, a table of paths and labels, parquet files, an .npz or a Hub id, with images new to the model."""
    predictions: Path | None = None
    """In place of --model and --data: labelled predictions, in a file that `tst score` reads. It needs no torch."""
    out: Path
    """A new folder for the calibrated model and its report."""
    train_data: str | None = None
    """More labelled images, which only train the linear probe or the heads. They need not be a random sample."""
    train_label_column: str | None = None
    """The column with the true classes in a table of --train-data, such as one from `tst predict --csv`."""
    calibrators: tuple[str, ...] = ()
    """More candidates. One is served only if it wins the cross-validation."""
    error_rate: ErrorRate | None = DEFAULT_ERROR_RATE
    """With none, every image that is not OOD is answered."""
    per_class: flags.PerClass = False
    latent_dims: tuple[Count, ...] = ()
    """Also try TST and V-TST heads with these Z."""
    members: Count = 3
    """The seeds of a head that are averaged in its ensemble."""
    full_heads: bool = False
    """Also try TST and V-TST heads, with Z = 32, 64 and 128 unless --latent-dims names others."""
    review_unusual: bool = True
    """Send images that look unusual to the early layers, as noisy or blurred ones do, to review unless it is sure."""
    shift_aware: bool = False
    """Serve a temperature that rises for images that look unusual to the early layers, as noisy or blurred ones do."""
    mirror: bool = False
    """Average each image's logits with its mirror image's, at twice the cost. Not where left and right matter."""
    shift: Literal["none", "synthetic"] = "none"
    """synthetic also reports on 35 corrupted copies of the test images."""
    ood: tuple[str, ...] = ("none",)
    """Data sets or folders of OOD images. A third of them choose the served OOD score, and the rest test it."""
    keep_all_classes: bool = False
    """Keep all of the model's classes, even if the data has only a third of them or fewer."""
    limit: flags.Limit = None
    """The sample spans as many groups as it can."""
    split_seed: flags.SplitSeed = 0
    skip_damaged: flags.SkipDamaged = False
    precision: flags.Precision = "fp32"
    """The model is served in the same precision. A model in fp16 or bf16 has no ONNX copy."""

    @property
    def head_dims(self) -> tuple[int, ...]:
        """The Z of the heads that are tried; empty if none is."""
        return self.latent_dims or (DEFAULT_HEAD_DIMS if self.full_heads else ())

    def validate(self) -> None:
        super().validate()
        self._check_inputs()
        if self.train_label_column and not self.train_data:
            raise TstError("--train-label-column needs --train-data.")
        names.check_calibrators(self.calibrators)

    def _check_inputs(self) -> None:
        if self.predictions is None:
            if self.model is None or self.data is None:
                raise TstError("Say what to calibrate: --model with --data, or --predictions FILE.")
            PredictionSettings.refuse(self, "applies to --predictions only", but=LABEL_FLAGS)
            return
        reason = "is for a model with images, and does not go with --predictions"
        for group in (DataSettings, PixelSettings, ModelSettings):
            group.refuse(self, reason, but=LABEL_FLAGS)
        for name in IMAGE_SETTINGS:
            if getattr(self, name) not in (getattr(CalibrateConfig, name), ()):
                raise TstError(f"{flag(name)} {reason}.")

    def check_limits(self) -> None:
        limits.LATENT_DIM.check("--latent-dims", *self.head_dims)
        limits.CANDIDATE_VALUES.check("--latent-dims", len(self.head_dims))
        limits.MEMBERS.check("--members", self.members)
        limits.ENSEMBLE_SIZE.check("--members with --latent-dims", *(self.members * z**2 for z in self.head_dims))


@dataclass(frozen=True, kw_only=True)
class FeaturesConfig(ModelSettings, PixelSettings, DataSettings, FolderSettings):
    """Write a model's features, logits, labels and paths to an .npz file."""

    POSITIONAL = ("model",)

    model: str
    """A calibrated model, or any --model of `tst calibrate`."""
    out: Path
    """The .npz file. `tst score` and `tst calibrate --predictions` read it."""
    data: str | None = None
    """Labelled images as `tst calibrate` takes them, or a folder of unlabelled ones. Default: the run's own data."""
    split: flags.Split = None
    limit: flags.Limit = None
    skip_damaged: flags.SkipDamaged = False
    precision: flags.Precision = "fp32"

    def validate(self) -> None:
        super().validate()
        if self.out.suffix != ".npz" or self.out.is_dir():
            raise TstError(f"--out takes the name of an .npz file, not {self.out}.")
