"""Fit and choose a calibrator from labelled predictions, for `tst_utils.fit` and `tst calibrate --predictions`."""

from collections.abc import Sequence

import numpy as np

from tst_utils.calibrators.choice import SCALINGS, Candidates, Contest, fit_each, hold_contest
from tst_utils.calibrators.classifier import given_logits, outcomes_of
from tst_utils.calibrators.fitting import Material
from tst_utils.config.job_settings import FitConfig
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.prediction_arrays import GivenPredictions, LabelledLogits, labelled_logits
from tst_utils.errors import TstError
from tst_utils.jobs.calibrate import summary
from tst_utils.metrics.array_ops import log_softmax
from tst_utils.serving.assembly import assemble
from tst_utils.serving.fitted_calibrator import FittedCalibrator
from tst_utils.system.console import Note, warn


def as_examples(predictions: LabelledLogits) -> FeatureSet:
    """As log-probabilities, so that logits and their probabilities give the same calibrator."""
    return FeatureSet(log_softmax(predictions.logits), predictions.labels)


def contest_of_logits(pool: FeatureSet, names: Sequence[str], seed: int, note: Note, refit: bool = False) -> Contest:
    def fit(data: FeatureSet, note: Note) -> Candidates:
        return fit_each(names, Material(data, data.values.shape[1], given_logits), note)

    if len(np.unique(pool.labels)) < 2:
        raise TstError("The labels are all of a single class. Calibration needs at least two.")
    if suspicion := summary.suspicion_of_training_data(outcomes_of(given_logits, pool)):
        note(suspicion)
    return hold_contest(pool, fit, seed, note, refit)


def fit_predictions(given: GivenPredictions, config: FitConfig) -> FittedCalibrator:
    predictions = labelled_logits(given)
    pool = as_examples(predictions)
    summary.check_enough_to_calibrate("The input", len(pool))
    names = SCALINGS if config.method == "auto" else [config.with_located_code().method]
    # A threshold belongs to the fit whose held-out images gave it. With no threshold, every row can serve the fit.
    contest = contest_of_logits(pool, names, config.split_seed, warn, refit=config.error_rate is None)
    chosen = contest.winner
    decider = assemble(contest.fitted[chosen], contest.held_out[chosen], config.error_rate, warn)
    choice = summary.choice_table(contest, chosen).text()
    return FittedCalibrator(decider, chosen, predictions.classes, predictions.form, choice)
