"""The one reader of tables: text, JSON, parquet, a workbook or a file of arrays, into named columns."""

import csv
import io
import json
import lzma
import math
import pickle
import re
import warnings
import zipfile
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
from numpy.lib import format as npy

from tst_utils import limits
from tst_utils.config.inputs import TableSettings
from tst_utils.console import warn
from tst_utils.data.columns import Column, Table, as_written, row_of
from tst_utils.data.text_tables import BLOCK_BYTES, HEADER_WITHIN_LINES, parse_text
from tst_utils.data.vocabulary import PATH_COLUMNS, SCORE_WORDS, TRUTH_COLUMNS, column_key, words_of
from tst_utils.errors import TstError, reading, some

ARRAY_SUFFIXES = (".npz", ".npy", ".safetensors", ".pt", ".pth")
PARQUET_SUFFIXES = (".parquet", ".pq")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *PARQUET_SUFFIXES, *JSON_SUFFIXES, *WORKBOOK_SUFFIXES)
UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".numbers", ".pkl", ".pickle", ".h5", ".hdf5", ".mat", ".feather", ".arrow")
ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
COMPRESSED_SUFFIXES = (*ARROW_CODECS, ".xz", ".zip")
ENCODINGS = ["utf_8", "utf_16", "cp1252"]

NO_WESTERN_WORD = r"[^\0-\x7f]{3,}|(?<![A-Za-z0-9])[^\0-\x7f]{2}(?![A-Za-z0-9])"
HEADER_KEYS = {*TRUTH_COLUMNS, *PATH_COLUMNS} - {"true", "y", "gold"}  # Those three are as often a row's label.
PANDAS_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")


def read_table(path: Path, settings: TableSettings, header_optional: bool = False) -> Table:
    """The columns of a file, in the format that its suffix names. With any other suffix, it is delimited text."""
    name, suffix = str(path), format_suffix(path)
    header_keys = HEADER_KEYS | set(map(column_key, settings.named_columns))
    if suffix in ARRAY_SUFFIXES:
        return read_arrays(path)
    if suffix in UNSUPPORTED_SUFFIXES:
        raise TstError(f"{path}: {suffix} files are not read. Save it as CSV, parquet or xlsx, or arrays as .npz.")
    with reading(path, f"It must be a whole {suffix or 'CSV'} file."):
        if suffix in PARQUET_SUFFIXES:
            table = from_arrow(name, _read_parquet(path))
        elif suffix in JSON_SUFFIXES:
            table = from_arrow(name, _parse_json(utf8_text(path, settings.encoding)))
        elif suffix in WORKBOOK_SUFFIXES:
            table = parse_text(name, _sheet_as_text(path, header_keys), header_keys, header_optional)
        else:
            table = parse_text(name, utf8_text(path, settings.encoding), header_keys, header_optional)
        return _without_pandas_index(table)


def format_suffix(path: Path) -> str:
    """The suffix that names a file's format, such as `.csv` for `a.csv.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path).suffix.lower()


def from_arrow(name: str, table: Any) -> Table:
    """The columns of an Arrow table. A field of a record becomes the column RECORD.FIELD."""
    import pyarrow as pa

    if not table.num_rows:
        raise TstError(f"{name} has no rows.")
    with reading(name):
        table.validate(full=True)  # The parquet reader does not check that text is UTF-8.
    table, place = table.flatten(), partial(row_of, name)
    limits.COLUMNS.check(name, table.num_columns)
    columns = []
    for title, cells in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_list(cells.type) and pa.types.is_struct(cells.type.value_type):  # As a pipeline ranks classes.
            lists = cells.combine_chunks()
            for field, values in zip(lists.type.value_type, lists.values.flatten(), strict=True):
                columns.append(Column(f"{title}.{field.name}", pa.ListArray.from_arrays(lists.offsets, values), place))
            continue
        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        if cells.type in (pa.large_string(), pa.string_view()):
            cells = cells.cast(pa.string())
        columns.append(Column(as_written(title), cells, place))
    return Table(name, columns)


def _without_pandas_index(table: Table) -> Table:
    """The table without the row numbers that pandas saves. An index of anything else stays, as the column `index`."""
    kept = []
    for position, column in enumerate(table.columns):
        if not PANDAS_INDEX.fullmatch(column.name):
            kept.append(column)
        elif not (column.name.startswith("__") or all(re.fullmatch(r"\d*", cell) for cell in column.texts)):
            if position:
                raise TstError(f"{table.name}: column {position + 1} has values and no name. Name it, or remove it.")
            kept.append(replace(column, name="index"))
    if not kept:
        raise TstError(f"{table.name} has no column with a name.")
    return replace(table, columns=kept)


def _read_parquet(path: Path) -> Any:
    import pyarrow.parquet as pq

    with path.open("rb") as stream, pq.ParquetFile(stream) as file:
        row_groups = map(file.metadata.row_group, range(file.num_row_groups))
        limits.TABLE_BYTES.check(f"{path}, unpacked,", sum(group.total_byte_size for group in row_groups))
        return file.read(use_threads=False)


def _sheet_as_text(path: Path, header_keys: Collection[str]) -> bytes:
    """The workbook's only sheet with a table, as delimited text."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        limits.WORKBOOK_BYTES.check(str(path), sum(member.file_size for member in archive.infolist()))
    sheets, with_header = {}, []
    with path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
        for sheet in openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # Some writers state a wrong size.
            rows = [[as_written(cell) for cell in row] for row in sheet.iter_rows(values_only=True)]
            if any(map(any, rows)):
                sheets[sheet.title] = rows
            if any(column_key(cell) in header_keys for row in rows[:HEADER_WITHIN_LINES] for cell in row):
                with_header.append(sheet.title)
    if len(titles := with_header or list(sheets)) != 1:
        raise TstError(f"{path} must have one sheet with a table, and has: {some(titles) or 'none'}. Keep one.")
    rows, text = sheets[titles[0]], io.StringIO()
    width = max(map(len, rows))
    csv.writer(text, delimiter="\t").writerows(row + [""] * (width - len(row)) for row in rows)
    return text.getvalue().encode()


