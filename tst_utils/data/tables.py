"""Any table or file of arrays, read into named columns."""

import bz2
import csv
import fnmatch
import gzip
import io
import itertools
import json
import lzma
import math
import pickle
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
from numpy.lib import format as npy

from tst_utils import limits
from tst_utils.config.inputs import TableSettings
from tst_utils.console import warn
from tst_utils.data.pixels import IMAGE_SUFFIXES
from tst_utils.data.vocabulary import PATH_COLUMNS, SCORE_WORDS, TRUTH_COLUMNS, column_key, words_of
from tst_utils.errors import TstError, reading, some

# Named columns of numbers or text. Every kind of table, and every file of arrays, is read into these.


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


# A table's file as bytes: unpacked, within the limit, and for text in UTF-8.


ENCODINGS = ("utf_8", "utf_16", "cp1252")
NO_WESTERN_WORD = r"[^\0-\x7f]{3,}|(?<![A-Za-z0-9])[^\0-\x7f]{2}(?![A-Za-z0-9])"
READ_BYTES = 1 << 24


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(names) != 1:
            raise TstError(f"{path} must hold one table, and holds: {some(names) or 'nothing'}. Unpack it.")
        return archive.open(names[0])


def _zstandard(path: Path) -> Any:
    import pyarrow as pa

    return pa.input_stream(path, "zstd")


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstandard,
    ".zip": _only_member,
}


def format_suffix(path: Path) -> str:
    """`.csv` for `a.csv.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in OPENERS else path).suffix.lower()


def unpacked(path: Path) -> bytes:
    limits.TABLE_BYTES.check(str(path), path.stat().st_size)
    if path.suffix.lower() not in OPENERS:
        return path.read_bytes()
    parts = []
    with OPENERS[path.suffix.lower()](path) as stream:
        while part := stream.read(READ_BYTES):
            parts.append(part)
            limits.TABLE_BYTES.check(f"{path}, unpacked,", len(parts) * READ_BYTES)
    return b"".join(parts)


def utf8_text(path: Path, encoding: str | None) -> bytes:
    import charset_normalizer

    raw, allowed = unpacked(path), [encoding] if encoding else list(ENCODINGS)
    # Its ranking garbles short names, so of the encodings that fit, ours decides.
    fitting = charset_normalizer.from_bytes(raw, cp_isolation=allowed, threshold=100, preemptive_behaviour=False)
    match = min(fitting, key=lambda match: match.encoding == "cp1252", default=None)
    if match is None or (b"\0" in raw[:4096] and match.encoding in ("utf_8", "cp1252")):
        raise TstError(
            f"{path} is not text in {encoding or 'UTF-8'}. Save it so, or name its encoding with --encoding."
        )
    if match.encoding == "cp1252" and not encoding and not raw.isascii():
        if garbled := re.search(NO_WESTERN_WORD, str(match)):
            raise TstError(
                f"{path} is not UTF-8, and as Windows-1252 it reads '{garbled[0][:20]}'. "
                "Name its encoding, such as --encoding cp1251, or save it as UTF-8."
            )
        warn(f"{path} is not UTF-8, so it is read as Windows-1252. --encoding names another.")
    return raw if raw.isascii() and match.encoding == "utf_8" else str(match).removeprefix("\ufeff").encode()


# Delimited text as people and spreadsheets save it. This finds the header, and pyarrow parses the rows.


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


# Files of named arrays: .npz, .npy, .safetensors, and PyTorch's own. None of them is unpickled beyond its tensors.


ARRAY_SUFFIXES = (".npz", ".npy", ".safetensors", ".pt", ".pth")
SAFETENSORS_TYPES = {"F": "f", "I": "i", "U": "u"}


def _claimed_bytes(stream: IO[bytes]) -> int:
    """By an .npy header, which NumPy would believe. A row of nothing still costs memory later."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    return math.prod(max(1, size) for size in (*shape, dtype.itemsize))


def _npy(path: Path) -> dict[str, np.ndarray | None]:
    with path.open("rb") as stream:
        limits.TABLE_BYTES.check(str(path), _claimed_bytes(stream))
    return {path.stem: np.load(path, allow_pickle=False)}


def _npz(path: Path) -> dict[str, np.ndarray | None]:
    """None for a pickled array, which matters only if it is needed."""
    with zipfile.ZipFile(path) as archive:
        claimed = sum(_claimed_bytes(archive.open(name)) for name in archive.namelist() if name.endswith(".npy"))
        limits.TABLE_BYTES.check(f"{path}, unpacked,", claimed, sum(member.file_size for member in archive.infolist()))
    arrays: dict[str, np.ndarray | None] = {}
    with np.load(path, allow_pickle=False) as file:
        for name in file.files:
            try:
                arrays[name] = np.asarray(file[name])
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                arrays[name] = None
    return arrays


