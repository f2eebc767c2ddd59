"""Fit and choose a calibrator from labelled predictions, for `tst_utils.fit` and `tst calibrate --predictions`."""

from collections.abc import Sequence

import numpy as np

from tst_utils.calibrators.choice import SCALINGS, Candidates, fit_each, hold_contest
from tst_utils.calibrators.classifier import given_logits
from tst_utils.calibrators.fitting import Material
from tst_utils.config.calibrate_settings import CalibrateConfig
from tst_utils.config.job_settings import FitConfig
from tst_utils.data.feature_set import FeatureSet, in_chunks
from tst_utils.data.prediction_arrays import GivenPredictions, LabelledLogits, calibrator_input, labelled_logits
from tst_utils.decisions.guarantee import ThresholdSetter
from tst_utils.decisions.held_out import output_signals
from tst_utils.decisions.statements import unseen_sentences
from tst_utils.decisions.thresholds import Thresholds
from tst_utils.errors import TstError
from tst_utils.jobs.calibrate import fitness, summary
from tst_utils.jobs.calibrate.chosen import Choice, Division
from tst_utils.metrics.outcomes import ModelOutputs
from tst_utils.serving.decider import Decider
from tst_utils.serving.fitted_calibrator import FittedCalibrator, ServedLogits
from tst_utils.system.console import Note, warn


def as_examples(predictions: LabelledLogits) -> FeatureSet:
    return FeatureSet(calibrator_input(predictions.logits), predictions.labels, predictions.groups)


def choose_for_logits(
    pool: FeatureSet,
    classes: Sequence[str],
    names: Sequence[str],
    config: FitConfig | CalibrateConfig,
    note: Note,
    to_store: bool,
) -> Choice:
    def fit(data: FeatureSet, note: Note) -> Candidates:
        return fit_each(names, Material(data, data.values.shape[1], given_logits), note, to_store)

    if len(np.unique(pool.labels)) < 2:
        raise TstError("The labels are all of a single class. Calibration needs at least two.")
    division = Division.of(pool.grouping, config)
    fitness.note_training_data(given_logits, pool, note)
    contest = hold_contest(pool.subset(division.fit), fit, config.split_seed, note)
    chosen = contest.fitted[contest.winner]
    held_out, rows = division.held_out(chosen, contest, pool)
    if held_out.role == "shared":  # Rounded predictions tie, and a fold's own fit would move each tie like a drift.
        served = ModelOutputs(in_chunks(chosen, pool.values[rows])).probabilities
        held_out = held_out.with_signals(output_signals(served))
    setter = ThresholdSetter(config.promise(), held_out, classes, note)
    return Choice(
        contest.winner, Decider(chosen, setter.applied_to(Thresholds())), held_out, contest, division.groups < len(pool)
    )


def served_logits(choice: Choice, predictions: LabelledLogits) -> ServedLogits:
    table = summary.choice_text(choice)
    return ServedLogits(choice.decider, choice.name, predictions.classes, predictions.form, table, choice.held_out)


def fit_predictions(given: GivenPredictions, config: FitConfig) -> FittedCalibrator:
    predictions = labelled_logits(given)
    pool = as_examples(predictions)
    fitness.check_enough_to_calibrate("The input", len(pool))
    names = SCALINGS if config.method == "auto" else [config.with_located_code().method]
    choice = choose_for_logits(pool, predictions.classes, names, config, warn, to_store=False)
    for sentence in unseen_sentences(choice.held_out, predictions.classes):
        warn(sentence)
    return FittedCalibrator(served_logits(choice, predictions))
