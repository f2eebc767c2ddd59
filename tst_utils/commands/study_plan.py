"""From a study's YAML file and its overrides to a plan: the settings and the folder of every run."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tst_utils import limits
from tst_utils.config.commands import StudyConfig
from tst_utils.config.names import (
    check_folder_name,
    check_ood,
    locate_dataset,
    parse_seeds,
    setting_label,
    shift_corruptions,
)
from tst_utils.config.options import Settings, flag, hint_parts
from tst_utils.config.stages import BaseConfig, EvalConfig, HeadConfig
from tst_utils.console import warn
from tst_utils.errors import TstError, unknown_name
from tst_utils.evaluation.comparison import Reference, model_names
from tst_utils.plugins import Trust
from tst_utils.storage.files import digest, file_digest
from tst_utils.storage.formats import parse_yaml, read_yaml
from tst_utils.storage.provenance import Provenance
from tst_utils.training.run import FREE_SETTINGS, INCIDENTAL, Run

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
OVERRIDES = ("model", "dataset", "limit", "epochs", "head_epochs", "seeds", "shift", "ood", "precision", "set", "base")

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
        alike = [other for other in self.bases if other.name == base.name]
        if alike and _apart_from_seed(alike[0]) != _apart_from_seed(base):
            raise TstError(f"Two bases named '{base.name}' differ in their settings or evaluation. Rename one.")
        if all(other.seed != base.seed for other in alike):
            self.bases.append(replace(base, heads=alike[0].heads if alike else []))  # Its seeds share one list.
        heads = (alike or self.bases[-1:])[0].heads
        heads += [head for head in base.heads if head not in heads]
        limits.STUDY_BASES.check("'bases'", len(self.bases))
        limits.STUDY_HEADS.check("'heads'", sum(len(known.heads) for known in self.bases))


def _apart_from_seed(base: BaseSpec) -> tuple[Values, Values]:
    return base.settings | base.changes | {"seed": None}, base.evaluation


@dataclass(frozen=True)
class PlannedBase:
    """One seed of a base, with the overrides applied: all that it takes to train and evaluate it and its heads."""

    name: str
    group: str
    """The name that it shares with the base's other seeds."""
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

    def ensemble_file(self, seeds: Sequence[PlannedBase]) -> Path:
        return self.out / "evaluations" / f"{digest([base.key for base in seeds])}.json"

    @property
    def groups(self) -> dict[str, list[PlannedBase]]:
        """By a base's name, its seeds in order."""
        groups: dict[str, dict[int, PlannedBase]] = {}
        for base in self.bases:
            groups.setdefault(base.group, {}).setdefault(base.config.seed, base)  # Adopted runs may repeat a seed.
        return {name: [seeds[seed] for seed in sorted(seeds)] for name, seeds in groups.items()}

    @property
    def reference(self) -> Reference | None:
        """What the study's file names, with a head under the name that the overrides give it."""
        if self.study.reference is None:
            return None
        renamed = {old: new for base in self.bases for old, new in base.renamed.items()}
        calibrators = [name for base in self.bases for name in base.evaluation.calibrators]
        base, model = Reference.parse(self.study.reference, list(self.groups), model_names(calibrators, renamed))
        return Reference(base, model and renamed.get(model, model))


def make_plan(config: StudyConfig) -> Plan:
    study = _load(config.study, (), itertools.count())
    study = _with_changes(study, _set_for(config, "base"))
    study.reference = config.reference or study.reference
    adopted = _adopted(config, study)
    overrides = [
        f"{flag(name)} {' '.join(value) if isinstance(value, tuple) else value}"
        for name, value in _given(config, *OVERRIDES).items()
    ]
    names = list(map(study.run_name, study.bases))
    if repeated := [name for name in names if names.count(name) > 1]:
        raise TstError(f"'{repeated[0]}' names a base, and also one seed of another. Rename one.")
    bases = [_plan_base(name, base, config, adopted.get(name)) for name, base in zip(names, study.bases, strict=True)]
    for base in bases:
        _warn_of_other_initial_weights(base, config.out)
    plan = Plan(study, config.out, bases, overrides)
    _check_plan(plan)
    return plan


