"""Delimited text as people and spreadsheets save it."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tst_utils.data.vocabulary import LABEL_COLUMNS
from tst_utils.errors import TstError, reading, some
from tst_utils.system.console import warn

MAX_TABLE_BYTES = 2 << 30
HEADER_WITHIN_LINES = 50
DELIMITERS = ",;\t|"
NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|inf|infinity|nan)", re.IGNORECASE)


def column_key(header: str) -> str:
    return re.sub(r"[\s-]+", "_", header.strip().lower())


@dataclass(frozen=True)
class TextTable:
    path: Path
    header: list[str]
    rows: list[list[str]]
    lines: list[int]

    def find(self, names: Sequence[str]) -> int | None:
        keys = [column_key(name) for name in self.header]
        name = next((name for name in names if name in keys), None)
        if name is not None and keys.count(name) > 1:
            raise TstError(f"{self.path} has more than one column named {name}. Keep one.")
        return None if name is None else keys.index(name)

    def require(self, names: Sequence[str]) -> int:
        if (column := self.find(names)) is None:
            raise TstError(f"{self.path} needs a column named {names[0]}, and has {some(self.header, 8)}.")
        return column

    def cells(self, column: int) -> list[str]:
        for position, row in enumerate(self.rows):
            if not row[column]:
                raise self.error(position, f"the {self.header[column]} column is empty")
        return [row[column] for row in self.rows]

    def labels(self) -> list[str]:
        """Class names. Whole numbers lose the `.0` that a spreadsheet or pandas gave them."""
        if {"label", "abstain", "shortlist", "decision"} <= set(self.header):
            raise TstError(
                f"{self.path} is from `tst predict`, so its labels are the model's own. "
                "If you have made them the true ones, keep only the columns path and label."
            )
        cells = [" ".join(cell.split()) for cell in self.cells(self.require(LABEL_COLUMNS))]  # No-break spaces, too.
        numbers = [re.fullmatch(r"(\d+)(?:[.,]0+)?", cell) for cell in cells]
        return [number[1] for number in numbers if number] if all(numbers) else cells

    def place(self, position: int) -> str:
        return f"{self.path}, line {self.lines[position]}"

    def error(self, position: int, problem: str) -> TstError:
        return TstError(f"{self.place(position)}: {problem}.")


def _text(path: Path) -> str:
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise TstError(f"{path} is over the limit of {MAX_TABLE_BYTES >> 30} GiB a table.")
    raw = path.read_bytes()
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16")
    if b"\0" in raw[:4096]:
        raise TstError(f"{path} is not a text table. Save it as CSV in UTF-8, or arrays as .npz.")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        warn(f"{path} is not UTF-8, so it is read as Windows-1252.")
        return raw.decode("cp1252")


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(path: Path, lines: list[str], unlabelled_columns: int | None) -> tuple[int, str]:
    """The first line that names a label column, or else enough columns, and the delimiter that makes it do so."""
    readings = [
        (number, delimiter, [column_key(cell) for cell in _cells(line, delimiter) if cell.strip()])
        for number, line in enumerate(lines[:HEADER_WITHIN_LINES])
        for delimiter in DELIMITERS
    ]
    for number, delimiter, keys in readings:
        if len(keys) > 1 and set(keys) & set(LABEL_COLUMNS):
            return number, delimiter
    if unlabelled_columns is None:
        raise TstError(f"{path} has no header row with a column named label and another beside it.")
    wide = [reading for reading in readings if len(reading[2]) >= unlabelled_columns]
    if not wide:
        raise TstError(f"{path} has no header row with {unlabelled_columns} columns, which the calibrator takes.")
    number, delimiter, keys = min(wide, key=lambda reading: (reading[0], -len(reading[2])))
    return number, delimiter if len(keys) > 1 else ";"  # In a single column, a comma is a decimal comma.


def read_table(path: Path, unlabelled_columns: int | None = None) -> TextTable:
    """The rows under the header, without blank rows, empty columns and a pandas index.

    With `unlabelled_columns`, a header needs no label column if it has that many.
    """
    with reading(path, "Save it as CSV in UTF-8."):
        lines = list(io.StringIO(_text(path), newline=""))
        start, delimiter = _find_header(path, lines, unlabelled_columns)
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        numbered = [(start + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    header = numbered[0][1]
    body = [(line, row) for line, row in numbered[1:] if any(row) and row != header]
    if not body:
        raise TstError(f"{path} has a header and no rows. Its first row must name the columns.")
    width = max(column for column, name in enumerate(header) if name) + 1
    for line, row in body:
        if len(row) < width or any(row[width:]):
            raise TstError(f"{path}, line {line}: {len(row)} cells under a header of {width}.")

    def is_data(column: int) -> bool:
        if header[column] and not re.fullmatch(r"Unnamed: \d+(\.\d+)?", header[column]):
            return True
        if all(re.fullmatch(r"\d*", row[column]) for _, row in body):
            return False
        raise TstError(f"{path}: column {column + 1} has values and no name. Name it, or remove it.")

    kept = [column for column in range(width) if is_data(column)]
    rows = [[unicodedata.normalize("NFC", row[column]) for column in kept] for _, row in body]
    return TextTable(path, [unicodedata.normalize("NFC", header[c]) for c in kept], rows, [line for line, _ in body])
