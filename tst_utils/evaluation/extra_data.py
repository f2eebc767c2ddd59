"""The shifted and OOD sets of an evaluation. A default set that is not at hand is a note; a named one is an error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tst_utils.config.names import OOD_SETS, check_ood, locate_dataset, printable
from tst_utils.config.shift_choices import shift_kind
from tst_utils.data.catalog import dataset_spec
from tst_utils.data.images import ImageSet
from tst_utils.data.preprocessing import Geometry
from tst_utils.data.shift import BENCHMARKS, official_sets, synthetic_sets
from tst_utils.data.splits import DataAccess
from tst_utils.errors import NotAvailable, TstError


def ood_label(location: str) -> str:
    """Its name in the results."""
    return f"ood/{printable(Path(location).name)}"


def ood_names(dataset: str, names: Sequence[str]) -> Sequence[str]:
    return dataset_spec(dataset).ood if tuple(names) == ("auto",) else [name for name in names if name != "none"]


@dataclass
class ExtraData:
    shift_kind: str | None = None
    shift: dict[str, ImageSet] = field(default_factory=dict)
    ood: dict[str, ImageSet] = field(default_factory=dict)
    """Both by their names in the results."""

    def add_shift(
        self,
        dataset: str,
        test: ImageSet,
        kind: str,
        names: Sequence[str],
        access: DataAccess,
        note: Callable[[str], None],
    ) -> None:
        if shift_kind(kind, dataset) == "synthetic":
            self.shift_kind = "synthetic"
            self.shift = {
                f"shift/synthetic-{n}/{level}": own for (n, level), own in synthetic_sets(test, names).items()
            }
        elif shift_kind(kind, dataset) == "official":
            try:
                sets = official_sets(dataset, names, access, may_download=kind == "official")
            except NotAvailable as error:
                if kind == "official":
                    raise
                note(f"Shift is left out: {error}")
                return
            self.shift_kind = BENCHMARKS[dataset].name
            self.shift = {f"shift/{name}/{level}": own for (name, level), own in sets.items()}

    def add_ood(
        self, dataset: str, names: Sequence[str], geometry: Geometry, access: DataAccess, note: Callable[[str], None]
    ) -> None:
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
