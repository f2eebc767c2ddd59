"""Settings of the commands that take a user's model: `tst calibrate` and `tst features`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from tst_utils.config import limits, names
from tst_utils.config.input_settings import LABEL_FLAGS, DataSettings, PixelSettings, PredictionSettings
from tst_utils.config.model_settings import ModelSettings
from tst_utils.config.names import Precision
from tst_utils.config.promise import DEFAULT_ERROR_RATE, ErrorRate, PromiseSettings
from tst_utils.config.settings import flag
from tst_utils.config.stage_settings import FolderSettings
from tst_utils.errors import TstError
from tst_utils.registry import CALIBRATORS, Registry

FOR_IMAGES = "is for a model with images, and does not go with --predictions"
IMAGE_SETTINGS = (
    *("model", "data", "latent_dims", "members", "shift_aware", "shift", "ood", "keep_all_classes"),
    *("skip_damaged", "precision", "full_heads", "mirror"),
)


@dataclass(frozen=True, kw_only=True)
class CalibrateConfig(ModelSettings, PixelSettings, PredictionSettings, DataSettings, PromiseSettings, FolderSettings):
    """Calibrate your model on your images, or its stored predictions, and write the result with its report."""

    REGISTRIES: ClassVar[Mapping[str, Registry]] = {"calibrators": CALIBRATORS}

    model: str | None = None
    """hf:ID_OR_FOLDER, timm:NAME, torchvision:NAME, py:FILE.py:NAME, FILE.onnx, or a run's folder."""
    data: str | None = None
    """Class folders, a table of paths and labels, parquet files, an .npz or a Hub id, with images new to the model."""
    predictions: Path | None = None
    """In place of --model and --data: labelled predictions, in a file that `tst score` reads. It needs no torch."""
    out: Path
    """A new folder for the calibrated model and its report."""
    calibrators: tuple[str, ...] = ()
    """More candidates, which come after the built-in scalings."""
    error_rate: ErrorRate = DEFAULT_ERROR_RATE
    """At most this share of the answers may be wrong. none asks for no promise, and answers all that is not OOD."""
    per_class: bool = False
    """Promise the error rate and the coverage for every class."""
    latent_dims: tuple[int, ...] = (32, 64, 128)
    """The Z of the TST and V-TST candidates. With no value, no head is tried."""
    members: int = 3
    """The seeds of a head that are averaged in its ensemble."""
    full_heads: bool = False
    """Train every head in full, also one that a short run shows to be out of reach."""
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
    limit: int | None = None
    """Use a seeded, stratified sample of at most this many images from each split, and of as many groups as it can."""
    split_seed: int = 0
    """Seeds the splits that the data lacks, and the folds."""
    skip_damaged: bool = False
    """Leave out image files that cannot be read, instead of stopping."""
    precision: Precision = "fp32"
    """Of the backbone's pass, here and when it is served. A model in fp16 or bf16 has no ONNX copy."""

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
            PredictionSettings.refuse(self, "applies to --predictions only", but=LABEL_FLAGS)
            return
        DataSettings.refuse(self, FOR_IMAGES, but=LABEL_FLAGS)
        PixelSettings.refuse(self, FOR_IMAGES)
        ModelSettings.refuse(self, FOR_IMAGES)
        for name in IMAGE_SETTINGS:
            if getattr(self, name) not in (getattr(CalibrateConfig, name), ()):
                raise TstError(f"{flag(name)} {FOR_IMAGES}.")

    def check_limits(self) -> None:
        limits.LATENT_DIM.check("--latent-dims", *self.latent_dims)
        limits.CANDIDATE_VALUES.check("--latent-dims", len(self.latent_dims))
        limits.MEMBERS.check("--members", self.members)
        limits.ENSEMBLE_SIZE.check("--members with --latent-dims", *(self.members * z**2 for z in self.latent_dims))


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
    split: Literal["train", "val", "test"] | None = None
    """Default: the last of these that the data has."""
    limit: int | None = None
    """Use a seeded, stratified sample of at most this many images."""
    skip_damaged: bool = False
    """Leave out image files that cannot be read, instead of stopping."""
    precision: Precision = "fp32"
    """Of the backbone's pass."""

    def validate(self) -> None:
        super().validate()
        self.at_least(1, "limit")
        if self.out.suffix != ".npz" or self.out.is_dir():
            raise TstError(f"--out takes the name of an .npz file, not {self.out}.")
