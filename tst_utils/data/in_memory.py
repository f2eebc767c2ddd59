"""A program's own labelled images as `LabelledData`: their labels, classes, groups and splits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.config.inputs import DataSettings
from tst_utils.config.names import IN_MEMORY
from tst_utils.data.classes import number_classes
from tst_utils.data.columns import Column, Table, row_of
from tst_utils.data.given_images import (
    WITHOUT_TRANSFORM,
    as_decodable,
    image_and_fields,
    is_a,
    is_hugging_face,
    is_pair,
    items_of,
)
from tst_utils.data.image_tables import read_rows
from tst_utils.data.images import StoredImages
from tst_utils.data.labelled_data import LabelledData, NoLabels
from tst_utils.data.pixels import MAX_FILE_BYTES, DamagedImage, Decodable, decode
from tst_utils.data.predictions import written_labels
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.data.vocabulary import (
    SPLIT_NAMES,
    TRUTH_COLUMNS,
    column_key,
    distinct_names,
)
from tst_utils.errors import TstError, some
from tst_utils.storage.cache import files_digest
from tst_utils.storage.files import digest

READ_TWICE = 16  # A random flip passes so many images once in 65,000 times.


class GivenImages(StoredImages):
    """The images of a data set. It is read once for its labels, and again when they are decoded."""

    def __init__(self, name: str, data: Any, preprocessing: Preprocessing, column: str | None) -> None:
        self.name, self._preprocessing, self._column = name, preprocessing, column
        items: Any = items_of(data)
        has_rows = isinstance(items, Sequence | np.ndarray) or (
            is_hugging_face(items) and not is_a(items, "IterableDataset")
        )
        self._items: Any = items if has_rows else list(items)
        self.fields: list[dict[str, Any]] = []
        self.are_normalised = False
        self._contents: list[Path | str] = []
        for row in range(len(self._items)):
            image, fields = self._item(row)
            self.are_normalised |= isinstance(image, np.ndarray)
            self.fields.append({key: _plain(value) for key, value in fields.items()})
            self._contents.append(self._content(image, row))
        if not self.fields:
            raise TstError(f"There are no images in {name}.")
        if any(self._content(self._item(row)[0], row) != own for row, own in enumerate(self._contents[:READ_TWICE])):
            raise TstError(f"The images of {name} change each time, as under augmentation. {WITHOUT_TRANSFORM}.")

    def _item(self, row: int) -> tuple[Decodable, dict[str, Any]]:
        image, fields = image_and_fields(self._items[row], self._column)
        return as_decodable(image, self._preprocessing), fields

    def _content(self, image: Decodable, row: int) -> Path | str:
        if isinstance(image, Path | bytes):
            return image if isinstance(image, Path) else digest(image)
        try:
            return digest(np.ascontiguousarray(decode(image, self._preprocessing.geometry)[0]).data)
        except DamagedImage as error:
            raise TstError(f"{row_of(self.name, row)}: {error}") from error

    def encoded(self, rows: np.ndarray) -> Iterator[Decodable]:
        return (self._item(row)[0] for row in rows.tolist())

    def content_digest(self, rows: np.ndarray, cache: Path) -> str:
        contents = [self._contents[row] for row in rows]
        files = files_digest([own for own in contents if isinstance(own, Path)], cache, MAX_FILE_BYTES)
        return digest(files, [None if isinstance(own, Path) else own for own in contents])

    def describe(self, row: int) -> str:
        return str(own) if isinstance(own := self._contents[row], Path) else super().describe(row)


def _plain(value: Any) -> Any:
    """A label or an id as a Python value. Anything larger, such as a mask, is dropped."""
    if getattr(value, "ndim", None) in (0, 1):
        value = value.tolist()
    if isinstance(value, list) and all(isinstance(entry, int | float) for entry in value):
        return value
    return value if isinstance(value, str | int | float) else None


def _declared_classes(data: Any, column: str) -> list[str] | None:
    """The names that a data set gives its labels' numbers. A DataLoader and a Subset have them from theirs."""
    if is_hugging_face(data):
        return getattr((data.features or {}).get(column), "names", None)
    if is_a(data, "ConcatDataset"):
        first, *others = (_declared_classes(part, column) for part in data.datasets)
        if any(other != first for other in others):
            raise TstError("The parts of the ConcatDataset number their classes differently. Give (images, names).")
        return first
    if getattr(data, "target_transform", None):  # Its `classes` are for the numbers before that.
        return None
    if isinstance(names := getattr(data, "classes", None), list | tuple) and all(isinstance(own, str) for own in names):
        return list(names)
    return _declared_classes(data.dataset, column) if hasattr(data, "dataset") else None


