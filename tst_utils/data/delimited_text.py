"""Delimited text as people and spreadsheets save it. This finds the header, and pyarrow parses the rows."""

import csv
import io
import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tst_utils.config import limits
from tst_utils.data.columns import NUMBER, Column, Table, as_written
from tst_utils.data.image_files import IMAGE_SUFFIXES
from tst_utils.data.vocabulary import column_key
from tst_utils.errors import TstError

HEADER_WITHIN_LINES = 50
ROWS_LOOKED_AT = 3
DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
BLOCK_BYTES = 1 << 24
IMAGE_NAME = rf"\.(?:{'|'.join(suffix[1:] for suffix in sorted(IMAGE_SUFFIXES))})"


@dataclass(frozen=True)
class Heading:
    """A line that may be the first of the table, as one delimiter would cut it."""

    line: int
    delimiter: str
    cells: list[str]
    below: list[list[str]]
    """The next few rows."""

    @property
    def names(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def fits(self) -> bool:
        """Whether the rows below are as wide, as they are not below a title."""
        filled = [sum(map(bool, row)) for row in self.below]
        as_wide = all(len(row) >= len(self.names) for row in self.below)
        return as_wide and max(filled, default=0) <= len(self.names) + (not self.cells[0])

    @property
    def is_data(self) -> bool:
        """No header has a fraction or an image's name."""
        fractions = (cell for cell in self.cells if NUMBER.fullmatch(cell) and re.search(r"[.,]\d*[1-9]|\de", cell))
        return any(fractions) or self.names_an_image

    @property
    def names_an_image(self) -> bool:
        return any(re.search(f"{IMAGE_NAME}$", cell, re.IGNORECASE) for cell in self.cells)

    def has_one_of(self, known: Collection[str]) -> bool:
        return any(column_key(name) in known for name in self.names) and not self.names_an_image


def _cells(line: str, delimiter: str) -> list[str]:
    line = " ".join(line.split()) if delimiter == " " else line.rstrip("\r\n")
    return [as_written(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _headings(lines: list[str], delimiters: str) -> list[Heading]:
    headings = []
    for delimiter in delimiters:
        rows = [(number, cells) for number, line in enumerate(lines) if any(cells := _cells(line, delimiter))]
        for position, (number, cells) in enumerate(rows):
            below = [row for _, row in rows[position + 1 : position + 1 + ROWS_LOOKED_AT]]
            headings.append(Heading(number, delimiter, [cells[0].lstrip("# ") or cells[0], *cells[1:]], below))
    return sorted(headings, key=lambda heading: (heading.line, -len(heading.names)))


def _is_single_column(lines: list[str]) -> bool:
    """There, a comma is a decimal comma."""
    first, *others = [line.strip() for line in lines if line.strip()]
    if not re.search(f"[{DELIMITERS}]", first) and all(NUMBER.fullmatch(line.rstrip("% ")) for line in others):
        return True
    return not any(re.search(f"[{DELIMITERS} ]", re.sub('"[^"]*"', "", line)) for line in others or [first])


def _find_heading(lines: list[str], known: Collection[str]) -> Heading:
    """The first line that has a `known` name and is as wide as the rows below; failing that, one of the two."""
    if _is_single_column(lines):
        return _headings(lines, NO_DELIMITER)[0]
    delimited, spaced = ([h for h in _headings(lines, marks) if len(h.names) > 1] for marks in (DELIMITERS, " "))
    fitting = []
    for headings in (delimited, spaced):
        first_fitting = next((heading for heading in headings if heading.fits and heading.below), None)
        if first_fitting and first_fitting.is_data:  # Then no later line is a header.
            headings = headings[: headings.index(first_fitting) + 1]
        named = []
        for heading in (heading for heading in headings if heading.has_one_of(known)):
            if heading.fits:
                return heading
            named.append(heading)
        if named and headings[0].delimiter != " ":  # Its rows are faulty, which the parser will say.
            return named[0]
        fitting.append(first_fitting)
    return next(filter(None, [*fitting, *delimited]), None) or _headings(lines, NO_DELIMITER)[0]


def _first_lines(name: str, text: bytes) -> list[str]:
    lines = list(itertools.islice(io.TextIOWrapper(io.BytesIO(text), "utf-8", newline=""), HEADER_WITHIN_LINES))
    if not any(line.strip(f'{DELIMITERS} \r\n"') for line in lines):
        raise TstError(f"{name} has no header row and no rows in its first {HEADER_WITHIN_LINES} lines.")
    limits.LINE_BYTES.check(name, *map(len, lines))
    return lines


def _with_single_delimiters(text: bytes, heading: Heading) -> bytes:
    """pyarrow knows no runs of spaces, and no space before a quote."""
    if heading.delimiter == " ":
        return re.sub(rb"[ \t]+", b" ", text).replace(b"\n ", b"\n").replace(b" \n", b"\n").lstrip(b" ")
    mark = heading.delimiter.encode()
    return re.sub(re.escape(mark) + rb' +"', mark + b'"', text) if b'"' in text and b' "' in text else text


def _parse(name: str, text: bytes, first_line: int, delimiter: str, widths: range) -> tuple[Any, np.ndarray]:
    """Every cell as text, and each row's line. Rows have the last of the `widths`, or empty cells from the first on."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv

    uneven: dict[int, str] = {}
    names = [str(position) for position in range(widths[-1])]
    table = pa.csv.read_csv(
        pa.BufferReader(text if text.endswith(b"\n") else text + b"\n"),
        pa.csv.ReadOptions(use_threads=False, block_size=BLOCK_BYTES, column_names=names),
        pa.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=b'"' in text,
            ignore_empty_lines=False,
            invalid_row_handler=lambda row: uneven.update({row.number - 1: row.text}) or "skip",
        ),
        pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    if uneven:
        rows = [_evened(f"{name}, line {first_line + at}", row, delimiter, widths) for at, row in uneven.items()]
        places = np.concatenate([np.delete(np.arange(len(table) + len(rows)), list(uneven)), list(uneven)])
        others = pa.table([pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)], names)
        table = pa.concat_tables([table, others]).take(places.argsort())
    heights = np.ones(len(table), int)
    if b'"' in text:
        heights += sum(pc.count_substring(cells, "\n").to_numpy() for cells in table.columns)
    return table, first_line + heights.cumsum() - heights


def _evened(place: str, row: str, delimiter: str, widths: range) -> list[str]:
    cells = _cells(row, delimiter)
    if any(cells) and (len(cells) < widths[0] or any(cells[widths[0] :])):
        raise TstError(f"{place}: {len(cells)} cells under a header of {widths[0]}.")
    return (cells + [""] * widths[-1])[: widths[-1]]


def _rows_like(table: Any, cells: list[str]) -> np.ndarray:
    """The rows that hold just these cells."""
    import pyarrow.compute as pc

    rows = np.arange(len(table))
    for column, cell in zip(table.columns, cells, strict=False):
        if len(rows):
            rows = rows[pc.equal(pc.utf8_trim_whitespace(column.take(rows)), cell).to_numpy(False)]
    return rows


def _letters(position: int) -> str:
    return (_letters(position // 26 - 1) if position >= 26 else "") + chr(ord("A") + position % 26)


def _line_of(name: str, lines: np.ndarray, row: int) -> str:
    return f"{name}, line {lines[row]}"


def parse_delimited(name: str, text: bytes, known: Collection[str], header_optional: bool = False) -> Table:
    """The rows under the header, without blank rows. `known` are names that mark a header.

    With `header_optional`, a single column whose first cell is not known has no header.
    """
    lines = _first_lines(name, text)
    if re.fullmatch(rf"[^{DELIMITERS}]+{IMAGE_NAME} +[^{DELIMITERS}]+", lines[0].rstrip(), re.IGNORECASE):
        text = re.sub(rf"({IMAGE_NAME}) +".encode(), rb"\1\t", text, flags=re.IGNORECASE)  # Paths may have spaces.
        lines = _first_lines(name, text)
    heading = _find_heading(lines, known)
    has_header = heading.has_one_of(known) or not (heading.is_data or (header_optional and len(heading.cells) == 1))
    start = heading.line + has_header
    body = _with_single_delimiters(text[len("".join(lines[:start]).encode()) :], heading)
    named = max(position for position, cell in enumerate(heading.cells) if cell) + 1
    widths = range(named, max([named, *map(len, heading.below[:1])]) + 1)
    limits.COLUMNS.check(name, widths[-1])
    table, numbers = _parse(name, body, start + 1, heading.delimiter, widths)

    blank = _rows_like(table, [""] * widths[-1])
    repeated = _rows_like(table, heading.cells) if has_header else blank
    kept = np.delete(np.arange(len(table)), np.union1d(blank, repeated))
    if not len(kept):
        raise TstError(f"{name} has a header and no rows. Its first row must name the columns.")
    if len(kept) < len(table):
        table = table.take(kept)
    place = partial(_line_of, name, numbers[kept])
    for cells in table.columns[named:]:
        if (row := next((row for row, cell in enumerate(cells.to_pylist()) if cell.strip()), None)) is not None:
            raise TstError(f"{place(row)}: {widths[-1]} cells under a header of {named}.")
    header = heading.cells[:named] if has_header else [_letters(position) for position in range(named)]
    columns = [Column(title, cells, place) for title, cells in zip(header, table.columns, strict=False)]
    between = blank[(blank > kept[0]) & (blank < kept[-1])]
    return Table(name, columns, is_text=True, has_header=has_header, blank_lines=numbers[between].tolist())
