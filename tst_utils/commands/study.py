"""`tst study`: run a study's unfinished steps, or with --dry-run list them."""

import shutil
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tst_utils.calibrators.base import try_calibrator
from tst_utils.commands.study_plan import Plan, PlannedBase
from tst_utils.commands.study_report import write_study_report
from tst_utils.config.names import (
    OOD_SETS,
    PAPER,
    RUN_RECORD,
    SEVERITIES,
    locate_dataset,
    named_ood,
    shift_corruptions,
    shift_kind,
    wrn_parameters,
    wrn_shape,
)
from tst_utils.config.stages import BaseConfig, HeadConfig
from tst_utils.console import ignore, say, size_on_disk, warn
from tst_utils.data.datasets import DATASETS, dataset_spec
from tst_utils.data.shift import benchmark_folder, official_sets
from tst_utils.data.splits import DatasetLoader, fitted_classes
from tst_utils.errors import NotAvailable, TstError
from tst_utils.evaluation.deep_ensemble import evaluate_ensemble
from tst_utils.evaluation.results import Evaluation
from tst_utils.evaluation.shift_and_ood import ood_label, ood_names, shifted_outputs
from tst_utils.models.build import new_backbone
from tst_utils.models.heads import HeadShape, head_class
from tst_utils.models.losses import load_loss
from tst_utils.parallel import Processes
from tst_utils.registry import HEADS
from tst_utils.report.html import check_replaceable
from tst_utils.report.tables import Cell, Table
from tst_utils.scripts.evaluate import evaluate_run
from tst_utils.scripts.train_base import train_base
from tst_utils.scripts.train_head import train_head, try_head
from tst_utils.storage.cache import files_digest
from tst_utils.storage.files import atomic_path, digest, file_digest, writing
from tst_utils.storage.ownership import IMAGE_RECORDS, STUDY, check_made_by_report, check_owner
from tst_utils.storage.provenance import Provenance
from tst_utils.training.base_run import started_from_other_files
from tst_utils.training.checkpoint import STORED_BYTES_A_PARAMETER, checkpoint_info
from tst_utils.training.run import Run
from tst_utils.training.run_images import check_unchanged
from tst_utils.training.runtime import Runtime
from tst_utils.training.stored_head import StoredHead, head_folder

# For a dry run: the features and the parameters of each network.
MODEL_SIZES = {
    "cnn": (84, 62_000),
    "resnet50": (2048, 23_500_000),
    "efficientnet-b5": (2048, 28_400_000),
    "vit-b16": (768, 86_000_000),
}
USUAL_CLASSES = 10  # The last layer is a small part of a head.


def run_study(plan: Plan, runtime: Runtime) -> list[str]:
    """Train and evaluate what is left, write the report, and return the paragraphs to print."""
    check_owner(plan.out, STUDY)
    check_replaceable(plan.out / "reports" / plan.study.name)
    check_made_by_report(plan.out / "report.html")
    left = _unfinished(plan, runtime)
    for base in left:
        _check_data(base, runtime)
        _check_methods(base, runtime)
    for position, base in enumerate(left, 1):
        say(f"Base {position} of {len(left)}: {base.name}, in {base.config.folder}")
        _run_base(plan, base, runtime)
    for seeds in plan.ensembles:
        _run_ensemble(plan, seeds, runtime)
    return runtime.on_main(lambda: write_study_report(plan))


def _run_base(plan: Plan, base: PlannedBase, runtime: Runtime) -> None:
    if base.adopted_run:
        runtime.on_main(lambda: _adopt(base))
    else:
        train_base(base.config, runtime)
    for head in base.heads:
        located = replace(head, data_dir=base.evaluation.data_dir, cache_dir=base.evaluation.cache_dir)
        train_head(located, runtime, base.trust)
    with writing(base.config.folder, runtime):
        evaluation = evaluate_run(Run.open(base.config.folder), base.evaluation, runtime, base.trust)
        evaluation.inputs = _evaluation_inputs(base, runtime)
        runtime.on_main(lambda: evaluation.save(plan.evaluation_file(base)))


