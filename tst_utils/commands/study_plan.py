"""A study and its overrides, turned into the settings and folder names of every run."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tst_utils.commands.study_spec import BaseSpec, StudySpec, Values, load_study, study_settings
from tst_utils.config.commands import StudyConfig
from tst_utils.config.names import check_ood, locate_dataset, shift_corruptions
from tst_utils.config.options import Settings, flag
from tst_utils.config.stages import BaseConfig, EvalConfig, HeadConfig
from tst_utils.console import warn
from tst_utils.errors import TstError, unknown_name
from tst_utils.plugins import Trust
from tst_utils.storage.files import digest, file_digest
from tst_utils.storage.formats import parse_yaml
from tst_utils.training.run import FREE_SETTINGS, Run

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
    """Those that are not listed, and depart from their default and their earlier value."""
    fields = (field for field in dataclasses.fields(config) if field.name not in (*listed, *UNNAMED))
    usual = {field.name: (field.default, EARLIER_VALUES.get(field.name, field.default)) for field in fields}
    return [name for name, values in usual.items() if getattr(config, name) not in values]


def _named_values(config: Settings, listed: Collection[str]) -> dict[str, Any]:
    values = config.to_dict()
    return {name: values[name] for name in (*listed, *_later_settings(config, listed))}


def base_digest(base: BaseConfig) -> str:
    values = _named_values(base, BASE_SETTINGS)
    settings = {name: value for name, value in values.items() if name not in (*FREE_SETTINGS, "init_weights")}
    settings |= base.code_digests()  # So an edit to the code makes a new base, and a move does not.
    return digest(settings, base.epochs, base.init_weights and file_digest(base.init_weights))


def head_name(head: HeadConfig, papers: HeadConfig) -> str:
    """The head's own label, and each other setting in which it departs from the paper's head."""
    departures = [name for name in HEAD_TRAINING_SETTINGS if getattr(head, name) != getattr(papers, name)]
    departures += _later_settings(head, HEAD_SETTINGS)
    return head.label + "".join(f"-{name.replace('_', '')}{getattr(head, name)}" for name in departures)


def evaluation_key(base: BaseConfig, evaluation: EvalConfig, heads: Sequence[HeadConfig], code: Sequence[str]) -> str:
    values = [_named_values(base, BASE_SETTINGS), _named_values(evaluation, EVALUATION_SETTINGS)]
    values += [_named_values(head, HEAD_SETTINGS) for head in heads]
    return digest(values, base.folder.name, *code)


OVERRIDES = ("model", "dataset", "limit", "epochs", "head_epochs", "seeds", "shift", "ood", "precision", "set", "base")


@dataclass(frozen=True)
class PlannedBase:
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
    """With the user's code that the study names for it, as that was when the study began."""

    @property
    def key(self) -> str:
        return evaluation_key(self.config, self.evaluation, self.heads, sorted(self.trust.named))


@dataclass(frozen=True)
class Plan:
    study: StudySpec
    out: Path
    bases: list[PlannedBase]
    overrides: list[str]

    def evaluation_file(self, base: PlannedBase) -> Path:
        return self.out / "evaluations" / f"{base.key}.json"


def _given(config: StudyConfig, *names: str) -> Values:
    return {name: getattr(config, name) for name in names if getattr(config, name) not in (None, ())}


def _set_for(config: StudyConfig, part: str, kind: type[BaseConfig | HeadConfig | EvalConfig]) -> Values:
    pairs = (entry.removeprefix(f"{part}.").split("=", 1) for entry in config.set if entry.startswith(f"{part}."))
    return study_settings(kind, {name: parse_yaml(value, f"--set {part}.{name}") for name, value in pairs})


def _adopted(config: StudyConfig, study: StudySpec) -> dict[str, Path]:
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
        identity = base_digest(base)
    return replace(base, out=_base_folder(base, identity, config.out))


def _base_folder(base: BaseConfig, identity: str, out: Path) -> Path:
    """It follows from the settings alone, so studies that ask for the same base find each other's."""
    return out / "bases" / f"{replace(base, out=None).folder.name}-{identity[:8]}"


