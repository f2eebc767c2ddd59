"""A study's YAML file: its sections, the files that it includes, and its grids written out."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tst_utils import limits
from tst_utils.config.names import (
    check_folder_name,
    parse_seeds,
    setting_label,
)
from tst_utils.config.options import hint_parts
from tst_utils.config.stages import BaseConfig, EvalConfig, HeadConfig
from tst_utils.errors import TstError, unknown_name
from tst_utils.storage.formats import read_yaml
from tst_utils.training.run import INCIDENTAL

SHIPPED = Path(__file__).with_name("studies")
PUBLISHED = Path(__file__).with_name("published.yaml")
SECTIONS: dict[str, type | tuple[type, ...]] = {
    "title": str,
    "include": list,
    "bases": dict,
    "heads": list,
    "seeds": (str, int, list),
    "evaluation": dict,
    "tables": list,
    "figures": list,
    "choose": str,
    "reference": str,
}
# The study decides where things go, and flags say where the data is.
NOT_FOR_A_STUDY = {"out", "base", "run", "heads", "data_dir", "cache_dir", "trust_code"}

Values = dict[str, Any]


@dataclass
class BaseSpec:
    """One seed of a base as the study's file has it, with its grid of heads written out."""

    name: str
    settings: Values
    heads: list[Values]
    evaluation: Values
    changes: Values = field(default_factory=dict)
    """What --set puts in the place of its settings."""

    @property
    def seed(self) -> int:
        return (self.settings | self.changes).get("seed", BaseConfig.seed)


@dataclass
class StudySpec:
    """A study's file, with those that it includes."""

    name: str
    title: str
    bases: list[BaseSpec] = field(default_factory=list)
    tables: list[int] = field(default_factory=list)
    figures: list[int] = field(default_factory=list)
    choose: str | None = None
    reference: str | None = None

    def run_name(self, base: BaseSpec) -> str:
        """The base's name, with this seed if it has several."""
        return f"{base.name}-seed{base.seed}" if sum(own.name == base.name for own in self.bases) > 1 else base.name

    def add(self, base: BaseSpec) -> None:
        """Add a base. Included studies that name the same base share it."""
        seeds = [other for other in self.bases if other.name == base.name]
        if seeds and _apart_from_seed(seeds[0]) != _apart_from_seed(base):
            raise TstError(f"Two bases named '{base.name}' differ in their settings or evaluation. Rename one.")
        known = seeds[0].heads if seeds else []
        heads = known + [head for head in base.heads if head not in known]
        if all(other.seed != base.seed for other in seeds):
            seeds.append(replace(base))
            self.bases.append(seeds[-1])
        for own in seeds:
            own.heads = heads
        limits.STUDY_BASES.check("'bases'", len(self.bases))
        limits.STUDY_HEADS.check("'heads'", sum(len(known.heads) for known in self.bases))


def _apart_from_seed(base: BaseSpec) -> tuple[Values, Values]:
    return base.settings | base.changes | {"seed": None}, base.evaluation


def shipped_studies() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


@functools.cache
def published() -> Values:
    """The paper's `tables` and `figures`, each by its number."""
    return read_yaml(PUBLISHED)


def read_study(name: str) -> StudySpec:
    return _load(name, (), itertools.count())


def _load(name: str, including: tuple[Path, ...], files_read: Iterator[int]) -> StudySpec:
    """A shipped study or a file. `including` are the files that led to it."""
    limits.STUDY_FILES.check("'include'", next(files_read))
    beside = including[-1].parent if including else Path()
    path = SHIPPED / f"{name}.yaml" if name in shipped_studies() else beside / name
    if not path.is_file() and path.suffix.lower() not in (".yaml", ".yml"):
        raise unknown_name("study", name, [*shipped_studies(), "FILE.yaml"])
    if path.resolve() in including:
        raise TstError(f"{path} includes itself.")
    content = read_yaml(path)
    try:
        return _study_in(path, content, including, files_read)
    except TstError as error:
        raise TstError(f"{path}: {error}") from error


def _study_in(path: Path, content: Values, including: tuple[Path, ...], files_read: Iterator[int]) -> StudySpec:
    for section, value in content.items():
        if section not in SECTIONS:
            raise unknown_name("section", str(section), SECTIONS)
        if not isinstance(value, SECTIONS[section]):
            raise TstError(f"'{section}' cannot be {value!r}. See the shipped studies in {SHIPPED}.")
    study = StudySpec(path.stem, content.get("title", path.stem))
    study.choose, study.reference = content.get("choose"), content.get("reference")
    if study.choose and study.choose not in (choosable := HeadConfig.__dataclass_fields__):
        raise unknown_name("setting to choose", study.choose, choosable)
    included = [_load(str(name), (*including, path.resolve()), files_read) for name in content.get("include", [])]
    for kind in ("tables", "figures"):
        numbers = content.get(kind, []) + [number for other in included for number in getattr(other, kind)]
        if unknown := [number for number in numbers if number not in list(published()[kind])]:
            raise unknown_name(f"number in '{kind}'", str(unknown[0]), map(str, published()[kind]))
        setattr(study, kind, sorted(set(numbers)))
    for base in [base for other in included for base in other.bases] + _bases(content, path.parent):
        study.add(base)
    if not study.bases:
        raise TstError("A study needs 'bases', such as bases: {cnn: {model: cnn}}.")
    return study


