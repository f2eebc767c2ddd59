"""The shifted and OOD sets of an evaluation. A default set that is not at hand is a note; a named one is an error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tst_utils.config.names import OOD_SETS, check_ood, locate_dataset, locate_shift, named_ood, printable, shift_kind
from tst_utils.console import Note
from tst_utils.data.classes import outputs_by_name
from tst_utils.data.datasets import dataset_spec
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.images import ImageSet, Source
from tst_utils.data.preprocessing import Geometry
from tst_utils.data.shift import BENCHMARKS, official_sets, synthetic_sets
from tst_utils.data.splits import DataAccess, Part, Splits
from tst_utils.decisions.ood import OodScore
from tst_utils.errors import NotAvailable, TstError, some
from tst_utils.evaluation.rows import EvaluationFeatures


def ood_label(location: str) -> str:
    """Its name in the results."""
    return f"ood/{printable(Path(location).name)}"


def ood_names(dataset: str, names: Sequence[str]) -> Sequence[str]:
    return dataset_spec(dataset).ood if tuple(names) == ("auto",) else named_ood(names)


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
    geometry: Geometry
    access: DataAccess
    shift_kind: str | None = None
    shift: dict[str, ImageSet] = field(default_factory=dict)
    ood: dict[str, ImageSet] = field(default_factory=dict)
    """Both by their names in the results."""

    def add_shift(self, dataset: str, splits: Splits, requested: str, corruptions: Sequence[str], note: Note) -> None:
        kind = shift_kind(requested, dataset)
        if kind == "given":
            self._add_given_shift(requested, splits.classes, note)
        elif kind == "synthetic":
            sets = synthetic_sets(splits.sets["test"], corruptions)
            self.shift_kind = "synthetic"
            self.shift = {f"shift/synthetic-{name}/{level}": images for (name, level), images in sets.items()}
        elif kind == "official":
            try:
                sets = official_sets(dataset, corruptions, self.access, may_download=requested == "official")
            except NotAvailable as error:
                if requested == "official":
                    raise
                note(f"Shift is left out: {error}")
                return
            self.shift_kind = BENCHMARKS[dataset].name
            self.shift = {f"shift/{name}/{level}": images for (name, level), images in sets.items()}

    def _add_given_shift(self, data: str, classes: tuple[str, ...], note: Note) -> None:
        location, source = locate_shift(data), self.access.shift_source(data)
        outputs = np.array(shifted_outputs(source, classes, note))
        images = self.access.load(location, {"shift": Part.whole(source)}, self.geometry).sets["shift"]
        name = printable(Path(location).name)
        self.shift_kind = f"the shift to {name}"
        self.shift = {f"shift/{name}": replace(images, labels=outputs[images.labels])}

    def add_ood(self, dataset: str, names: Sequence[str], note: Note) -> None:
        check_ood(dataset, names)
        by_default = tuple(names) == ("auto",)
        for name in ood_names(dataset, names):
            location = locate_dataset(name, OOD_SETS)
            data = ood_label(location)
            if data in self.ood:
                raise TstError(f"--ood {name} has the name of another OOD set. Rename one of them.")
            try:
                self.ood[data] = self.access.load_ood(location, self.geometry)
            except NotAvailable as error:
                if not by_default:
                    raise
                note(f"The OOD set {name} is left out: {' '.join(str(error).splitlines())}")

    def with_splits(self, splits: Mapping[str, ImageSet]) -> dict[str, ImageSet]:
        return {**splits, **self.ood, **self.shift}

    def sizes(self, splits: Mapping[str, ImageSet]) -> dict[str, int]:
        return {data: len(images) for data, images in self.with_splits(splits).items()}

    def features(
        self,
        stored: Mapping[str, FeatureSet],
        tallied: Mapping[str, list[FeatureSet]],
        scores: Sequence[OodScore],
        channels: tuple[int, ...],
    ) -> EvaluationFeatures:
        """`stored` has the features of `with_splits`. The shifted sets are tallied after `tallied`."""
        shifted = {data: [stored[data]] for data in self.shift}
        return EvaluationFeatures(
            stored["test"], {**tallied, **shifted}, {data: stored[data] for data in self.ood}, scores, channels
        )
