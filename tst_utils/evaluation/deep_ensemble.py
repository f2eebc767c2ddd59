"""The deep ensemble (Lakshminarayanan et al., 2017): the mean of the probabilities of a base's seeds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tst_utils.calibrators.base import LastLayer
from tst_utils.config.names import row_name
from tst_utils.config.stages import EvalConfig
from tst_utils.console import ignore
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.images import ImageSet
from tst_utils.evaluation.results import Evaluation
from tst_utils.evaluation.run_models import head_predictors, usable_heads
from tst_utils.evaluation.scoring import EvaluationSets, Predict, Predictor, score_models
from tst_utils.evaluation.shift_and_ood import load_ood, load_shift
from tst_utils.models.heads import average_softmax
from tst_utils.plugins import Trust
from tst_utils.registry import BASE_MODEL, DEEP_ENSEMBLE
from tst_utils.training.features import LoadedRun
from tst_utils.training.run import Run
from tst_utils.training.runtime import Runtime


def evaluate_ensemble(runs: Sequence[Run], config: EvalConfig, runtime: Runtime, trust: Trust) -> Evaluation:
    """The ensemble of the runs' base models, and one for each head that all have. Their features are in the cache."""
    loaded_runs = [LoadedRun(run, config, runtime, trust, for_testing=True) for run in runs]
    first, dataset = loaded_runs[0], runs[0].config.dataset
    splits, loader, geometry = first.splits, replace(first.loader, quiet=True), first.geometry
    ood = load_ood(dataset, config.ood, loader, geometry, ignore)  # The runs' own evaluations have the notes.
    shift_name, shift = load_shift(dataset, config.shift, config.corruptions, splits, loader, geometry, ignore)

    members: dict[tuple[str, int | None], list[Predictor]] = {}
    for loaded_run in loaded_runs:
        for predictor in _members_in(loaded_run, config, trust):
            members.setdefault((predictor.model, predictor.mc_samples), []).append(predictor)
    ensembles = [_averaged(own, runs[0].config.seed) for own in members.values() if len(own) == len(runs)]

    images, sets = {"test": splits.sets["test"]} | ood | shift, {}
    for reestimated_bn in sorted({ensemble.reestimated_bn for ensemble in ensembles}):
        stored = _features_side_by_side(loaded_runs, images, reestimated_bn)
        of_shift, of_ood = {data: stored[data] for data in shift}, {data: stored[data] for data in ood}
        sets[reestimated_bn] = EvaluationSets(stored["test"], of_shift, of_ood)
    models = [(ensemble, sets[ensemble.reestimated_bn]) for ensemble in ensembles]
    rows = score_models(models, config.bins, config.resamples, runtime)
    return Evaluation(DEEP_ENSEMBLE, rows, {data: len(own) for data, own in images.items()}, config.bins, shift_name)


def _members_in(loaded_run: LoadedRun, config: EvalConfig, trust: Trust) -> Iterator[Predictor]:
    """The base model, and the first seed of each head."""
    yield Predictor.of(BASE_MODEL, LastLayer.of(loaded_run.backbone.classifier))
    for head in usable_heads(loaded_run.run, config, trust, ignore):
        yield from head_predictors(replace(head, seeds=head.seeds[:1]), config.mc_samples, loaded_run.runtime.device)


def _averaged(members: Sequence[Predictor], seed: int) -> Predictor:
    def load() -> Iterator[Predict]:
        loaded = [predict for member in members for predict in member.load()]

        def predict(features: Any, name: str) -> np.ndarray:
            # The name seeds V-TST's noise, and heads of one seed would all draw the same.
            logits = np.stack([own(features[member], f"{name}/{member}") for member, own in enumerate(loaded)])
            return average_softmax(torch.from_numpy(logits), 0).numpy()

        yield predict

    first = members[0]
    name = row_name(None if first.model == BASE_MODEL else first.model, DEEP_ENSEMBLE)
    return Predictor(name, [seed], load, first.mc_samples, reestimated_bn=first.reestimated_bn)


class _SideBySide(list[np.ndarray]):
    """Each member's features of the same images. They are too large to join, so rows are taken from each."""

    def __getitem__(self, rows: Any) -> Any:
        return [values[rows] for values in self]


def _features_side_by_side(
    loaded_runs: Sequence[LoadedRun], images: dict[str, ImageSet], reestimated_bn: bool
) -> dict[str, FeatureSet]:
    stored = [loaded_run.store(reestimated_bn).of_all(images) for loaded_run in loaded_runs]
    values: dict[str, Any] = {data: _SideBySide(own[data].values for own in stored) for data in images}
    return {data: replace(stored[0][data], values=values[data]) for data in images}
