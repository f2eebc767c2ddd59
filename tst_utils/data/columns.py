"""Named columns of numbers or text. Every kind of table, and every file of arrays, is read into these."""

import fnmatch
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tst_utils.data.vocabulary import column_key
from tst_utils.errors import TstError, reading, some

NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|inf|infinity|nan)", re.IGNORECASE | re.ASCII)
PRINTED_LIST = r"^(?:tensor|array)?[\[({]+([^\[\]]*?)[\])}]+(?:,\s*\w+=.*\))?$"
NUMPY_SCALAR = r"np\.\w+\(([^()]*)\)"
ACCOUNTING_NEGATIVE = r"^\(\d*[.,]?\d+\)$"  # A spreadsheet may show -1 as (1), which is no list.


@dataclass(frozen=True, eq=False)
class Column:
    """A column of a table, or an array. Its cells become text or numbers when those are first asked for."""

    name: str
    cells: Any
    """A NumPy array, or an Arrow one."""
    place: Callable[[int], str]
    """Where a row stands in the file, for a message."""

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def key(self) -> str:
        return column_key(self.name)

    def values(self) -> list[Any]:
        # Arrow holds some values that Python cannot, such as a date past the year 9999.
        with reading(f"the column {self.name}", "Correct it, or remove it."):
            return list(self.cells.tolist() if isinstance(self.cells, np.ndarray) else self.cells.to_pylist())

    @cached_property
    def texts(self) -> list[str]:
        return [as_written(value) for value in self.values()]

    @cached_property
    def _parsed(self) -> "_Parsed":
        if isinstance(self.cells, np.ndarray):
            return _Parsed(self.cells if self.cells.dtype.kind in "biuf" else None)
        return _parse_arrow(self.cells)

    @property
    def numbers(self) -> np.ndarray | None:
        """The cells as numbers of (rows,) or (rows, length), with NaN where a cell holds none. None for text."""
        return self._parsed.numbers

    def checked_numbers(self) -> np.ndarray:
        """The cells as numbers, or an error that names the first cell without one."""
        numbers, faulty_rows = self._parsed
        if not len(self) or not self.width:
            raise TstError(f"{self.name} has no predictions. They must be a plain numeric array, and not pickled.")
        if numbers is None or len(faulty_rows):
            row = faulty_rows[0] if len(faulty_rows) else 0
            wanted = "a list of as many numbers as the others" if self.is_matrix else "a number"
            raise self.error(row, f"'{self.texts[row][:40]}' in the column {self.name} is not {wanted}")
        return numbers

    @property
    def is_matrix(self) -> bool:
        return self.numbers is not None and self.numbers.ndim > 1

    @property
    def width(self) -> int:
        """How many numbers each cell holds."""
        return 1 if self.numbers is None else math.prod(self.numbers.shape[1:])

    @property
    def is_whole(self) -> bool:
        return self.numbers is not None and bool(np.all(np.isfinite(self.numbers)) and np.all(self.numbers % 1 == 0))

    @property
    def has_fractions(self) -> bool:
        return self.numbers is not None and bool(np.any(np.nan_to_num(self.numbers, posinf=0, neginf=0) % 1))

    @property
    def is_yes_or_no(self) -> bool:
        """Whether it holds 0s and 1s. A few cells may have no number, so that an error can name those."""
        if self.numbers is None or self.is_matrix:
            return False
        finite = self.numbers[np.isfinite(self.numbers)]
        return 2 * len(finite) > len(self) and bool(np.isin(finite, (0, 1)).all())

    def first_row_with(self, character: str) -> int | None:
        """The first row whose number was written with this character, if the file had the numbers as text."""
        if isinstance(self.cells, np.ndarray) or self.cells.type != "string" or self.is_matrix:
            return None
        import pyarrow.compute as pc

        row = pc.index(pc.match_substring(self.cells, character), True).as_py()
        return row if row >= 0 else None

    def error(self, row: int, problem: str) -> TstError:
        return TstError(f"{self.place(row)}: {problem}.")


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[Column]
    is_text: bool = False
    has_header: bool = True
    """Without a header, the columns are named A, B, C and so on."""
    blank_lines: Sequence[int] = ()
    """The numbers of the blank lines between its rows."""

    @property
    def header(self) -> list[str]:
        return [column.name for column in self.columns]

    def without(self, columns: Iterable[Column | None]) -> "Table":
        left_out = set(columns)
        return replace(self, columns=[column for column in self.columns if column not in left_out])

    def all_named(self, keys: Sequence[str]) -> list[Column]:
        """The columns that have one of these names, in the order of the names."""
        return sorted((column for column in self.columns if column.key in keys), key=lambda c: keys.index(c.key))

    def find(self, keys: Sequence[str]) -> Column | None:
        """The column with the first of these names that the table has."""
        found = self.all_named(keys)
        if len(found) > 1 and found[0].key == found[1].key:
            raise TstError(f"{self.name} has more than one column named {found[0].key}. Keep one.")
        return found[0] if found else None

    def matching(self, name: str) -> list[Column]:
        """The columns that a flag's value names: exactly, or else in any case, or else as a pattern with `*`."""
        found = [column for column in self.columns if column.name == name] or self.all_named([column_key(name)])
        return found or [column for column in self.columns if fnmatch.fnmatchcase(column.key, column_key(name))]

    def chosen(self, name: str, flag: str) -> list[Column]:
        """The columns that a flag names. There must be some."""
        if not (found := self.matching(name)):
            raise TstError(f"{flag} names '{name}', and {self.name} has only {some(self.header, 12)}.")
        return found

    def one_chosen(self, name: str, flag: str) -> Column:
        if len(found := self.chosen(name, flag)) > 1:
            raise TstError(f"{flag} takes one column, and '{name}' names {len(found)} in {self.name}.")
        return found[0]


