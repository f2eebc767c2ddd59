"""Parquet files and Hub data sets, through `datasets`."""

import glob
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.console import warn
from tst_utils.data.decoding import Encoded, EncodedSource
from tst_utils.data.images import Source, distinct_names, number_classes
from tst_utils.data.names import IMAGE_COLUMNS, LABEL_COLUMNS, SPLIT_NAMES
from tst_utils.errors import NotAvailable, TstError, first_line, reading, some
from tst_utils.storage import digest, file_digest


def _column(source: str, columns: Sequence[str], wanted: Sequence[str]) -> str:
    by_lower_case = {column.lower(): column for column in columns}
    for name in wanted:
        if name in by_lower_case:
            return by_lower_case[name]
    raise TstError(f"{source} needs a column named {' or '.join(wanted[:3])}, and has {some(columns, 8)}.")


def _labels(source: str, values: list[Any], declared: list[str] | None) -> tuple[np.ndarray, tuple[str, ...]]:
    if None in values or -1 in values:
        raise TstError(f"{source} has rows without a label. Remove them.")
    return (
        (np.array(values), distinct_names(declared)) if declared else number_classes([str(value) for value in values])
    )


def _encoded_rows(dataset: Any, column: str, rows: np.ndarray) -> Iterator[Encoded]:
    import datasets

    images = dataset.select_columns([column]).cast_column(column, datasets.Image(decode=False))
    wanted, start = set(rows.tolist()), 0
    for batch in images.with_format("arrow").iter(batch_size=256):
        for row, cell in enumerate(batch[column].to_pylist(), start):
            if row in wanted:
                yield (cell["bytes"] or Path(cell["path"] or "")) if cell else b""
        start += len(batch)


class ParquetSource(EncodedSource):
    def __init__(self, files: Sequence[Path]) -> None:
        # Labels come straight from pyarrow, which spares a warm start the import of `datasets`.
        import pyarrow.parquet as pq

        self._files = files
        name = str(files[0]) if len(files) == 1 else f"{files[0].parent}/{files[0].name.partition('-')[0]}-*.parquet"
        if missing := missing_shards(files):
            raise TstError(f"{name} lacks shard {some(missing)}. Copy or download the data set again.")
        values = []
        for file in files:
            with reading(file), pq.ParquetFile(file) as table:
                schema = table.schema_arrow
                self._image_column = _column(name, schema.names, IMAGE_COLUMNS)
                label_column = _column(name, schema.names, LABEL_COLUMNS)
                values += table.read([label_column])[label_column].to_pylist()
                info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        super().__init__(name, *_labels(name, values, info.get("features", {}).get(label_column, {}).get("names")))

    def encoded(self, rows: np.ndarray) -> Iterable[Encoded]:
        import datasets

        with reading(self.name):
            files = [glob.escape(str(file.absolute())) for file in self._files]
            dataset = datasets.IterableDataset.from_parquet(files, batch_size=256)
            yield from _encoded_rows(dataset, self._image_column, rows)

    @cached_property
    def _file_digests(self) -> list[str]:
        return [file_digest(file) for file in self._files]

    def content_digest(self, rows: np.ndarray) -> str:
        return digest(self._file_digests, rows.data)


class HubSource(EncodedSource):
    def __init__(self, name: str, dataset: Any) -> None:
        self._dataset = dataset
        self._image_column = _column(name, dataset.column_names, IMAGE_COLUMNS)
        column = _column(name, dataset.column_names, LABEL_COLUMNS)
        declared = getattr(dataset.features[column], "names", None)
        super().__init__(name, *_labels(name, list(dataset[column][:]), declared))

    def encoded(self, rows: np.ndarray) -> Iterable[Encoded]:
        return _encoded_rows(self._dataset, self._image_column, rows)

    def content_digest(self, rows: np.ndarray) -> str:
        return digest(self.name, self._dataset._fingerprint, rows.data)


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
    return {split: ParquetSource(own) for split, own in splits.items() if split}


def hub_sources(hub_id: str) -> dict[str, Source]:
    import datasets

    try:
        loaded = datasets.load_dataset(hub_id)
    except Exception as error:
        raise NotAvailable(
            f"Cannot load '{hub_id}' from the Hub ({first_line(error)}), and no folder has that name. "
            "Check the id, or download its parquet files and give their folder."
        ) from error
    sources: dict[str, Source] = {}
    for name, dataset in loaded.items():
        try:
            sources[SPLIT_NAMES[name.lower()]] = HubSource(f"{hub_id} ({name})", dataset)
        except (KeyError, TstError) as error:
            if name == "train" or len(loaded) == 1:
                raise TstError(f"Cannot use the '{name}' split of {hub_id}: {error}") from error
            warn(f"Leaving out the '{name}' split of {hub_id}: it has no labels, or is not train, val or test.")
    return sources
