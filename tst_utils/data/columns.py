"""Named columns of numbers or text. Every kind of table, and every file of arrays, is read into these."""

import fnmatch
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tst_utils.data.vocabulary import column_key
from tst_utils.errors import TstError, reading, some

NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|inf|infinity|nan)", re.IGNORECASE | re.ASCII)
LIST = r"^(?:tensor|array)?[\[({]+([^\[\]]*?)[\])}]+(?:,\s*\w+=.*\))?$"
NUMPY_SCALAR = r"np\.\w+\(([^()]*)\)"
ACCOUNTING_NEGATIVE = r"^\(\d*[.,]?\d+\)$"  # A spreadsheet may show -1 as (1).


def as_written(value: Any) -> str:
    """As a table would have it. A whole number has no `.0`, and a missing value is empty."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.17g}" if value.is_integer() else str(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else unicodedata.normalize("NFC", str(value).strip())


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    cells: Any
    """A NumPy array, or an Arrow one."""
    place: Callable[[int], str]
    """Where a row stands, for a message."""

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def key(self) -> str:
        return column_key(self.name)

    def values(self) -> list[Any]:
        """Arrow holds some that Python cannot, such as a date past the year 9999."""
        with reading(f"the column {self.name}", "Correct it, or remove it."):
            return list(self.cells.tolist() if isinstance(self.cells, np.ndarray) else self.cells.to_pylist())

    @cached_property
    def texts(self) -> list[str]:
        return [as_written(value) for value in self.values()]

    @cached_property
    def _parsed(self) -> tuple[np.ndarray | None, np.ndarray]:
        """The numbers, and the rows that hold none. None for a column of text."""
        if isinstance(self.cells, np.ndarray):
            return (self.cells if self.cells.dtype.kind in "biuf" else None), np.empty(0, int)
        return _arrow_numbers(self.cells)

    @property
    def numbers(self) -> np.ndarray | None:
        """Of (rows,), or (rows, length) for a list in each cell. NaN where a cell holds none, and None for text."""
        return self._parsed[0]

    @property
    def is_matrix(self) -> bool:
        return self.numbers is not None and self.numbers.ndim > 1

    @property
    def width(self) -> int:
        """The numbers in each cell."""
        return 1 if self.numbers is None else math.prod(self.numbers.shape[1:])

    @property
    def is_whole(self) -> bool:
        return self.numbers is not None and bool(np.all(np.isfinite(self.numbers)) and np.all(self.numbers % 1 == 0))

    @property
    def has_fractions(self) -> bool:
        return self.numbers is not None and bool(np.any(np.nan_to_num(self.numbers, posinf=0, neginf=0) % 1))

    @property
    def is_yes_or_no(self) -> bool:
        """But for a few cells without a number, so that an error can name those."""
        if self.numbers is None or self.is_matrix:
            return False
        finite = self.numbers[np.isfinite(self.numbers)]
        return 2 * len(finite) > len(self) and bool(np.isin(finite, (0, 1)).all())

    def checked_numbers(self) -> np.ndarray:
        numbers, faulty = self._parsed
        if not len(self) or not self.width:
            raise TstError(f"{self.name} has no predictions. They must be a plain numeric array, and not pickled.")
        if numbers is None or len(faulty):
            row = faulty[0] if len(faulty) else 0
            wanted = "a list of as many numbers as the others" if self.is_matrix else "a number"
            raise self.error(row, f"'{self.texts[row][:40]}' in the column {self.name} is not {wanted}")
        return numbers

    def first_with(self, mark: str) -> int | None:
        """The first row whose text has this character."""
        if isinstance(self.cells, np.ndarray) or self.cells.type != "string" or self.is_matrix:
            return None
        import pyarrow.compute as pc

        row = pc.index(pc.match_substring(self.cells, mark), True).as_py()
        return row if row >= 0 else None

    def error(self, row: int, problem: str) -> TstError:
        return TstError(f"{self.place(row)}: {problem}.")


def _arrow_numbers(cells: Any) -> tuple[np.ndarray | None, np.ndarray]:
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_nested(cells.type):
        return _list_numbers(cells) if hasattr(cells.type, "value_type") else (None, np.empty(0, int))
    try:
        numbers = pc.cast(cells, pa.float64(), safe=False)
    except pa.ArrowNotImplementedError:
        return None, np.empty(0, int)
    except pa.ArrowInvalid:
        return _text_numbers(cells) if cells.type == "string" else (None, np.empty(0, int))
    return numbers.to_numpy(False), np.flatnonzero(numbers.is_null().to_numpy(False))


def _text_numbers(cells: Any) -> tuple[np.ndarray | None, np.ndarray]:
    """With spaces, decimal commas, percent signs and a typographic minus, or as lists."""
    import pyarrow as pa
    import pyarrow.compute as pc

    cells = pc.replace_substring(pc.utf8_trim_whitespace(cells.fill_null("")), "\u2212", "-")
    if pc.all(pc.match_substring_regex(cells, "^(true|false)$", ignore_case=True)).as_py():
        return pc.equal(pc.utf8_lower(cells), "true").to_numpy(False).astype(np.float64), np.empty(0, int)
    has_lists = pc.any(pc.match_substring_regex(cells[:20], LIST)).as_py()
    if has_lists and not pc.any(pc.match_substring_regex(cells, ACCOUNTING_NEGATIVE)).as_py():
        cells = pc.replace_substring_regex(cells, NUMPY_SCALAR, r"\1")
        inner = pc.replace_substring(pc.replace_substring_regex(cells, LIST, r"\1"), ",", " ")
        return _list_numbers(pc.ascii_split_whitespace(pc.ascii_trim_whitespace(inner)))
    bare = pc.utf8_rtrim_whitespace(pc.utf8_rtrim(cells, "%"))
    is_number = pc.match_substring_regex(bare, f"^{NUMBER.pattern}$", ignore_case=True)
    if not pc.any(is_number).as_py():
        return None, np.empty(0, int)
    numbers = pc.cast(pc.if_else(is_number, pc.replace_substring(bare, ",", "."), None), pa.float64())
    scale = np.where(pc.ends_with(cells, "%").to_numpy(False), 100, 1)
    return numbers.to_numpy(False) / scale, np.flatnonzero(~is_number.to_numpy(False))


def _list_numbers(cells: Any) -> tuple[np.ndarray | None, np.ndarray]:
    import pyarrow.compute as pc

    flat, faulty_items = _arrow_numbers(pc.list_flatten(cells))
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy(False)
    usual = int(np.bincount(lengths).argmax())
    if flat is None or (flat.ndim > 1 and usual != 1) or not usual:
        return None, np.empty(0, int)
    faulty = lengths != usual
    faulty[np.searchsorted(lengths.cumsum(), faulty_items, "right")] = True
    if not faulty.any():
        return flat.reshape(len(lengths), -1), np.empty(0, int)
    numbers = np.full((len(lengths), usual * flat[0].size), np.nan)
    numbers[~faulty] = flat[np.repeat(~faulty, lengths)].reshape(-1, numbers.shape[1])
    return numbers, np.flatnonzero(faulty)


@dataclass(frozen=True)
class Table:
    name: str
    columns: list[Column]
    is_text: bool = False
    has_header: bool = True
    """Without one, its columns are named A, B, C and so on."""
    blank_lines: Sequence[int] = field(default_factory=list)
    """Those that stand between rows."""

    @property
    def header(self) -> list[str]:
        return [column.name for column in self.columns]

    def all_named(self, keys: Sequence[str]) -> list[Column]:
        """In the order of `keys`."""
        return sorted((column for column in self.columns if column.key in keys), key=lambda c: keys.index(c.key))

    def find(self, keys: Sequence[str]) -> Column | None:
        found = self.all_named(keys)
        if len(found) > 1 and found[0].key == found[1].key:
            raise TstError(f"{self.name} has more than one column named {found[0].key}. Keep one.")
        return found[0] if found else None

    def matching(self, name: str) -> list[Column]:
        """What a flag names: by the exact name, in any case, or by a pattern with `*`."""
        found = [column for column in self.columns if column.name == name] or self.all_named([column_key(name)])
        return found or [column for column in self.columns if fnmatch.fnmatchcase(column.key, column_key(name))]

    def chosen(self, name: str, flag: str) -> list[Column]:
        if not (found := self.matching(name)):
            raise TstError(f"{flag} names '{name}', and {self.name} has only {some(self.header, 12)}.")
        return found

    def one_chosen(self, name: str, flag: str) -> Column:
        if len(found := self.chosen(name, flag)) > 1:
            raise TstError(f"{flag} takes one column, and '{name}' names {len(found)} in {self.name}.")
        return found[0]


def row_of(source: object, row: int) -> str:
    return f"{source}, row {row}"


def names_of(columns: Sequence[Column], most: int = 6) -> str:
    return some([column.name for column in columns], most)
