"""What models of images and calibrators of predictions share."""

from pathlib import Path
from typing import Protocol, Self

from tst_utils.decisions.thresholds import HeldOut, Thresholds
from tst_utils.errors import TstError

NO_HELD_OUT = "This model is from an earlier release, which kept no figures of its calibration images"
RECALIBRATE = "Run `tst calibrate` on the original model and labelled images, with a new --out."


class Shipped(Protocol):
    """A calibrated model, of images or of predictions."""

    @property
    def classes(self) -> tuple[str, ...]: ...

    @property
    def method(self) -> str: ...

    @property
    def thresholds(self) -> Thresholds: ...

    @property
    def held_out(self) -> HeldOut | None: ...

    def revised(self, thresholds: Thresholds, held_out: HeldOut) -> Self: ...

    def save(self, folder: Path) -> None: ...


def held_out_for(purpose: str, model: Shipped) -> HeldOut:
    if model.held_out is None:
        raise TstError(f"{NO_HELD_OUT}, and {purpose} needs them. {RECALIBRATE}")
    return model.held_out
