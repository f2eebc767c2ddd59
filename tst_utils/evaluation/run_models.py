"""The predictors of a run: its base model, what is fitted on its validation set, and its heads."""

import itertools
from collections.abc import Iterator

from tst_utils.calibrators.classifier import LastLayer
from tst_utils.calibrators.fitting import Material, calibrator_class, fit_calibrator, reads_layers
from tst_utils.config.names import format_seeds, parse_seeds, row_name
from tst_utils.config.stage_settings import EvalConfig
from tst_utils.errors import TstError, unknown_name
from tst_utils.evaluation.head_seeds import HeadSeeds
from tst_utils.evaluation.predictors import Predictor, single_predictor
from tst_utils.registry import BASE_MODEL, CALIBRATORS, TEMPERATURE
from tst_utils.system.console import Note
from tst_utils.system.user_code import Trust, blaming
from tst_utils.training.features import Workspace
from tst_utils.training.run import Run
from tst_utils.training.stored_head import StoredHead, stored_heads


def _seeds_and_problem(run: Run, head: StoredHead, config: EvalConfig) -> tuple[list[int], str | None]:
    if cause := head.why_outdated(run):
        return [], f"{head.name} is left out: {cause}. Train it again."
    wanted = [seed for seed in head.config.seed_list if not config.seeds or seed in parse_seeds(config.seeds)]
    if not wanted:
        return [], f"{head.name} is left out: it has none of the seeds asked for."
    seeds = sorted(head.seed_info().keys() & wanted)
    if unfinished := format_seeds(set(wanted) & set(head.unfinished())):
        return seeds, f"{head.name} has not finished seeds {unfinished}. Run its train_head.py command again."
    return seeds, None


def usable_heads(run: Run, config: EvalConfig, trust: Trust, note: Note) -> list[HeadSeeds]:
    heads, usable = stored_heads(run), []
    for name in heads if config.heads is None else config.heads:
        if name not in heads:
            raise unknown_name("head", name, heads)
        seeds, problem = _seeds_and_problem(run, heads[name], config)
        if problem and not seeds and config.heads is not None:
            raise TstError(problem)
        if problem:
            note(problem)
        if seeds:
            heads[name].shape(trust)  # Code that may not run is refused before any work.
            usable.append(HeadSeeds(heads[name], seeds, trust))
    return usable


def needs_head(calibrator: str) -> bool:
    return "head" in calibrator_class(calibrator).needs


def reestimates_bn(head: HeadSeeds | None) -> bool:
    return head is not None and head.stored.config.reestimate_bn


def material_of_run(workspace: Workspace, head: HeadSeeds | None, calibrator: str) -> Material:
    """A run's calibrators are fitted on its validation set."""
    store, sets = workspace.store(reestimates_bn(head), reads_layers(calibrator)), workspace.splits.sets
    return Material(
        store.of(sets["val"], "val"),
        len(workspace.run.classes),
        LastLayer.of(store.backbone.classifier),
        str(workspace.runtime.device),
        reference=lambda: workspace.reference(reestimates_bn(head)).reference(),
        distorted=lambda: store.of_distorted(sets["val"]),
        head=head.load() if head else None,
        channels=store.backbone.channels,
    )


def _calibrator_predictor(workspace: Workspace, head: HeadSeeds | None, name: str, note: Note) -> Predictor:
    fitted = fit_calibrator(name, material_of_run(workspace, head, name), note)
    with blaming(name):
        findings = fitted.findings()
    return single_predictor(
        row_name(head.stored.name if head else None, name),
        workspace.run.config.seed,
        fitted,
        reestimated_bn=reestimates_bn(head),
        settings=findings,
        reads_layers=reads_layers(name),
    )


def run_predictors(workspace: Workspace, heads: list[HeadSeeds], config: EvalConfig, note: Note) -> Iterator[Predictor]:
    wanted = (BASE_MODEL, TEMPERATURE, *config.calibrators)
    names = [name for name in dict.fromkeys([*CALIBRATORS, *wanted]) if name in wanted]
    for name in itertools.filterfalse(needs_head, names):
        yield _calibrator_predictor(workspace, None, name, note)
    for head in heads:
        yield from head.predictors(config.mc_samples, workspace.runtime.device)
        for name in filter(needs_head, names):
            yield _calibrator_predictor(workspace, head, name, note)
