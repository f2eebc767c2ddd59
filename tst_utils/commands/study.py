"""`tst study`: run a study's unfinished steps."""

import shutil
from contextlib import suppress
from dataclasses import replace

from tst_utils.calibrators.base import try_calibrator
from tst_utils.commands.study_plan import Plan, PlannedBase
from tst_utils.commands.study_report import write_study_report
from tst_utils.config.names import OOD_SETS, PAPER, RUN_RECORD, locate_dataset, named_ood, shift_kind
from tst_utils.console import ignore, say, warn
from tst_utils.data.datasets import DATASETS
from tst_utils.data.shift import benchmark_folder, official_sets
from tst_utils.data.splits import DataAccess, fitted_classes
from tst_utils.errors import NotAvailable, TstError
from tst_utils.evaluation.extra_data import ood_label, ood_names, shifted_outputs
from tst_utils.evaluation.results import Evaluation
from tst_utils.models.build import new_backbone
from tst_utils.models.heads import head_class
from tst_utils.models.losses import load_loss
from tst_utils.parallel import Processes
from tst_utils.report.html import check_own_page, check_replaceable
from tst_utils.scripts.evaluate import evaluate_run
from tst_utils.scripts.train_base import train_base
from tst_utils.scripts.train_head import train_head
from tst_utils.storage.cache import files_digest
from tst_utils.storage.files import atomic_path, digest, writing
from tst_utils.storage.ownership import IMAGE_RECORDS, STUDY, check_owner
from tst_utils.training.base_run import started_from_other_files
from tst_utils.training.head_trainer import try_head
from tst_utils.training.run import Run
from tst_utils.training.run_images import check_unchanged
from tst_utils.training.runtime import Runtime

# Whether a base's stored evaluation still stands for the study's inputs.


def access_for(base: PlannedBase, processes: Processes) -> DataAccess:
    if base.adopted_run:
        return Run.open(base.adopted_run).data_access(base.evaluation, processes)
    return DataAccess.of(base.config, processes)


def _trained_run(base: PlannedBase) -> Run | None:
    run = Run.find(base.config.folder)
    return run if run and run.trained else None


def evaluation_inputs(base: PlannedBase, processes: Processes) -> dict[str, str]:
    """Digests of the weights and of the images that are at hand. Nothing is decoded."""
    access, dataset = replace(access_for(base, processes), fetch_built_in=False, quiet=True), base.config.dataset
    inputs = {"weights": run.weights_digest} if (run := _trained_run(base)) else {}
    with suppress(NotAvailable):
        inputs["images"] = digest(access.digests(access.divide(dataset, access.sources(dataset))))
    for name in ood_names(dataset, base.evaluation.ood):
        location = locate_dataset(name, OOD_SETS)
        with suppress(NotAvailable):
            inputs[ood_label(location)] = access.digest_of(access.ood_source(location))
    kind = shift_kind(base.evaluation.shift, dataset)
    if kind == "given":
        with suppress(NotAvailable):
            inputs["shift"] = access.digest_of(access.shift_source(base.evaluation.shift))
    if kind == "official" and dataset in PAPER:
        with suppress(NotAvailable):
            folder = benchmark_folder(dataset, access, may_download=False)
            inputs["shift"] = files_digest(sorted(folder.glob("*.npy")), access.cache)
    return inputs


def _stands_without_digests(base: PlannedBase, stored: Evaluation, inputs: dict[str, str]) -> bool:
    """For an evaluation that names no inputs: only what can be shown to be unchanged, or cannot be done again."""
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


def _check_inputs(run: Run, base: PlannedBase, processes: Processes) -> None:
    check_unchanged(run, base.evaluation, processes)
    if not base.adopted_run and started_from_other_files(run, base.config):
        raise TstError(f"The files of {base.config.model} have changed since {run.folder} started from them.")


def is_evaluated(plan: Plan, base: PlannedBase, processes: Processes) -> bool:
    """A base that was trained from other files than today's is an error. All processes must call this."""
    if run := _trained_run(base):
        try:
            _check_inputs(run, base, processes)
        except TstError as error:
            raise TstError(f"{error}\nTo train {base.name} again in this study, remove {run.folder}.") from error
    if not processes.on_main(plan.evaluation_file(base).exists):
        return False
    stored, inputs = Evaluation.load(plan.evaluation_file(base)), evaluation_inputs(base, processes)
    if not stored.inputs:
        return _stands_without_digests(base, stored, inputs)
    return inputs.items() <= stored.inputs.items()


# Run a study's unfinished steps.


def run_study(plan: Plan, runtime: Runtime) -> list[str]:
    """Returns the paragraphs to print."""
    check_owner(plan.out, STUDY)
    check_replaceable(plan.out / "reports" / plan.study.name)
    check_own_page(plan.out / "report.html")
    distinct = {base.key: base for base in plan.bases}.values()  # Overrides can make two bases one.
    left = [base for base in distinct if not is_evaluated(plan, base, runtime)]
    for base in left:
        _check_data(base, runtime)
        _check_methods(base, runtime)
    for position, base in enumerate(left, 1):
        say(f"Base {position} of {len(left)}: {base.name}, in {base.config.folder}")
        _run_base(plan, base, runtime)
    return runtime.on_main(lambda: write_study_report(plan))


def _check_data(base: PlannedBase, runtime: Runtime) -> None:
    """Fetch or miss every data set now, not after days of training."""
    config, evaluation = base.config, base.evaluation
    access = access_for(base, runtime)
    access.sources(config.dataset)
    for name in named_ood(evaluation.ood):
        access.ood_source(locate_dataset(name, OOD_SETS))
    if evaluation.shift == "official":
        official_sets(config.dataset, evaluation.corruptions, access, may_download=True)
    if shift_kind(evaluation.shift, config.dataset) == "given":
        shifted_outputs(access.shift_source(evaluation.shift), _classes(base, runtime), ignore)


def _classes(base: PlannedBase, runtime: Runtime) -> tuple[str, ...]:
    access, dataset = access_for(base, runtime), base.config.dataset
    return fitted_classes(access.divide(dataset, access.sources(dataset)))


def _check_methods(base: PlannedBase, runtime: Runtime) -> None:
    """Likewise try every piece of the user's code now."""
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
        load_loss(base.config.loss, len(classes), runtime.device)
    features = backbone.classifier.in_features
    for head in base.heads:
        try_head(head, features, len(classes), runtime)
    for name in base.evaluation.references("calibrators"):
        try_calibrator(name, features, len(classes))


def _adopt(base: PlannedBase) -> None:
    """Copy the trained base, so that the study's heads never touch the user's run."""
    if base.adopted_run and not base.config.folder.exists():
        wanted = (RUN_RECORD, *IMAGE_RECORDS, "model.safetensors", "model", "code", "tensorboard/base")
        with atomic_path(base.config.folder) as scratch:
            scratch.mkdir()
            for name in wanted:
                if (source := base.adopted_run / name).exists():
                    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, scratch / name)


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
        evaluation.inputs = evaluation_inputs(base, runtime)
        runtime.on_main(lambda: evaluation.save(plan.evaluation_file(base)))
