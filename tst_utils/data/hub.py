"""Data sets as the Hugging Face Hub keeps them, with the images in a column: parquet files, or a Hub id."""

import errno
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.config.inputs import DataSettings
from tst_utils.console import warn
from tst_utils.data.image_tables import RowReader, read_rows
from tst_utils.data.images import StoredImages
from tst_utils.data.labelled_data import LabelledData
from tst_utils.data.pixels import Encoded
from tst_utils.data.tables import from_arrow
from tst_utils.data.vocabulary import IMAGE_COLUMNS, LABEL_COLUMNS, SPLIT_NAMES, distinct_names, split_named
from tst_utils.errors import NotAvailable, TstError, first_line, reading, some
from tst_utils.parallel import Processes
from tst_utils.storage.cache import files_digest, mark_used
from tst_utils.storage.files import digest, write_atomically

BATCH_ROWS = 256
# A WebDataset's columns are the extensions of its files.
WEBDATASET_IMAGES = ("jpg", "jpeg", "png", "webp", "tif", "tiff", "bmp", "ppm")
WEBDATASET_LABELS = ("cls", "cls2", "json.label", "json.cls", "json.class")

ArrowFiles = dict[str, list[str]]
"""Where `datasets` keeps each split, by the split's name on the Hub."""


@dataclass(eq=False)
class ImageColumn(StoredImages):
    """A column of images in parquet or Arrow files."""

    name: str
    files: Sequence[Path]
    batches: Callable[[], Iterable[Any]]
    """Reads the column, as consecutive Arrow arrays."""
    others: Any
    """The Arrow table of the small columns beside it."""
    class_names: Mapping[str, list[str] | None]
    """The names that the data set declares for a column's numbers."""
    may_name_files: bool = False
    """Whether a row may have a path in place of its image."""

    def labelled_data(self, settings: DataSettings, row_reader: RowReader) -> LabelledData:
        rows = row_reader(from_arrow(self.name, self.others), (), settings)
        if not (declared := self.class_names.get(rows.column.name)):
            return rows.labelled_data(self)
        with reading(self.name):
            return rows.labelled_data(self, lambda labels: (np.array(labels, np.int64), distinct_names(declared)))

    def encoded(self, rows: np.ndarray) -> Iterator[Encoded]:
        start = 0
        with reading(self.name):
            for cells in self.batches():
                first, last = np.searchsorted(rows, [start, start + len(cells)])
                for cell in _as_bytes_and_paths(cells.take(rows[first:last] - start)).to_pylist():
                    yield (cell.get("bytes") or Path(cell.get("path") or "")) if cell else b""
                if last == len(rows):
                    return
                start += len(cells)

    def content_digest(self, rows: np.ndarray, cache: Path) -> str:
        return digest(files_digest([*self.files, *self._named_files], cache), rows.data)

    @cached_property
    def _named_files(self) -> list[Path]:
        cells = self.encoded(np.arange(self.others.num_rows)) if self.may_name_files else ()
        return [cell for cell in cells if isinstance(cell, Path)]


def _as_bytes_and_paths(cells: Any) -> Any:
    import pyarrow as pa

    if pa.types.is_struct(cells.type):
        return cells
    import datasets  # Slow to load, and needed only for bare bytes, paths or arrays of pixels.

    return datasets.Image().cast_storage(cells)


def _image_column(source: str, columns: Sequence[str], settings: DataSettings, others: Sequence[str] = ()) -> str:
    by_lower_case = {column.lower(): column for column in columns}
    for name in [settings.path_column.lower()] if settings.path_column else (*IMAGE_COLUMNS, *others):
        if name in by_lower_case:
            return by_lower_case[name]
    raise TstError(f"{source} has no column named image, only: {some(columns, 12)}. Name one with --path-column.")


def _is_small(field: Any) -> bool:
    """Whether a column could hold labels or splits. Others, such as masks, are never read."""
    return "binary" not in str(field.type) and str(field.type).count("list") < 2


# Parquet files.


def split_of_shard(file: Path) -> str | None:
    """The split that a file's name starts with, as in `test-00000-of-00002.parquet`, or that its folder is named."""
    return SPLIT_NAMES.get(re.split(r"[-_.]", file.name.lower())[0]) or SPLIT_NAMES.get(file.parent.name.lower())