def _check_plan(plan: Plan) -> None:
    """Refuse what would fail, or mislead, only after all training."""
    _ = plan.reference
    for name, seeds in plan.groups.items():
        if len(alike := [base for base in plan.bases if base.group == name]) > len(seeds):
            raise TstError(f"Two of the runs for '{name}' have the same seed. Adopt runs of different seeds.")
        for base in alike[1:]:
            if differences := base.config.differences(alike[0].config, (*INCIDENTAL, "seed", "init_weights")):
                raise TstError(f"{base.name} cannot be averaged with {alike[0].name}: {'; '.join(differences)}.")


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
    evaluation = _settings(EvalConfig, content.get("evaluation", {}), folder)
    bases: list[BaseSpec] = []
    named: dict[str, list[BaseSpec]] = {}  # By an entry's name, and by each name that its grid gives.
    for entry, settings in content.get("bases", {}).items():
        for labels, values in _base_grid({} if settings is None else settings, folder, len(bases)):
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
            head = _settings(HeadConfig, dict(zip(grid, chosen, strict=True)) | {"seeds": seeds}, folder)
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


def _base_grid(entry: object, folder: Path | None, planned: int) -> Iterator[tuple[list[str], Values]]:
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
    for values in itertools.product(*grid.values()):
        settings = _settings(BaseConfig, dict(zip(grid, values, strict=True)), folder)
        yield [setting_label(setting, settings[setting]) for setting in varying], settings


def _settings(kind: type[BaseConfig | HeadConfig | EvalConfig], values: object, beside: Path | None = None) -> Values:
    """The settings with their types, checked. A user's code is looked for in the folder `beside` first."""
    if not isinstance(values, dict):
        raise TstError(f"expected settings such as {{model: cnn}}, not {values!r}.")
    typed = kind.typed(values)
    if reserved := sorted(typed.keys() & NOT_FOR_A_STUDY):
        raise TstError(f"A study cannot set '{reserved[0]}'.")
    return kind.locate_code(typed, beside)


# Applying the overrides.


def _with_changes(study: StudySpec, changes: Values) -> StudySpec:
    """The study with --set applied to each base. A grid there multiplies them, and names the variants of a lone one."""
    changed, is_lone = replace(study, bases=[]), len({base.name for base in study.bases}) == 1
    for (labels, values), base in itertools.product(_base_grid(changes, None, 0), study.bases):
        check_folder_name("base", name := "-".join(labels if is_lone and labels else [base.name, *labels]))
        changed.add(replace(base, name=name, changes=values))
    return changed


def _plan_base(name: str, spec: BaseSpec, config: StudyConfig, adopted: Path | None) -> PlannedBase:
    base, original = _base_config(spec, config, adopted), BaseConfig(**spec.settings).resolved()
    changes = _given(config, "seeds") | _settings(HeadConfig, _set_for(config, "head"))
    changes |= {"epochs": config.head_epochs} if config.head_epochs else {}
    heads: dict[str, HeadConfig] = {}
    renamed = {}
    for values in spec.heads:
        head = _head_config(values | changes, base, None if "epochs" in changes else config.epochs)
        known = heads.setdefault(head.label, head)
        if Provenance.of(head).changes_since(Provenance.of(known), ["latent_dim"] if head.layers == 1 else []):
            raise TstError(f"Two different heads of '{spec.name}' are both named {known.label}. Give one a `name`.")
        renamed[_head_config(values, original).label] = head.label
    values = spec.evaluation | _given(config, "shift", "ood") | _settings(EvalConfig, _set_for(config, "evaluation"))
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
    return PlannedBase(name, spec.name, base, adopted_run, list(heads.values()), evaluation, signature, renamed, trust)


def _given(config: StudyConfig, *names: str) -> Values:
    """Those of these flags that the user passed."""
    return {name: getattr(config, name) for name in names if getattr(config, name) not in (None, ())}


def _set_for(config: StudyConfig, part: str) -> Values:
    """The settings that --set gives for the `base`, the `head` or the `evaluation`."""
    pairs = (entry.removeprefix(f"{part}.").split("=", 1) for entry in config.set if entry.startswith(f"{part}."))
    return {name: parse_yaml(value, f"--set {part}.{name}") for name, value in pairs}


def _adopted(config: StudyConfig, study: StudySpec) -> dict[str, Path]:
    """The run or the weights that --base gives, by the base's name."""
    names, adopted = list(map(study.run_name, study.bases)), {}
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
        wanted = _given(config, "model", "dataset", "limit", "precision") | spec.changes
        if differences := replace(run.config, **wanted).differences(run.config, FREE_SETTINGS):
            raise TstError(f"An adopted run keeps its own settings, and in {adopted}, {'; '.join(differences)}.")
        base, identity = replace(run.config, **places), run.weights_digest
    else:
        values = spec.settings | _given(config, "model", "dataset", "limit", "epochs", "precision")
        values |= spec.changes | ({"init_weights": adopted, "epochs": 0} if adopted else {})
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
