"""Fit the candidates, and choose among them on images that their fit did not see."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import nn

from tst_utils.calibrators.ensemble import HeadEnsemble
from tst_utils.calibrators.fitting import fit_scaling, tempered_ensemble
from tst_utils.config.job_settings import CalibrateConfig
from tst_utils.config.names import BASE_MODEL, TEMPERATURE
from tst_utils.config.stage_settings import HeadConfig
from tst_utils.data.splits import stratified_order
from tst_utils.evaluation.predictors import outcomes_of
from tst_utils.metrics.outcomes import Outcomes
from tst_utils.models.heads.stack import HeadShape, HeadStack
from tst_utils.system.console import Notes, Progress, progress
from tst_utils.training.feature_store import FeatureSet
from tst_utils.training.runtime import runtime
from tst_utils.training.stage2.head_loop import HeadTrainer

FOLDS, SCARCE_BELOW, HELD_OUT_SHARE = 5, 2000, 1 / 3
STOPPING_SHARE = 0.2
ONE_SIDED_95 = 1.645
MOST_EPOCHS, PATIENCE = 100, 8


@dataclass(frozen=True)
class Standing:
    """A candidate on the held-out images."""

    name: str
    nll: float
    behind: float
    """Its NLL less the best one's."""
    noise: float
    """How far behind chance alone could put it."""


def standings(outcomes: dict[str, Outcomes]) -> list[Standing]:
    best = min(outcomes.values(), key=lambda own: own.nll.mean())
    table = []
    for name, own in outcomes.items():
        difference = own.nll - best.nll
        noise = ONE_SIDED_95 * difference.std(ddof=1) / math.sqrt(len(difference))
        table.append(Standing(name, float(own.nll.mean()), float(difference.mean()), float(noise)))
    return table


def simplest_within_noise(table: list[Standing]) -> str:
    """`table` runs from the simplest candidate to the most complex."""
    return next(standing.name for standing in table if standing.behind <= standing.noise)


def held_out_folds(labels: np.ndarray, seed: int) -> list[np.ndarray]:
    order = stratified_order(labels, seed, "folds")
    folds = (
        np.array_split(order, FOLDS) if len(labels) < SCARCE_BELOW else [order[: round(HELD_OUT_SHARE * len(order))]]
    )
    return [np.sort(fold) for fold in folds]


@dataclass(frozen=True)
class Contest:
    config: CalibrateConfig
    classifier: nn.Linear | None
    classes: int
    pool: FeatureSet
    train: FeatureSet | None

    def run(self, notes: Notes) -> tuple[dict[str, nn.Module], dict[str, Outcomes], int]:
        """The fitted candidates from the simplest on, their held-out outcomes, and the number of folds."""
        folds = held_out_folds(self.pool.labels, self.config.split_seed)
        parts: dict[str, list[Outcomes]] = {}
        crossed = len(folds) > 1
        with progress("fitting candidates", (len(folds) + crossed) * len(runtime().share(self._heads()))) as bar:
            for fold in folds:
                held_out = self.pool.subset(fold)
                rest = self.pool.subset(np.setdiff1d(np.arange(len(self.pool)), fold))
                fitted = self._fit(rest, Notes() if crossed else notes, bar)
                for name, model in fitted.items():
                    parts.setdefault(name, []).append(outcomes_of(model, held_out))
            if crossed:
                fitted = self._fit(self.pool, notes, bar)
        return fitted, {name: Outcomes.join(own, -1) for name, own in parts.items()}, len(folds)

    def _heads(self) -> list[HeadConfig]:
        images = len(self.train or self.pool)
        batch = 256 if images >= 10_000 else min(64, max(4, images // 8))
        # About the paper's progress in an epoch, whatever the size of the data.
        lr = min(max(0.01 * batch / images, 1e-4), 1e-3)
        shapes: list[dict[str, object]] = [{"layers": 1, "lr": 10 * lr}] * (self.classifier is None)
        shapes += [
            {"method": method, "latent_dim": z} for z in sorted(self.config.latent_dims) for method in ("tst", "vtst")
        ]
        common = {"base": Path(), "epochs": MOST_EPOCHS, "patience": PATIENCE, "batch_size": batch, "lr": lr}
        return [HeadConfig.from_dict(common | shape) for shape in shapes]

    def _fit(self, data: FeatureSet, notes: Notes, bar: Progress) -> dict[str, nn.Module]:
        fitted: dict[str, nn.Module] = {}
        if self.classifier is not None:
            for name in (BASE_MODEL, TEMPERATURE, "vector-scaling"):
                fitted[name], _ = fit_scaling(name, self.classifier, data, notes.add)
        train, stopping = self.train, data
        if train is None:
            order = stratified_order(data.labels, self.config.split_seed, "stopping")
            stopping, train = (
                data.subset(np.sort(rows)) for rows in np.split(order, [round(STOPPING_SHARE * len(order))])
            )
        heads, world = self._heads(), runtime()
        shares = world.together(
            lambda: {head.label: self._train(head, train, stopping, bar) for head in world.share(heads)}
        )
        stacks = {name: stack for share in shares for name, stack in share.items()}
        for head in heads:
            fitted[head.label] = HeadEnsemble(stacks[head.label].first_seed()).to(world.device)
        for head in heads:
            fitted[f"{head.label}+ensemble"] = tempered_ensemble(stacks[head.label], stopping, notes.add)
        return fitted

    def _train(self, head: HeadConfig, train: FeatureSet, stopping: FeatureSet, bar: Progress) -> HeadStack:
        shape = HeadShape(train.values.shape[1], self.classes, head.latent_dim, head.layers, head.variational)
        trainer = HeadTrainer(head, shape, range(self.config.members), [train], stopping)
        while not trainer.finished:
            trainer.advance()
        trainer.stack.load_state_dict(trainer.best)
        bar.advance()
        return trainer.stack.cpu()
