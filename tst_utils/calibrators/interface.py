"""What a calibrator is, and what it is given."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from tst_utils.metrics.array_ops import Array
from tst_utils.system.console import Note

if TYPE_CHECKING:
    from tst_utils.models.heads.stack import HeadStack

NEEDS = ("logits", "features", "statistics", "reference", "distorted", "head")


@dataclass(frozen=True)
class Inputs:
    """A batch of images. What the calibrator does not need is None."""

    logits: Array
    """(images, classes)"""
    features: Array
    """(images, D)"""
    statistics: Array = field(default=None, kw_only=True)
    """(images, 2 C): the means of C channels of early layers over the image, and then their mean squares."""


@dataclass(frozen=True)
class FitData(Inputs):
    labels: np.ndarray
    note: Note
    """Takes a caveat for the report."""
    device: str = "cpu"
    """Where a network should train."""
    reference: np.ndarray | None = None
    """Features of other in-distribution images."""
    distorted: Sequence[Inputs] = ()
    """Views of the same images, each under random distortions."""
    head: "HeadStack | None" = None
    """A trained head, with all its seeds."""
    channels: tuple[int, ...] = ()
    """How many of the C channels each layer has, from the earliest on."""


class Calibrator(ABC):
    """Subclass it as a dataclass whose fields are numbers or arrays, and write `fit` and `log_probabilities`."""

    needs: ClassVar[Collection[str]] = ("logits",)
    """Of logits, features, statistics, reference, distorted and head."""

    @classmethod
    @abstractmethod
    def fit(cls, data: FitData) -> Self: ...

    @abstractmethod
    def log_probabilities(self, inputs: Inputs) -> Array:
        """(images, classes), up to a constant for each image, so logits will do.

        An ONNX export calls this on tensors, with a state of tensors.
        """

    def state(self) -> dict[str, np.ndarray]:
        names = [field.name for field in dataclasses.fields(self)] if dataclasses.is_dataclass(self) else vars(self)
        return {name: np.asarray(getattr(self, name)) for name in names}

    def layout(self) -> dict[str, Any]:
        """Plain values that `from_state` needs beside the state."""
        return {}

    @classmethod
    def from_state(cls, state: dict[str, Array], layout: dict[str, Any]) -> Self:
        return cls(**state)

    def findings(self) -> dict[str, Any]:
        """Plain values to show in the report."""
        return {}
