"""The predictors of a run: its base model, what is fitted on its validation set, and its heads."""

from collections.abc import Callable, Iterator

import torch

from tst_utils.calibrators.ensemble import HeadEnsemble
from tst_utils.calibrators.scaling import fit_temperature, fit_truncated_temperature, fit_vector_scaling, rescaled
from tst_utils.config.names import BASE_MODEL, TEMPERATURE, format_seeds, parse_seeds
from tst_utils.config.stages import EvalConfig
from tst_utils.errors import TstError, unknown_name
from tst_utils.evaluation.predictors import Predictor, head_predictors, logits_of, plain_predictor
from tst_utils.features import FeatureSet
from tst_utils.run import Run
from tst_utils.runtime import runtime
from tst_utils.stage2.stored import StoredHead, stored_heads
from tst_utils.workspace import Workspace

Note = Callable[[str], None]


def usable_heads(run: Run, config: EvalConfig, note: Note) -> list[tuple[StoredHead, list[int]]]:
    """Each head to evaluate, with its finished seeds."""
    heads, usable = stored_heads(run), []
    for name in heads if config.heads is None else config.heads:
        if name not in heads:
            raise unknown_name("head", name, heads)
        head = heads[name]
        wanted = head.config.seed_list if config.seeds is None else parse_seeds(config.seeds)
        stored = head.seed_info()
        seeds = [seed for seed in wanted if seed in stored] if head.base_digest == run.weights_digest else []
        if head.base_digest != run.weights_digest:
            problem = f"{name} is left out: it was trained on earlier weights of the base model."
        elif lacking := sorted(set(wanted) - (stored.keys() - set(head.unfinished()))):
            problem = f"{name} has not finished seeds {format_seeds(lacking)}."
        else:
            problem = None
        if problem and not seeds and config.heads is not None:
            raise TstError(f"{problem} Run its train_head.py command again.")
        if problem:
            note(f"{problem} Run its train_head.py command again.")
        if seeds:
            usable.append((head, seeds))
    return usable


def tempered_ensemble(head: StoredHead, seeds: list[int], val: FeatureSet, note: Note) -> HeadEnsemble:
    ensemble = HeadEnsemble(head.load(seeds)).to(runtime().device)
    temperature = fit_temperature(logits_of(ensemble, val), torch.from_numpy(val.labels))
    if temperature.caveat:
        note(f"{head.name}+ensemble: {temperature.caveat}")
    ensemble.temperature.fill_(temperature.value)
    return ensemble


def run_predictors(
    workspace: Workspace, heads: list[tuple[StoredHead, list[int]]], config: EvalConfig, note: Note
) -> Iterator[Predictor]:
    seed, classifier = workspace.run.config.seed, rescaled(workspace.store().backbone.classifier)
    val = workspace.store().of(workspace.splits.sets["val"], "val")
    logits, labels = logits_of(classifier, val), torch.from_numpy(val.labels)
    yield plain_predictor(BASE_MODEL, seed, classifier)
    for name, fit in {TEMPERATURE: fit_temperature, "temperature-truncated": fit_truncated_temperature}.items():
        if name in (TEMPERATURE, *config.calibrators):
            temperature = fit(logits, labels)
            if temperature.caveat:
                note(temperature.caveat)
            scaled = rescaled(classifier, 1 / temperature.value)
            yield plain_predictor(name, seed, scaled, settings={"temperature": temperature.value})
    if "vector-scaling" in config.calibrators:
        yield plain_predictor("vector-scaling", seed, rescaled(classifier, *fit_vector_scaling(logits, labels)))
    for head, seeds in heads:
        yield from head_predictors(head, seeds, config.mc_samples)
        if "ensemble" in config.calibrators:
            own_val = workspace.store(head.config.reestimate_bn).of(workspace.splits.sets["val"], "val")
            ensemble = tempered_ensemble(head, seeds, own_val, note)
            settings = {"temperature": ensemble.temperature.item(), "members": format_seeds(seeds)}
            name = f"{head.name}+ensemble"
            yield plain_predictor(name, seed, ensemble, reestimated_bn=head.config.reestimate_bn, settings=settings)