def utf8_text(path: Path, encoding: str | None) -> bytes:
    """The content of a text file, unpacked and in UTF-8."""
    import charset_normalizer

    raw = _unpacked(path)
    # The library takes the first encoding that decodes the file. With more than a byte as its sample, it would judge
    # them by how much like prose the text looks, which garbles a table with a few Greek or Chinese names.
    allowed = [encoding] if encoding else ENCODINGS
    match = charset_normalizer.from_bytes(raw, steps=1, chunk_size=1, threshold=100, cp_isolation=allowed).best()
    if match is None or (b"\0" in raw[:4096] and match.encoding in ("utf_8", "cp1252")):
        raise TstError(
            f"{path} is not text in {encoding or 'UTF-8'}. Save it so, or name its encoding with --encoding."
        )
    if match.encoding == "cp1252" and not encoding:
        if garbled := re.search(NO_WESTERN_WORD, str(match)):
            raise TstError(
                f"{path} is not UTF-8, and as Windows-1252 it reads '{garbled[0][:20]}'. "
                "Name its encoding, such as --encoding cp1251, or save it as UTF-8."
            )
        warn(f"{path} is not UTF-8, so it is read as Windows-1252. --encoding names another.")
    return raw if raw.isascii() and match.encoding == "utf_8" else str(match).removeprefix("\ufeff").encode()


def _unpacked(path: Path) -> bytes:
    limits.TABLE_BYTES.check(str(path), path.stat().st_size)
    if path.suffix.lower() not in COMPRESSED_SUFFIXES:
        return path.read_bytes()
    blocks = []
    with path.open("rb") as file, _decompressing(path, file) as stream:
        while block := stream.read(BLOCK_BYTES):
            blocks.append(block)
            limits.TABLE_BYTES.check(f"{path}, unpacked,", len(blocks) * BLOCK_BYTES)
    return b"".join(blocks)


def _decompressing(path: Path, file: IO[bytes]) -> Any:
    import pyarrow as pa

    if codec := ARROW_CODECS.get(path.suffix.lower()):
        return pa.input_stream(file, codec)
    if path.suffix.lower() == ".xz":
        return lzma.open(file)
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise TstError(f"{path} must hold one table, and holds: {some(names) or 'nothing'}. Unpack it.")
    return archive.open(names[0])


# JSON


def _parse_json(text: bytes) -> Any:
    """An Arrow table of a record on each line, a list of records, a record for each file, or a list for each column."""
    import pyarrow as pa
    import pyarrow.json

    if re.search(rb"\}\s*\n\s*\{", text) and text.lstrip().startswith(b"{"):
        return pa.json.read_json(pa.BufferReader(text), pa.json.ReadOptions(use_threads=False, block_size=BLOCK_BYTES))
    content = json.loads(text)
    if isinstance(content, dict):
        if (by_key := _records_by_key(content)) is not None:
            content = _with_file_names(by_key)
        elif not all(isinstance(cells, list) for cells in content.values()):  # A single record.
            content = [content]
    if isinstance(content, list):  # Not as structs: an older pyarrow sorts the records' keys.
        titles = dict.fromkeys(title for record in content for title in record)
        content = {title: [record.get(title) for record in content] for title in titles}
    return pa.table(content)


def _records_by_key(content: dict[str, Any]) -> list[tuple[str, dict[str, Any]]] | None:
    """Each row's key and record, if the object has a key for each row, as pandas and timm write it."""
    if {"columns", "data"} <= content.keys() <= {"columns", "data", "index"}:
        titles, keys = list(map(str, content["columns"])), content.get("index", range(len(content["data"])))
        return [(str(key), dict(zip(titles, row, strict=True))) for key, row in zip(keys, content["data"], strict=True)]
    if all(isinstance(cells, dict) for cells in content.values()):
        inner_keys: Collection[str] = next(iter(content.values()), {})
        if _outer_keys_are_rows(content, inner_keys):
            return list(content.items())
        return [(key, {title: cells[key] for title, cells in content.items()}) for key in inner_keys]
    if _are_file_names(content):
        title = "label" if all(isinstance(cell, str | int) for cell in content.values()) else "predictions"
        return [(key, {title: cell}) for key, cell in content.items()]
    return None