def _run_ensemble(plan: Plan, seeds: list[PlannedBase], runtime: Runtime) -> None:
    """Evaluate the deep ensemble of a base's seeds, unless that was done since their own evaluations."""
    if runtime.on_main(lambda: _has_ensemble(plan, seeds)):
        return
    first, runs = seeds[0], [Run.open(base.config.folder) for base in seeds]
    say(f"The deep ensemble of {first.group}")
    ensemble = evaluate_ensemble(runs, first.evaluation, runtime, first.trust)
    runtime.on_main(lambda: replace(ensemble, inputs=_ensemble_inputs(plan, seeds)).save(plan.ensemble_file(seeds)))


def _adopt(base: PlannedBase) -> None:
    """Copy the trained base, so that the study's heads never touch the user's run."""
    if base.adopted_run and not base.config.folder.exists():
        wanted = (RUN_RECORD, *IMAGE_RECORDS, "model.safetensors", "model", "code", "tensorboard/base")
        with atomic_path(base.config.folder) as scratch:
            scratch.mkdir()
            for name in wanted:
                if (source := base.adopted_run / name).exists():
                    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, scratch / name)


# Checks before any training.


def _check_data(base: PlannedBase, runtime: Runtime) -> None:
    """Fetch or miss every data set now, not after days of training."""
    config, evaluation = base.config, base.evaluation
    loader = _loader(base, runtime)
    loader.sources(config.dataset)
    for name in named_ood(evaluation.ood):
        loader.ood_source(locate_dataset(name, OOD_SETS))
    if evaluation.shift == "official":
        official_sets(config.dataset, evaluation.corruptions, loader, may_download=True)
    if shift_kind(evaluation.shift, config.dataset) == "given":
        shifted_outputs(loader.shift_source(evaluation.shift), _classes(base, runtime), ignore)


def _check_methods(base: PlannedBase, runtime: Runtime) -> None:
    """Try every piece of the user's code now, not after days of training."""
    for head in base.heads:
        head_class(head.method).check_settings(head)
    if base.adopted_run:
        Run.open(base.adopted_run).model_code(base.trust)
    if not base.trust.named:
        return
    classes = _classes(base, runtime)
    if base.adopted_run:
        backbone = Run.open(base.adopted_run).load_backbone(base.trust)
    else:
        backbone = new_backbone(base.config, classes, runtime)
        load_loss(base.config.loss, backbone.width, len(classes), runtime.device)
    features = backbone.classifier.in_features
    for head in base.heads:
        try_head(head, features, len(classes), runtime)
    for name in base.evaluation.references("calibrators"):
        try_calibrator(name, features, len(classes))


def _classes(base: PlannedBase, runtime: Runtime) -> tuple[str, ...]:
    loader, dataset = _loader(base, runtime), base.config.dataset
    return fitted_classes(loader.divide(dataset, loader.sources(dataset)))


def _loader(base: PlannedBase, processes: Processes) -> DatasetLoader:
    if base.adopted_run:
        return Run.open(base.adopted_run).dataset_loader(base.evaluation, processes)
    return DatasetLoader.of(base.config, processes)


# Whether a base is done.


def _unfinished(plan: Plan, processes: Processes) -> list[PlannedBase]:
    """The runs that have yet to be trained or evaluated. A deep ensemble that is not done needs all its runs again."""
    distinct = {base.key: base for base in plan.bases}  # Overrides can make two bases one.
    left = {key for key, base in distinct.items() if not _is_evaluated(plan, base, processes)}
    for seeds in plan.ensembles:
        is_done = left.isdisjoint(base.key for base in seeds) and processes.on_main(partial(_has_ensemble, plan, seeds))
        if not is_done:
            left |= {base.key for base in seeds if not _trained_run(base)}
    return [base for key, base in distinct.items() if key in left]


def _ensemble_inputs(plan: Plan, seeds: list[PlannedBase]) -> dict[str, str]:
    return {base.key: file_digest(plan.evaluation_file(base)) for base in seeds}


def _has_ensemble(plan: Plan, seeds: list[PlannedBase]) -> bool:
    file = plan.ensemble_file(seeds)
    return file.exists() and Evaluation.load(file).inputs == _ensemble_inputs(plan, seeds)


