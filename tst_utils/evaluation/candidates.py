"""The predictors of a run: its base model, what is fitted on its validation set, and its heads."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tst_utils.calibrators.ensemble import HeadEnsemble
from tst_utils.calibrators.scaling import fit_temperature, fit_truncated_temperature, fit_vector_scaling, rescaled
from tst_utils.calibrators.shift_temperature import fit_shift_temperature
from tst_utils.config.names import BASE_MODEL, TEMPERATURE, format_seeds, parse_seeds
from tst_utils.config.stages import EvalConfig
from tst_utils.data.distortions import distorted_views
from tst_utils.data.images import ImageSet
from tst_utils.errors import TstError, unknown_name
from tst_utils.evaluation.predictors import Predictor, head_predictors, logits_of, plain_predictor
from tst_utils.features import FeatureSet, FeatureStore
from tst_utils.heads import HeadStack
from tst_utils.run import Run
from tst_utils.runtime import runtime
from tst_utils.stage2.stored import StoredHead, stored_heads
from tst_utils.workspace import Workspace

SHIFT_TEMPERATURE = "shift-temperature"
TEMPERATURE_FITS = {TEMPERATURE: fit_temperature, "temperature-truncated": fit_truncated_temperature}
FITTED = (*TEMPERATURE_FITS, "vector-scaling", SHIFT_TEMPERATURE)

Note = Callable[[str], None]
Fitted = tuple[nn.Module, dict[str, Any]]


def fit_scaling(name: str, classifier: nn.Linear, data: FeatureSet, note: Note) -> Fitted:
    """The base model or a scaling of its logits, and what was found."""
    if name == BASE_MODEL:
        return classifier, {}
    logits, labels = logits_of(classifier, data), torch.from_numpy(data.labels)
    if name == "vector-scaling":
        return rescaled(classifier, *fit_vector_scaling(logits, labels)), {}
    temperature = TEMPERATURE_FITS[name](logits, labels)
    if temperature.caveat:
        note(temperature.caveat)
    return rescaled(classifier, 1 / temperature.value), {"temperature": temperature.value}


def fit_shift_aware(classifier: nn.Linear, store: FeatureStore, reference: Tensor, images: ImageSet) -> nn.Module:
    clean, *distorted = (
        own.chunk(0, len(own)) for own in store.of_all({"val": images} | distorted_views(images)).values()
    )
    return fit_shift_temperature(
        classifier, reference, clean, distorted, torch.from_numpy(images.labels).to(clean.device)
    )


def tempered_ensemble(stack: HeadStack, data: FeatureSet, note: Note) -> HeadEnsemble:
    ensemble = HeadEnsemble(stack).to(runtime().device)
    temperature = fit_temperature(logits_of(ensemble, data), torch.from_numpy(data.labels))
    if temperature.caveat:
        note(f"An ensemble's temperature: {temperature.caveat}")
    ensemble.temperature.fill_(temperature.value)
    return ensemble


def fit_calibrator(name: str, workspace: Workspace, note: Note) -> Fitted:
    store, sets = workspace.store(), workspace.splits.sets
    classifier = rescaled(store.backbone.classifier)
    if name == SHIFT_TEMPERATURE:
        return fit_shift_aware(classifier, store, store.of(sets["train"], "train").reference(), sets["val"]), {}
    return fit_scaling(name, classifier, store.of(sets["val"], "val"), note)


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
