"""Predictions from an .npz file or a table."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tst_utils.data.delimited_text import Table, column_key, read_table
from tst_utils.data.prediction_arrays import as_array, sums_to
from tst_utils.data.vocabulary import LABEL_COLUMNS, PATH_COLUMNS
from tst_utils.errors import TstError, reading, some
from tst_utils.system.console import warn

NOT_A_CLASS = {
    *PATH_COLUMNS,
    *("id", "index", "idx", "row", "image_id", "split", "fold", "epoch", "seed"),
    *("pred", "prediction", "predicted", "y_pred", "confidence", "correct", "loss"),
}
NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|inf|infinity|nan)", re.IGNORECASE)


@dataclass(frozen=True)
class StoredPredictions:
    values: np.ndarray
    labels: np.ndarray
    kind: str
    """What the file says that they are, or `auto`."""
    row: Callable[[int], str]


def read_predictions(path: Path) -> StoredPredictions:
    return _from_npz(path) if path.suffix.lower() == ".npz" else _from_table(read_table(path))


def _from_npz(path: Path) -> StoredPredictions:
    with reading(path, "It must be an .npz file of plain numeric arrays."), np.load(path, allow_pickle=False) as file:
        kind = next((name for name in ("logits", "probs") if name in file), None)
        if kind is None or "labels" not in file:
            raise TstError(
                f"{path} needs `labels` with `logits` or `probs`, and has: {some(file.files, 8) or 'nothing'}."
            )
        values, labels = as_array(file[kind], f"{kind} in {path}"), as_array(file["labels"], f"labels in {path}")
    return StoredPredictions(values, labels, kind, lambda row: f"{path}, row {row}")


def _is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell.replace("\u2212", "-").removesuffix("%").rstrip()))


def _numbers(table: Table, columns: list[int]) -> np.ndarray:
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


def _class_columns(table: Table, labels: list[str]) -> list[int]:
    named = {column_key(label) for label in labels}
    label_column, columns, left_out = table.require(LABEL_COLUMNS), [], []
    for column, header in enumerate(table.header):
        if column == label_column:
            continue
        cells = [row[column] for row in table.rows]
        is_text = any(cells) and not any(map(_is_number, cells))
        if column_key(header) not in named and (column_key(header) in NOT_A_CLASS or is_text):
            left_out.append(header)
        else:
            columns.append(column)
    if left_out:
        warn(f"Leaving out columns of {table.path} that hold no class's predictions: {some(left_out, 6)}.")
    if not columns:
        raise TstError(f"{table.path} has no column of predictions beside its labels.")
    return columns


def _class_names(headers: list[str], labels: set[str]) -> list[str]:
    """The headers, without a prefix that they share, such as `prob_`."""
    keys = [column_key(header) for header in headers]
    prefix = os.path.commonprefix(keys)  # noqa: RUF071 (these are not paths)
    stems = (prefix[: prefix.rfind("_") + 1], prefix.rstrip("0123456789"))
    options = [keys, *([key.removeprefix(stem) for key in keys] for stem in stems)]
    return max(options, key=lambda names: len(labels & set(names)))


def _labels(table: Table, headers: list[str], written: list[str]) -> np.ndarray:
    keys = [column_key(label) if not label.lstrip("-").isdecimal() else label for label in written]
    names = _class_names(headers, set(keys))
    numbered = all(re.fullmatch(r"-?\d+", key) for key in keys)
    if len(headers) == 1:
        if numbered and set(keys) <= {"0", "1"} and re.search(r"(?<![\d.])0$", headers[0]):
            return 1 - np.array(keys, dtype=np.float64)  # The column is class 0's, so that is the second class here.
        if numbered:
            return np.array(keys, dtype=np.float64)
        if len(set(keys)) <= 2 and (names[0] in keys or set(keys) <= {"true", "false"}):
            return np.array([key == (names[0] if names[0] in keys else "true") for key in keys], dtype=np.float64)
        raise TstError(
            f"{table.path} has one column of predictions: name it after its class, or use the labels 0 and 1."
        )
    if numbered and not all(name.isdecimal() for name in names):
        return np.array(keys, dtype=np.float64)
    if len(set(names)) < len(names):
        raise TstError(f"{table.path} has two columns for one class, among {some(headers, 8)}.")
    index = {name: position for position, name in enumerate(names)}
    for position, key in enumerate(keys):
        if key not in index:
            raise table.error(position, f"the label '{written[position]}' has no column among {some(headers, 8)}")
    return np.array([index[key] for key in keys], dtype=np.float64)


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


def _from_table(table: Table) -> StoredPredictions:
    written = table.labels()
    columns = _class_columns(table, written)
    headers, values = [table.header[column] for column in columns], _numbers(table, columns)
    if stray := _stray_column(headers, values, {column_key(label) for label in written}):
        raise TstError(
            f"The column {stray} of {table.path} does not look like a class's predictions. Remove it, or name it id."
        )
    return StoredPredictions(
        values, _labels(table, headers, written), "auto", lambda row: f"{table.path}, line {table.lines[row]}"
    )
