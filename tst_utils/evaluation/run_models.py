"""The models of a run: its base, what is fitted on its validation set, and its heads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from tst_utils.calibrators.base import FitInputs, LastLayer, calibrator_class, fit_calibrator, reads_layers
from tst_utils.config.names import format_seeds, parse_seeds, row_name
from tst_utils.config.stages import EvalConfig
from tst_utils.console import Note
from tst_utils.errors import TstError, unknown_name
from tst_utils.evaluation.scoring import Predict, Predictor
from tst_utils.models.devices import to_device
from tst_utils.models.heads import HeadStack, head_class
from tst_utils.plugins import Trust, blaming
from tst_utils.registry import BASE_MODEL, CALIBRATORS, TEMPERATURE
from tst_utils.training.features import LoadedRun
from tst_utils.training.run import Run
from tst_utils.training.stored_head import StoredHead, stored_heads


@dataclass(frozen=True)
class UsableHead:
    """A stored head, with those of its seeds that are wanted and have weights."""

    stored: StoredHead
    seeds: list[int]
    trust: Trust


def usable_heads(run: Run, config: EvalConfig, trust: Trust, note: Note) -> list[UsableHead]:
    """The heads to evaluate. One without a usable seed is an error if --heads names it, and else a note."""
    heads, usable = stored_heads(run), []
    for name in heads if config.heads is None else config.heads:
        if name not in heads:
            raise TstError(f"{run.folder}: {unknown_name('head', name, heads)}")
        seeds, problem = _seeds_and_problem(run, heads[name], config)
        if problem and not seeds and config.heads is not None:
            raise TstError(problem)
        if problem:
            note(problem)
        if seeds:
            heads[name].shape(trust)  # Code that may not run is refused before any work.
            usable.append(UsableHead(heads[name], seeds, trust))
    return usable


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


def run_predictors(loaded_run: LoadedRun, heads: list[UsableHead], config: EvalConfig, note: Note) -> list[Predictor]:
    """The run's models in the results' order: the calibrators, then each head with the calibrators that build on it."""
    wanted = (BASE_MODEL, TEMPERATURE, *config.calibrators)
    names = [name for name in dict.fromkeys([*CALIBRATORS, *wanted]) if name in wanted]
    predictors = [_fitted_predictor(loaded_run, None, name, note) for name in names if not needs_head(name)]
    for head in heads:
        predictors += head_predictors(head, config.mc_samples, loaded_run.runtime.device)
        predictors += [_fitted_predictor(loaded_run, head, name, note) for name in names if needs_head(name)]
    return predictors


def _fitted_predictor(loaded_run: LoadedRun, head: UsableHead | None, name: str, note: Note) -> Predictor:
    fitted = fit_calibrator(name, fit_inputs_of_run(loaded_run, head, name), note)
    with blaming(name):
        findings = fitted.findings()
    return Predictor.of(
        row_name(head.stored.name if head else None, name),
        fitted,
        loaded_run.run.config.seed,
        settings=findings,
        reads_layers=reads_layers(name),
        reestimated_bn=reestimates_bn(head),
    )


def fit_inputs_of_run(loaded_run: LoadedRun, head: UsableHead | None, calibrator: str) -> FitInputs:
    """What a run's calibrator is fitted on: the validation set, and the head if it builds on one."""
    store, sets = loaded_run.store(reestimates_bn(head), reads_layers(calibrator)), loaded_run.splits.sets
    return FitInputs(
        store.of(sets["val"], "val"),
        len(loaded_run.run.classes),
        LastLayer.of(store.backbone.classifier),
        str(loaded_run.runtime.device),
        reference=lambda: loaded_run.reference(reestimates_bn(head)).reference(),
        distorted=lambda: store.of_distorted(sets["val"]),
        head=head.stored.load(head.seeds, head.trust) if head else None,
        channels=store.backbone.channels,
        training=lambda: store.of(sets["train"], "train"),
    )


def needs_head(calibrator: str) -> bool:
    return "head" in calibrator_class(calibrator).needs


def reestimates_bn(head: UsableHead | None) -> bool:
    return head is not None and head.stored.config.reestimate_bn


def head_predictors(head: UsableHead, mc_samples: Sequence[int], device: torch.device) -> list[Predictor]:
    """A predictor for each number of Monte Carlo samples, or just one for a head that draws none."""
    stored, info = head.stored, head.stored.seed_info()

    def load(samples: int | None) -> Iterator[Predict]:
        size = stored.shape(head.trust).group_size
        for start in range(0, len(head.seeds), size):
            stack = stored.load(head.seeds[start : start + size], head.trust)
            yield partial(sampled_logits, stack.to(device), samples)

    settings = stored.config.to_dict() | {"selected_epochs": [info[seed]["selection"]["epoch"] for seed in head.seeds]}
    return [
        Predictor(stored.name, head.seeds, partial(load, count), count, settings, reestimated_bn=reestimates_bn(head))
        for count in head_class(stored.config.method).sample_counts(mc_samples)
    ]


@torch.no_grad()
def sampled_logits(stack: HeadStack, samples: int | None, features: np.ndarray, name: str) -> np.ndarray:
    noise = stack.fresh_noise(samples or 0, len(features), name)
    return stack(to_device(features, stack.device), noise).cpu().numpy()