def read_parquet(
    files: Sequence[Path],
    settings: DataSettings,
    row_reader: RowReader = read_rows,
    split_of: Callable[[Path], str | None] = lambda file: split_of_shard(file) or split_named(file.stem),
) -> LabelledData:
    """The images in files that are named for their splits, or in files that are all one table."""
    by_split: dict[str | None, list[Path]] = {}
    for file in files:
        by_split.setdefault(split_of(file), []).append(file)
    if len(by_split) == 1 or settings.split_column:
        return _parquet_images(files, settings).labelled_data(settings, row_reader)
    data = LabelledData({}, "in parquet files that are named for their splits")
    one_split = replace(settings, split_column="none")
    for split, shards in by_split.items():
        if split is None:
            data.warnings.append(f"Leaving out {some(shards)}: not named train, val or test.")
        else:
            data.add(split, _parquet_images(shards, settings).labelled_data(one_split, row_reader))
    return data


def holds_images(file: Path, settings: DataSettings) -> bool:
    """Whether a parquet file holds images, and is not a table of their paths."""
    return image_column_type(file, settings) not in (None, "string", "large_string")


def image_column_type(file: Path, settings: DataSettings) -> str | None:
    """The Arrow type of a parquet file's column that is named like one of images, if it has one."""
    import pyarrow.parquet as pq

    with reading(file), file.open("rb") as stream:
        schema = pq.read_schema(stream)
    wanted = [settings.path_column.lower()] if settings.path_column else IMAGE_COLUMNS
    return next((str(field.type) for field in schema if field.name.lower() in wanted), None)


def missing_shards(files: Sequence[Path]) -> list[int]:
    numbers = [match for file in files if (match := re.search(r"-(\d{5})-of-(\d{5})", file.name))]
    return sorted(set(range(int(numbers[0][2]))) - {int(match[1]) for match in numbers}) if numbers else []


def _parquet_images(files: Sequence[Path], settings: DataSettings) -> ImageColumn:
    import pyarrow as pa
    import pyarrow.parquet as pq

    name = str(files[0]) if len(files) == 1 else f"{files[0].parent}/{files[0].name.partition('-')[0]}-*.parquet"
    if missing := missing_shards(files):
        raise TstError(f"{name} lacks shard {some(missing)}. Copy or download the data set again.")
    parts, may_name_files = [], False
    for file in files:
        with reading(file), file.open("rb") as stream, pq.ParquetFile(stream) as table:
            schema = table.schema_arrow
            column = _image_column(name, schema.names, settings)
            small = [field.name for field in schema if field.name != column and _is_small(field)]
            parts.append(table.read(small, use_threads=False))
            features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
            class_names = {own: kind.get("names") for own, kind in features.items() if isinstance(kind, dict)}
            may_name_files |= not _has_no_nulls(table.metadata, f"{column}.bytes")

    def batches() -> Iterator[Any]:
        for file in files:
            with file.open("rb") as stream, pq.ParquetFile(stream, pre_buffer=False) as table:
                for batch in table.iter_batches(BATCH_ROWS, columns=[column], use_threads=False):
                    yield batch.column(0)

    with reading(name):
        others = pa.concat_tables(parts, promote_options="permissive")
    return ImageColumn(name, files, batches, others, class_names, may_name_files)


def _has_no_nulls(metadata: Any, column: str) -> bool:
    """Whether a parquet file's own statistics show that every row has a value in a column."""
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunks = map(group.column, range(group.num_columns))
        statistics = next((chunk.statistics for chunk in chunks if chunk.path_in_schema == column), None)
        if statistics is None or statistics.null_count != 0:
            return False
    return True


# A Hub id: `OWNER/NAME` or `OWNER/NAME:CONFIGURATION`.


def read_hub(
    location: str,
    splits: Collection[str],
    cache: Path,
    processes: Processes,
    settings: DataSettings,
    row_reader: RowReader = read_rows,
) -> LabelledData:
    """Those of the `splits` that a data set on the Hub has with labels. No other split is fetched."""
    data = LabelledData({}, "from the Hub")
    fetched = _arrow_files(location, splits, cache, processes)
    for name, files in fetched.items():
        if (split := SPLIT_NAMES.get(name.lower(), "")) not in splits:
            continue
        is_all = len(fetched) == 1 and len(splits) > 1 and split == "train"  # Then a column may have the splits.
        try:
            images = _hub_images(f"{location} ({name})", files, settings)
            if is_all:
                return images.labelled_data(settings, row_reader)
            data.add(split, images.labelled_data(replace(settings, split_column="none"), row_reader))
        except TstError as error:
            if split == "train":
                raise TstError(f"Cannot use the '{name}' split of {location}: {error}") from error
            warn(f"Leaving out the '{name}' split of {location}: {error}")
    return data


