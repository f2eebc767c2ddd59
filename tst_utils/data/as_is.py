"""The plain reader behind --as-is: every folder and every label is a class, and only exact names give splits.

Runs at format version 1 have their classes and splits from it, so its results must never change.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tst_utils.config.inputs import DataSettings
from tst_utils.data.columns import Column, Table
from tst_utils.data.folder_tables import NO_CLASS_FOLDERS, names_a_column
from tst_utils.data.folders import FolderScan, files_by_split
from tst_utils.data.hub import image_column_type, read_hub, read_parquet, split_of_shard
from tst_utils.data.image_tables import RowLabels, find_labels, listed_files, path_column, read_image_arrays
from tst_utils.data.images import ImageFiles
from tst_utils.data.labelled_data import LabelledData
from tst_utils.data.labels import refuse_unlabelled
from tst_utils.data.pixels import has_image_suffix
from tst_utils.data.tables import ARRAY_SUFFIXES, read_table
from tst_utils.data.vocabulary import LABEL_COLUMNS, SPLIT_NAMES, TRUTH_COLUMNS
from tst_utils.errors import TstError
from tst_utils.parallel import Processes

AS_IS_SETTINGS = DataSettings(as_is=True)
"""How built-in data and OOD images are read."""


def read_path_as_is(path: Path, settings: DataSettings) -> LabelledData:
    if path.is_dir():
        return _read_folder(path, settings)
    if path.suffix.lower() == ".parquet" and image_column_type(path, settings):
        return read_parquet_as_is([path], settings)
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return read_image_arrays(path, settings, _read_rows)
    table = read_table(path, settings)
    paths = path_column(table, settings)
    rows = _read_rows(table, [paths], settings)
    return rows.labelled_data(ImageFiles(table.name, listed_files(paths, path, settings)))


def read_parquet_as_is(files: Sequence[Path], settings: DataSettings) -> LabelledData:
    return read_parquet(files, settings, _read_arrow_rows, split_of_shard)


def read_hub_as_is(
    location: str, splits: Collection[str], cache: Path, processes: Processes, settings: DataSettings
) -> LabelledData:
    return read_hub(location, splits, cache, processes, settings, _read_arrow_rows)


def _read_folder(folder: Path, settings: DataSettings) -> LabelledData:
    scan = FolderScan(folder, has_image_suffix)
    root = scan.top
    if not root.subfolders and scan.parquet_files:
        return read_parquet_as_is(scan.parquet_files, settings)
    if names_a_column(settings):
        raise TstError(
            f"--as-is reads no table in {folder}, so a flag cannot name a column. Give the table as the data."
        )
    if not root.subfolders:
        raise TstError(f"{folder} {NO_CLASS_FOLDERS}")
    named = [inside for inside in root.subfolders if inside.name.lower() in SPLIT_NAMES]
    splits = scan.split_folders(root, named, [inside for inside in named if inside.subfolders])
    parents = splits or {"train": root}
    classes = {split: scan.class_folders(parent, settings.class_level) for split, parent in parents.items()}
    data = scan.labelled_data(root, splits, files_by_split(classes, settings))
    scan.warn_of_unlabelled_splits(data)
    return data


def _read_rows(table: Table, images: Collection[Column], settings: DataSettings) -> RowLabels:
    """Each row's label as it is written, and its split from a column that is named `split` or by a flag."""
    column, taken = find_labels(table if settings.label_column else _without_rivals(table), images, settings)
    labels = _labels(column, table.is_text)
    if not settings.skip_unlabelled:
        refuse_unlabelled(column, labels, {""})
    return RowLabels(table, column, labels, [own for own in table.columns if own not in (*images, *taken)], settings)


def _read_arrow_rows(table: Table, images: Collection[Column], settings: DataSettings) -> RowLabels:
    """The rows of parquet files or Hub data, where a column gives splits only if a flag names it."""
    return _read_rows(table, images, replace(settings, split_column=settings.split_column or "none"))


def _without_rivals(table: Table) -> Table:
    """The table with only its first column of a usual name for labels, so that no other can disagree with that."""
    if (first := table.find(LABEL_COLUMNS)) is None:
        return table
    return replace(table, columns=[own for own in table.columns if own is first or own.key not in TRUTH_COLUMNS])


def _labels(column: Column, is_text: bool) -> list[str]:
    if isinstance(column.cells, np.ndarray):
        return column.texts
    if not is_text:
        return ["" if value is None or value == -1 else str(value) for value in column.values()]
    cells = [" ".join(cell.split()) for cell in column.texts]
    numbers = [re.fullmatch(r"(\d+)(?:[.,]0+)?", cell) for cell in cells]
    return [number[1] for number in numbers if number] if all(numbers) else cells
