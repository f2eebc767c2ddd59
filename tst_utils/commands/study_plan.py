"""From a study's YAML file and its overrides to a plan: the settings and the folder of every run."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tst_utils import limits
from tst_utils.config.commands import StudyConfig
from tst_utils.config.names import check_folder_name, check_ood, locate_dataset, shift_corruptions
from tst_utils.config.options import Settings, flag
from tst_utils.config.stages import BaseConfig, EvalConfig, HeadConfig
from tst_utils.console import warn
from tst_utils.errors import TstError, unknown_name
from tst_utils.plugins import Trust
from tst_utils.storage.files import digest, file_digest
from tst_utils.storage.formats import parse_yaml, read_yaml
from tst_utils.storage.provenance import Provenance
from tst_utils.training.run import FREE_SETTINGS, Run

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
}
# The study decides where things go, and flags say where the data is.
NOT_FOR_A_STUDY = {"out", "base", "run", "heads", "data_dir", "cache_dir", "trust_code"}
OVERRIDES = ("model", "dataset", "limit", "epochs", "head_epochs", "seeds", "shift", "ood", "precision", "set", "base")

Values = dict[str, Any]


@dataclass
class BaseSpec:
    """A base as the study's file has it, with its grid of heads written out."""

    name: str
    settings: Values
    heads: list[Values]
    evaluation: Values


@dataclass
class StudySpec:
    """A study's file, with those that it includes."""

    name: str
    title: str
    bases: list[BaseSpec] = field(default_factory=list)
    tables: list[int] = field(default_factory=list)
    figures: list[int] = field(default_factory=list)
    choose: str | None = None

    def add(self, base: BaseSpec) -> None:
        """Add a base. Included studies that name the same base share it."""
        known = next((other for other in self.bases if other.name == base.name), None)
        if known is None:
            self.bases.append(base)
        elif (known.settings, known.evaluation) == (base.settings, base.evaluation):
            known.heads += [head for head in base.heads if head not in known.heads]
        else:
            raise TstError(f"Two bases named '{base.name}' differ in their settings or evaluation. Rename one.")
        limits.STUDY_BASES.check("'bases'", len(self.bases))
        limits.STUDY_HEADS.check("'heads'", sum(len(known.heads) for known in self.bases))


@dataclass(frozen=True)
class PlannedBase:
    """A base with the overrides applied: all that it takes to train it, train its heads, and evaluate them."""

    name: str
    config: BaseConfig
    adopted_run: Path | None
    heads: list[HeadConfig]
    evaluation: EvalConfig
    signature: str
    """DATASET/MODEL/LOSS/SEED as the study's file has them, which is how published rows name their base."""
    renamed: dict[str, str]
    """From a head's name without overrides to its name with them."""
    trust: Trust
    """Allows the user's code that the study names for this base, as that was when the study began."""

    @property
    def key(self) -> str:
        """The name of its evaluation's file."""
        values = [_named_values(self.config, BASE_SETTINGS), _named_values(self.evaluation, EVALUATION_SETTINGS)]
        values += [_named_values(head, HEAD_SETTINGS) for head in self.heads]
        return digest(values, self.config.folder.name, *sorted(self.trust.named))


@dataclass(frozen=True)
class Plan:
    """A study with its overrides applied."""

    study: StudySpec
    out: Path
    bases: list[PlannedBase]
    overrides: list[str]
    """The flags that change the study, as a report lists them."""

    def evaluation_file(self, base: PlannedBase) -> Path:
        return self.out / "evaluations" / f"{base.key}.json"


def make_plan(config: StudyConfig) -> Plan:
    study = _load(config.study, (), itertools.count())
    adopted = _adopted(config, study)
    overrides = [
        f"{flag(name)} {' '.join(value) if isinstance(value, tuple) else value}"
        for name, value in _given(config, *OVERRIDES).items()
    ]
    bases = [_plan_base(base, config, adopted.get(base.name)) for base in study.bases]
    for base in bases:
        _warn_of_other_initial_weights(base, config.out)
    return Plan(study, config.out, bases, overrides)


# Reading the file.


def shipped_studies() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


@functools.cache
def published() -> Values:
    """The paper's `tables` and `figures`, each by its number."""
    return read_yaml(PUBLISHED)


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
    study = StudySpec(path.stem, content.get("title", path.stem), choose=content.get("choose"))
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
    evaluation = _settings(EvalConfig, content.get("evaluation", {}), folder)
    bases = {}
    for name, settings in content.get("bases", {}).items():
        check_folder_name("base", str(name))
        bases[str(name)] = BaseSpec(str(name), _settings(BaseConfig, settings or {}, folder), [], evaluation)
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
            head = dict(zip(grid, values, strict=True)) | {"seeds": seeds}
            bases[name].heads.append(_settings(HeadConfig, head, folder))
    return list(bases.values())


