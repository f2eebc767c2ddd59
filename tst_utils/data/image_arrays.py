"""Labelled images in a file of arrays: MedMNIST's `train_images` and `train_labels`, Keras's `x_test`, or one pair."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from tst_utils.config.inputs import DataSettings
from tst_utils.data.classes import number_classes
from tst_utils.data.columns import Column, Table, names_of, row_of
from tst_utils.data.groups import group_columns
from tst_utils.data.image_tables import RowReader, read_rows
from tst_utils.data.images import StoredImages, fingerprints_of
from tst_utils.data.listing import LabelledData
from tst_utils.data.tables import read_arrays
from tst_utils.data.vocabulary import (
    IMAGE_COLUMNS,
    IMAGES_FOLDERS,
    TRUTH_COLUMNS,
    column_key,
    distinct_names,
    split_named,
    words_of,
)
from tst_utils.errors import TstError, some
from tst_utils.storage.files import digest

IMAGE_ARRAYS = (*IMAGE_COLUMNS, *IMAGES_FOLDERS, "x")
CLASS_ARRAYS = ("classes", "class_names", "label_names")  # A further name would change the classes of stored runs.


class ArrayImages(StoredImages):
    """An array of images. They are resized as files are."""

    def __init__(self, name: str, pixels: np.ndarray) -> None:
        self.name, self._pixels = name, pixels

    def encoded(self, rows: np.ndarray) -> Iterable[Image.Image]:
        return (Image.fromarray(self._pixels[row]) for row in rows)

    def content_digest(self, rows: np.ndarray, cache: Path) -> str:
        return digest(self._pixels.shape[1:], fingerprints_of(self._pixels[row] for row in rows).data)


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
        images = ArrayImages(table.name, _pixels(array, table))
        rows = row_reader(_columns_beside(array, table, settings), (), settings)
        return rows.labelled_data(images, settings, partial(_number_classes, class_list))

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