def _bases(content: Values, folder: Path) -> list[BaseSpec]:
    evaluation = typed_settings(EvalConfig, content.get("evaluation", {}), folder)
    bases: list[BaseSpec] = []
    named: dict[str, list[BaseSpec]] = {}  # By an entry's name, and by each name that its grid gives.
    for entry, settings in content.get("bases", {}).items():
        for labels, values in base_grid({} if settings is None else settings, folder, len(bases)):
            check_folder_name("base", name := "-".join([str(entry), *labels]))
            bases.append(BaseSpec(name, values, [], evaluation))
            for known_as in {str(entry), name}:
                named.setdefault(known_as, []).append(bases[-1])
    if not bases and content.keys() & {"heads", "seeds", "evaluation"}:
        raise TstError("'heads', 'seeds' and 'evaluation' apply to this file's own 'bases', and it has none.")
    for entry in content.get("heads", []):
        if not isinstance(entry, dict):
            raise TstError(f"Each of 'heads' must be settings such as {{method: tst}}, not {entry!r}.")
        grid = _grid(entry, "heads")
        if unknown := [name for name in map(str, grid.get("bases", [])) if name not in named]:
            raise unknown_name("base", unknown[0], named)
        on = [base for name in grid.pop("bases") for base in named[str(name)]] if "bases" in grid else bases
        seeds = grid.pop("seeds", content.get("seeds", "0-9"))
        planned = sum(len(base.heads) for base in bases)
        limits.STUDY_HEADS.check("'heads'", planned + max(len(on), 1) * math.prod(map(len, grid.values())))
        for chosen in itertools.product(*grid.values()):
            head = typed_settings(HeadConfig, dict(zip(grid, chosen, strict=True)) | {"seeds": seeds}, folder)
            for base in on:
                base.heads.append(head)
    return bases


def _grid(entry: Values, section: str, lists: Collection[str] = ()) -> dict[str, list[Any]]:
    """Each setting's values. One whose own value is a list, as those in `lists`, varies only in a list of lists."""
    grid = {}
    for given, value in entry.items():
        name = str(given).lstrip("-").replace("-", "_")
        varies = isinstance(value, list) and (name not in lists or any(isinstance(part, list) for part in value))
        grid[name] = value if varies else [value]
        if not grid[name]:
            raise TstError(f"'{given}' in '{section}' is an empty list, which leaves nothing to train.")
    return grid


def base_grid(entry: object, folder: Path | None, planned: int) -> Iterator[tuple[list[str], Values]]:
    """The settings of each run that an entry of 'bases' asks for, after the labels of those that vary, seeds aside."""
    if not isinstance(entry, dict):
        raise TstError(f"expected settings such as {{model: cnn}}, not {entry!r}.")
    lists = [field.name for field in dataclasses.fields(BaseConfig) if tuple in hint_parts(field.type)]
    grid = _grid(entry, "bases", lists)
    if "seeds" in grid:
        if "seed" in grid:
            raise TstError("A base has both 'seed' and 'seeds'. Keep one.")
        grid["seed"] = list(parse_seeds(map(str, grid.pop("seeds"))))
    limits.STUDY_BASES.check("'bases'", planned + math.prod(map(len, grid.values())))
    varying = [setting for setting, values in grid.items() if len(values) > 1 and setting != "seed"]
    if incidental := [setting for setting in varying if setting in INCIDENTAL]:
        raise TstError(f"'{incidental[0]}' does not make another run, so it cannot vary in a grid. Give it one value.")
    for values in itertools.product(*grid.values()):
        settings = typed_settings(BaseConfig, dict(zip(grid, values, strict=True)), folder)
        yield [setting_label(setting, settings[setting]) for setting in varying], settings


def typed_settings(
    kind: type[BaseConfig | HeadConfig | EvalConfig], values: object, beside: Path | None = None
) -> Values:
    """The settings with their types, checked. A user's code is looked for in the folder `beside` first."""
    if not isinstance(values, dict):
        raise TstError(f"expected settings such as {{model: cnn}}, not {values!r}.")
    typed = kind.typed(values)
    if reserved := sorted(typed.keys() & NOT_FOR_A_STUDY):
        raise TstError(f"A study cannot set '{reserved[0]}'.")
    return kind.locate_code(typed, beside)
