"""Flags that complete a model which does not bring its weights, its classes or its preprocessing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tst_utils.config.input_settings import InputSettings
from tst_utils.config.names import PredictionKind
from tst_utils.config.settings import flag
from tst_utils.errors import TstError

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
