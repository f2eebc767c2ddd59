"""Images and labels in columns: parquet files, and what they share with the Hub's data sets."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.config.input_settings import DataSettings
from tst_utils.data.decoding import EncodedSource, SomeRows
from tst_utils.data.images import Source, number_classes
from tst_utils.data.listing import Listing, group_ids
from tst_utils.data.pixels import Encoded
from tst_utils.data.row_labels import row_labels
from tst_utils.data.table_files import from_arrow
from tst_utils.data.vocabulary import IMAGE_COLUMNS, SPLIT_NAMES, distinct_names, split_named
from tst_utils.errors import TstError, reading, some
from tst_utils.storage.cache import files_digest
from tst_utils.storage.digests import digest

BATCH_ROWS = 256


def image_column(source: str, columns: Sequence[str], settings: DataSettings, others: Sequence[str] = ()) -> str:
    by_lower_case = {column.lower(): column for column in columns}
    for name in [settings.path_column.lower()] if settings.path_column else (*IMAGE_COLUMNS, *others):
        if name in by_lower_case:
            return by_lower_case[name]
    raise TstError(f"{source} has no column named image, only: {some(columns, 12)}. Name one with --path-column.")


def holds_images(file: Path, settings: DataSettings) -> bool:
    """Or else it is a table of their paths."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with reading(file), file.open("rb") as stream:
        schema = pq.read_schema(stream)
    wanted = [settings.path_column.lower()] if settings.path_column else IMAGE_COLUMNS
    columns = [field for field in schema if field.name.lower() in wanted]
    if columns and columns[0].type in (pa.string(), pa.large_string()):
        return settings.as_is
    return bool(columns)


class ImageColumn(EncodedSource):
    """All rows of a column of images, before their labels are known."""

    def __init__(self, name: str, table: Any, class_names: Mapping[str, list[str] | None]) -> None:
        """`table` has the other columns. `class_names` are those that the data set declares for a column's numbers."""
        super().__init__(name, np.zeros(table.num_rows), ("",))
        self._table, self._class_names = table, class_names

    def listing(self, settings: DataSettings, is_one_split: bool) -> Listing:
        if is_one_split or (settings.as_is and not settings.split_column):
            settings = replace(settings, split_column="none")
        table = from_arrow(self.name, self._table)
        rows = row_labels(table, (), settings)
        ids = group_ids(table, settings.group_column, rows.column)
        sources: dict[str, Source] = {}
        for split, of_split in rows.splits.items():
            names = [rows.labels[row] for row in of_split]
            if declared := self._class_names.get(rows.column.name):
                with reading(self.name):
                    labels, classes = np.array(names, np.int64), distinct_names(declared)
            else:
                labels, classes = number_classes(names)
            sources[split] = SomeRows(self.name, self, of_split, labels, classes)
            sources[split].group_ids = {name: own[of_split] for name, own in ids.items()}
        return Listing(sources, rows.evidence, rows.warnings)


def is_small(field: Any) -> bool:
    """Whether a column could hold labels or splits. Others, such as masks, are never read."""
    return "binary" not in str(field.type) and str(field.type).count("list") < 2


def _as_bytes_and_paths(cells: Any) -> Any:
    import pyarrow as pa

    if pa.types.is_struct(cells.type):
        return cells
    import datasets  # Slow to load, and needed only for bare bytes, paths or arrays of pixels.

    return datasets.Image().cast_storage(cells)


def encoded_rows(batches: Iterable[Any], rows: np.ndarray) -> Iterator[Encoded]:
    """The sorted `rows` of a column of images, which comes as consecutive Arrow arrays."""
    start = 0
    for cells in batches:
        first, last = np.searchsorted(rows, [start, start + len(cells)])
        for cell in _as_bytes_and_paths(cells.take(rows[first:last] - start)).to_pylist():
            yield (cell.get("bytes") or Path(cell.get("path") or "")) if cell else b""
        if last == len(rows):
            return
        start += len(cells)