def _name_other_initial_weights(base: PlannedBase, out: Path) -> None:
    """Earlier releases began a WRN and the ResNet-50 from other weights than the paper's."""
    if base.adopted_run and base.config.init == "torch":
        warn(f"{base.adopted_run} began from PyTorch's initial weights, and the paper's {base.config.model} did not.")
    if base.adopted_run or base.config.init != "paper" or base.config.folder.exists():
        return
    if (earlier := _base_folder(base.config, base_digest(replace(base.config, init="torch")), out)).exists():
        warn(
            f"{earlier} began from PyTorch's initial weights, so {base.name} is trained anew from the paper's. "
            "To go on with that folder and its results, pass --set base.init=torch."
        )


def _head_config(values: Values, base: BaseConfig, most_epochs: int | None = None) -> HeadConfig:
    """With a fresh view in every epoch unless the study says otherwise, as in the paper."""
    head = HeadConfig(base=base.folder, **values)
    papers = HeadConfig(base=base.folder).resolved(base)
    epochs = head.resolved(base).epoch_count
    epochs = min(epochs, most_epochs or epochs)
    resolved = replace(head, epochs=epochs, views=epochs if head.views is None else head.views).resolved(base)
    papers = replace(papers, views=epochs).resolved(base)
    return replace(resolved, name=head_name(resolved, papers))


def _plan_base(spec: BaseSpec, config: StudyConfig, adopted: Path | None) -> PlannedBase:
    base, original = _base_config(spec, config, adopted), BaseConfig(**spec.settings).resolved()
    changes = _given(config, "seeds") | _set_for(config, "head", HeadConfig)
    changes |= {"epochs": config.head_epochs} if config.head_epochs else {}
    heads: dict[str, HeadConfig] = {}
    renamed = {}
    for values in spec.heads:
        head = _head_config(values | changes, base, None if "epochs" in changes else config.epochs)
        known = heads.setdefault(head.label, head)
        if head.differences(known, ["latent_dim"] if head.layers == 1 else []) or head.code_edits(known.code_digests()):
            raise TstError(f"Two different heads of '{spec.name}' are both named {known.label}. Give one a `name`.")
        renamed[_head_config(values, original).label] = head.label
    values = spec.evaluation | _given(config, "shift", "ood") | _set_for(config, "evaluation", EvalConfig)
    seeds = tuple({part: None for head in heads.values() for part in head.seeds}) or None
    places = _given(config, "data_dir", "cache_dir")
    values.setdefault("seeds", seeds)
    evaluation = EvalConfig(**values, run=base.folder, heads=tuple(heads), **places)
    shift_corruptions(evaluation.shift, evaluation.corruptions, base.dataset)  # A wrong name fails before training.
    check_ood(base.dataset, evaluation.ood)
    signature = f"{original.dataset}/{original.model}/{original.loss}/{original.seed}"
    adopted_run = adopted if adopted and adopted.is_dir() else None
    for settings in (base, evaluation, *heads.values()):
        settings.check_limits()
    named = [evaluation, *heads.values()] if adopted_run else [base, evaluation, *heads.values()]
    code = {digest: reference for settings in named for digest, reference in settings.named_code().items()}
    return PlannedBase(
        spec.name,
        base,
        adopted_run,
        list(heads.values()),
        evaluation,
        signature,
        renamed,
        Trust(config.trust_code, code),
    )


def make_plan(config: StudyConfig) -> Plan:
    study = load_study(config.study)
    adopted = _adopted(config, study)
    overrides = [
        f"{flag(name)} {' '.join(value) if isinstance(value, tuple) else value}"
        for name, value in _given(config, *OVERRIDES).items()
    ]
    bases = [_plan_base(base, config, adopted.get(base.name)) for base in study.bases]
    for base in bases:
        _name_other_initial_weights(base, config.out)
    return Plan(study, config.out, bases, overrides)
