"""What goes into loading a trained model beside its name, and what comes out, whatever its source."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from tst_utils.config.inputs import PREPROCESSING_FLAGS, ModelSettings
from tst_utils.config.options import flag
from tst_utils.console import Description, Note, ignore
from tst_utils.data.preprocessing import Geometry, Preprocessing
from tst_utils.errors import TstError
from tst_utils.models.backbone import Backbone
from tst_utils.models.probing import OutputHints

Size = tuple[int, int]


@dataclass(frozen=True)
class PretrainedModel:
    """A trained model as it was loaded, with what its source says of its outputs."""

    backbone: Backbone
    classes: tuple[str, ...] | None
    """The class of each output. None if the checkpoint has no classifier."""
    needs_names: bool = False
    """Whether its classes are mere numbers, which the user is to name."""
    why_no_classifier: str | None = None
    """Why its outputs are not the scores of exclusive classes. Its features are of use all the same."""

    @classmethod
    def unnamed(cls, backbone: Backbone) -> Self:
        """A model whose source does not name its classes."""
        return cls(backbone, tuple(map(str, range(backbone.classes))), needs_names=True)


@dataclass(frozen=True)
class SuppliedSettings:
    """What a user says of a model beside its name: its weights, its classes and its preprocessing."""

    flags: ModelSettings = field(default_factory=ModelSettings)
    classes: tuple[str, ...] | None = None
    preprocessing: Preprocessing | None = None
    """A whole preprocessing, which a call from Python may give in place of the flags."""
    note: Note = ignore
    """Takes each assumption that loading makes."""

    def __post_init__(self) -> None:
        if self.preprocessing and (names := self._preprocessing_flags):
            raise TstError(f"Give `preprocessing` or `{names[0]}`, not both.")

    @property
    def _preprocessing_flags(self) -> list[str]:
        return [name for name in PREPROCESSING_FLAGS if getattr(self.flags, name)]

    @property
    def hints(self) -> OutputHints:
        return OutputHints(self.flags.output_name, self.flags.output_kind, len(self.classes) if self.classes else None)

    @property
    def size(self) -> Size | None:
        """The height and width of the input, if the user gave them."""
        if self.preprocessing:
            return self.preprocessing.geometry.size
        return (self.flags.image_size[0], self.flags.image_size[-1]) if self.flags.image_size else None

    def whole_preprocessing(self, fixed_size: Size | None = None) -> Preprocessing:
        """The user's preprocessing, for a model that has none of its own. Its input may have a `fixed_size`."""
        if self.preprocessing:
            return self.preprocessing
        size = self.size or fixed_size
        needed = {"image_size": size, "mean": self.flags.mean, "std": self.flags.std}
        if missing := [flag(name) for name, value in needed.items() if not value]:
            raise TstError(
                f"The model needs its preprocessing: pass {' and '.join(missing)} as it was trained, and --resize if "
                "the centre was cropped. Pixels of 0 to 1 are --mean 0 --std 1. In Python, `preprocessing` does too."
            )
        assert size is not None
        return self._overriding(Preprocessing.of(size, [0] * 3, [1] * 3))

    def preprocessing_over(self, own: Callable[[], Preprocessing]) -> Preprocessing:
        """A library's `own` preprocessing, changed by the flags. With the user's weights it is a guess, and noted."""
        if self.preprocessing:
            return self.preprocessing
        is_whole = self.size and self.flags.mean and self.flags.std
        try:
            library = own()
        except TstError:
            if not is_whole:
                raise
            return self.whole_preprocessing()
        preprocessing = self._overriding(library)
        if self.flags.weights and not is_whole:
            self.note(
                f"The preprocessing is taken to be {_as_flags(preprocessing)}, by the library's defaults for the "
                "flags that are not given. "
                f"If {self.flags.weights.name} was trained otherwise, pass those flags."
            )
        elif self._preprocessing_flags:
            self.note(Description(f"The preprocessing is {_as_flags(preprocessing)}."))
        return preprocessing

    def _overriding(self, own: Preprocessing) -> Preprocessing:
        flags, geometry = self.flags, own.geometry
        if self.size:
            geometry = Geometry(self.size, None, geometry.interpolation, round_crop=True)
        if flags.resize:
            height, width = int(flags.resize[0]), int(flags.resize[-1])
            if height < geometry.size[0] or width < geometry.size[1]:
                raise TstError(f"--resize must be at least the model's input, {_spaced(geometry.size)}.")
            geometry = replace(geometry, resize=height if len(flags.resize) == 1 else (height, width))
        geometry = replace(geometry, interpolation=flags.interpolation or geometry.interpolation)
        mean, std = for_each_channel(flags.mean or own.mean), for_each_channel(flags.std or own.std)
        return replace(own, geometry=geometry, mean=mean, std=std)


NOTHING_SUPPLIED = SuppliedSettings()


def for_each_channel(values: tuple[float, ...]) -> tuple[float, ...]:
    """Three values, where one may stand for all channels."""
    return values * 3 if len(values) == 1 else values


def _as_flags(preprocessing: Preprocessing) -> str:
    geometry = preprocessing.geometry
    values = {"image_size": geometry.size, "resize": geometry.resize}
    numbers = values | {"mean": preprocessing.mean, "std": preprocessing.std}
    words = [f"{flag(name)} {_spaced(value)}" for name, value in numbers.items() if value]
    return " ".join([*words, f"--interpolation {geometry.interpolation}"])


def _spaced(values: float | tuple[float, ...]) -> str:
    return " ".join(f"{value:g}" for value in (values if isinstance(values, tuple) else [values]))
