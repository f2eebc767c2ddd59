"""From a file of any supported kind to its columns."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tst_utils.config import limits
from tst_utils.config.input_settings import TableSettings
from tst_utils.data.array_files import ARRAY_SUFFIXES, read_arrays
from tst_utils.data.columns import Column, Table, as_written, row_of
from tst_utils.data.delimited_text import BLOCK_BYTES, parse_delimited
from tst_utils.data.file_contents import format_suffix, utf8_text
from tst_utils.data.vocabulary import PATH_COLUMNS, SCORE_WORDS, TRUTH_COLUMNS, column_key, words_of
from tst_utils.errors import TstError, reading, some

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
            for field, values in zip(lists.type.value_type, lists.values.flatten(), strict=True):
                part = pa.ListArray.from_arrays(lists.offsets, values)
                columns.append(Column(f"{title}.{field.name}", part, partial(row_of, name)))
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
