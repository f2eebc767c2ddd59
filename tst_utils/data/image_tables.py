"""Tables with a row for each image: their labels and splits, and the files that they list or the arrays that they hold.

Parquet files and Hub data take the same way: `read_rows`, then `labelled_data`.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from tst_utils.config.inputs import DataSettings
from tst_utils.config.names import locate_images
from tst_utils.console import warn
from tst_utils.data.classes import Numbering, case_twins, number_classes
from tst_utils.data.columns import Column, Table, names_of, row_of
from tst_utils.data.groups import group_columns
from tst_utils.data.images import ImageArray, ImageFiles, Source, StoredImages
from tst_utils.data.labelled_data import LabelledData, NoLabels, group_ids
from tst_utils.data.labels import SEVERAL, from_one_hot, label_columns, labels_in, missing_labels, refuse_unlabelled
from tst_utils.data.pixels import each_image, has_image_suffix
from tst_utils.data.tables import read_arrays, read_table
from tst_utils.data.vocabulary import (
    ID_COLUMNS,
    IMAGE_COLUMNS,
    IMAGES_FOLDERS,
    NOT_A_CLASS,
    PATH_COLUMNS,
    SPLIT_COLUMNS,
    SPLIT_NAMES,
    TRUTH_COLUMNS,
    column_key,
    distinct_names,
    split_named,
    words_of,
)
from tst_utils.errors import TstError, some

OR_AS_IS = ", or --as-is if that is a class"
YES, NO = ("true", "1", "1.0", "yes"), ("false", "0", "0.0", "no")
RELABELLED_SHARE = 0.02  # Up to this, an image in two rows with two labels is a slip.
IMAGE_ARRAYS = (*IMAGE_COLUMNS, *IMAGES_FOLDERS, "x")
CLASS_ARRAYS = ("classes", "class_names", "label_names")  # A further name would change the classes of stored runs.


class RowLabels:
    """The label and the split of each row of a table."""

    def __init__(
        self, table: Table, column: Column, labels: list[str], others: Sequence[Column], settings: DataSettings
    ) -> None:
        """`labels` are those of `column`, and empty where a row has none. `others` give neither images nor labels."""
        self.table, self.column, self.labels, self.settings = table, column, labels, settings
        split, labelled = split_column(table, others, settings), np.array([label != "" for label in labels])
        self.evidence, self.warnings = _evidence(table, column, split), []
        if not labelled.any():
            raise NoLabels(f"{table.name} has no row with a label.")
        if not labelled.all():
            self.warnings.append(f"Leaving out {np.sum(~labelled):,} rows of {table.name} that have no label.")
        if split is None and not settings.split_column and (unused := list(filter(_may_give_splits, others))):
            self.warnings.append(
                f"The column {names_of(unused)} of {table.name} is not taken for the splits. "
                "For that, it must say train, val or test in every row."
            )
        self.labelled = np.flatnonzero(labelled)
        self.splits = (np.full(len(labels), "train") if split is None else _splits_in(split))[labelled]
        """The split of each of the `labelled` rows."""

    def labelled_data(self, images: StoredImages, numbering: Numbering = number_classes) -> LabelledData:
        """The splits of `images`, which has an image for each row."""
        is_named = bool(self.settings.label_column) or self.column.key in TRUTH_COLUMNS
        data = LabelledData({}, self.evidence, self.warnings, labels_guessed=not is_named)
        ids = group_ids(self.table, self.settings.group_column, self.column)
        for split in dict.fromkeys(self.splits.tolist()):
            rows = self.labelled[self.splits == split]
            source = data.sources[split] = Source(images, *numbering([self.labels[row] for row in rows]), rows)
            source.group_ids = {name: own[rows] for name, own in ids.items()}
        return data


RowReader = Callable[[Table, Collection[Column], DataSettings], RowLabels]
"""`read_rows`, or its plain counterpart in `as_is`."""


def read_rows(table: Table, images: Collection[Column], settings: DataSettings) -> RowLabels:
    """Each row's label and split. `images` are the columns that give the images."""
    column, taken = find_labels(table, images, settings)
    labels = labels_in(column)
    missing = missing_labels(labels)
    if not settings.skip_unlabelled:
        refuse_unlabelled(column, labels, missing, OR_AS_IS if "" not in missing else "")
    _check_one_label_each(column, labels)
    others = [other for other in table.columns if other not in (*images, *taken)]
    return RowLabels(table, column, ["" if label in missing else label for label in labels], others, settings)


