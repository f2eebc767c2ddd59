"""Labelled images that a table lists or holds, or that lie in a file of arrays."""

import functools
import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tst_utils.config.inputs import DataSettings
from tst_utils.config.names import locate_images
from tst_utils.console import warn
from tst_utils.data.groups import group_columns
from tst_utils.data.images import EncodedSource, SomeRows, Source, fingerprints_of, number_classes
from tst_utils.data.labels import SEVERAL, RowLabels, row_labels
from tst_utils.data.listing import Listing, NoLabels, case_twins, file_source, group_ids
from tst_utils.data.pixels import Encoded, each_image, has_image_suffix
from tst_utils.data.tables import Column, Table, from_arrow, names_of, read_arrays, read_table, row_of
from tst_utils.data.vocabulary import (
    ID_COLUMNS,
    IMAGE_COLUMNS,
    IMAGES_FOLDERS,
    PATH_COLUMNS,
    SPLIT_NAMES,
    TRUTH_COLUMNS,
    column_key,
    distinct_names,
    split_named,
    words_of,
)
from tst_utils.errors import TstError, reading, some
from tst_utils.storage.cache import files_digest
from tst_utils.storage.files import digest

# Images and labels in columns: parquet files, and what they share with the Hub's data sets.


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


# Tables that list images by their paths or ids.


RELABELLED_SHARE = 0.02  # Up to this, an image in two rows with two labels is a slip.


_split_of_folder = functools.lru_cache(split_named)


def _path_column(table: Table, settings: DataSettings) -> Column:
    if settings.path_column:
        return table.one_chosen(settings.path_column, "--path-column")
    if named := table.find(PATH_COLUMNS):
        return named
    files = [column for column in table.columns if has_image_suffix(Path(column.texts[0]))]
    if len(files) > 1:
        raise TstError(f"Each of {names_of(files)} in {table.name} names images. Choose one with --path-column.")
    if column := next(iter(files), None) or table.find(ID_COLUMNS) or (None if table.has_header else table.columns[0]):
        return column
    raise NoLabels(
        f"{table.name} has no column named path, only: {some(table.header, 12)}. Name one with --path-column."
    )


def _beside(folder: Path, written: str) -> str:
    spellings = (unicodedata.normalize(form, written) for form in ("NFC", "NFD"))
    candidates = [str(folder / os.path.expanduser(spelling)) for spelling in spellings]  # noqa: PTH111
    return next(filter(os.path.isfile, candidates), candidates[0])


def _split_of(file: str, root: Path, label: str = "") -> str | None:
    """By the first folder below `root` that is named like one, and is not the image's class."""
    folders = file.removeprefix(str(root)).split("/")[:-1]
    return next(filter(None, (_split_of_folder(name) for name in folders if name != label)), None)


def _searched(
    column: Column, cells: Sequence[str], folder: Path, folder_was_named: bool, split: str | None
) -> list[str]:
    """The one image under `folder` whose path ends as each cell does, with or without its extension."""
    by_name: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for file in each_image(folder):
        for path in dict.fromkeys((file, file.with_suffix(""))):
            spelt = unicodedata.normalize("NFC", str(path))
            by_name[spelt.rpartition("/")[2]].append((spelt, str(file)))
    files = []
    for row, cell in enumerate(cells):
        namesakes = by_name.get(cell.rpartition("/")[2], [])
        found = [file for spelt, file in namesakes if spelt.endswith("/" + cell.removeprefix("./").lstrip("/"))]
        if not found and folder_was_named:  # The paths are those of another machine.
            found = [file for spelt, file in namesakes if f"/{cell}".endswith(spelt.removeprefix(str(folder)))]
        if len(found) > 1 and split:  # train.csv means those in train/.
            found = [file for file in found if _split_of(file, folder) == split] or found
        if len(found) > 1:
            raise column.error(row, f"'{cell}' could be {some(found)}. Name the images' folder with --images")
        files.append(found[0] if found else None)
    if not any(files):
        problem = f"{folder / cells[0]} does not exist, nor does any other"
        raise column.error(0, f"{problem}. Paths count from the table's folder, or from --images")
    return [file or str(folder / cell) for file, cell in zip(files, cells, strict=True)]


def _images_folder(table: Path, images: str | None) -> Path:
    if not images:
        return table.absolute().parent
    folder, here = table.absolute().parent / locate_images(images, table), Path(images)
    if not folder.is_dir():
        raise TstError(f"--images names {images}, which is no folder, here or beside the table.")
    if here.is_dir() and not here.samefile(folder):
        warn(f"--images names a folder both here and beside the table. Taking {folder}; a full path picks another.")
    return folder


def _files(column: Column, table: Path, settings: DataSettings) -> list[str]:
    """One that is missing keeps its place, and is reported with the damaged images."""
    if "" in column.texts:
        raise column.error(column.texts.index(""), f"the {column.name} column is empty")
    cells = [cell.replace("\\", "/") for cell in column.texts]
    folder = _images_folder(table, settings.images)
    files = [_beside(folder, cell) for cell in cells]
    if any(map(os.path.isfile, files)):
        return files
    return _searched(column, cells, folder, bool(settings.images), split_named(table.stem))


