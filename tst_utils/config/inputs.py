"""Flags that say how a user's files and model are read, where they do not say it themselves."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from tst_utils.config.names import PredictionKind
from tst_utils.config.options import Settings, flag
from tst_utils.errors import TstError

# Flags that settle how a user's files are read, where the files themselves do not.


LABEL_FLAGS = ("label_column", "group_column", "skip_unlabelled", "encoding")


@dataclass(frozen=True, kw_only=True)
class InputSettings(Settings):
    """One group of a command's flags."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Those of this group that a command has."""
        shared = {field.name for field in dataclasses.fields(cls)} & vars(settings).keys()
        return cls(**{name: getattr(settings, name) for name in shared})

    @classmethod
    def refuse(cls, settings: Settings, reason: str, but: tuple[str, ...] = ()) -> None:
        """Where the group does not apply, a flag of it must not pass in silence."""
        given = cls.of(settings)
        for field in dataclasses.fields(cls):
            if field.name not in but and getattr(given, field.name) != field.default:
                raise TstError(f"{flag(field.name)} {reason}.")


@dataclass(frozen=True, kw_only=True)
class TableSettings(InputSettings):
    encoding: str | None = None
    """Of a text table that is not UTF-8, UTF-16 or Windows-1252, such as cp1251 or gbk."""

    @property
    def named_columns(self) -> list[str]:
        """The columns that flags name. A line that has one of them is a table's header."""
        names = [getattr(self, name, None) for name in ("label_column", "group_column", "path_column", "split_column")]
        return [*filter(None, names), *getattr(self, "score_columns", ())]


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(TableSettings):
    kind: PredictionKind = "auto"
    """Of predictions. auto goes by their name, by whether rows sum to 1, or by the kind that was calibrated."""
    score_columns: tuple[str, ...] = ()
    """The columns or the array with the predictions. A pattern such as 'logit_*' names several."""
    positive_class: str | None = None
    """The class that a single column of predictions is for."""
    class_names: tuple[str, ...] = ()
    """The class of each column of predictions, in their order, where the file does not say."""


@dataclass(frozen=True, kw_only=True)
class LabelSettings(TableSettings):
    label_column: str | None = None
    """The column or the array with the true classes."""
    group_column: str | None = None
    """The column or the array that says which images belong together, as a patient's do. none passes over it."""
    skip_unlabelled: bool = False
    """Leave out rows without a label, instead of stopping."""


@dataclass(frozen=True, kw_only=True)
class PredictionSettings(ScoreSettings, LabelSettings):
    labels: Path | None = None
    """A second file with the true classes of the predictions, in their order, such as labels.npy."""


@dataclass(frozen=True, kw_only=True)
class DataSettings(LabelSettings):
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
class PixelSettings(InputSettings):
    value_range: tuple[float, ...] = ()
    """The values of black and white in images of more than 8 bits, such as 0 4095. It is stored with the model."""
    background: str | None = None
    """The colour behind transparent pixels, such as black or '#808080'. It is stored with the model. Default: white."""


# Flags that complete a model which does not bring its weights, its classes or its preprocessing.


PREPROCESSING_FLAGS = ("image_size", "resize", "mean", "std", "interpolation")


@dataclass(frozen=True, kw_only=True)
class ModelSettings(InputSettings):
    weights: Path | None = None
    """For a torchvision:, timm: or py: model: a .safetensors, .pth, .pt or .ckpt file. No code in it runs."""
    weights_key: str | None = None
    """Where the weights lie in a checkpoint that has several sets, such as state_dict_ema."""
    classes: Path | None = None
    """The names of the model's outputs, in their order: a text file with one a line, or JSON."""
    image_size: tuple[int, ...] = ()
    """Of the model's input: one side, or the height and the width."""
    resize: tuple[float, ...] = ()  # Not int: a repeated whole number counts once, and 256 256 is not 256.
    """The shorter side, or the height and the width, before the centre is cropped. Without it nothing is cropped."""
    mean: tuple[float, ...] = ()
    """Subtracted from pixels of 0 to 1: one number, or one each for red, green and blue."""
    std: tuple[float, ...] = ()
    """The pixels are then divided by this."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = None
    """Default: the model's own, or else bilinear."""
    channel_order: Literal["rgb", "bgr"] | None = None
    """In which the model takes the colours. Default: that of its image processor, or else rgb."""
    output_name: str | None = None
    """The name or the position of the class scores, where a model has several outputs."""
    output_kind: PredictionKind = "auto"
    """What the class scores are, where the model does not show it."""
    new_classifier: bool = False
    """Set the model's classifier aside. A calibration then trains one for the data's classes, on the features."""

    def validate(self) -> None:
        super().validate()
        for name in ("image_size", "resize"):
            if len(sides := getattr(self, name)) > 2 or any(side < 1 or side % 1 for side in sides):
                raise TstError(f"{flag(name)} takes one or two whole numbers of pixels, not {list(sides)}.")
        for name in ("mean", "std"):
            if len(values := getattr(self, name)) not in (0, 1, 3):
                raise TstError(f"{flag(name)} takes one number or three, not {len(values)}.")
        if min(self.std, default=1) <= 0:
            raise TstError(f"--std takes positive numbers, not {list(self.std)}.")
        if max(self.mean, default=0) > 1:
            raise TstError("--mean and --std are for pixels of 0 to 1. Divide both by 255.")
        if self.weights_key and not self.weights:
            raise TstError("--weights-key needs --weights.")
