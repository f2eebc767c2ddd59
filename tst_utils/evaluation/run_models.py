"""The models of a run: its base, what is fitted on its validation set, and its heads."""

import itertools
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
from tst_utils.evaluation.rows import Predict, Predictor, single_predictor
from tst_utils.models.devices import to_device
from tst_utils.models.heads import HeadStack, head_class
from tst_utils.plugins import Trust, blaming
from tst_utils.registry import BASE_MODEL, CALIBRATORS, TEMPERATURE
from tst_utils.training.features import Workspace
from tst_utils.training.run import Run
from tst_utils.training.stored_head import StoredHead, stored_heads

# A stored head's rows, with a figure for each of its seeds.


@torch.no_grad()
def sampled_logits(stack: HeadStack, samples: int | None, features: np.ndarray, name: str) -> np.ndarray:
    noise = stack.fresh_noise(samples or 0, len(features), name)
    return stack(to_device(features, stack.device), noise).cpu().numpy()


@dataclass(frozen=True)
class HeadSeeds:
    """A head, and those of its seeds that are wanted and have weights."""

    stored: StoredHead
    seeds: list[int]
    trust: Trust

    def load(self) -> HeadStack:
        return self.stored.load(self.seeds, self.trust)

    def predictors(self, mc_samples: Sequence[int], device: torch.device) -> Iterator[Predictor]:
        config, info = self.stored.config, self.stored.seed_info()
        settings = config.to_dict() | {"selected_epochs": [info[seed]["selection"]["epoch"] for seed in self.seeds]}
        for samples in head_class(config.method).sample_counts(mc_samples):
            groups = partial(self._groups, samples, device)
            yield Predictor(self.stored.name, self.seeds, groups, samples, config.reestimate_bn, settings)

    def _groups(self, samples: int | None, device: torch.device) -> Iterator[Predict]:
        size = self.stored.shape(self.trust).group_size
        for start in range(0, len(self.seeds), size):
            stack = self.stored.load(self.seeds[start : start + size], self.trust)
            yield partial(sampled_logits, stack.to(device), samples)


# The predictors of a run: its base model, what is fitted on its validation set, and its heads.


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


def fit_inputs_of_run(workspace: Workspace, head: HeadSeeds | None, calibrator: str) -> FitInputs:
    """A run's calibrators are fitted on its validation set."""
    store, sets = workspace.store(reestimates_bn(head), reads_layers(calibrator)), workspace.splits.sets
    return FitInputs(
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
    fitted = fit_calibrator(name, fit_inputs_of_run(workspace, head, name), note)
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