def _safetensors(path: Path) -> dict[str, np.ndarray | None]:
    arrays: dict[str, np.ndarray | None] = {}
    for name, tensor in sorted(safetensors.deserialize(path.read_bytes())):
        kind = tensor["dtype"]
        if kind == "BF16":  # NumPy lacks it. It is the upper half of a float32.
            values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            code = "?" if kind == "BOOL" else f"<{SAFETENSORS_TYPES[kind[0]]}{int(kind[1:]) // 8}"
            values = np.frombuffer(tensor["data"], code)
        arrays[name] = values.reshape(tensor["shape"])
    return arrays


def _plain(values: Any) -> np.ndarray | None:
    if hasattr(values, "detach"):
        return (values.double() if values.is_floating_point() else values).detach().numpy()
    if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        parts = [np.atleast_1d(np.asarray(_plain(part))) for part in values]
        is_rows = parts[0].ndim == 1 and parts[0].dtype.kind == "f" and len({part.shape for part in parts}) == 1
        return np.stack(parts) if is_rows else np.concatenate(parts)  # Else they are batches.
    return np.asarray(values) if isinstance(values, list | tuple) else None


def _pytorch(path: Path) -> dict[str, np.ndarray | None]:
    try:
        import torch
    except ImportError:
        raise TstError(f"Reading {path} needs PyTorch. Install it, or save the arrays as .npz.") from None
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise TstError(
            f"{path} is damaged, or holds more than tensors and lists, so that loading it could run code. "
            "Save a dict of tensors, or an .npz file."
        ) from None
    if isinstance(content, list | tuple) and len(content) == 2:
        content = {f"arr_{position}": values for position, values in enumerate(content)}
    named = content if isinstance(content, dict) else {path.stem: content}
    return {str(name): _plain(values) for name, values in named.items()}


def read_arrays(path: Path) -> Table:
    """The columns may differ in length. One that is pickled has no rows."""
    suffix = path.suffix.lower()
    with reading(path, f"It must be a whole {suffix} file of plain numeric arrays, not compressed again."):
        limits.TABLE_BYTES.check(str(path), path.stat().st_size)
        arrays = {".npz": _npz, ".npy": _npy, ".safetensors": _safetensors}.get(suffix, _pytorch)(path)
    place = partial(row_of, path)
    columns = [
        Column(name, np.empty(0, object) if values is None else values, place)
        for name, values in arrays.items()
        if values is None or values.ndim
    ]
    return Table(str(path), columns)


# From a file of any supported kind to its columns.


PARQUET_SUFFIXES = (".parquet", ".pq")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *PARQUET_SUFFIXES, *JSON_SUFFIXES, *WORKBOOK_SUFFIXES)
OTHER_FORMATS = (".xls", ".ods", ".numbers", ".pkl", ".pickle", ".h5", ".hdf5", ".mat", ".feather", ".arrow")
HEADER_MARKS = {*TRUTH_COLUMNS, *PATH_COLUMNS} - {"true", "y", "gold"}  # Those three are labels as often.
INDEX_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")


def from_arrow(name: str, table: Any) -> Table:
    """A field of a record becomes the column RECORD.FIELD."""
    import pyarrow as pa

    if not table.num_rows:
        raise TstError(f"{name} has no rows.")
    with reading(name):
        table.validate(full=True)  # The parquet reader does not check that text is UTF-8.
    table = table.flatten()
    limits.COLUMNS.check(name, table.num_columns)
    columns = []
    for title, cells in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_list(cells.type) and pa.types.is_struct(cells.type.value_type):  # As a pipeline ranks classes.
            lists = cells.combine_chunks()
            for key, values in zip(lists.type.value_type, lists.values.flatten(), strict=True):
                part = pa.ListArray.from_arrays(lists.offsets, values)
                columns.append(Column(f"{title}.{key.name}", part, partial(row_of, name)))
            continue
        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        if cells.type in (pa.large_string(), pa.string_view()):
            cells = cells.cast(pa.string())
        columns.append(Column(as_written(title), cells, partial(row_of, name)))
    return Table(name, columns)


def _parquet(path: Path) -> Any:
    import pyarrow.parquet as pq

    with path.open("rb") as stream, pq.ParquetFile(stream) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        limits.TABLE_BYTES.check(f"{path}, unpacked,", sum(group.total_byte_size for group in groups))
        return file.read(use_threads=False)


def _likeness_to_rows(keys: Collection[str]) -> int:
    """Files' names are rows. Numbers are rows rather than names are, and a header's words never."""
    if all(re.search(r"\w\.(jpe?g|png|webp|bmp|tiff?|gif|dcm|ppm|avif|heic)$", key, re.IGNORECASE) for key in keys):
        return 2
    if any(column_key(key) in HEADER_MARKS or SCORE_WORDS.intersection(words_of(key)[:1]) for key in keys):
        return -1
    return int(all(key.isdecimal() for key in keys))


