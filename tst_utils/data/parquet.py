"""Images and labels in columns: parquet files, and what they share with the Hub's data sets."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.data.decoding import Encoded, EncodedSource
from tst_utils.data.images import Source, number_classes
from tst_utils.data.vocabulary import IMAGE_COLUMNS, LABEL_COLUMNS, SPLIT_NAMES, distinct_names
from tst_utils.errors import TstError, reading, some
from tst_utils.storage.cache import files_digest
from tst_utils.storage.digests import digest
from tst_utils.system.console import warn

BATCH_ROWS = 256


def find_column(source: str, columns: Sequence[str], wanted: Sequence[str]) -> str:
    by_lower_case = {column.lower(): column for column in columns}
    for name in wanted:
        if name in by_lower_case:
            return by_lower_case[name]
    raise TstError(f"{source} needs a column named {' or '.join(wanted[:3])}, and has {some(columns, 8)}.")


def read_labels(source: str, values: list[Any], declared: list[str] | None) -> tuple[np.ndarray, tuple[str, ...]]:
    if None in values or -1 in values:
        raise TstError(f"{source} has rows without a label. Remove them.")
    return (
        (np.array(values), distinct_names(declared)) if declared else number_classes([str(value) for value in values])
    )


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


class ParquetSource(EncodedSource):
    def __init__(self, files: Sequence[Path]) -> None:
        import pyarrow.parquet as pq

        self._files = files
        name = str(files[0]) if len(files) == 1 else f"{files[0].parent}/{files[0].name.partition('-')[0]}-*.parquet"
        if missing := missing_shards(files):
            raise TstError(f"{name} lacks shard {some(missing)}. Copy or download the data set again.")
        values = []
        self._self_contained = True
        for file in files:
            with reading(file), file.open("rb") as stream, pq.ParquetFile(stream) as table:
                schema = table.schema_arrow
                self._image_column = find_column(name, schema.names, IMAGE_COLUMNS)
                label_column = find_column(name, schema.names, LABEL_COLUMNS)
                values += table.read([label_column], use_threads=False)[label_column].to_pylist()
                info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
                self._self_contained &= _holds_every_image(table.metadata, self._image_column)
        super().__init__(name, *read_labels(name, values, info.get("features", {}).get(label_column, {}).get("names")))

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


def parquet_sources(files: Sequence[Path]) -> dict[str, Source]:
    """Files named for a split, such as `test-00000-of-00002.parquet`, or files that are all one split."""
    splits: dict[str | None, list[Path]] = {}
    for file in files:
        split = SPLIT_NAMES.get(re.split(r"[-_.]", file.name.lower())[0]) or SPLIT_NAMES.get(file.parent.name.lower())
        splits.setdefault(split, []).append(file)
    if len(splits) == 1:
        return {"train": ParquetSource(files)}
    if None in splits:
        warn(f"Leaving out {some(splits[None])}: not named train, val or test.")
    return {split: ParquetSource(shards) for split, shards in splits.items() if split}
