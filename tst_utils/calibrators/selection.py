"""The one way to choose among candidate calibrators: cross-validation that favours the simplest."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tst_utils.calibrators.base import CalibratedClassifier, FitInputs, fit_calibrator, given_logits, outcomes_of
from tst_utils.config.names import row_name
from tst_utils.console import Note, ignore
from tst_utils.data.feature_set import FeatureSet, in_chunks
from tst_utils.data.groups import mean_of_each, one_of_each, random_order, rows_with
from tst_utils.metrics.intervals import Gain
from tst_utils.plugins import PROBE_IMAGES
from tst_utils.registry import TEMPERATURE

FOLDS, FOLDS_OF_MANY = 5, 2
MANY_IMAGES, MANY_LOGITS = 10_000, 1_000_000
TRIFLE = 0.002  # As a share of the NLL.

Candidates = dict[str, CalibratedClassifier]
"""Fitted calibrators, by the names of their rows in a report."""
FitCandidates = Callable[[FeatureSet, Note], Candidates]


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
    logits: np.ndarray
    """The winner's for each image, from a fit that left that image out."""


def cross_validate(data: FeatureSet, fit: FitCandidates, seed: int, note: Note) -> CVResult:
    """Choose among the candidates that `fit` gives.

    The baseline is the first, or the temperature. It wins, unless others beat it beyond noise. Then the best one does.
    """
    folds = [(rows, fit(others, ignore)) for rows, others in folds_of(data, seed)]

    def logits_of(name: str) -> np.ndarray:
        return in_order([(rows, in_chunks(fitted[name], data.values[rows])) for rows, fitted in folds])

    return choose(data, fit(data, note), logits_of)


def choose(data: FeatureSet, fitted: Candidates, left_out_logits: Callable[[str], np.ndarray]) -> CVResult:
    """The choice by each candidate's logits for images that its fit left out."""
    nll = {}
    for name in fitted:
        outcomes = outcomes_of(given_logits, FeatureSet(left_out_logits(name), data.labels))
        nll[name] = mean_of_each(data.grouping, outcomes.nll)
    baseline = next(iter(nll))
    if TEMPERATURE in nll and _is_worth_a_temperature(nll[TEMPERATURE], nll[baseline]):
        baseline = TEMPERATURE
    scores = {name: CVScore(float(losses.mean()), Gain.of(losses, over=nll[baseline])) for name, losses in nll.items()}
    ahead = [name for name, score in scores.items() if score.gain.is_beyond_noise]
    winner = min(ahead, key=lambda name: scores[name].nll, default=baseline)
    return CVResult(fitted, scores, len(nll[baseline]), baseline, winner, left_out_logits(winner))


def fit_each(names: Iterable[str], fit_inputs: FitInputs, note: Note, to_store: bool = False) -> Candidates:
    """Fit the calibrators of these names. One that could not be stored is refused now, and not once it has won."""
    fitted = {row_name(None, name): fit_calibrator(name, fit_inputs, note) for name in dict.fromkeys(names)}
    if to_store:
        for candidate in fitted.values():
            candidate.check_storable(fit_inputs.data.values[:PROBE_IMAGES])
    return fitted


def folds_of(data: FeatureSet, seed: int) -> Iterator[tuple[np.ndarray, FeatureSet]]:
    """The rows of each fold, and all the other images. A group stays in one fold."""
    are_many = len(data) >= MANY_IMAGES or len(data) * (data.labels.max() + 1) >= MANY_LOGITS
    single = one_of_each(data.grouping, seed)
    for part in np.array_split(single[random_order(len(single), seed, "folds")], FOLDS_OF_MANY if are_many else FOLDS):
        rows = rows_with(data.grouping, part)
        yield rows, data.subset(np.setdiff1d(np.arange(len(data)), rows))


def in_order(of_folds: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Each fold's rows and values, as values in the order of the rows."""
    rows, values = map(np.concatenate, zip(*of_folds, strict=True))
    return values[rows.argsort()]


def _is_worth_a_temperature(with_one: np.ndarray, without: np.ndarray) -> bool:
    """One number can hardly overfit, so it needs no proof unless its gain is a trifle."""
    gain = Gain.of(with_one, over=without)
    return gain.is_beyond_noise or gain.value > TRIFLE * without.mean()
