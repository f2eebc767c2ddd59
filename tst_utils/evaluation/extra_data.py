"""The shifted and OOD sets of an evaluation. A default set that is not at hand is a note; a named one is an error."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tst_utils.config.names import OOD_SETS, check_ood, locate_dataset, printable
from tst_utils.config.shift_choices import locate_shift, shift_kind
from tst_utils.data.catalog import dataset_spec
from tst_utils.data.class_matching import outputs_by_name
from tst_utils.data.images import ImageSet, Source
from tst_utils.data.preprocessing import Geometry
from tst_utils.data.shift import BENCHMARKS, official_sets, synthetic_sets
from tst_utils.data.splits import DataAccess, Part, Splits
from tst_utils.errors import NotAvailable, TstError, some
from tst_utils.system.console import Note


def ood_label(location: str) -> str:
    """Its name in the results."""
    return f"ood/{printable(Path(location).name)}"


def ood_names(dataset: str, names: Sequence[str]) -> Sequence[str]:
    return dataset_spec(dataset).ood if tuple(names) == ("auto",) else [name for name in names if name != "none"]


def shifted_outputs(source: Source, classes: tuple[str, ...], note: Note) -> list[int]:
    """The model's output for each class of a user's shifted images."""
    outputs, unmatched = outputs_by_name(source.classes, classes, note)
    if unmatched:
        raise TstError(
            f"--shift needs images of the model's own classes ({some(classes)}), and {source.name} has "
            f"{some(unmatched)}. For other classes use --ood."
        )
    return outputs


@dataclass
class ExtraData:
    shift_kind: str | None = None
    shift: dict[str, ImageSet] = field(default_factory=dict)
    ood: dict[str, ImageSet] = field(default_factory=dict)
    """Both by their names in the results."""

    def add_shift(
        self, dataset: str, splits: Splits, requested: str, corruptions: Sequence[str], access: DataAccess, note: Note
    ) -> None:
        """For the built-in kinds."""
        kind = shift_kind(requested, dataset)
        if kind == "synthetic":
            sets = synthetic_sets(splits.sets["test"], corruptions)
            self.shift_kind = "synthetic"
            self.shift = {f"shift/synthetic-{name}/{level}": images for (name, level), images in sets.items()}
        elif kind == "official":
            try:
                sets = official_sets(dataset, corruptions, access, may_download=requested == "official")
            except NotAvailable as error:
                if requested == "official":
                    raise
                note(f"Shift is left out: {error}")
                return
            self.shift_kind = BENCHMARKS[dataset].name
            self.shift = {f"shift/{name}/{level}": images for (name, level), images in sets.items()}

    def add_given_shift(
        self, data: str, classes: tuple[str, ...], geometry: Geometry, access: DataAccess, note: Note
    ) -> None:
        location = locate_shift(data)
        source = access.last_split(location)
        outputs = np.array(shifted_outputs(source, classes, note))
        images = access.load(location, {"shift": Part.whole(source)}, geometry).sets["shift"]
        name = printable(Path(location).name)
        self.shift_kind = f"the shift to {name}"
        self.shift = {f"shift/{name}": replace(images, labels=outputs[images.labels])}

    def add_ood(self, dataset: str, names: Sequence[str], geometry: Geometry, access: DataAccess, note: Note) -> None:
        check_ood(dataset, names)
        by_default = tuple(names) == ("auto",)
        for name in ood_names(dataset, names):
            location = locate_dataset(name, OOD_SETS)
            data = ood_label(location)
            if data in self.ood:
                raise TstError(f"--ood {name} has the name of another OOD set. Rename one of them.")
            try:
                self.ood[data] = access.load_ood(location, geometry)
            except NotAvailable as error:
                if not by_default:
                    raise
                note(f"The OOD set {name} is left out: {' '.join(str(error).splitlines())}")
