"""The shifted and OOD images of an evaluation, by their names in the results.

A default set that is not at hand is left out with a note. One that the user named is an error.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tst_utils.config.names import OOD_SETS, check_ood, locate_dataset, locate_shift, named_ood, printable, shift_kind
from tst_utils.console import Note
from tst_utils.data.classes import outputs_by_name
from tst_utils.data.datasets import dataset_spec
from tst_utils.data.images import ImageSet, Source
from tst_utils.data.preprocessing import Geometry
from tst_utils.data.shift import BENCHMARKS, official_sets, synthetic_sets
from tst_utils.data.splits import DatasetLoader, Part, Splits
from tst_utils.errors import NotAvailable, TstError, some


def load_ood(
    dataset: str, names: Sequence[str], loader: DatasetLoader, geometry: Geometry, note: Note
) -> dict[str, ImageSet]:
    """The sets that --ood names, or that `dataset` has by default."""
    check_ood(dataset, names)
    sets = {}
    for name in ood_names(dataset, names):
        location = locate_dataset(name, OOD_SETS)
        if ood_label(location) in sets:
            raise TstError(f"--ood {name} has the name of another OOD set. Rename one of them.")
        try:
            sets[ood_label(location)] = loader.load_ood(location, geometry)
        except NotAvailable as error:
            if tuple(names) != ("auto",):
                raise
            note(f"The OOD set {name} is left out: {' '.join(str(error).splitlines())}")
    return sets


def ood_names(dataset: str, names: Sequence[str]) -> Sequence[str]:
    """The values of --ood, with `auto` and `none` spelled out."""
    return dataset_spec(dataset).ood if tuple(names) == ("auto",) else named_ood(names)


def ood_label(location: str) -> str:
    """An OOD set's name in the results."""
    return f"ood/{printable(Path(location).name)}"


def load_shift(
    dataset: str,
    requested: str,
    corruptions: Sequence[str],
    splits: Splits,
    loader: DatasetLoader,
    geometry: Geometry,
    note: Note,
) -> tuple[str | None, dict[str, ImageSet]]:
    """What --shift asks for: the words for `Evaluation.shift`, and the sets."""
    kind = shift_kind(requested, dataset)
    if kind == "given":
        location, source = locate_shift(requested), loader.shift_source(requested)
        outputs = np.array(shifted_outputs(source, splits.classes, note))
        images = loader.load(location, {"shift": Part.whole(source)}, geometry).sets["shift"]
        name = printable(Path(location).name)
        return f"the shift to {name}", {f"shift/{name}": replace(images, labels=outputs[images.labels])}
    if kind == "synthetic":
        sets = synthetic_sets(splits.sets["test"], corruptions)
        return "synthetic", {f"shift/synthetic-{name}/{level}": images for (name, level), images in sets.items()}
    if kind == "official":
        try:
            sets = official_sets(dataset, corruptions, loader, may_download=requested == "official")
            return BENCHMARKS[dataset].name, {f"shift/{name}/{level}": images for (name, level), images in sets.items()}
        except NotAvailable as error:
            if requested == "official":
                raise
            note(f"Shift is left out: {error}")
    return None, {}


def shifted_outputs(source: Source, classes: tuple[str, ...], note: Note) -> list[int]:
    """The model's output for each class of a user's shifted images."""
    outputs, unmatched = outputs_by_name(source.classes, classes, note)
    if unmatched:
        raise TstError(
            f"--shift needs images of the model's own classes ({some(classes)}), and {source.name} has "
            f"{some(unmatched)}. For other classes use --ood."
        )
    return outputs
