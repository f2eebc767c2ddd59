"""Flags that say how a user's files and model are read, where they do not say it themselves."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Ge

from tst_utils.config import flags
from tst_utils.config.names import PredictionKind
from tst_utils.config.options import Settings, flag
from tst_utils.errors import TstError

LABEL_FLAGS = ("label_column", "group_column", "skip_unlabelled", "encoding")
PREPROCESSING_FLAGS = ("image_size", "resize", "mean", "std", "interpolation")


@dataclass(frozen=True, kw_only=True)
class TableSettings(Settings):
    """How a table is read."""

    GROUP = flags.DATA

    encoding: str | None = None
    """The encoding of a text table that is not UTF-8, UTF-16 or Windows-1252, such as cp1251 or gbk."""

    @property
    def named_columns(self) -> list[str]:
        """The columns that flags name. A line that has one of them is a table's header."""
        names = [getattr(self, name, None) for name in ("label_column", "group_column", "path_column", "split_column")]
        return [*filter(None, names), *getattr(self, "score_columns", ())]


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(TableSettings):
    """Where a file has its predictions, and what they are."""

    GROUP = flags.PREDICTIONS

    kind: PredictionKind = "auto"
    """What the predictions are. auto goes by their name, by whether rows sum to 1, or by what was calibrated."""
    score_columns: tuple[str, ...] = ()
    """The columns or the array with the predictions. A pattern such as 'logit_*' names several."""
    positive_class: str | None = None
    """The class that a single column of predictions is for."""
    class_names: tuple[str, ...] = ()
    """The class of each column of predictions, in their order, where the file does not say."""


@dataclass(frozen=True, kw_only=True)
class LabelSettings(TableSettings):
    """Where a file has its labels and groups."""

    GROUP = flags.DATA

    label_column: str | None = None
    """The column or the array with the true classes."""
    group_column: str | None = None
    """The column or the array that says which images belong together, as a patient's do. none passes over it."""
    skip_unlabelled: bool = False
    """Leave out rows without a label, instead of stopping."""


@dataclass(frozen=True, kw_only=True)
class PredictionSettings(ScoreSettings, LabelSettings):
    """How a file of labelled predictions is read."""

    GROUP = flags.PREDICTIONS

    labels: Path | None = None
    """A second file with the true classes of the predictions, in their order. For a log, a table of ids and labels."""


@dataclass(frozen=True, kw_only=True)
class DataSettings(LabelSettings):
    """How a folder or a table of labelled images is read."""

    GROUP = flags.DATA

    path_column: str | None = None
    """The table's column with the images' paths or ids."""
    split_column: str | None = None
    """The table's column that gives each image's split. none passes over the data's own splits."""
    images: str | None = None
    """The folder that holds a table's images. Default: the table's own."""
    class_level: int | None = None
    """Which level of folders names the classes, counted from 1 within the data or its splits."""
    skip_masks: bool = False
    """Leave out segmentation masks, instead of stopping."""
    as_is: bool = False
    """Take every folder at the top, or in train, val and test, and every label, for a class."""


@dataclass(frozen=True, kw_only=True)
class PixelSettings(Settings):
    """How deep and transparent images become 8-bit RGB."""

    GROUP = flags.DATA

    value_range: tuple[float, ...] = ()
    """The values of black and white in images of more than 8 bits, such as 0 4095. It is stored with the model."""
    background: str | None = None
    """The colour behind transparent pixels, such as black or '#808080'. It is stored with the model. Default: white."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """What completes a model that does not bring its weights, its classes or its preprocessing."""

    GROUP = flags.MODEL

    weights: Path | None = None
    """For a torchvision:, timm: or py: model: a .safetensors, .pth, .pt or .ckpt file. No code in it runs."""
    weights_key: str | None = None
    """Where the weights lie in a checkpoint that has several sets, such as state_dict_ema."""
    classes: Path | None = None
    """The names of the model's outputs, in their order: a text file with one a line, or JSON."""
    image_size: tuple[flags.Count, ...] = ()
    """The size of the model's input: one side, or the height and the width."""
    # Not int: a repeated whole number counts once, and 256 256 is not 256.
    resize: tuple[Annotated[float, Ge(1)], ...] = ()
    """The shorter side, or the height and the width, before the centre is cropped. Without it nothing is cropped."""
    mean: tuple[float, ...] = ()
    """Subtracted from pixels of 0 to 1: one number, or one each for red, green and blue."""
    std: tuple[flags.Positive, ...] = ()
    """The pixels are then divided by this."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = None
    """Default: the model's own, or else bilinear."""
    channel_order: Literal["rgb", "bgr"] | None = None
    """The order in which the model takes the colours. Default: that of its image processor, or else rgb."""
    output_name: str | None = None
    """The name or the position of the class scores, where a model has several outputs."""
    output_kind: PredictionKind = "auto"
    """What the class scores are, where the model does not show it."""
    new_classifier: bool = False
    """Set the model's classifier aside. A calibration then trains one for the data's classes, on the features."""

    def validate(self) -> None:
        super().validate()
        for name in ("image_size", "resize"):
            if len(sides := getattr(self, name)) > 2 or any(side % 1 for side in sides):
                raise TstError(f"{flag(name)} takes one or two whole numbers of pixels, not {list(sides)}.")
        for name in ("mean", "std"):
            if len(values := getattr(self, name)) not in (0, 1, 3):
                raise TstError(f"{flag(name)} takes one number or three, not {len(values)}.")
        if max(self.mean, default=0) > 1:
            raise TstError("--mean and --std are for pixels of 0 to 1. Divide both by 255.")
        if self.weights_key and not self.weights:
            raise TstError("--weights-key needs --weights.")