def _records(content: dict[str, Any]) -> Any:
    """Of an object in any of the ways that pandas and timm write one. A list for each column stays as it is."""
    if {"columns", "data"} <= content.keys() <= {"columns", "data", "index"}:
        titles, keys = list(map(str, content["columns"])), content.get("index", range(len(content["data"])))
        rows = [(str(key), dict(zip(titles, row, strict=True))) for key, row in zip(keys, content["data"], strict=True)]
    elif all(isinstance(cells, dict) for cells in content.values()):
        keys = next(iter(content.values()), {})
        lead = _likeness_to_rows(content) - _likeness_to_rows(keys)
        is_by_row = lead > 0 or (lead == 0 and _likeness_to_rows(keys) != 1 and len(content) > len(keys))
        by_column = ((key, {title: cells[key] for title, cells in content.items()}) for key in keys)
        rows = list(content.items() if is_by_row else by_column)
    elif _likeness_to_rows(content) == 2:
        title = "label" if all(isinstance(cell, str | int) for cell in content.values()) else "predictions"
        rows = [(key, {title: cell}) for key, cell in content.items()]
    else:
        return content if all(isinstance(cells, list) for cells in content.values()) else [content]
    is_named = not all(key.isdecimal() for key, _ in rows) and set(PATH_COLUMNS).isdisjoint(map(column_key, rows[0][1]))
    return [{"filename": key} | record if is_named else record for key, record in rows]


def _json(text: bytes) -> Any:
    """A record on each line, a list of records, a record for each file, or a list for each column."""
    import pyarrow as pa
    import pyarrow.json

    if re.search(rb"\}\s*\n\s*\{", text) and text.lstrip().startswith(b"{"):
        return pa.json.read_json(pa.BufferReader(text), pa.json.ReadOptions(use_threads=False, block_size=BLOCK_BYTES))
    content = json.loads(text)
    if isinstance(content, dict):
        content = _records(content)
    if isinstance(content, list):  # Not as structs: an older pyarrow sorts the records' keys.
        titles = dict.fromkeys(title for record in content for title in record)
        return pa.table({title: [record.get(title) for record in content] for title in titles})
    return pa.table(content)


def _sheet_text(path: Path, known: Collection[str]) -> bytes:
    """The workbook's only sheet with a table, as CSV."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        limits.WORKBOOK_BYTES.check(str(path), sum(member.file_size for member in archive.infolist()))
    sheets = {}
    with path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
        for sheet in openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # Some writers state a wrong size.
            rows = [[as_written(cell) for cell in row] for row in sheet.iter_rows(values_only=True)]
            if any(map(any, rows)):
                sheets[sheet.title] = rows
    named = [title for title, rows in sheets.items() if any(column_key(c) in known for row in rows[:50] for c in row)]
    if len(titles := named or list(sheets)) != 1:
        raise TstError(f"{path} must have one sheet with a table, and has: {some(titles) or 'none'}. Keep one.")
    rows, text = sheets[titles[0]], io.StringIO()
    width = max(map(len, rows))
    csv.writer(text, delimiter="\t").writerows(row + [""] * (width - len(row)) for row in rows)
    return text.getvalue().encode()


def _without_index(table: Table) -> Table:
    """pandas saves its row numbers without a name."""
    kept = []
    for position, column in enumerate(table.columns):
        if not INDEX_NAME.fullmatch(column.name):
            kept.append(column)
        elif not (column.name.startswith("__") or all(re.fullmatch(r"\d*", cell) for cell in column.texts)):
            if position:
                raise TstError(f"{table.name}: column {position + 1} has values and no name. Name it, or remove it.")
            kept.append(replace(column, name="index"))
    if not kept:
        raise TstError(f"{table.name} has no column with a name.")
    return replace(table, columns=kept)


def read_table(path: Path, settings: TableSettings, header_optional: bool = False) -> Table:
    suffix = format_suffix(path)
    known = HEADER_MARKS | set(map(column_key, settings.named_columns))
    if suffix in ARRAY_SUFFIXES:
        return read_arrays(path)
    if suffix in OTHER_FORMATS:
        raise TstError(f"{path}: {suffix} files are not read. Save it as CSV, parquet or xlsx, or arrays as .npz.")
    with reading(path, f"It must be a whole {suffix or 'CSV'} file."):
        if suffix in PARQUET_SUFFIXES:
            table = from_arrow(str(path), _parquet(path))
        elif suffix in JSON_SUFFIXES:
            table = from_arrow(str(path), _json(utf8_text(path, settings.encoding)))
        elif suffix in WORKBOOK_SUFFIXES:
            table = parse_delimited(str(path), _sheet_text(path, known), known, header_optional)
        else:
            table = parse_delimited(str(path), utf8_text(path, settings.encoding), known, header_optional)
        return _without_index(table)