def _with_file_names(by_key: list[tuple[str, dict[str, Any]]]) -> list[dict[str, Any]]:
    """The records, with their keys as the column `filename`, unless those are row numbers or they have paths."""
    has_paths = any(column_key(title) in PATH_COLUMNS for title in by_key[0][1])
    if has_paths or all(key.isdecimal() for key, _ in by_key):
        return [record for _, record in by_key]
    return [{"filename": key} | record for key, record in by_key]


def _outer_keys_are_rows(outer: Collection[str], inner: Collection[str]) -> bool:
    """Whether an object of objects has one for each row, and not one for each column."""

    def likeness_to_rows(keys: Collection[str]) -> int:
        if _are_file_names(keys):
            return 2
        if any(column_key(key) in HEADER_KEYS or SCORE_WORDS.intersection(words_of(key)[:1]) for key in keys):
            return -1
        return 1 if all(key.isdecimal() for key in keys) else 0

    of_outer, of_inner = likeness_to_rows(outer), likeness_to_rows(inner)
    # With numbers on both levels, pandas puts the columns outside. Else there are more rows than columns.
    return of_outer > of_inner or (of_outer == of_inner != 1 and len(outer) > len(inner))


def _are_file_names(keys: Collection[str]) -> bool:
    return all(re.search(r"\w\.(jpe?g|png|webp|bmp|tiff?|gif|dcm|ppm|avif|heic)$", key, re.IGNORECASE) for key in keys)


# Files of arrays

Arrays = dict[str, np.ndarray]
PICKLED = np.empty(0, object)  # In place of an array that is not unpickled. That matters only if it is needed.


def read_arrays(path: Path) -> Table:
    """A file's arrays as columns, which may differ in length. Nothing is unpickled: such an array has no rows."""
    suffix = path.suffix.lower()
    read = {".npz": _read_npz, ".npy": _read_npy, ".safetensors": _read_safetensors}.get(suffix, _read_pytorch)
    with reading(path, f"It must be a whole {suffix} file of plain numeric arrays, not compressed again."):
        limits.TABLE_BYTES.check(str(path), path.stat().st_size)
        arrays = read(path)
    place = partial(row_of, path)
    return Table(str(path), [Column(name, values, place) for name, values in arrays.items() if values.ndim])


def _claimed_bytes(stream: IO[bytes]) -> int:
    """The size that an .npy header states, and that NumPy would allocate. Even rows of nothing cost memory later."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    return math.prod(max(1, size) for size in (*shape, dtype.itemsize))


def _read_npy(path: Path) -> Arrays:
    with path.open("rb") as stream:
        limits.TABLE_BYTES.check(str(path), _claimed_bytes(stream))
    return {path.stem: np.load(path, allow_pickle=False)}


def _read_npz(path: Path) -> Arrays:
    with zipfile.ZipFile(path) as archive:
        claimed = sum(_claimed_bytes(archive.open(name)) for name in archive.namelist() if name.endswith(".npy"))
        limits.TABLE_BYTES.check(f"{path}, unpacked,", claimed, sum(member.file_size for member in archive.infolist()))
    arrays: Arrays = {}
    with np.load(path, allow_pickle=False) as file:
        for name in file.files:
            try:
                arrays[name] = np.asarray(file[name])
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                arrays[name] = PICKLED
    return arrays


def _read_safetensors(path: Path) -> Arrays:
    arrays: Arrays = {}
    for name, tensor in sorted(safetensors.deserialize(path.read_bytes())):
        dtype = tensor["dtype"]
        if dtype == "BF16":  # NumPy lacks it, and so does safetensors.numpy. It is the upper half of a float32.
            values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            code = "?" if dtype == "BOOL" else f"<{dtype[0].lower()}{int(dtype[1:]) // 8}"  # F32 is <f4.
            values = np.frombuffer(tensor["data"], code)
        arrays[name] = values.reshape(tensor["shape"])
    return arrays


def _read_pytorch(path: Path) -> Arrays:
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
    return {str(name): _from_pytorch(values) for name, values in named.items()}


def _from_pytorch(values: Any) -> np.ndarray:
    """An array of a tensor, a plain list, or a list with a tensor for each row or each batch."""
    if hasattr(values, "detach"):
        return (values.double() if values.is_floating_point() else values).detach().numpy()
    if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        parts = [np.atleast_1d(_from_pytorch(part)) for part in values]
        are_rows = parts[0].ndim == 1 and parts[0].dtype.kind == "f" and len({part.shape for part in parts}) == 1
        return np.stack(parts) if are_rows else np.concatenate(parts)
    return np.asarray(values) if isinstance(values, list | tuple) else PICKLED