def find_labels(table: Table, images: Collection[Column], settings: DataSettings) -> tuple[Column, list[Column]]:
    """The labels, and the columns that they take up. Without a telling name: one-hot columns, or the only one left."""
    chosen = table.chosen(settings.label_column, "--label-column") if settings.label_column else []
    if len(chosen) < 2 and (named := label_columns(table, settings)):
        return named[0], named[:1]
    others = [column for column in table.columns if column not in images]
    marks = chosen or [column for column in others if column.is_yes_or_no]
    if not chosen and not np.all(sum(np.asarray(column.numbers) for column in marks) == 1):  # Else `train` is a class.
        split = split_column(table, others, settings)
        others = [other for other in others if other is not split and other.key not in (*NOT_A_CLASS, *ID_COLUMNS)]
        marks = [column for column in others if column.is_yes_or_no]
    if len(marks) > 1:
        return from_one_hot(marks, [column.name for column in marks]), marks
    if len(others) == 1 and (not table.has_header or 2 * len(set(others[0].texts)) <= len(others[0])):
        return others[0], others
    raise NoLabels(
        f"{table.name} has no column named label, only: {some(table.header, 12)}. Name one with --label-column."
    )


def _check_one_label_each(column: Column, labels: list[str]) -> None:
    """Refuse measurements, and a label made of other labels, as `cat|dog` is. Each would pass for a class."""
    distinct = set(labels)
    if column.has_fractions and not column.is_matrix and 2 * len(distinct) > len(labels):
        raise TstError(f"{column.name} holds measurements, and not classes. Name the classes with --label-column.")
    for label in sorted(distinct):
        listed = [part.strip() for part in re.split(r"[|;]|,(?! )", label)]
        joined = [part for part in re.split(r"\s*[,+&/]\s*" if re.search("[,+&/]", label) else " ", label) if part]
        if (
            (len(listed) > 1 and not distinct.isdisjoint(listed))
            or (len(set(joined)) > 1 and distinct.issuperset(joined))
            or (len(joined) > 1 and column.key == "tags")
            or re.fullmatch(r"-?\d+( -?\d+)+", label)
        ):
            raise column.error(labels.index(label), f"'{label}' is several labels. {SEVERAL}. Keep one{OR_AS_IS}")


def split_column(table: Table, others: Sequence[Column], settings: DataSettings) -> Column | None:
    """The column that gives the splits: by the flag, by the name `split`, or the one of `others` that names several."""
    if settings.split_column:
        return None if settings.split_column == "none" else table.one_chosen(settings.split_column, "--split-column")
    if (named := table.find(["split"])) or settings.as_is:
        return named
    meanings = {column: set(_split_names(column).values()) for column in others if not column.is_matrix}
    found = [column for column, splits in meanings.items() if len(splits - {None}) > 1]
    found = [column for column in found if None not in meanings[column] or column.key in SPLIT_COLUMNS]
    if len(found) > 1:
        raise TstError(f"Each of {names_of(found)} in {table.name} could give the splits. Choose with --split-column.")
    return found[0] if found else None


def _split_names(column: Column) -> dict[str, str | None]:
    """The split that each value of a column means: by its name, or by yes and no under a header such as `is_valid`."""
    values, marked = set(column.texts), split_named(column.name)
    if marked and all(value.lower() in (*YES, *NO) for value in values) and not _means_usable(column):
        other = "test" if marked == "train" else "train"
        return {value: marked if value.lower() in YES else other for value in values}
    return {value: split_named(value) for value in values}


def _means_usable(column: Column) -> bool:
    """Whether a column `valid` says yes too often to mean the validation split."""
    return column.key in ("valid", "is_valid") and 2 * sum(cell.lower() in YES for cell in column.texts) > len(column)


def _may_give_splits(column: Column) -> bool:
    if column.key in SPLIT_COLUMNS or split_named(column.name):
        return True
    return not column.is_matrix and len({value.lower() for value in set(column.texts)} & SPLIT_NAMES.keys()) > 1


def _splits_in(column: Column) -> np.ndarray:
    meaning = _split_names(column)
    if unknown := [value for value, split in meaning.items() if split is None]:
        row = min(map(column.texts.index, unknown))
        problem = f"the split is '{column.texts[row]}', not train, val or test"
        raise column.error(row, f"{problem}. Rename it, or pass --split-column none to have new splits made")
    return np.array([meaning[value] for value in column.texts])


def _evidence(table: Table, labels: Column, split: Column | None) -> str:
    if table.has_header or labels not in table.columns:
        return f"labelled by {labels.name}" + (f". The column {split.name} gives the splits" if split else "")
    # Its columns have letters for names, which its author has never seen.
    evidence = f"labelled by column {table.columns.index(labels) + 1}"
    return evidence + (f". Column {table.columns.index(split) + 1} gives the splits" if split else "")


# Tables that list image files by their paths or ids.


