"""A study's YAML file, and the paper's figures that it is compared with."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tst_utils import limits
from tst_utils.config.names import check_folder_name
from tst_utils.config.stages import BaseConfig, EvalConfig, HeadConfig
from tst_utils.errors import TstError, unknown_name
from tst_utils.storage.formats import read_yaml

# The paper's figures, and the run that each of its rows came from.


@dataclass(frozen=True)
class PublishedRow:
    label: str
    base: str
    """DATASET/MODEL/LOSS/SEED."""
    model: str
    mc_samples: int | None
    figures: tuple[str | None, ...] = ()
    """As printed, such as `92.44 ± 0.02`."""


@dataclass(frozen=True)
class Misprint:
    rows: list[str]
    note: str
    column: str | None = None
    """A column's name, or `label`. None is every figure in the row."""


@dataclass(frozen=True)
class Exhibit:
    """A table or a figure."""

    title: str
    rows: list[PublishedRow]
    columns: list[str]
    misprints: list[Misprint]
    note: str | None


def _exhibit(stored: dict[str, Any]) -> Exhibit:
    rows = [PublishedRow(*row) for row in stored["rows"]]
    misprints = [Misprint(**misprint) for misprint in stored.get("misprints", [])]
    return Exhibit(stored["title"], rows, stored.get("columns", []), misprints, stored.get("note"))


@functools.cache
def published(kind: str) -> dict[int, Exhibit]:
    """The `tables` or the `figures`, by number."""
    stored = read_yaml(Path(__file__).with_name("published.yaml"))[kind]
    return {number: _exhibit(exhibit) for number, exhibit in stored.items()}


# A study's YAML file, checked and with its grid of heads written out.


SHIPPED = Path(__file__).with_name("studies")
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
}
# The study decides where things go, and flags say where the data is.
NOT_FOR_A_STUDY = {"out", "base", "run", "heads", "data_dir", "cache_dir", "trust_code"}

Values = dict[str, Any]


@dataclass
class BaseSpec:
    name: str
    settings: Values
    heads: list[Values]
    evaluation: Values


@dataclass
class StudySpec:
    name: str
    title: str
    bases: list[BaseSpec] = field(default_factory=list)
    tables: list[int] = field(default_factory=list)
    figures: list[int] = field(default_factory=list)
    choose: str | None = None

    def add(self, base: BaseSpec) -> None:
        """Included studies that name the same base share it."""
        known = next((other for other in self.bases if other.name == base.name), None)
        if known is None:
            self.bases.append(base)
        elif (known.settings, known.evaluation) == (base.settings, base.evaluation):
            known.heads += [head for head in base.heads if head not in known.heads]
        else:
            raise TstError(f"Two bases named '{base.name}' differ in their settings or evaluation. Rename one.")
        limits.STUDY_BASES.check("'bases'", len(self.bases))
        limits.STUDY_HEADS.check("'heads'", sum(len(known.heads) for known in self.bases))


def shipped_studies() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def study_settings(
    kind: type[BaseConfig | HeadConfig | EvalConfig], values: object, beside: Path | None = None
) -> Values:
    """A user's code is looked for in the folder `beside` first."""
    if not isinstance(values, dict):
        raise TstError(f"expected settings such as {{model: cnn}}, not {values!r}.")
    typed = kind.typed(values)
    if reserved := sorted(typed.keys() & NOT_FOR_A_STUDY):
        raise TstError(f"A study cannot set '{reserved[0]}'.")
    return kind.locate_code(typed, beside)


def load_study(name: str) -> StudySpec:
    return _load(name, (), itertools.count())


def _load(name: str, including: tuple[Path, ...], files_read: Iterator[int]) -> StudySpec:
    limits.STUDY_FILES.check("'include'", next(files_read))
    beside = including[-1].parent if including else Path()
    path = SHIPPED / f"{name}.yaml" if name in shipped_studies() else beside / name
    if not path.is_file() and path.suffix.lower() not in (".yaml", ".yml"):
        raise unknown_name("study", name, [*shipped_studies(), "FILE.yaml"])
    if path.resolve() in including:
        raise TstError(f"{path} includes itself.")
    content = read_yaml(path)
    try:
        return _build(path, content, including, files_read)
    except TstError as error:
        raise TstError(f"{path}: {error}") from error


def _build(path: Path, content: Values, including: tuple[Path, ...], files_read: Iterator[int]) -> StudySpec:
    for section, value in content.items():
        if section not in SECTIONS:
            raise unknown_name("section", str(section), SECTIONS)
        if not isinstance(value, SECTIONS[section]):
            raise TstError(f"'{section}' cannot be {value!r}. See the shipped studies in {SHIPPED}.")
    study = StudySpec(path.stem, content.get("title", path.stem), choose=content.get("choose"))
    if study.choose and study.choose not in (choosable := HeadConfig.__dataclass_fields__):
        raise unknown_name("setting to choose", study.choose, choosable)
    included = [_load(str(name), (*including, path.resolve()), files_read) for name in content.get("include", [])]
    for kind in ("tables", "figures"):
        numbers = content.get(kind, []) + [number for other in included for number in getattr(other, kind)]
        if unknown := [number for number in numbers if number not in list(published(kind))]:
            raise unknown_name(f"number in '{kind}'", str(unknown[0]), map(str, published(kind)))
        setattr(study, kind, sorted(set(numbers)))
    for base in [base for other in included for base in other.bases] + _bases(content, path.parent):
        study.add(base)
    if not study.bases:
        raise TstError("A study needs 'bases', such as bases: {cnn: {model: cnn}}.")
    return study


def _bases(content: Values, folder: Path) -> list[BaseSpec]:
    evaluation = study_settings(EvalConfig, content.get("evaluation", {}), folder)
    bases = {}
    for name, settings in content.get("bases", {}).items():
        check_folder_name("base", str(name))
        bases[str(name)] = BaseSpec(str(name), study_settings(BaseConfig, settings or {}, folder), [], evaluation)
    if not bases and content.keys() & {"heads", "seeds", "evaluation"}:
        raise TstError("'heads', 'seeds' and 'evaluation' apply to this file's own 'bases', and it has none.")
    for entry in content.get("heads", []):
        if not isinstance(entry, dict):
            raise TstError(f"Each of 'heads' must be settings such as {{method: tst}}, not {entry!r}.")
        grid = {name: value if isinstance(value, list) else [value] for name, value in entry.items()}
        if empty := [name for name, values in grid.items() if not values]:
            raise TstError(f"'{empty[0]}' in 'heads' is an empty list, which leaves no head to train.")
        on = [str(name) for name in grid.pop("bases", bases)]
        seeds = grid.pop("seeds", content.get("seeds", "0-9"))
        planned = sum(len(base.heads) for base in bases.values())
        limits.STUDY_HEADS.check("'heads'", planned + max(len(on), 1) * math.prod(map(len, grid.values())))
        for name, values in itertools.product(on, itertools.product(*grid.values())):
            if name not in bases:
                raise unknown_name("base", name, bases)
            bases[name].heads.append(
                study_settings(HeadConfig, dict(zip(grid, values, strict=True)) | {"seeds": seeds}, folder)
            )
    return list(bases.values())
