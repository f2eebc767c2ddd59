"""Fit and choose a calibrator from labelled predictions, for `tst_utils.fit` and `tst calibrate --predictions`."""

from collections.abc import Sequence

import numpy as np

from tst_utils.calibrators.base import FitInputs, given_logits
from tst_utils.calibrators.selection import SCALINGS, Candidates, fit_each, hold_contest
from tst_utils.commands.calibrate import fitness, summary
from tst_utils.commands.calibrate.chosen import CalibrationSplit, Choice
from tst_utils.config.commands import CalibrateConfig, FitConfig
from tst_utils.console import Note, warn
from tst_utils.data.feature_set import FeatureSet, in_chunks
from tst_utils.data.predictions import GivenPredictions, LabelledLogits, calibrator_input, labelled_logits
from tst_utils.decisions.guarantee import ThresholdSetter
from tst_utils.decisions.thresholds import Thresholds, output_signals, unseen_sentences
from tst_utils.errors import TstError
from tst_utils.metrics.outcomes import ModelOutputs
from tst_utils.serving.fitted_calibrator import FittedCalibrator, ServedLogits
from tst_utils.serving.postprocess import Postprocessor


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
        return fit_each(names, FitInputs(data, data.values.shape[1], given_logits), note, to_store)

    if len(np.unique(pool.labels)) < 2:
        raise TstError("The labels are all of a single class. Calibration needs at least two.")
    division = CalibrationSplit.of(pool.grouping, config)
    fitness.note_training_data(given_logits, pool, note)
    contest = hold_contest(pool.subset(division.fit), fit, config.split_seed, note)
    chosen = contest.fitted[contest.winner]
    held_out, rows = division.held_out(chosen, contest, pool)
    if held_out.role == "shared":  # Rounded predictions tie, and a fold's own fit would move each tie like a drift.
        served = ModelOutputs(in_chunks(chosen, pool.values[rows])).probabilities
        held_out = held_out.with_signals(output_signals(served))
    setter = ThresholdSetter(config.promise(), held_out, classes, note)
    return Choice(
        contest.winner,
        Postprocessor(chosen, setter.applied_to(Thresholds())),
        held_out,
        contest,
        division.groups < len(pool),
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