def as_written(value: Any) -> str:
    """A value as a text table would have it: a whole number has no `.0`, and a missing value is empty."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.17g}" if value.is_integer() else str(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else unicodedata.normalize("NFC", str(value).strip())


def row_of(source: object, row: int) -> str:
    return f"{source}, row {row}"


def names_of(columns: Sequence[Column], most: int = 6) -> str:
    return some([column.name for column in columns], most)


class _Parsed(NamedTuple):
    numbers: np.ndarray | None
    """None for a column of text."""
    faulty_rows: np.ndarray = np.empty(0, int)


def _parse_arrow(cells: Any) -> _Parsed:
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_nested(cells.type):
        return _parse_lists(cells) if hasattr(cells.type, "value_type") else _Parsed(None)
    try:
        numbers = pc.cast(cells, pa.float64(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return _parse_text(cells) if cells.type == "string" else _Parsed(None)
    return _Parsed(numbers.to_numpy(False), np.flatnonzero(numbers.is_null().to_numpy(False)))


def _parse_text(cells: Any) -> _Parsed:
    """The numbers that Arrow does not cast: true and false, printed lists, decimal commas and percentages."""
    import pyarrow as pa
    import pyarrow.compute as pc

    cells = pc.replace_substring(pc.utf8_trim_whitespace(cells.fill_null("")), "\N{MINUS SIGN}", "-")
    if pc.all(pc.match_substring_regex(cells, "^(true|false)$", ignore_case=True)).as_py():
        return _Parsed(pc.equal(pc.utf8_lower(cells), "true").to_numpy(False).astype(np.float64))
    has_lists = pc.any(pc.match_substring_regex(cells[:20], PRINTED_LIST)).as_py()
    if has_lists and not pc.any(pc.match_substring_regex(cells, ACCOUNTING_NEGATIVE)).as_py():
        cells = pc.replace_substring_regex(cells, NUMPY_SCALAR, r"\1")
        inner = pc.replace_substring(pc.replace_substring_regex(cells, PRINTED_LIST, r"\1"), ",", " ")
        return _parse_lists(pc.ascii_split_whitespace(pc.ascii_trim_whitespace(inner)))
    bare = pc.utf8_rtrim_whitespace(pc.utf8_rtrim(cells, "%"))
    is_number = pc.match_substring_regex(bare, f"^{NUMBER.pattern}$", ignore_case=True)
    if not pc.any(is_number).as_py():
        return _Parsed(None)
    numbers = pc.cast(pc.if_else(is_number, pc.replace_substring(bare, ",", "."), None), pa.float64())
    scale = np.where(pc.ends_with(cells, "%").to_numpy(False), 100, 1)
    return _Parsed(numbers.to_numpy(False) / scale, np.flatnonzero(~is_number.to_numpy(False)))


def _parse_lists(cells: Any) -> _Parsed:
    """A matrix of the lists. A row is faulty if its list has an unusual length, or an item that is no number."""
    import pyarrow.compute as pc

    items, faulty_items = _parse_arrow(pc.list_flatten(cells))
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy(False)
    usual_length = int(np.bincount(lengths).argmax())
    if items is None or (items.ndim > 1 and usual_length != 1) or not usual_length:
        return _Parsed(None)
    is_faulty = lengths != usual_length
    is_faulty[np.searchsorted(lengths.cumsum(), faulty_items, "right")] = True
    if not is_faulty.any():
        return _Parsed(items.reshape(len(lengths), -1))
    numbers = np.full((len(lengths), usual_length * items[0].size), np.nan)
    numbers[~is_faulty] = items[np.repeat(~is_faulty, lengths)].reshape(-1, numbers.shape[1])
    return _Parsed(numbers, np.flatnonzero(is_faulty))
