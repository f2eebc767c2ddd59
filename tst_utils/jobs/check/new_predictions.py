"""Predictions for a calibrator to be checked on. This needs no torch."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.config.names import PredictionKind
from tst_utils.data.class_columns import positions_in
from tst_utils.data.feature_set import chunk_rows
from tst_utils.data.prediction_arrays import GivenPredictions, checked_labels, from_python, written_labels
from tst_utils.evaluation.survey import UNLABELLED, Batch
from tst_utils.jobs.check.new_data import NewData
from tst_utils.serving.fitted_calibrator import ServedLogits


def _name(given: GivenPredictions, start: int, row: int) -> str:
    return given.image(start + row)


def _batches(model: ServedLogits, given: GivenPredictions, values: np.ndarray, labels: np.ndarray) -> Iterator[Batch]:
    for rows in chunk_rows(len(values)):
        yield Batch(model.decider(values[rows]), labels[rows], partial(_name, given, rows.start))


def _of_given(model: ServedLogits, given: GivenPredictions) -> NewData:
    values = model.form.log_probabilities(given, model.classes)
    labels = np.full(len(values), UNLABELLED) if given.labels is None else checked_labels(given, values.shape)
    return NewData(len(values), given.labels is not None, _batches(model, given, values, labels))


def predictions_in_file(model: ServedLogits, path: Path, kind: PredictionKind) -> NewData:
    return _of_given(model, model.read(path, kind, with_labels=True))


def predictions_in_memory(model: ServedLogits, values: Any, labels: Any, kind: PredictionKind) -> NewData:
    given = from_python(values, kind=kind)
    if labels is not None:
        given = replace(given, labels=positions_in(model.classes, written_labels(labels), given.names, given.row))
    return _of_given(model, given)