def _is_evaluated(plan: Plan, base: PlannedBase, processes: Processes) -> bool:
    """Whether the base's stored evaluation stands for today's inputs. All processes must call this."""
    if run := _trained_run(base):
        _check_same_files(run, base, processes)
    if not processes.on_main(plan.evaluation_file(base).exists):
        return False
    stored, inputs = Evaluation.load(plan.evaluation_file(base)), _evaluation_inputs(base, processes)
    if len(plan.groups[base.group]) > 1 and not stored.rows[0].left_out:  # It is older than the tests between bases.
        return False
    if not stored.inputs:
        return _stands_without_digests(base, stored, inputs)
    return not Provenance(inputs=inputs).changes_since(Provenance(inputs=stored.inputs))


def _trained_run(base: PlannedBase) -> Run | None:
    run = Run.find(base.config.folder)
    return run if run and run.trained else None


def _check_same_files(run: Run, base: PlannedBase, processes: Processes) -> None:
    """Refuse a base that was trained from other images or weights than today's."""
    remedy = f"To train {base.name} again in this study, remove {run.folder}."
    try:
        check_unchanged(run, base.evaluation, processes)
    except TstError as error:
        raise TstError(f"{error}\n{remedy}") from error
    if not base.adopted_run and started_from_other_files(run, base.config):
        raise TstError(f"The files of {base.config.model} have changed since {run.folder} started from them.\n{remedy}")


def _evaluation_inputs(base: PlannedBase, processes: Processes) -> dict[str, str]:
    """Digests of the weights and of the images that are at hand. Nothing is decoded."""
    loader, dataset = replace(_loader(base, processes), fetch_built_in=False, quiet=True), base.config.dataset
    inputs = {"weights": run.weights_digest} if (run := _trained_run(base)) else {}
    with suppress(NotAvailable):
        inputs["images"] = digest(loader.digests(loader.divide(dataset, loader.sources(dataset))))
    for name in ood_names(dataset, base.evaluation.ood):
        location = locate_dataset(name, OOD_SETS)
        with suppress(NotAvailable):
            inputs[ood_label(location)] = loader.digest_of(loader.ood_source(location))
    kind = shift_kind(base.evaluation.shift, dataset)
    with suppress(NotAvailable):
        if kind == "given":
            inputs["shift"] = loader.digest_of(loader.shift_source(base.evaluation.shift))
        if kind == "official" and dataset in PAPER:
            folder = benchmark_folder(dataset, loader, may_download=False)
            inputs["shift"] = files_digest(sorted(folder.glob("*.npy")), loader.cache)
    return inputs


def _stands_without_digests(base: PlannedBase, stored: Evaluation, inputs: dict[str, str]) -> bool:
    """Whether an evaluation stands that an earlier release stored without digests.

    It does if its inputs can be shown to be unchanged, or if it cannot be done again. This needs the run, so it is no
    migration of the file.
    """
    own_ood = any(name not in OOD_SETS for name in ood_names(base.config.dataset, base.evaluation.ood))
    if (run := _trained_run(base)) is None:
        own_data = base.config.dataset not in DATASETS
        if own_data and "images" in inputs:
            return False
        if own_data or own_ood:
            warn(f"{base.config.folder} is gone, so whether the images of {base.name} have changed is not checked.")
        return True
    if run.files or own_ood:  # A run with digests of its files is younger than this evaluation.
        return False
    has_every_ood_set = all(name in stored.images for name in inputs if name.startswith("ood/"))
    return has_every_ood_set and ("shift" not in inputs or stored.shift is not None)


# A dry run, which reads settings and run folders, and no data.


class _Step(NamedTuple):
    name: str
    state: str
    images: int = 0
    """The images that have yet to go through the backbone."""
    disk: int = 0


