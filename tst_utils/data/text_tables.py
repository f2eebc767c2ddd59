"""Delimited text as people and spreadsheets save it: with a title, blank rows, decimal commas or no header.

`csv.Sniffer` finds the delimiter, and pyarrow parses the rows. This module finds the line where the table starts.
"""

import csv
import io
import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tst_utils import limits
from tst_utils.data.columns import NUMBER, Column, Table, as_written
from tst_utils.data.pixels import IMAGE_SUFFIXES
from tst_utils.data.vocabulary import column_key
from tst_utils.errors import TstError

HEADER_WITHIN_LINES = 50
ROWS_LOOKED_AT = 3
DELIMITERS = "\t;,|"  # By preference: names and numbers often hold a comma, and hardly ever a tab.
NO_DELIMITER = "\x1f"
BLOCK_BYTES = 1 << 24
IMAGE_SUFFIX = rf"\.(?:{'|'.join(suffix[1:] for suffix in sorted(IMAGE_SUFFIXES))})"


def parse_text(name: str, text: bytes, header_keys: Collection[str], header_optional: bool = False) -> Table:
    """The table in UTF-8 text, without its blank rows. A line with one of the `header_keys` is its header.

    With `header_optional`, a single column has no header unless its first cell is one of those.
    """
    lines = _first_lines(name, text)
    if re.fullmatch(rf"[^{DELIMITERS}]+{IMAGE_SUFFIX} +[^{DELIMITERS}]+", lines[0].rstrip(), re.IGNORECASE):
        # A list file, such as `my cat.jpg 3`. Only the space after the path parts its cells.
        text = re.sub(rf"({IMAGE_SUFFIX}) +".encode(), rb"\1\t", text, flags=re.IGNORECASE)
        lines = _first_lines(name, text)
    top = _top_line(lines, header_keys)
    has_header = top.has_one_of(header_keys) or not (top.is_data or (header_optional and len(top.cells) == 1))
    skipped = top.index + has_header
    body = text[len("".join(lines[:skipped]).encode()) :]
    rows, line_numbers = _parse_rows(name, body, skipped + 1, top)

    blank = _rows_like(rows, [""] * rows.num_columns)
    repeated_headers = _rows_like(rows, top.cells) if has_header else blank
    kept = np.delete(np.arange(len(rows)), np.union1d(blank, repeated_headers))
    if not len(kept):
        raise TstError(f"{name} has a header and no rows. Its first row must name the columns.")
    if len(kept) < len(rows):
        rows = rows.take(kept)

    def place(row: int) -> str:
        return f"{name}, line {line_numbers[kept[row]]}"

    for cells in rows.columns[top.width :]:
        if (row := next((row for row, cell in enumerate(cells.to_pylist()) if cell.strip()), None)) is not None:
            raise TstError(f"{place(row)}: {rows.num_columns} cells under a header of {top.width}.")
    header = top.cells[: top.width] if has_header else map(_column_letters, range(top.width))
    columns = [Column(title, cells, place) for title, cells in zip(header, rows.columns, strict=False)]
    blank_lines = line_numbers[blank[(blank > kept[0]) & (blank < kept[-1])]].tolist()
    return Table(name, columns, is_text=True, has_header=has_header, blank_lines=blank_lines)


def _first_lines(name: str, text: bytes) -> list[str]:
    lines = list(itertools.islice(io.TextIOWrapper(io.BytesIO(text), "utf-8", newline=""), HEADER_WITHIN_LINES))
    if not any(line.strip(f'{DELIMITERS} \r\n"') for line in lines):
        raise TstError(f"{name} has no header row and no rows in its first {HEADER_WITHIN_LINES} lines.")
    limits.LINE_BYTES.check(name, *map(len, lines))
    return lines