def _read_split(name: str, data: Any, preprocessing: Preprocessing, settings: DataSettings) -> LabelledData:
    data, labels = data if is_pair(data) else (data, None)
    images, place = GivenImages(name, data, preprocessing, settings.path_column), partial(row_of, name)
    cells: dict[str, list[Any]] = {key: [fields.get(key) for fields in images.fields] for key in images.fields[0]}
    if labels is not None:
        cells = {"label": written_labels(labels)}
        if len(cells["label"]) != len(images.fields):
            raise TstError(f"There are {len(images.fields):,} images and {len(cells['label']):,} labels.")
    columns = [
        Column(key, _array(values), place) for key, values in cells.items() if set(map(type, values)) != {type(None)}
    ]
    if not columns:
        raise NoLabels(f"There are no labels in {name}. Give (images, labels), or a data set with a label for each.")
    rows = read_rows(Table(name, columns), (), settings)
    names = None if labels is not None else _declared_classes(data, rows.column.name)
    if names and all(label.isdecimal() for label in filter(None, rows.labels)):
        read = rows.labelled_data(images, lambda own: (np.array(own, np.int64), distinct_names(names)))
    else:
        read = rows.labelled_data(images, number_classes)
    if _loses_a_transform(data):
        read.evidence += ", and read without its transform"
    if images.are_normalised:
        read.warnings.append(
            f"The tensors of {name} are already normalised, so they are taken as they are. New photos get the model's "
            "own resizing and crop, so the promise holds only if the tensors got those too."
        )
    return read


def _loses_a_transform(data: Any) -> bool:
    if hasattr(data, "dataset"):
        return _loses_a_transform(data.dataset)
    return is_hugging_face(data) and getattr(data, "format", {}).get("type") == "custom" and items_of(data) is not data


def _array(values: list[Any]) -> np.ndarray:
    is_uniform = len({(type(value), np.shape(value)) for value in values}) == 1
    return np.array(values) if is_uniform else np.fromiter(values, object)


def has_labels(data: Any, settings: DataSettings) -> bool:
    """Whether the data brings labels, by its form or by its first item."""
    if isinstance(data, Mapping) or is_pair(data) or settings.label_column:
        return True
    fields = image_and_fields(next(iter(items_of(data)), None), settings.path_column)[1]
    return any(column_key(name) in TRUTH_COLUMNS and value is not None for name, value in fields.items())


def read_in_memory(data: Any, preprocessing: Preprocessing, settings: DataSettings) -> LabelledData:
    """Labelled images, or a mapping such as a `DatasetDict` from the names of splits to those."""
    if not isinstance(data, Mapping):
        return _read_split(IN_MEMORY, data, preprocessing, settings)
    whole, one_split = LabelledData({}, ""), replace(settings, split_column="none")
    for name, own in data.items():
        if (split := SPLIT_NAMES.get(str(name).lower())) is None or split in whole.sources:
            raise TstError(f"The splits must be named train, val and test, each once, and not {some(list(data))}.")
        whole.add(split, read := _read_split(f"{IN_MEMORY} ({name})", own, preprocessing, one_split))
        whole.evidence = f"{read.evidence}, in splits by their names"
    return whole