def _settings(kind: type[BaseConfig | HeadConfig | EvalConfig], values: object, beside: Path | None = None) -> Values:
    """The settings with their types, checked. A user's code is looked for in the folder `beside` first."""
    if not isinstance(values, dict):
        raise TstError(f"expected settings such as {{model: cnn}}, not {values!r}.")
    typed = kind.typed(values)
    if reserved := sorted(typed.keys() & NOT_FOR_A_STUDY):
        raise TstError(f"A study cannot set '{reserved[0]}'.")
    return kind.locate_code(typed, beside)


# Applying the overrides.


def _plan_base(spec: BaseSpec, config: StudyConfig, adopted: Path | None) -> PlannedBase:
    base, original = _base_config(spec, config, adopted), BaseConfig(**spec.settings).resolved()
    changes = _given(config, "seeds") | _set_for(config, "head", HeadConfig)
    changes |= {"epochs": config.head_epochs} if config.head_epochs else {}
    heads: dict[str, HeadConfig] = {}
    renamed = {}
    for values in spec.heads:
        head = _head_config(values | changes, base, None if "epochs" in changes else config.epochs)
        known = heads.setdefault(head.label, head)
        if Provenance.of(head).changes_since(Provenance.of(known), ["latent_dim"] if head.layers == 1 else []):
            raise TstError(f"Two different heads of '{spec.name}' are both named {known.label}. Give one a `name`.")
        renamed[_head_config(values, original).label] = head.label
    values = spec.evaluation | _given(config, "shift", "ood") | _set_for(config, "evaluation", EvalConfig)
    values.setdefault("seeds", tuple({part: None for head in heads.values() for part in head.seeds}) or None)
    evaluation = EvalConfig(**values, run=base.folder, heads=tuple(heads), **_given(config, "data_dir", "cache_dir"))
    shift_corruptions(evaluation.shift, evaluation.corruptions, base.dataset)  # A wrong name fails before training.
    check_ood(base.dataset, evaluation.ood)
    for settings in (base, evaluation, *heads.values()):
        settings.check_limits()
    signature = f"{original.dataset}/{original.model}/{original.loss}/{original.seed}"
    adopted_run = adopted if adopted and adopted.is_dir() else None
    named = [evaluation, *heads.values()] if adopted_run else [base, evaluation, *heads.values()]
    code = {digest: reference for settings in named for digest, reference in settings.named_code().items()}
    trust = Trust(config.trust_code, code)
    return PlannedBase(spec.name, base, adopted_run, list(heads.values()), evaluation, signature, renamed, trust)


def _given(config: StudyConfig, *names: str) -> Values:
    """Those of these flags that the user passed."""
    return {name: getattr(config, name) for name in names if getattr(config, name) not in (None, ())}


def _set_for(config: StudyConfig, part: str, kind: type[BaseConfig | HeadConfig | EvalConfig]) -> Values:
    """The settings that --set gives for the `base`, the `head` or the `evaluation`."""
    pairs = (entry.removeprefix(f"{part}.").split("=", 1) for entry in config.set if entry.startswith(f"{part}."))
    return _settings(kind, {name: parse_yaml(value, f"--set {part}.{name}") for name, value in pairs})


def _adopted(config: StudyConfig, study: StudySpec) -> dict[str, Path]:
    """The run or the weights that --base gives, by the base's name."""
    names, adopted = [base.name for base in study.bases], {}
    for entry in config.base:
        name, _, place = entry.partition("=") if "=" in entry else (names[0], "", entry)
        if "=" not in entry and len(names) > 1:
            raise TstError(f"This study has several bases. Write --base NAME={entry}, with one of: {', '.join(names)}.")
        if name not in names:
            raise unknown_name("base", name, names)
        if not (path := Path(place).expanduser()).exists():
            raise TstError(f"{path} does not exist.")
        adopted[name] = path
    return adopted


def _base_config(spec: BaseSpec, config: StudyConfig, adopted: Path | None) -> BaseConfig:
    places = _given(config, "data_dir", "cache_dir")
    if adopted and adopted.is_dir():
        run = Run.open(adopted)
        wanted = _given(config, "model", "dataset", "limit", "precision") | _set_for(config, "base", BaseConfig)
        if differences := replace(run.config, **wanted).differences(run.config, FREE_SETTINGS):
            raise TstError(f"An adopted run keeps its own settings, and in {adopted}, {'; '.join(differences)}.")
        base, identity = replace(run.config, **places), run.weights_digest
    else:
        values = spec.settings | _given(config, "model", "dataset", "limit", "epochs", "precision")
        values |= _set_for(config, "base", BaseConfig) | ({"init_weights": adopted, "epochs": 0} if adopted else {})
        base = BaseConfig(**values, **places)
        base = replace(base, dataset=locate_dataset(base.dataset)).resolved().with_located_code()
        identity = _base_digest(base)
    return replace(base, out=_base_folder(base, identity, config.out))


