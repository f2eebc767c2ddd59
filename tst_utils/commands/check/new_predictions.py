"""Predictions for a calibrator to be checked on. This needs no torch."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.commands.check.new_data import NewData
from tst_utils.config.commands import CheckConfig
from tst_utils.config.names import PredictionKind
from tst_utils.console import say
from tst_utils.data.class_columns import positions_in
from tst_utils.data.labels import IGNORED
from tst_utils.data.predictions import (
    GivenPredictions,
    checked_labels,
    checked_values,
    counted_from,
    groups_note,
    groups_of,
    written_labels,
)
from tst_utils.evaluation.monitor import UNLABELLED, Batch
from tst_utils.serving.fitted_calibrator import ServedLogits

ROUNDED_SHARE = 0.01


def _batches(model: ServedLogits, given: GivenPredictions, labels: np.ndarray) -> Iterator[Batch]:
    for rows, values in model.form.in_parts(given, model.classes):
        yield Batch(model.decider(values), labels[rows], partial(counted_from, rows.start, given.image))


def _of_given(model: ServedLogits, given: GivenPredictions) -> NewData:
    values = checked_values(given)
    shape, is_rounded = values.shape, values.min() >= 0 and np.mean(values == 0) > ROUNDED_SHARE
    labels = np.full(shape[0], IGNORED) if given.labels is None else checked_labels(given, shape)
    if 0 < (ignored := np.sum(labels == IGNORED)) < len(labels):
        say(f"{ignored:,} rows have no label. They count for drift, and not for the figures by the labels.")
    labels = np.where(labels == IGNORED, UNLABELLED, labels)
    if (groups := groups_of(given)) is not None:
        say(groups_note(groups))
    return NewData(len(labels), bool(ignored < len(labels)), _batches(model, given, labels), bool(is_rounded), groups)


def predictions_in_file(model: ServedLogits, config: CheckConfig) -> NewData:
    given = model.read(Path(config.data).expanduser(), config, with_labels=not config.unlabelled)
    if given.labels is None and not config.unlabelled:
        say(f"{config.data} has no column or array named label, so it is checked without labels.")
    return _of_given(model, given)


def predictions_in_memory(
    model: ServedLogits, values: Any, labels: Any, kind: PredictionKind, groups: Any = None
) -> NewData:
    given = model.form.given(values, kind, model.classes, groups)
    if labels is not None:
        given = replace(given, labels=positions_in(model.classes, written_labels(labels), given.names, given.row))
    return _of_given(model, given)