def _check_labels(rows: RowLabels, files: Sequence[str]) -> None:
    if twins := case_twins(dict.fromkeys(rows.labels)):
        problem = f"'{twins[1]}' and '{twins[0]}' differ only in case. Spell each class one way, or pass --as-is"
        raise rows.column.error(rows.labels.index(twins[1]), problem)
    label_of = dict(zip(reversed(files), reversed(rows.labels), strict=True))
    relabelled = [row for row, file in enumerate(files) if label_of[file] != rows.labels[row]]
    if len(relabelled) > RELABELLED_SHARE * len(files):
        problem = f"{files[relabelled[0]]} has another label in an earlier row. {SEVERAL}. Keep one row an image"
        raise rows.column.error(relabelled[0], problem)


def _with_splits_of_paths(rows: RowLabels, files: Sequence[str]) -> RowLabels:
    """A table without a split column may list `train/1.jpg` and `test/2.jpg`."""
    root, [labelled] = Path(os.path.commonpath(files)), rows.splits.values()
    names = np.array([_split_of(files[row], root, rows.labels[row]) or "" for row in labelled])
    if len(set(names)) < 2 or "" in names:
        return rows
    splits = {str(name): labelled[names == name] for name in dict.fromkeys(names)}
    return replace(rows, splits=splits, evidence=f"{rows.evidence}. The images' folders give the splits")


def table_listing(path: Path, settings: DataSettings) -> Listing:
    table = read_table(path, settings)
    column = _path_column(table, settings)
    rows = row_labels(table, [column], settings)
    files = _files(column, path, settings)
    if not settings.as_is:
        _check_labels(rows, files)
        if not settings.split_column and list(rows.splits) == ["train"]:
            rows = _with_splits_of_paths(rows, files)
    sources = {
        split: file_source(f"{path} ({split})", [(files[row], rows.labels[row]) for row in of_split])
        for split, of_split in rows.splits.items()
    }
    ids = group_ids(table, settings.group_column, rows.column)
    for split, of_split in rows.splits.items():
        sources[split].group_ids = {name: own[of_split] for name, own in ids.items()}
    return Listing(dict(sources), rows.evidence, rows.warnings, None if rows.is_named else rows.column.name)


def add_groups(listing: Listing, path: Path, settings: DataSettings) -> None:
    """A table that does not label the images of class folders may still say whose they are."""
    try:
        table = read_table(path, settings)
    except TstError:  # Any text file gets here.
        return
    if not (ids := group_ids(table, settings.group_column)):
        return
    try:
        files = _files(_path_column(table, settings), path, settings)
    except TstError as error:
        raise TstError(
            f"{error}\nThe table has the column {some(list(ids))}. --group-column none passes over it."
        ) from error
    row_of = {os.path.normpath(file): row for row, file in enumerate(files)}
    for source in listing.sources.values():
        rows = np.array([row_of.get(os.path.normpath(source.describe(row)), -1) for row in range(len(source.labels))])
        for name, own in ids.items():
            source.group_ids = {**source.group_ids, name: np.where(rows < 0, source.group_ids.get(name, 0), own[rows])}


# Labelled images in a file of arrays: MedMNIST's `train_images` and `train_labels`, Keras's `x_test`, or one pair.


IMAGE_ARRAYS = (*IMAGE_COLUMNS, *IMAGES_FOLDERS, "x")
CLASS_ARRAYS = ("classes", "class_names", "label_names")


class ArrayImages(EncodedSource):
    """All rows of an array of images, before their labels are known. They are resized as files are."""

    def __init__(self, name: str, pixels: np.ndarray) -> None:
        super().__init__(name, np.zeros(len(pixels)), ("",))
        self._pixels = pixels

    def encoded(self, rows: np.ndarray) -> Iterable[Image.Image]:  # type: ignore[override]  # Decoding takes these.
        return (Image.fromarray(self._pixels[row]) for row in rows)

    def content_digest(self, rows: np.ndarray, cache: Path) -> str:
        return digest(self._pixels.shape[1:], fingerprints_of(self._pixels[row] for row in rows).data)


def _pixels(name: str, values: np.ndarray) -> np.ndarray:
    """As Pillow takes them: gray of 8 or 16 bits, or colour of 8 with the channels last."""
    if values.ndim == 4 and values.shape[3] not in (1, 3) and values.shape[1] in (1, 3):
        values = values.transpose(0, 2, 3, 1)
    if values.ndim == 4 and values.shape[3] == 1:
        values = values[..., 0]
    if values.shape[3:] not in ((), (3,)) or values.dtype.kind not in "biuf" or not values.size:
        raise TstError(
            f"{name} holds {values.dtype} of shape {values.shape}, and not gray or RGB images of (images, height, "
            "width) or (images, height, width, 3). 3D volumes, videos and other channels are not supported."
        )
    if values.dtype == np.uint8 or (values.dtype == np.uint16 and values.ndim == 3):
        return values
    least, most = values.min(), values.max()
    if not 0 <= least <= most <= 255 or 1 < most < 2:
        raise TstError(
            f"{name} has values from {least:g} to {most:g}. Save the pixels as they were before any normalising: "
            "from 0 to 255, from 0 to 1, or gray as uint16."
        )
    return np.rint(values * np.float32(255 if most <= 1 else 1)).astype(np.uint8)


