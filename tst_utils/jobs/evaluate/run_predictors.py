"""The predictors of a run: its base model, what is fitted on its validation set, and its heads."""

from collections.abc import Iterator

from tst_utils.calibrators.fitting import FITTED, Note, fit_calibrator, tempered_ensemble
from tst_utils.config.names import BASE_MODEL, TEMPERATURE, format_seeds, parse_seeds
from tst_utils.config.stage_settings import EvalConfig
from tst_utils.errors import TstError, unknown_name
from tst_utils.evaluation.predictors import Predictor, head_predictors, plain_predictor
from tst_utils.training.run import Run
from tst_utils.training.stage2.stored_head import StoredHead, stored_heads
from tst_utils.training.workspace import Workspace


def usable_heads(run: Run, config: EvalConfig, note: Note) -> list[tuple[StoredHead, list[int]]]:
    """Each head to evaluate, with those of its seeds that have weights."""
    heads, usable = stored_heads(run), []
    for name in heads if config.heads is None else config.heads:
        if name not in heads:
            raise unknown_name("head", name, heads)
        head = heads[name]
        wanted = [seed for seed in head.config.seed_list if not config.seeds or seed in parse_seeds(config.seeds)]
        stored = head.seed_info() if head.base_digest == run.weights_digest else {}
        seeds, problem = [seed for seed in wanted if seed in stored], None
        if head.base_digest != run.weights_digest:
            problem = f"{name} is left out: it was trained on earlier weights of the base model. Train it again."
        elif not wanted:
            problem = f"{name} is left out: it has none of the seeds asked for."
        elif unfinished := set(wanted) & set(head.unfinished()):
            problem = f"{name} has not finished seeds {format_seeds(unfinished)}. Run its train_head.py command again."
        if problem and not seeds and config.heads is not None:
            raise TstError(problem)
        if problem:
            note(problem)
        if seeds:
            usable.append((head, seeds))
    return usable


def run_predictors(
    workspace: Workspace, heads: list[tuple[StoredHead, list[int]]], config: EvalConfig, note: Note
) -> Iterator[Predictor]:
    seed = workspace.run.config.seed
    for name in (BASE_MODEL, TEMPERATURE, *(name for name in FITTED if name in config.calibrators)):
        calibrator, settings = fit_calibrator(name, workspace, note)
        yield plain_predictor(name, seed, calibrator, settings=settings)
    for head, seeds in heads:
        yield from head_predictors(head, seeds, config.mc_samples)
        if "ensemble" in config.calibrators:
            val = workspace.store(head.config.reestimate_bn).of(workspace.splits.sets["val"], "val")
            ensemble = tempered_ensemble(head.load(seeds), val, note)
            settings = {"temperature": ensemble.temperature.item(), "members": format_seeds(seeds)}
            name = f"{head.name}+ensemble"
            yield plain_predictor(name, seed, ensemble, reestimated_bn=head.config.reestimate_bn, settings=settings)
