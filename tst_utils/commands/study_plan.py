"""From a study and its overrides to a plan: the settings and the folder of every run."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tst_utils.commands.study_file import BaseSpec, StudySpec, Values, base_grid, read_study, typed_settings
from tst_utils.config.commands import StudyConfig
from tst_utils.config.names import (
    check_folder_name,
    check_ood,
    locate_dataset,
    setting_label,
    shift_corruptions,
)
from tst_utils.config.options import Settings, flag
from tst_utils.config.stages import BaseConfig, EvalConfig, HeadConfig
from tst_utils.console import warn
from tst_utils.errors import TstError, unknown_name
from tst_utils.evaluation.comparison import Reference, model_names
from tst_utils.plugins import Trust
from tst_utils.storage.files import digest, file_digest
from tst_utils.storage.formats import parse_yaml
from tst_utils.storage.provenance import Provenance
from tst_utils.training.run import FREE_SETTINGS, INCIDENTAL, Run

OVERRIDES = ("model", "dataset", "limit", "epochs", "head_epochs", "seeds", "shift", "ood", "precision", "set", "base")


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
    reference: Reference | None

    def evaluation_file(self, base: PlannedBase) -> Path:
        return self.out / "evaluations" / f"{base.key}.json"

    @property
    def ensembles(self) -> list[list[PlannedBase]]:
        """The seeds of each base that has several."""
        return [seeds for seeds in self.groups.values() if len(seeds) > 1]

    def ensemble_file(self, seeds: Sequence[PlannedBase]) -> Path:
        return self.out / "evaluations" / f"{digest([base.key for base in seeds])}.json"

    @cached_property
    def groups(self) -> dict[str, list[PlannedBase]]:
        """By a base's name, its seeds in order."""
        groups: dict[str, dict[int, PlannedBase]] = {}
        for base in self.bases:
            groups.setdefault(base.group, {}).setdefault(base.config.seed, base)  # Adopted runs may repeat a seed.
        return {name: [seeds[seed] for seed in sorted(seeds)] for name, seeds in groups.items()}


def make_plan(config: StudyConfig) -> Plan:
    study = read_study(config.study)
    study = _with_changes(study, _set_for(config, "base"))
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
    reference = config.reference or study.reference
    plan = Plan(study, config.out, bases, overrides, _reference(reference, bases) if reference else None)
    _check_seeds(plan)
    return plan


def _reference(text: str, bases: Sequence[PlannedBase]) -> Reference:
    """A head may be named as the study's file has it, or as the overrides rename it."""
    renamed = {old: new for base in bases for old, new in base.renamed.items()}
    names = renamed | {new: new for new in renamed.values()}
    calibrators = [name for base in bases for name in base.evaluation.calibrators]
    base, model = Reference.parse(text, list({base.group: None for base in bases}), model_names(calibrators, names))
    return Reference(base, model and names.get(model, model))


def _check_seeds(plan: Plan) -> None:
    """Refuse adopted runs that are not seeds of one base."""
    for name, seeds in plan.groups.items():
        if len(alike := [base for base in plan.bases if base.group == name]) > len(seeds):
            raise TstError(f"Two of the runs for '{name}' have the same seed. Adopt runs of different seeds.")
        for base in alike[1:]:
            if differences := base.config.differences(alike[0].config, (*INCIDENTAL, "seed", "init_weights")):
                raise TstError(f"{base.name} cannot be averaged with {alike[0].name}: {'; '.join(differences)}.")


# Applying the overrides.


def _with_changes(study: StudySpec, changes: Values) -> StudySpec:
    """The study with --set applied to each base. A grid there multiplies them, and names the variants of a lone one."""
    changed, is_lone = replace(study, bases=[]), len({base.name for base in study.bases}) == 1
    for (labels, values), base in itertools.product(base_grid(changes, None, 0), study.bases):
        if is_lone and base.name == BaseConfig.loss and "loss" in values and not isinstance(changes["loss"], list):
            labels = [setting_label("loss", values["loss"]), *labels]  # Another loss must not pass for this one.
        check_folder_name("base", name := "-".join(labels if is_lone and labels else [base.name, *labels]))
        changed.add(replace(base, name=name, changes=values))
    return changed


def _plan_base(name: str, spec: BaseSpec, config: StudyConfig, adopted: Path | None) -> PlannedBase:
    base, original = _base_config(spec, config, adopted), BaseConfig(**spec.settings).resolved()
    changes = _given(config, "seeds") | typed_settings(HeadConfig, _set_for(config, "head"))
    changes |= {"epochs": config.head_epochs} if config.head_epochs else {}
    heads: dict[str, HeadConfig] = {}
    renamed = {}
    for values in spec.heads:
        head = _head_config(values | changes, base, None if "epochs" in changes else config.epochs)
        known = heads.setdefault(head.label, head)
        if Provenance.of(head).changes_since(Provenance.of(known), ["latent_dim"] if head.layers == 1 else []):
            raise TstError(f"Two different heads of '{spec.name}' are both named {known.label}. Give one a `name`.")
        renamed[_head_config(values, original).label] = head.label
    values = (
        spec.evaluation | _given(config, "shift", "ood") | typed_settings(EvalConfig, _set_for(config, "evaluation"))
    )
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