def _hub_images(name: str, files: list[str], settings: DataSettings) -> ImageColumn:
    import datasets

    with reading(name, f"Remove {Path(files[0]).parent}, and it is fetched again."):
        dataset = datasets.concatenate_datasets([datasets.Dataset.from_file(file) for file in files])
    column = _image_column(name, dataset.column_names, settings, WEBDATASET_IMAGES)
    batches = [batch.column(column) for batch in dataset.data.table.to_batches(BATCH_ROWS)]  # Views of the files.
    others = dataset.data.table.drop_columns([column]).flatten()  # A field of the JSON becomes `json.FIELD`.
    others = others.select([field.name for field in others.schema if _is_small(field)])
    labels = [own for own in WEBDATASET_LABELS if own in others.column_names]
    if labels and not {own.lower() for own in others.column_names} & set(LABEL_COLUMNS):
        others = others.rename_columns({labels[0]: "label"})
    class_names = {own: getattr(kind, "names", None) for own, kind in dataset.features.items()}
    return ImageColumn(name, [Path(file) for file in files], lambda: batches, others, class_names)


def _arrow_files(location: str, splits: Collection[str], cache: Path, processes: Processes) -> ArrowFiles:
    """The files of the splits. The main process asks the Hub, and leaves a note for the others and for use offline."""
    import datasets

    note = cache / "downloads" / f"{digest(location, sorted(splits))}.json"
    earlier = _fetched_earlier(note)
    if earlier is not None and not processes.is_main:
        return earlier
    files = None
    try:
        files = _fetch(location, splits)
        if files is None and earlier is None:
            return _files_of(datasets.load_dataset(*location.split(":")))
    except Exception as error:
        if isinstance(error, TstError) or is_disk_full(error):
            raise
        if earlier is None:
            raise NotAvailable(
                f"Cannot load '{location}' from the Hub ({first_line(error)}), and no folder has that name. "
                "Check the id and run again, or download its parquet files and give their folder."
            ) from error
    if files is None:
        assert earlier is not None
        warn(f"The Hub did not give {location}, so the copy that was fetched earlier is used.")
        return earlier
    write_atomically(note, json.dumps(files))
    return files


def is_disk_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno == errno.ENOSPC


def _fetched_earlier(note: Path) -> ArrowFiles | None:
    if not note.exists():
        return None
    mark_used(note)
    with reading(note, "Remove it."):
        files = json.loads(note.read_text())
        return files if all(Path(file).exists() for of_split in files.values() for file in of_split) else None


def _fetch(location: str, splits: Collection[str]) -> ArrowFiles | None:
    """Download the splits. None where the Hub cannot be reached, and `datasets` has some earlier copy of its own."""
    import datasets

    hub_id, _, configuration = location.partition(":")
    try:
        listed = datasets.load_dataset_builder(hub_id, configuration or None).config.data_files
    except ValueError as error:
        if not str(error).startswith(("Config name is missing", "BuilderConfig")):
            raise
        known = [f"{hub_id}:{name}" for name in datasets.get_dataset_config_names(hub_id)]
        raise TstError(f"Name one of the configurations of {hub_id}: {some(known, 12)}.") from error
    if not listed:
        return None
    if others := [str(name) for name in listed if str(name).lower() not in SPLIT_NAMES]:
        if len(others) == len(listed):
            raise TstError(f"{location} has no split named train, val or test, only {some(others)}.")
        warn(f"Leaving out {some(others)} of {location}: not train, val or test.")
    urls = {str(name): list(own) for name, own in listed.items() if SPLIT_NAMES.get(str(name).lower()) in splits}
    if not urls:
        return {}
    # Asked for by `split`, the others would be fetched too. The card's list of splits then no longer applies.
    loaded = datasets.load_dataset(hub_id, configuration or None, data_files=urls, verification_mode="no_checks")
    return _files_of(loaded)


def _files_of(loaded: Any) -> ArrowFiles:
    return {str(name): [file["filename"] for file in dataset.cache_files] for name, dataset in loaded.items()}