def _head_config(values: Values, base: BaseConfig, most_epochs: int | None = None) -> HeadConfig:
    """A head with its name, and a fresh view in every epoch unless the study says otherwise, as in the paper."""
    head = HeadConfig(base=base.folder, **values)
    papers = HeadConfig(base=base.folder).resolved(base)
    epochs = head.resolved(base).epoch_count
    epochs = min(epochs, most_epochs or epochs)
    resolved = replace(head, epochs=epochs, views=epochs if head.views is None else head.views).resolved(base)
    papers = replace(papers, views=epochs).resolved(base)
    return replace(resolved, name=_head_name(resolved, papers))


# The names of a study's bases, heads and evaluations, by which a later release finds an earlier one's work.
#
# A name covers the settings listed here, and any other only where it departs from its default. So a new setting renames
# nothing. Never change these lists.


BASE_SETTINGS = (
    *("dataset", "model", "loss", "epochs", "batch_size", "lr", "seed", "limit", "init_weights", "select", "precision"),
    *("optimizer", "weight_decay", "schedule", "label_smoothing", "augment", "bn_momentum", "image_size"),
    *("split_seed", "skip_damaged", "grad_accum", "compile"),
)
# `HeadConfig.label` shows the first kind, and leaves out the second.
HEAD_LABEL_SETTINGS = ("name", "method", "latent_dim", "layers", "loss", "train_samples", "kl_weight", "reestimate_bn")
HEAD_TRAINING_SETTINGS = ("epochs", "batch_size", "lr", "views", "select", "patience")
HEAD_SETTINGS = (*HEAD_LABEL_SETTINGS, *HEAD_TRAINING_SETTINGS, "seeds", "precision")
EVALUATION_SETTINGS = (
    *("shift", "corruptions", "ood", "mc_samples", "bins", "calibrators", "heads", "seeds", "resamples", "precision"),
)
# These change no result.
UNNAMED = ("data_dir", "cache_dir", "out", "base", "run", "checkpoint_minutes", "trust_code", "compile")
# What a later setting was in effect before it existed, where that is not its default.
EARLIER_VALUES = {"init": "torch"}


def _later_settings(config: Settings, listed: Collection[str]) -> list[str]:
    """The settings that are not listed, and that depart from both their default and their earlier value."""
    fields = (field for field in dataclasses.fields(config) if field.name not in (*listed, *UNNAMED))
    usual = {field.name: (field.default, EARLIER_VALUES.get(field.name, field.default)) for field in fields}
    return [name for name, values in usual.items() if getattr(config, name) not in values]


def _named_values(config: Settings, listed: Collection[str]) -> dict[str, Any]:
    values = config.to_dict()
    return {name: values[name] for name in (*listed, *_later_settings(config, listed))}


def _base_digest(base: BaseConfig) -> str:
    values = _named_values(base, BASE_SETTINGS)
    settings = {name: value for name, value in values.items() if name not in (*FREE_SETTINGS, "init_weights")}
    settings |= base.code_digests()  # So an edit to the code makes a new base, and a move does not.
    return digest(settings, base.epochs, base.init_weights and file_digest(base.init_weights))


def _head_name(head: HeadConfig, papers: HeadConfig) -> str:
    """The head's own label, and each other setting in which it departs from the paper's head."""
    departures = [name for name in HEAD_TRAINING_SETTINGS if getattr(head, name) != getattr(papers, name)]
    departures += _later_settings(head, HEAD_SETTINGS)
    return head.label + "".join(f"-{name.replace('_', '')}{getattr(head, name)}" for name in departures)


def _base_folder(base: BaseConfig, identity: str, out: Path) -> Path:
    """A folder that follows from the settings alone, so studies that ask for the same base find each other's."""
    return out / "bases" / f"{replace(base, out=None).folder.name}-{identity[:8]}"


def _warn_of_other_initial_weights(base: PlannedBase, out: Path) -> None:
    """Point to a base of the releases that began a WRN and the ResNet-50 from other weights than the paper's."""
    if base.adopted_run and base.config.init == "torch":
        warn(f"{base.adopted_run} began from PyTorch's initial weights, and the paper's {base.config.model} did not.")
    if base.adopted_run or base.config.init != "paper" or base.config.folder.exists():
        return
    if (earlier := _base_folder(base.config, _base_digest(replace(base.config, init="torch")), out)).exists():
        warn(
            f"{earlier} began from PyTorch's initial weights, so {base.name} is trained anew from the paper's. "
            "To go on with that folder and its results, pass --set base.init=torch."
        )
