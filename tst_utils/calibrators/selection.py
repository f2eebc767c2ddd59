"""Choose among candidates on images that their fit did not see."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tst_utils.calibrators.base import CalibratedClassifier, FitInputs, fit_calibrator, outcomes_of
from tst_utils.config.names import row_name
from tst_utils.console import Note, ignore
from tst_utils.data.feature_set import FeatureSet, in_chunks
from tst_utils.data.groups import mean_of_each, one_of_each, random_order, rows_with
from tst_utils.metrics.intervals import Gain
from tst_utils.plugins import PROBE_IMAGES
from tst_utils.registry import BASE_MODEL, TEMPERATURE

SCALINGS = (BASE_MODEL, TEMPERATURE, "vector-scaling", "matrix-scaling", "matrix-scaling-loose")
"""The candidates that are always tried."""
FOLDS, FOLDS_OF_MANY = 5, 2
MANY_IMAGES, MANY_LOGITS = 10_000, 1_000_000
TRIFLE = 0.002  # As a share of the NLL.

Candidates = dict[str, CalibratedClassifier]
"""By their rows' names."""
Fit = Callable[[FeatureSet, Note], Candidates]
Folds = list[tuple[np.ndarray, Candidates]]
"""Each fold's rows, and the candidates that were fitted without them."""


@dataclass(frozen=True)
class Standing:
    """A candidate on images outside its fit."""

    name: str
    images: int
    nll: float
    rival: str
    gain: Gain
    """Over the rival, on the same images."""
    stopped_after: int | None = None
    """The epochs of its one seed, for a head that was out of reach."""

    @classmethod
    def of(cls, name: str, nll: np.ndarray, rival: str, rivals_nll: np.ndarray) -> "Standing":
        return cls(name, len(nll), float(nll.mean()), rival, Gain.of(nll, over=rivals_nll))


def best_challenger(standings: Sequence[Standing]) -> str | None:
    """Of those that beat their rival beyond noise."""
    ahead = [standing for standing in standings if standing.gain.is_beyond_noise]
    return min(ahead, key=lambda standing: standing.nll).name if ahead else None


@dataclass(frozen=True)
class CVResult:
    fitted: Candidates
    standings: list[Standing]
    winner: str
    folds: Folds
    of_heads: list[Standing] = field(default_factory=list)
    """The best of the `standings` and then the heads, all on the fewer images that no head learnt from."""

    @property
    def by_name(self) -> dict[str, Standing]:
        return {standing.name: standing for standing in [*self.of_heads, *self.standings]}

    @property
    def gain_over_plain(self) -> float:
        """The winner's, over the plain candidate."""
        name, total = self.winner, 0.0
        while (standing := self.by_name[name]).rival != name:
            name, total = standing.rival, total + standing.gain.value
        return total

    def out_of_fold_logits(self, pool: FeatureSet) -> np.ndarray:
        """The winner's."""
        return out_of_fold(self.folds, lambda fitted, rows: in_chunks(fitted[self.winner], pool.values[rows]))


def fit_each(names: Iterable[str], fit_inputs: FitInputs, note: Note, to_store: bool = False) -> Candidates:
    fitted = {row_name(None, name): fit_calibrator(name, fit_inputs, note) for name in dict.fromkeys(names)}
    if to_store:  # Better now than once it has won.
        for candidate in fitted.values():
            candidate.check_storable(fit_inputs.data.values[:PROBE_IMAGES])
    return fitted


def fit_in_folds(pool: FeatureSet, fit: Fit, seed: int) -> Folds:
    are_many = len(pool) >= MANY_IMAGES or len(pool) * (pool.labels.max() + 1) >= MANY_LOGITS
    single = one_of_each(pool.grouping, seed)
    parts = np.array_split(single[random_order(len(single), seed, "folds")], FOLDS_OF_MANY if are_many else FOLDS)
    folds = [rows_with(pool.grouping, part) for part in parts]
    return [(fold, fit(pool.subset(np.setdiff1d(np.arange(len(pool)), fold)), ignore)) for fold in folds]


def out_of_fold(folds: Folds, compute: Callable[[Candidates, np.ndarray], np.ndarray]) -> np.ndarray:
    """What `compute` gives for each fold's rows, in the pool's order."""
    order = np.concatenate([rows for rows, _ in folds]).argsort()
    return np.concatenate([compute(fitted, rows) for rows, fitted in folds])[order]


def out_of_fold_nll(folds: Folds, name: str, pool: FeatureSet) -> np.ndarray:
    return out_of_fold(folds, lambda fitted, rows: outcomes_of(fitted[name], pool.subset(rows)).nll)


def _is_worth_a_temperature(with_one: np.ndarray, without: np.ndarray) -> bool:
    """One number can hardly overfit, so it needs no proof unless its gain is a trifle."""
    gain = Gain.of(with_one, over=without)
    return gain.is_beyond_noise or gain.value > TRIFLE * without.mean()


def hold_contest(pool: FeatureSet, fit: Fit, seed: int, note: Note) -> CVResult:
    """The first two candidates are plain: a classifier as it is, and with a temperature.

    One of those wins, unless others beat it beyond noise. Then the best of these does.
    """
    folds = fit_in_folds(pool, fit, seed)
    fitted = fit(pool, note)
    nll = {name: mean_of_each(pool.grouping, out_of_fold_nll(folds, name, pool)) for name in fitted}
    unchanged, *others = nll
    plain = others[0] if others and _is_worth_a_temperature(nll[others[0]], nll[unchanged]) else unchanged
    standings = [Standing.of(name, nll[name], plain, nll[plain]) for name in nll]
    return CVResult(fitted, standings, best_challenger(standings) or plain, folds)
