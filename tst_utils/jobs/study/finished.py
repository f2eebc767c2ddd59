"""Whether a base's stored evaluation still stands for the study's inputs."""

from contextlib import suppress
from dataclasses import replace

from tst_utils.config.names import OOD_SETS, locate_dataset
from tst_utils.config.shift_choices import PAPER, shift_kind
from tst_utils.data.catalog import DATASETS
from tst_utils.data.shift import benchmark_folder
from tst_utils.data.splits import DataAccess
from tst_utils.errors import NotAvailable, TstError
from tst_utils.evaluation.extra_data import ood_label, ood_names
from tst_utils.evaluation.results import Evaluation
from tst_utils.jobs.study.plan import Plan, PlannedBase
from tst_utils.storage.cache import files_digest
from tst_utils.storage.digests import digest
from tst_utils.system.console import warn
from tst_utils.system.processes import Processes
from tst_utils.training.base_run import started_from_other_files
from tst_utils.training.run import Run
from tst_utils.training.run_images import check_unchanged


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