def read_image_list(path: Path, settings: DataSettings) -> LabelledData:
    table = read_table(path, settings)
    paths = path_column(table, settings)
    rows = read_rows(table, [paths], settings)
    files = listed_files(paths, path, settings)
    _check_consistent_labels(rows, files)
    if not settings.split_column and np.all(rows.splits == "train"):  # Paths such as `test/1.jpg` may give splits.
        root = Path(os.path.commonpath(files))
        splits = [_split_of_path(files[row], root, rows.labels[row]) for row in rows.labelled]
        if len(set(splits)) > 1 and None not in splits:
            rows.splits = np.array(splits)
            rows.evidence += ". The images' folders give the splits"
    return rows.labelled_data(ImageFiles(table.name, files))


def add_group_ids(data: LabelledData, path: Path, settings: DataSettings) -> None:
    """Give the images of class folders the ids that a table beside them has, if it has any."""
    try:
        table = read_table(path, settings)
    except TstError:  # Any text file gets here.
        return
    if not (ids := group_ids(table, settings.group_column)):
        return
    try:
        files = listed_files(path_column(table, settings), path, settings)
    except TstError as error:
        raise TstError(
            f"{error}\nThe table has the column {some(list(ids))}. --group-column none passes over it."
        ) from error
    row_of = {os.path.normpath(file): row for row, file in enumerate(files)}
    for source in data.sources.values():
        rows = np.array([row_of.get(os.path.normpath(source.describe(row)), -1) for row in range(len(source.labels))])
        for name, own in ids.items():
            source.group_ids = {**source.group_ids, name: np.where(rows < 0, source.group_ids.get(name, 0), own[rows])}


def path_column(table: Table, settings: DataSettings) -> Column:
    """The column that names the images: by the flag, by its name, by its values, or as a column of ids."""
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


def listed_files(column: Column, table: Path, settings: DataSettings) -> list[str]:
    """The file that each cell names. One that is missing keeps its place, and is reported with the damaged images."""
    if "" in column.texts:
        raise column.error(column.texts.index(""), f"the {column.name} column is empty")
    cells = [cell.replace("\\", "/") for cell in column.texts]
    folder = _images_folder(table, settings.images)
    files = [_file_at(folder, cell) for cell in cells]
    if any(map(os.path.isfile, files)):
        return files
    return _search_files(column, cells, folder, bool(settings.images), split_named(table.stem))


def _images_folder(table: Path, images: str | None) -> Path:
    if not images:
        return table.absolute().parent
    folder, here = table.absolute().parent / locate_images(images, table), Path(images)
    if not folder.is_dir():
        raise TstError(f"--images names {images}, which is no folder, here or beside the table.")
    if here.is_dir() and not here.samefile(folder):
        warn(f"--images names a folder both here and beside the table. Taking {folder}; a full path picks another.")
    return folder


def _file_at(folder: Path, relative: str) -> str:
    """The file at a path, whose accents macOS may have stored apart from their letters."""
    spellings = (unicodedata.normalize(form, relative) for form in ("NFC", "NFD"))
    candidates = [str(folder / os.path.expanduser(spelling)) for spelling in spellings]  # noqa: PTH111
    return next(filter(os.path.isfile, candidates), candidates[0])


def _search_files(
    column: Column, cells: Sequence[str], folder: Path, folder_was_named: bool, split: str | None
) -> list[str]:
    """For each cell, the one image under `folder` whose path ends as the cell does, with or without its extension."""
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
            found = [file for file in found if _split_of_path(file, folder) == split] or found
        if len(found) > 1:
            raise column.error(row, f"'{cell}' could be {some(found)}. Name the images' folder with --images")
        files.append(found[0] if found else None)
    if not any(files):
        problem = f"{folder / cells[0]} does not exist, nor does any other"
        raise column.error(0, f"{problem}. Paths count from the table's folder, or from --images")
    return [file or str(folder / cell) for file, cell in zip(files, cells, strict=True)]


def _check_consistent_labels(rows: RowLabels, files: Sequence[str]) -> None:
    """Refuse two cases of one label, and a table that gives images several labels in several rows."""
    if twins := case_twins(rows.labels):
        problem = f"'{twins[1]}' and '{twins[0]}' differ only in case. Spell each class one way, or pass --as-is"
        raise rows.column.error(rows.labels.index(twins[1]), problem)
    first_label = dict(zip(reversed(files), reversed(rows.labels), strict=True))
    relabelled = [row for row, file in enumerate(files) if first_label[file] != rows.labels[row]]
    if len(relabelled) > RELABELLED_SHARE * len(files):
        problem = f"{files[relabelled[0]]} has another label in an earlier row. {SEVERAL}. Keep one row an image"
        raise rows.column.error(relabelled[0], problem)