def _column_letters(position: int) -> str:
    return (_column_letters(position // 26 - 1) if position >= 26 else "") + chr(ord("A") + position % 26)


@dataclass(frozen=True)
class _Line:
    """A line at which the table may start, and the next few rows, all cut at that line's delimiter."""

    index: int
    delimiter: str
    cells: list[str]
    below: list[list[str]]

    @classmethod
    def cut(cls, lines: list[str], index: int, delimiter: str) -> "_Line":
        rows = (_cells(line, delimiter) for line in lines[index:])
        first, *others = next(rows) or [""]
        below = list(itertools.islice(filter(any, rows), ROWS_LOOKED_AT))
        return cls(index, delimiter, [first.lstrip("# ") or first, *others], below)  # numpy.savetxt writes the #.

    @property
    def names(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @cached_property
    def width(self) -> int:
        """How many cells it has, without empty ones at its end."""
        return max(position for position, cell in enumerate(self.cells) if cell) + 1

    @property
    def fits_rows_below(self) -> bool:
        """Whether rows of its own width follow, as they do not below a title."""
        most_filled = len(self.names) + (not self.cells[0])  # A pandas index has no name.
        fit = (len(row) >= len(self.names) and sum(map(bool, row)) <= most_filled for row in self.below)
        return bool(self.below) and all(fit)

    @property
    def is_data(self) -> bool:
        """Whether it has a fraction or an image's name, as no header does."""
        has_fraction = any(NUMBER.fullmatch(cell) and re.search(r"[.,]\d*[1-9]|\de", cell) for cell in self.cells)
        return has_fraction or self._names_an_image

    @property
    def _names_an_image(self) -> bool:
        return any(re.search(f"{IMAGE_SUFFIX}$", cell, re.IGNORECASE) for cell in self.cells)

    def has_one_of(self, keys: Collection[str]) -> bool:
        return any(column_key(name) in keys for name in self.names) and not self._names_an_image


def _top_line(lines: list[str], header_keys: Collection[str]) -> _Line:
    """The table's header, or its first row if it has none. What stands above is a title."""

    def likelihood(line: _Line) -> tuple[bool, ...]:
        is_header, is_delimited = line.has_one_of(header_keys), line.delimiter != " "
        # A header wins even above faulty rows, so that the parser can name those.
        return is_header and is_delimited, is_header and line.fits_rows_below, line.fits_rows_below, is_delimited

    candidates, delimiters_of_data = [], set()
    for index in range(0 if _is_single_column(lines) else len(lines)):
        line = _Line.cut(lines, index, _sniffed_delimiter(*lines[index : index + 1 + ROWS_LOOKED_AT]))
        if len(line.names) < 2 or line.delimiter in delimiters_of_data:  # No header comes below the data.
            continue
        if all(likelihood(line)):
            return line
        if line.fits_rows_below or line.delimiter != " ":  # Any title has spaces.
            candidates.append(line)
        if line.fits_rows_below and line.is_data:
            delimiters_of_data.add(line.delimiter)
    if candidates:
        return max(candidates, key=likelihood)
    return next(line for index in range(len(lines)) if (line := _Line.cut(lines, index, NO_DELIMITER)).names)


def _is_single_column(lines: list[str]) -> bool:
    """Whether the rows have no delimiter. Below a line without one, the comma in a number is a decimal comma."""
    first, *others = [line.strip() for line in lines if line.strip()]
    if not re.search(f"[{DELIMITERS}]", first) and all(NUMBER.fullmatch(line.rstrip("% ")) for line in others):
        return True
    return not any(re.search(f"[{DELIMITERS} ]", _without_quotes(line)) for line in others or [first])


def _sniffed_delimiter(line: str, *below: str) -> str:
    """The delimiter of one line. The sniffer gives up on a sample that has a title or a faulty row in it."""
    sniffer, text_below = csv.Sniffer(), _without_quotes("".join(below))
    sniffer.preferred = sorted(f"{DELIMITERS} ", key=lambda delimiter: delimiter not in text_below)
    try:
        return sniffer.sniff(_without_quotes(line), f"{DELIMITERS} ").delimiter
    except csv.Error:
        return NO_DELIMITER


def _without_quotes(text: str) -> str:
    return re.sub('"[^"]*"', "_", text).replace("'", "_")


def _cells(line: str, delimiter: str) -> list[str]:
    line = " ".join(line.split()) if delimiter == " " else line.rstrip("\r\n")
    return [as_written(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _parse_rows(name: str, text: bytes, first_line: int, top: _Line) -> tuple[Any, np.ndarray]:
    """An Arrow table with every cell as text, and the number of each row's line."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv

    width = max([top.width, *map(len, top.below[:1])])  # Rows may end in delimiters that the header lacks.
    limits.COLUMNS.check(name, width)
    text, titles = _with_single_delimiters(text, top.delimiter), [str(position) for position in range(width)]
    uneven: dict[int, str] = {}
    rows = pa.csv.read_csv(
        pa.BufferReader(text if text.endswith(b"\n") else text + b"\n"),
        pa.csv.ReadOptions(use_threads=False, block_size=BLOCK_BYTES, column_names=titles),
        pa.csv.ParseOptions(
            delimiter=top.delimiter,
            newlines_in_values=b'"' in text,
            ignore_empty_lines=False,
            invalid_row_handler=lambda row: uneven.update({row.number - 1: row.text}) or "skip",
        ),
        pa.csv.ConvertOptions(column_types=dict.fromkeys(titles, pa.string()), check_utf8=False),
    )
    if uneven:  # Those that differ only in empty cells go back to their places.
        evened = [_evened(f"{name}, line {first_line + at}", row, top, width) for at, row in uneven.items()]
        places = np.concatenate([np.delete(np.arange(len(rows) + len(evened)), list(uneven)), list(uneven)])
        others = pa.table([pa.array(cells, pa.string()) for cells in zip(*evened, strict=True)], titles)
        rows = pa.concat_tables([rows, others]).take(places.argsort())
    lines_per_row = np.ones(len(rows), int)
    if b'"' in text:
        lines_per_row += sum(pc.count_substring(cells, "\n").to_numpy() for cells in rows.columns)
    return rows, first_line + lines_per_row.cumsum() - lines_per_row


def _with_single_delimiters(text: bytes, delimiter: str) -> bytes:
    """The text without runs of spaces between cells, and without spaces before a quote. pyarrow knows neither."""
    if delimiter == " ":
        return re.sub(rb"[ \t]+", b" ", text).replace(b"\n ", b"\n").replace(b" \n", b"\n").lstrip(b" ")
    mark = delimiter.encode()
    return re.sub(re.escape(mark) + rb' +"', mark + b'"', text) if b'"' in text and b' "' in text else text


def _evened(place: str, row: str, top: _Line, width: int) -> list[str]:
    """A row's cells, with empty ones added or removed at the end until there are `width`."""
    cells = _cells(row, top.delimiter)
    if any(cells) and (len(cells) < top.width or any(cells[top.width :])):
        raise TstError(f"{place}: {len(cells)} cells under a header of {top.width}.")
    return (cells + [""] * width)[:width]


def _rows_like(table: Any, cells: list[str]) -> np.ndarray:
    """The rows of an Arrow table that hold just these cells."""
    import pyarrow.compute as pc

    rows = np.arange(len(table))
    for column, cell in zip(table.columns, cells, strict=False):
        if len(rows):
            rows = rows[pc.equal(pc.utf8_trim_whitespace(column.take(rows)), cell).to_numpy(False)]
    return rows
