"""Choose among candidates on images that their fit did not see."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from tst_utils.calibrators.classifier import CalibratedClassifier, outcomes_of
from tst_utils.calibrators.fitting import Material, fit_calibrator
from tst_utils.config.names import row_name
from tst_utils.data.feature_set import FeatureSet, in_chunks
from tst_utils.data.sampling import stratified_order, stratified_split
from tst_utils.metrics.outcomes import Outcomes, joined
from tst_utils.registry import BASE_MODEL, TEMPERATURE
from tst_utils.system.console import Note, ignore
from tst_utils.system.user_code import PROBE_IMAGES

SCALINGS = (BASE_MODEL, TEMPERATURE, "vector-scaling")
"""The candidates that are always tried, from the simplest on."""
FOLDS, SCARCE_BELOW, HELD_OUT_SHARE = 5, 2000, 1 / 3
ONE_SIDED_95 = 1.645

Candidates = dict[str, CalibratedClassifier]
"""By their rows' names, from the simplest on."""


@dataclass(frozen=True)
class Standing:
    """A candidate on the held-out images."""

    name: str
    nll: float
    behind: float
    """Its NLL less the best one's."""
    noise: float
    """How far behind chance alone could put it."""


@dataclass(frozen=True)
class Contest:
    fitted: Candidates
    outcomes: dict[str, Outcomes]
    """Out of fold."""
    folds: list[tuple[np.ndarray, Candidates]]
    """Each fold's rows, and the candidates that were fitted without them."""

    @property
    def images(self) -> int:
        return len(next(iter(self.outcomes.values())).nll)

    @property
    def standings(self) -> list[Standing]:
        best = min(self.outcomes.values(), key=lambda outcomes: outcomes.nll.mean())
        table = []
        for name, outcomes in self.outcomes.items():
            difference = outcomes.nll - best.nll
            noise = ONE_SIDED_95 * difference.std(ddof=1) / math.sqrt(len(difference))
            table.append(Standing(name, float(outcomes.nll.mean()), float(difference.mean()), float(noise)))
        return table

    @property
    def winner(self) -> str:
        """The simplest candidate within noise of the best."""
        return next(standing.name for standing in self.standings if standing.behind <= standing.noise)

    def out_of_fold_logits(self, name: str, pool: FeatureSet) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the pool on which a candidate was judged, and its logits there."""
        logits = [in_chunks(fitted[name], pool.values[rows]) for rows, fitted in self.folds]
        return np.concatenate([rows for rows, _ in self.folds]), np.concatenate(logits)


def fit_each(names: Iterable[str], material: Material, note: Note, to_store: bool = False) -> Candidates:
    fitted = {row_name(None, name): fit_calibrator(name, material, note) for name in dict.fromkeys(names)}
    if to_store:  # Better now than once it has won.
        for candidate in fitted.values():
            candidate.check_storable(material.data.values[:PROBE_IMAGES])
    return fitted


def held_out_folds(labels: np.ndarray, seed: int) -> list[np.ndarray]:
    if len(labels) >= SCARCE_BELOW:
        return [stratified_split(labels, HELD_OUT_SHARE, seed, "folds")[0]]
    return [np.sort(fold) for fold in np.array_split(stratified_order(labels, seed, "folds"), FOLDS)]


def count_fits(labels: np.ndarray, refit: bool) -> int:
    """How often `hold_contest` fits the candidates."""
    folds = len(held_out_folds(labels, 0))
    return folds + 1 if folds > 1 or refit else 1


def hold_contest(
    pool: FeatureSet, fit: Callable[[FeatureSet, Note], Candidates], seed: int, note: Note, refit: bool = False
) -> Contest:
    """After cross-validation, or with `refit`, the candidates are fitted once more on the whole pool."""
    folds = held_out_folds(pool.labels, seed)
    refit = refit or len(folds) > 1
    parts: dict[str, list[Outcomes]] = {}
    fits = []
    for fold in folds:
        held_out = pool.subset(fold)
        rest = pool.subset(np.setdiff1d(np.arange(len(pool)), fold))
        fitted = fit(rest, ignore if refit else note)
        fits.append((fold, fitted))
        for name, candidate in fitted.items():
            parts.setdefault(name, []).append(outcomes_of(candidate, held_out))
    if refit:
        fitted = fit(pool, note)
    return Contest(fitted, {name: joined(of_folds, -1) for name, of_folds in parts.items()}, fits)