def _holds_every_image(metadata: Any, column: str) -> bool:
    """Whether a file's own statistics show that no row merely names an image file."""
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunks = map(group.column, range(group.num_columns))
        statistics = next((chunk.statistics for chunk in chunks if chunk.path_in_schema == f"{column}.bytes"), None)
        if statistics is None or statistics.null_count != 0:
            return False
    return True


class ParquetImages(ImageColumn):
    def __init__(self, files: Sequence[Path], settings: DataSettings) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        self._files = files
        name = str(files[0]) if len(files) == 1 else f"{files[0].parent}/{files[0].name.partition('-')[0]}-*.parquet"
        if missing := missing_shards(files):
            raise TstError(f"{name} lacks shard {some(missing)}. Copy or download the data set again.")
        parts = []
        self._self_contained = True
        for file in files:
            with reading(file), file.open("rb") as stream, pq.ParquetFile(stream) as table:
                schema = table.schema_arrow
                self._image_column = image_column(name, schema.names, settings)
                others = [field.name for field in schema if field.name != self._image_column and is_small(field)]
                parts.append(table.read(others, use_threads=False))
                info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
                features = {column: kind for column, kind in info.get("features", {}).items() if isinstance(kind, dict)}
                self._self_contained &= _holds_every_image(table.metadata, self._image_column)
        with reading(name):
            whole = pa.concat_tables(parts, promote_options="permissive")
        super().__init__(name, whole, {column: kind.get("names") for column, kind in features.items()})

    def _batches(self) -> Iterator[Any]:
        import pyarrow.parquet as pq

        for file in self._files:
            with file.open("rb") as stream, pq.ParquetFile(stream, pre_buffer=False) as table:
                for batch in table.iter_batches(BATCH_ROWS, columns=[self._image_column], use_threads=False):
                    yield batch.column(0)

    def encoded(self, rows: np.ndarray) -> Iterable[Encoded]:
        with reading(self.name):
            yield from encoded_rows(self._batches(), rows)

    @cached_property
    def _named_files(self) -> list[Path]:
        cells = () if self._self_contained else self.encoded(np.arange(len(self.labels)))
        return [cell for cell in cells if isinstance(cell, Path)]

    def content_digest(self, rows: np.ndarray, cache: Path) -> str:
        return digest(files_digest([*self._files, *self._named_files], cache), rows.data)


def missing_shards(files: Sequence[Path]) -> list[int]:
    numbers = [match for file in files if (match := re.search(r"-(\d{5})-of-(\d{5})", file.name))]
    return sorted(set(range(int(numbers[0][2]))) - {int(match[1]) for match in numbers}) if numbers else []


def built_in_parquet(files: Sequence[Path]) -> Source:
    settings = DataSettings(as_is=True)
    return ParquetImages(files, settings).listing(settings, is_one_split=True).sources["train"]


def _split_of_file(file: Path, settings: DataSettings) -> str | None:
    named = SPLIT_NAMES.get(re.split(r"[-_.]", file.name.lower())[0]) or SPLIT_NAMES.get(file.parent.name.lower())
    return named if named or settings.as_is else split_named(file.stem)


def parquet_listing(files: Sequence[Path], settings: DataSettings) -> Listing:
    """Files named for a split, such as `test-00000-of-00002.parquet`, or files that are all one table."""
    splits: dict[str | None, list[Path]] = {}
    for file in files:
        splits.setdefault(_split_of_file(file, settings), []).append(file)
    if len(splits) == 1 or settings.split_column:
        return ParquetImages(files, settings).listing(settings, is_one_split=False)
    whole = Listing({}, "in parquet files that are named for their splits")
    for split, shards in splits.items():
        if split is None:
            whole.warnings.append(f"Leaving out {some(shards)}: not named train, val or test.")
        else:
            whole.add(split, ParquetImages(shards, settings).listing(settings, is_one_split=True))
    return whole
