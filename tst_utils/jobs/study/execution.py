"""Run a study's unfinished steps."""

import shutil
from dataclasses import replace

from tst_utils.calibrators.fitting import try_calibrator
from tst_utils.config.names import OOD_SETS, RUN_RECORD, locate_dataset, named_ood
from tst_utils.config.shift_choices import shift_kind
from tst_utils.data.shift import official_sets
from tst_utils.data.splits import fitted_classes
from tst_utils.evaluation.extra_data import shifted_outputs
from tst_utils.jobs.study.finished import access_for, evaluation_inputs, is_evaluated
from tst_utils.jobs.study.plan import Plan, PlannedBase
from tst_utils.jobs.study.study_page import write_study_report
from tst_utils.models.backbones.building import new_backbone
from tst_utils.models.heads.stack import head_class
from tst_utils.models.losses import load_loss
from tst_utils.report.page import check_own_page, check_replaceable
from tst_utils.scripts.evaluate import evaluate_run
from tst_utils.scripts.train_base import train_base
from tst_utils.scripts.train_head import train_head
from tst_utils.storage.files import atomic_path, writing
from tst_utils.storage.ownership import IMAGE_RECORDS, STUDY, check_owner
from tst_utils.system.console import ignore, say
from tst_utils.training.head_trainer import try_head
from tst_utils.training.run import Run
from tst_utils.training.runtime import Runtime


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