def _by_split(path: Path, arrays: Iterable[Column]) -> dict[str | None, Table]:
    """`val_labels` becomes the `labels` of val."""
    tables: dict[str | None, Table] = {}
    for array in arrays:
        words = words_of(array.name)
        rest = [word for word in words if not split_named(word)]
        split = split_named(array.name) if 0 < len(rest) < len(words) else None
        cells = array.cells[:, 0] if array.cells.shape[1:] == (1,) else array.cells
        column = Column("_".join(rest) if split else array.name, cells, partial(row_of, f"{array.name} of {path}"))
        tables.setdefault(split, Table(f"{path} ({split})" if split else str(path), [])).columns.append(column)
    return tables


def _images_in(table: Table, settings: DataSettings) -> Column | None:
    if settings.path_column:
        return table.find([column_key(settings.path_column)])
    deep = [array for array in table.columns if array.cells.ndim > 2]
    found = [array for array in table.all_named(IMAGE_ARRAYS) if array in deep or not len(array)] or deep
    if len(found) > 1:
        raise TstError(f"Each of {names_of(found)} in {table.name} could be the images. Choose with --path-column.")
    return found[0] if found else None


def _check_plain(table: Table, array: Column) -> None:
    if array.cells.dtype == object:
        raise TstError(
            f"The array {array.name} of {table.name} is pickled, and loading it could run code. "
            "Save plain arrays of numbers or text, with all images at one size."
        )


def _columns_beside(images: Column, table: Table, settings: DataSettings) -> Table:
    """The arrays with a value an image. Labels, splits and groups must be among them, and others need not."""
    groups = [] if settings.group_column else group_columns(table.header, None)
    needed = (*TRUTH_COLUMNS, "split", *map(column_key, (*settings.named_columns, *groups)))
    for array in table.all_named(needed):
        _check_plain(table, array)
        if array is not images and (len(array) != len(images) or array.cells.ndim > 2):
            raise TstError(
                f"{table.name} has {len(images):,} images, and {array.name} of shape {array.cells.shape}. "
                "It must have one value an image."
            )
    return replace(table, columns=[a for a in table.columns if len(a) == len(images) and a.cells.ndim < 3])


def _class_list(file: Table) -> Column | None:
    """An array of such a name that repeats itself has each image's class instead."""
    for array in file.all_named(CLASS_ARRAYS):
        _check_plain(file, array)
        if 2 * len(set(array.texts)) > len(array):
            return array
    return None


def _numbered(labels: list[str], declared: Column | None) -> tuple[np.ndarray, tuple[str, ...]]:
    if declared is None or set(labels) <= set(declared.texts) or not all(map(str.isdecimal, labels)):
        return number_classes(labels)
    return np.array(labels, np.int64), distinct_names(declared.texts)


def _listing(images: Column, table: Table, declared: Column | None, settings: DataSettings) -> Listing:
    _check_plain(table, images)
    whole = ArrayImages(table.name, _pixels(f"The array {images.name} of {table.name}", images.cells))
    table = _columns_beside(images, table, settings)
    rows = row_labels(table, (), settings)
    ids = group_ids(table, settings.group_column, rows.column)
    sources: dict[str, Source] = {}
    for split, of_split in rows.splits.items():
        sources[split] = SomeRows(table.name, whole, of_split, *_numbered([rows.labels[r] for r in of_split], declared))
        sources[split].group_ids = {name: own[of_split] for name, own in ids.items()}
    return Listing(sources, rows.evidence, rows.warnings)


def array_listing(path: Path, settings: DataSettings) -> Listing:
    file = read_arrays(path)
    declared = _class_list(file)
    tables = _by_split(path, (array for array in file.columns if array is not declared))
    found = {split: images for split, table in tables.items() if (images := _images_in(table, settings)) is not None}
    if not found:
        raise TstError(
            f"{path} has no array of images, only: {some(file.header, 12)}. Name one such as images or train_images, "
            "of (images, height, width) or (images, height, width, 3). "
            "Predictions go with a folder from `tst calibrate --predictions`."
        )
    if list(found) == [None]:
        return _listing(found[None], tables[None], declared, settings)
    if settings.group_column is None and None in tables and (loose := group_columns(tables[None].header, None)):
        raise TstError(f"{loose[0]} in {path} belongs to no split. Save one for each, such as train_{loose[0]}.")
    whole = Listing({}, "in arrays that are named for their splits")
    for split, images in found.items():
        if split is None or len(tables[split].columns) == 1:
            reason = "they have no labels" if split else "not named train, val or test"
            whole.warnings.append(f"Leaving out the {images.name} of {tables[split].name}: {reason}.")
        else:
            whole.add(split, _listing(images, tables[split], declared, replace(settings, split_column="none")))
    return whole
