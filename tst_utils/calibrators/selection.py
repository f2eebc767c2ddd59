"""The one way to choose among candidate calibrators: cross-validation that favours the simplest."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from tst_utils.calibrators.base import CalibratedClassifier, FitInputs, fit_calibrator, outcomes_of
from tst_utils.config.names import row_name
from tst_utils.console import Note, ignore
from tst_utils.data.feature_set import FeatureSet, in_chunks
from tst_utils.data.groups import mean_of_each, one_of_each, random_order, rows_with
from tst_utils.metrics.intervals import Gain
from tst_utils.plugins import PROBE_IMAGES

FOLDS, FOLDS_OF_MANY = 5, 2
MANY_IMAGES, MANY_LOGITS = 10_000, 1_000_000
TRIFLE = 0.002  # As a share of the NLL.

Candidates = dict[str, CalibratedClassifier]
"""Fitted calibrators, by the names of their rows in a report."""
FitCandidates = Callable[[FeatureSet, Note], Candidates]
Folds = list[tuple[np.ndarray, Candidates]]
"""Each fold's rows, and the candidates that were fitted without them."""


@dataclass(frozen=True)
class CVScore:
    """How a candidate did on images outside its fit."""

    nll: float
    gain: Gain
    """In NLL, over the baseline."""


@dataclass(frozen=True)
class CVResult:
    fitted: Candidates
    """All candidates, fitted on all images."""
    scores: dict[str, CVScore]
    images: int
    """The number of independent images behind each score."""
    baseline: str
    """The plain candidate that the others had to beat."""
    winner: str
    folds: Folds

    def out_of_fold_logits(self, data: FeatureSet) -> np.ndarray:
        """The winner's logits for each image, from the fit that left that image out."""
        return out_of_fold(self.folds, lambda fitted, rows: in_chunks(fitted[self.winner], data.values[rows]))


def cross_validate(data: FeatureSet, fit: FitCandidates, seed: int, note: Note) -> CVResult:
    """Choose among the candidates that `fit` gives. The first two are a classifier as it is, and with a temperature.

    One of those two is the baseline. It wins, unless others beat it beyond noise. Then the best of these does.
    """
    everything = np.arange(len(data))
    folds = [(rows, fit(data.subset(np.setdiff1d(everything, rows)), ignore)) for rows in _fold_rows(data, seed)]
    fitted = fit(data, note)
    nll = {name: mean_of_each(data.grouping, _out_of_fold_nll(folds, name, data)) for name in fitted}
    unchanged, *others = nll
    baseline = others[0] if others and _is_worth_a_temperature(nll[others[0]], nll[unchanged]) else unchanged
    scores = {name: CVScore(float(losses.mean()), Gain.of(losses, over=nll[baseline])) for name, losses in nll.items()}
    ahead = [name for name, score in scores.items() if score.gain.is_beyond_noise]
    winner = min(ahead, key=lambda name: scores[name].nll, default=baseline)
    return CVResult(fitted, scores, len(nll[baseline]), baseline, winner, folds)


def fit_each(names: Iterable[str], fit_inputs: FitInputs, note: Note, to_store: bool = False) -> Candidates:
    """Fit the calibrators of these names. One that could not be stored is refused now, and not once it has won."""
    fitted = {row_name(None, name): fit_calibrator(name, fit_inputs, note) for name in dict.fromkeys(names)}
    if to_store:
        for candidate in fitted.values():
            candidate.check_storable(fit_inputs.data.values[:PROBE_IMAGES])
    return fitted


def _fold_rows(data: FeatureSet, seed: int) -> list[np.ndarray]:
    """The rows of each fold. A group stays in one."""
    are_many = len(data) >= MANY_IMAGES or len(data) * (data.labels.max() + 1) >= MANY_LOGITS
    single = one_of_each(data.grouping, seed)
    parts = np.array_split(single[random_order(len(single), seed, "folds")], FOLDS_OF_MANY if are_many else FOLDS)
    return [rows_with(data.grouping, part) for part in parts]


def out_of_fold(folds: Folds, compute: Callable[[Candidates, np.ndarray], np.ndarray]) -> np.ndarray:
    """What `compute` gives for each fold's rows, in the order of the images."""
    order = np.concatenate([rows for rows, _ in folds]).argsort()
    return np.concatenate([compute(fitted, rows) for rows, fitted in folds])[order]


def _out_of_fold_nll(folds: Folds, name: str, data: FeatureSet) -> np.ndarray:
    return out_of_fold(folds, lambda fitted, rows: outcomes_of(fitted[name], data.subset(rows)).nll)


def _is_worth_a_temperature(with_one: np.ndarray, without: np.ndarray) -> bool:
    """One number can hardly overfit, so it needs no proof unless its gain is a trifle."""
    gain = Gain.of(with_one, over=without)
    return gain.is_beyond_noise or gain.value > TRIFLE * without.mean()