def work_table(plan: Plan) -> Table:
    """Each step of the study, with its state and what it will still cost."""
    work = []
    for name, seeds in plan.groups.items():
        work += [(base.name, step) for base in seeds for step in _steps(plan, base)]
        if len(seeds) > 1:
            work.append((name, _Step("deep ensemble", "done" if plan.ensemble_file(seeds).exists() else "to do")))
    total = _Step("", "", sum(step.images for _, step in work), sum(step.disk for _, step in work))
    rows: list[list[Cell]] = [
        [name, step.name, step.state, f"{step.images:,}", size_on_disk(step.disk)]
        for name, step in [*work, ("total", total)]
    ]
    notes = ["Backbone passes count images, and are upper bounds: features already in the cache cost none."]
    notes.append("Images are not read here. The study itself checks that those behind its finished work are unchanged.")
    if any(base.evaluation.shift == "official" for base in plan.bases):
        notes.append(
            "An official shift benchmark that is not at hand adds a download of 2.9 GB, twice that while it unpacks."
        )
    if any(not (model_size(base.config.model) and dataset_spec(base.config.dataset).sizes) for base in plan.bases):
        notes.append("The sizes of your own data and models are not known before they load, and count as 0 here.")
    return Table("work", plan.study.title, ["Base", "Step", "State", "Backbone passes", "Disk"], rows, notes)


def _steps(plan: Plan, base: PlannedBase) -> list[_Step]:
    features, parameters = model_size(base.config.model) or (0, 0)
    heads = [_head_step(head, features) for head in base.heads]
    finished = [head for head, step in zip(base.heads, heads, strict=True) if step.state == "done"]
    views = len(_views(base.heads, base.config) - _views(finished, base.config))
    viewed = views * _sizes(base.config.dataset, base.config.limit)[0]
    evaluated = 0 if (has_evaluation := plan.evaluation_file(base).exists()) else _evaluation_images(base)
    views_state = f"{views} {'views' if views > 1 else 'view'} to do" if views else "done"
    return [
        _base_step(base, parameters),
        _Step("augmented views", views_state, viewed, 4 * features * viewed),
        *heads,
        _Step("evaluation", "done" if has_evaluation else "to do", evaluated, 4 * features * evaluated),
    ]


def _base_step(base: PlannedBase, parameters: int) -> _Step:
    config = base.config
    run = Run.find(config.folder)
    if base.adopted_run or (run and run.trained):
        return _Step("base", "done")
    done = checkpoint_info(run.checkpoint)["epoch"] if run and run.checkpoint.exists() else 0
    train, val, _ = _sizes(config.dataset, config.limit)
    state = f"{done} of {config.epoch_count} epochs" if done else "to do"
    return _Step("base", state, (config.epoch_count - done) * (train + val), STORED_BYTES_A_PARAMETER * parameters)


def _head_step(head: HeadConfig, features: int) -> _Step:
    head_class(head.method).check_settings(head)
    run, stored = Run.find(head.base), StoredHead.find(head_folder(head.base, head.label))
    left = set(head.seed_list)
    if run and run.trained and stored and not stored.why_outdated(run, head):
        left = set(stored.unfinished(head))
    parameters = HeadShape.of(head, features, USUAL_CLASSES).parameters if head.method in HEADS else 0
    state = "done" if not left else f"{len(left)} of {len(head.seed_list)} seeds to do"
    return _Step(f"head {head.label}", state, 0, STORED_BYTES_A_PARAMETER * parameters * len(left))


def _evaluation_images(base: PlannedBase) -> int:
    config, evaluation = base.config, base.evaluation
    sizes = _sizes(config.dataset, config.limit)
    kinds = shift_corruptions(evaluation.shift, evaluation.corruptions, config.dataset)
    ood = ood_names(config.dataset, evaluation.ood)
    return sum(sizes) + len(kinds) * len(SEVERITIES) * sizes[2] + sum(_sizes(name, config.limit)[2] for name in ood)


def _views(heads: list[HeadConfig], base: BaseConfig) -> set[tuple[bool, int]]:
    """The augmented views that these heads need. The evaluation counts the training images as they are."""
    return {(head.reestimate_bn, view) for head in heads for view in head.view_list(base) if view is not None}


def model_size(model: str) -> tuple[int, int] | None:
    """A built-in network's numbers of features and parameters."""
    if shape := wrn_shape(model):
        return 64 * shape[1], wrn_parameters(*shape)
    return MODEL_SIZES.get(model)


def _sizes(dataset: str, limit: int | None) -> list[int]:
    """The numbers of training, validation and test images, or 0 where only loading would tell."""
    return [min(size, limit or size) for size in dataset_spec(dataset).sizes or (0, 0, 0)]