_split_of_folder = lru_cache(split_named)


def _split_of_path(file: str, root: Path, label: str = "") -> str | None:
    """The split that the first such folder below `root` is named like, unless that folder is the image's class."""
    folders = file.removeprefix(str(root)).split("/")[:-1]
    return next(filter(None, (_split_of_folder(name) for name in folders if name != label)), None)


# Files of arrays: MedMNIST's `train_images` and `train_labels`, Keras's `x_test`, or one pair.


def read_image_arrays(path: Path, settings: DataSettings, row_reader: RowReader = read_rows) -> LabelledData:
    file = read_arrays(path)
    class_list = _class_list(file)
    tables = _tables_by_split(path, (array for array in file.columns if array is not class_list))
    found = {split: images for split, table in tables.items() if (images := _images_in(table, settings)) is not None}
    if not found:
        raise TstError(
            f"{path} has no array of images, only: {some(file.header, 12)}. Name one such as images or train_images, "
            "of (images, height, width) or (images, height, width, 3). "
            "Predictions go with a folder from `tst calibrate --predictions`."
        )

    def read(split: str | None, settings: DataSettings) -> LabelledData:
        array, table = found[split], tables[split]
        images = ImageArray(table.name, _pixels(array, table))
        rows = row_reader(_columns_beside(array, table, settings), (), settings)
        return rows.labelled_data(images, partial(_number_classes, class_list))

    if list(found) == [None]:
        return read(None, settings)
    if settings.group_column is None and None in tables and (loose := group_columns(tables[None].header, None)):
        raise TstError(f"{loose[0]} in {path} belongs to no split. Save one for each, such as train_{loose[0]}.")
    data = LabelledData({}, "in arrays that are named for their splits")
    for split, array in found.items():
        if split is None or len(tables[split].columns) == 1:
            reason = "they have no labels" if split else "not named train, val or test"
            data.warnings.append(f"Leaving out the {array.name} of {tables[split].name}: {reason}.")
        else:
            data.add(split, read(split, replace(settings, split_column="none")))
    return data


def _class_list(file: Table) -> Column | None:
    """The array that names the labels' numbers. One of such a name that repeats itself has each image's class."""
    for array in file.all_named(CLASS_ARRAYS):
        _refuse_pickled(array, file)
        if 2 * len(set(array.texts)) > len(array):
            return array
    return None


def _number_classes(class_list: Column | None, labels: list[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    if class_list is None or set(labels) <= set(class_list.texts) or not all(map(str.isdecimal, labels)):
        return number_classes(labels)
    return np.array(labels, np.int64), distinct_names(class_list.texts)


def _tables_by_split(path: Path, arrays: Iterable[Column]) -> dict[str | None, Table]:
    """Each split's arrays, in which `val_labels` is the `labels` of val. Those of no split are under None."""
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
    """The array of images: by the flag, by its name, or as the only one with more than two dimensions."""
    if settings.path_column:
        return table.find([column_key(settings.path_column)])
    deep = [array for array in table.columns if array.cells.ndim > 2]
    found = [array for array in table.all_named(IMAGE_ARRAYS) if array in deep or not len(array)] or deep
    if len(found) > 1:
        raise TstError(f"Each of {names_of(found)} in {table.name} could be the images. Choose with --path-column.")
    return found[0] if found else None


def _pixels(array: Column, table: Table) -> np.ndarray:
    """The images as Pillow takes them: gray of 8 or 16 bits, or colour of 8 with the channels last."""
    _refuse_pickled(array, table)
    values, name = array.cells, f"The array {array.name} of {table.name}"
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


def _columns_beside(images: Column, table: Table, settings: DataSettings) -> Table:
    """The arrays with a value an image. Labels, splits and groups must be among them, and others need not."""
    groups = [] if settings.group_column else group_columns(table.header, None)
    needed = (*TRUTH_COLUMNS, "split", *map(column_key, (*settings.named_columns, *groups)))
    for array in table.all_named(needed):
        _refuse_pickled(array, table)
        if array is not images and (len(array) != len(images) or array.cells.ndim > 2):
            raise TstError(
                f"{table.name} has {len(images):,} images, and {array.name} of shape {array.cells.shape}. "
                "It must have one value an image."
            )
    columns = [array for array in table.columns if len(array) == len(images) and array.cells.ndim < 3]
    return replace(table, columns=columns)


def _refuse_pickled(array: Column, table: Table) -> None:
    if array.cells.dtype == object:
        raise TstError(
            f"The array {array.name} of {table.name} is pickled, and loading it could run code. "
            "Save plain arrays of numbers or text, with all images at one size."
        )
