"""Fit and choose a calibrator from labelled predictions, for `tst_utils.fit` and `tst calibrate --predictions`."""

from collections.abc import Sequence

import numpy as np

from tst_utils.calibrators.choice import SCALINGS, Candidates, fit_each, hold_contest
from tst_utils.calibrators.classifier import given_logits
from tst_utils.calibrators.fitting import Material
from tst_utils.config.job_settings import CalibrateConfig, FitConfig
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.prediction_arrays import GivenPredictions, LabelledLogits, calibrator_input, labelled_logits
from tst_utils.errors import TstError
from tst_utils.jobs.calibrate import summary
from tst_utils.jobs.calibrate.chosen import Choice, settle
from tst_utils.serving.fitted_calibrator import FittedCalibrator, ServedLogits
from tst_utils.system.console import Note, warn


def as_examples(predictions: LabelledLogits) -> FeatureSet:
    return FeatureSet(calibrator_input(predictions.logits), predictions.labels)


def choose_for_logits(
    pool: FeatureSet, names: Sequence[str], config: FitConfig | CalibrateConfig, note: Note, to_store: bool
) -> Choice:
    def fit(data: FeatureSet, note: Note) -> Candidates:
        return fit_each(names, Material(data, data.values.shape[1], given_logits), note, to_store)

    if len(np.unique(pool.labels)) < 2:
        raise TstError("The labels are all of a single class. Calibration needs at least two.")
    summary.note_training_data(given_logits, pool, note)
    # A threshold belongs to the fit whose held-out images gave it. With no threshold, every row can serve the fit.
    contest = hold_contest(pool, fit, config.split_seed, note, refit=config.error_rate is None)
    return settle(contest, config.error_rate, note)


def served_logits(choice: Choice, predictions: LabelledLogits) -> ServedLogits:
    return ServedLogits(choice.decider, choice.name, predictions.classes, predictions.form, choice.table.text())


def fit_predictions(given: GivenPredictions, config: FitConfig) -> FittedCalibrator:
    predictions = labelled_logits(given)
    pool = as_examples(predictions)
    summary.check_enough_to_calibrate("The input", len(pool))
    names = SCALINGS if config.method == "auto" else [config.with_located_code().method]
    return FittedCalibrator(served_logits(choose_for_logits(pool, names, config, warn, to_store=False), predictions))
