"""The four kinds of thing that can be swapped. A built-in is one file and one entry here.

An entry is a `module:name` string that is imported on first use, so flags are checked before torch loads.
"""

import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tst_utils.errors import TstError, unknown_name
from tst_utils.plugins import is_reference, load_code, locate_code, name_in


@dataclass(frozen=True)
class Registry:
    """The built-in choices of one kind, by name. A reference to a user's code may stand for any of them."""

    kind: str
    entries: Mapping[str, str]
    code_prefix: str = ""
    """What stands before a reference to a user's code."""
    patterns: tuple[str, ...] = ()
    """Families of names, for the help."""
    retired: Mapping[str, str] = field(default_factory=dict)
    """Entries that only what was stored earlier uses. They load, and are not offered."""

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    @property
    def choices(self) -> list[str]:
        return [*self.entries, *self.patterns, f"{self.code_prefix}FILE.py:NAME"]

    def reference(self, name: str) -> str | None:
        """The FILE.py:NAME or MODULE:NAME in `name`. None for a built-in."""
        reference = name.removeprefix(self.code_prefix)
        return reference if name.startswith(self.code_prefix) and is_reference(reference) else None

    def check(self, name: str) -> None:
        if name not in self.entries and name not in self.retired and not self.reference(name):
            raise unknown_name(self.kind, name, self.choices)

    def label(self, name: str) -> str:
        """The name that folders and results give this choice."""
        reference = self.reference(name)
        return name_in(reference) if reference else name

    def located(self, name: str, beside: Path | None = None) -> str:
        reference = self.reference(name)
        return self.code_prefix + locate_code(reference, beside) if reference else name

    def load(self, name: str) -> Any:
        """The named object. A user's code runs here, so a folder's must come through `StoredCode.open` first."""
        self.check(name)
        if reference := self.reference(name):
            return load_code(reference)
        try:
            return pkgutil.resolve_name(f"tst_utils.{self.entries.get(name) or self.retired[name]}")
        except ImportError as error:
            raise TstError(f"The {self.kind} {name} needs {error.name}, which cannot be imported.") from error


BASE_MODEL, TEMPERATURE, SHIFT_TEMPERATURE = "base", "temperature", "shift-temperature"
ENSEMBLE, FIRST_SEED = "ensemble", "first-seed"
DEEP_ENSEMBLE = "deep-ensemble"
"""The row of the average over a base's seeds. It spans several runs, so it is no calibrator."""
LINEAR_PROBE = "linear-probe"
"""The row of a new classifier. It is a last layer, to which the calibrators apply as to the model's own."""

# In the order of a report's rows.
CALIBRATORS = Registry(
    "calibrator",
    {
        BASE_MODEL: "calibrators.scaling:Unchanged",
        TEMPERATURE: "calibrators.scaling:Temperature",
        "temperature-truncated": "calibrators.networks:TruncatedTemperature",
        "vector-scaling": "calibrators.scaling:VectorScaling",
        "matrix-scaling": "calibrators.scaling:MatrixScaling",
        "matrix-scaling-loose": "calibrators.scaling:LooseMatrixScaling",
        SHIFT_TEMPERATURE: "calibrators.shift:ShiftTemperature",
        "laplace": "calibrators.laplace:Laplace",
        FIRST_SEED: "calibrators.networks:FirstSeed",
        ENSEMBLE: "calibrators.networks:Ensemble",
        "head-laplace": "calibrators.networks:HeadLaplace",
    },
    retired={"feature-temperature": "calibrators.retired:FeatureTemperature"},
)
SCALINGS = (BASE_MODEL, TEMPERATURE, "vector-scaling", "matrix-scaling", "matrix-scaling-loose")
"""The default candidates."""
HEADS = Registry(
    "method",
    {
        "tst": "models.heads:TstHead",
        "vtst": "models.heads:VariationalHead",
    },
)
OKO = "oko"
LOSSES = Registry(
    "loss",
    {
        "ce": "models.losses:cross_entropy",
        "fl": "models.losses:focal_loss",
        "fla": "models.losses:adaptive_focal_loss",
        OKO: "models.losses:odd_one_out",
    },
)
BACKBONES = Registry(
    "model",
    {
        "cnn": "models.networks:SmallCnn",
        "resnet50": "models.networks:resnet50",
        "efficientnet-b5": "models.networks:efficientnet_b5",
        "vit-b16": "models.pretrained:vit_b16",
    },
    code_prefix="py:",
    patterns=("wrn-28-10", "wrn-D-K", "hf:ID_OR_FOLDER", "timm:NAME"),
)
