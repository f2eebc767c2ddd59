"""Tables that list images by their paths or ids."""

import functools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tst_utils.config.input_settings import DataSettings
from tst_utils.config.names import locate_images
from tst_utils.data.columns import Column, Table, names_of
from tst_utils.data.image_files import each_image, has_image_suffix
from tst_utils.data.listing import Listing, NoLabels, case_twins, file_source, group_ids
from tst_utils.data.row_labels import RowLabels, row_labels
from tst_utils.data.table_files import read_table
from tst_utils.data.truth import SEVERAL
from tst_utils.data.vocabulary import ID_COLUMNS, PATH_COLUMNS, split_named
from tst_utils.errors import TstError, some
from tst_utils.system.console import warn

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
