"""Predictions from an .npz file or a table."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.config.names import PredictionKind
from tst_utils.data.class_columns import column_order, labels_and_classes, positions_in
from tst_utils.data.delimited_text import NUMBER, TextTable, column_key, read_table
from tst_utils.data.prediction_arrays import GivenPredictions, as_array, checked_labels, sums_to, written_labels
from tst_utils.data.vocabulary import LABEL_COLUMNS, PATH_COLUMNS
from tst_utils.errors import TstError, reading, some
from tst_utils.system.console import warn

NOT_A_CLASS = {
    *PATH_COLUMNS,
    *("id", "index", "idx", "row", "image_id", "split", "fold", "epoch", "seed"),
    *("pred", "prediction", "predicted", "y_pred", "confidence", "correct", "loss"),
}


def read_predictions(path: Path, kind: PredictionKind = "auto") -> GivenPredictions:
    """With their labels."""
    if path.suffix.lower() == ".npz":
        return _from_npz(path, kind, labelled=True)
    table = read_table(path)
    written = table.labels()
    headers, values = _class_values(table, written)
    labels, classes = labels_and_classes(headers, written, str(path), table.place)
    return GivenPredictions(values, labels, kind, classes, table.place)


def read_new(
    path: Path, classes: Sequence[str], columns: int, kind: PredictionKind, with_labels: bool = False
) -> GivenPredictions:
    """For a calibrator of these classes, which takes so many columns. Any labels are positions in `classes`."""
    if path.suffix.lower() == ".npz":
        given = _from_npz(path, kind, labelled=False)
        return replace(given, labels=_new_labels_in_npz(path, given, classes)) if with_labels else given
    table = read_table(path, columns)
    holds_values = any(_is_number(name) and not name.isdecimal() for name in table.header)
    if holds_values or len(set(table.header)) < len(table.header):
        raise TstError(f"The first row of {path} must name each column once, and is {some(table.header, 6)}.")
    written = table.labels() if with_labels and table.find(LABEL_COLUMNS) is not None else None
    headers, values = _class_values(table, classes)
    path_column = table.find(PATH_COLUMNS)
    skipped = sorted(set(range(table.lines[0], table.lines[-1])) - set(table.lines))
    if skipped and path_column is None:  # With one column, that is how a missing value is saved.
        warn(f"{path} has no prediction in line {some(skipped)}, so there are fewer answers than lines.")
    images = None if path_column is None else [row[path_column] for row in table.rows]
    labels = None if written is None else positions_in(classes, written, headers, table.place)
    return GivenPredictions(values, labels, kind, tuple(headers), table.place, images)


def _texts(file: Any, name: str, count: int) -> tuple[str, ...] | None:
    """An optional array of names, if it has one for each."""
    with suppress(KeyError, ValueError):  # It is absent, or pickled.
        if file[name].shape == (count,):
            return tuple(file[name].astype(str).tolist())
    return None


def _new_labels_in_npz(path: Path, given: GivenPredictions, classes: Sequence[str]) -> np.ndarray | None:
    with reading(path, "Its labels must be plain numbers or text."), np.load(path, allow_pickle=False) as file:
        if (name := next((name for name in LABEL_COLUMNS if name in file), None)) is None:
            return None
        labels = file[name]
    if given.names and labels.dtype.kind != "U":  # Then a number is a position in the file's own `classes`.
        columns = checked_labels(replace(given, labels=as_array(labels, f"labels in {path}")), given.values.shape)
        return np.argsort(column_order(given.names, classes))[columns]
    return positions_in(classes, written_labels(labels), None, given.row)


def _from_npz(path: Path, kind: PredictionKind, labelled: bool) -> GivenPredictions:
    with reading(path, "It must be an .npz file of plain numeric arrays."), np.load(path, allow_pickle=False) as file:
        name: Any = next((name for name in ("logits", "probs") if name in file), None)
        if name is None or (labelled and "labels" not in file):
            needed = "`labels` with " if labelled else ""
            raise TstError(f"{path} needs {needed}`logits` or `probs`, and has: {some(file.files, 8) or 'nothing'}.")
        values = as_array(file[name], f"{name} in {path}")
        labels = as_array(file["labels"], f"labels in {path}") if labelled else None
        classes = _texts(file, "classes", values.shape[1]) if values.ndim == 2 and values.shape[1] > 1 else None
        images = _texts(file, "paths", len(values)) if values.ndim else None
    return GivenPredictions(
        values, labels, name if kind == "auto" else kind, classes, lambda row: f"{path}, row {row}", images
    )


def _is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell.replace("\u2212", "-").removesuffix("%").rstrip()))


def _numbers(table: TextTable, columns: list[int]) -> np.ndarray:
    cells = [[row[column].replace("\u2212", "-") for column in columns] for row in table.rows]
    first_with: dict[str, int] = {}
    for position, row in enumerate(cells):
        for column, cell in zip(columns, row, strict=True):
            if not _is_number(cell):
                raise table.error(position, f"'{cell}' in the column {table.header[column]} is not a number")
            for mark in ".,":
                if mark in cell:
                    first_with.setdefault(mark, position)
    if len(first_with) > 1:
        raise table.error(max(first_with.values()), "decimal commas and decimal points are mixed. Use one kind")
    return np.array(
        [[float(c.removesuffix("%").replace(",", ".")) / (100 if "%" in c else 1) for c in row] for row in cells]
    )


def _class_columns(table: TextTable, labels: Sequence[str]) -> list[int]:
    named = {column_key(label) for label in labels}
    label_column, columns, left_out = table.find(LABEL_COLUMNS), [], []
    for column, header in enumerate(table.header):
        if column == label_column:
            continue
        cells = [row[column] for row in table.rows]
        is_text = any(cells) and not any(map(_is_number, cells))
        if column_key(header) not in named and (column_key(header) in NOT_A_CLASS or is_text):
            left_out.append(header)
        else:
            columns.append(column)
    if left_out := [header for header in left_out if column_key(header) not in PATH_COLUMNS]:
        warn(f"Leaving out columns of {table.path} that hold no class's predictions: {some(left_out, 6)}.")
    if not columns:
        raise TstError(f"{table.path} has no column of predictions beside its labels.")
    return columns


def _stray_column(headers: list[str], values: np.ndarray, labels: set[str]) -> str | None:
    """A column of other numbers, which would pass for one more logit and spoil every figure."""
    if len(headers) < 2 or sums_to(values, 1).all() or sums_to(values, 100).all():
        return None
    whole = (values == values.round()).all(0) & np.isfinite(values).all(0)
    numbered = [header[-1].isdigit() for header in headers]
    totals, negative = values.sum(1), values.min(0) < 0
    for position, header in enumerate(headers):
        others_are_probabilities = negative.sum() == negative[position] and np.allclose(
            totals - values[:, position], 1, atol=0.02
        )
        signs = (
            whole[position] and not whole.all(),
            not numbered[position] and sum(numbered) >= 2 and sum(numbered) > len(headers) / 2,
            len(headers) > 2 and others_are_probabilities,
        )
        if any(signs) and column_key(header) not in labels:
            return header
    return None


def _class_values(table: TextTable, labels: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """The headers and the numbers of the columns that hold predictions."""
    columns = _class_columns(table, labels)
    headers, values = [table.header[column] for column in columns], _numbers(table, columns)
    if stray := _stray_column(headers, values, {column_key(label) for label in labels}):
        raise TstError(
            f"The column {stray} of {table.path} does not look like a class's predictions. Remove it, or name it id."
        )
    return headers, values
