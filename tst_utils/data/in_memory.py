"""Images that a program holds: lists, arrays, torch and Hugging Face data sets, and DataLoaders.

Those libraries' objects are known by their attributes, so that a light install needs neither.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tst_utils.config.inputs import DataSettings
from tst_utils.config.names import IN_MEMORY
from tst_utils.data.classes import number_classes
from tst_utils.data.columns import Column, Table, row_of
from tst_utils.data.image_tables import read_rows
from tst_utils.data.images import StoredImages
from tst_utils.data.labelled_data import LabelledData, NoLabels
from tst_utils.data.pixels import MAX_FILE_BYTES, DamagedImage, Decodable, decode
from tst_utils.data.predictions import written_labels
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.data.vocabulary import (
    IMAGE_COLUMNS,
    PATH_COLUMNS,
    SPLIT_NAMES,
    TRUTH_COLUMNS,
    column_key,
    distinct_names,
)
from tst_utils.errors import TstError, some
from tst_utils.storage.cache import files_digest
from tst_utils.storage.files import digest

IMAGE_FIELDS = (*IMAGE_COLUMNS, "pixel_values", *PATH_COLUMNS)
ROUNDING = 0.25  # In grey levels. Enough for float16, and a wrong mean or deviation passes it at once.
READ_TWICE = 16  # A random flip passes so many images once in 65,000 times.
WHOLE_SET_SAMPLERS = ("SequentialSampler", "RandomSampler", "WeightedRandomSampler", "DistributedSampler")
WITHOUT_TRANSFORM = "Give the images without their transform: as paths, PIL images or uint8 arrays"


# One image


def as_decodable(image: Any, preprocessing: Preprocessing) -> Decodable:
    """An image that a program gave, as `decode` takes it."""
    if isinstance(image, Mapping) and image.keys() == {"bytes", "path"}:  # As `datasets` stores it.
        image = image["bytes"] or image["path"]
    if isinstance(image, str | Path | bytes | Image.Image):
        return Path(image) if isinstance(image, str) else image
    is_tensor = hasattr(image, "detach")
    if is_tensor:
        image = (image.detach().float() if image.is_floating_point() else image).cpu().numpy()
    if not isinstance(image, np.ndarray):
        raise TstError(f"Expected a path, an image file's bytes, a PIL image or an array, not {type(image).__name__}.")
    pixels = _channels_last(image, is_tensor)
    if pixels.dtype.kind == "f":
        return _from_floats(np.broadcast_to(pixels, (*pixels.shape[:2], max(3, pixels.shape[2]))), preprocessing)
    if pixels.dtype != np.uint8:
        raise TstError(
            f"An image's array must be uint8, not {pixels.dtype}. Give a deeper one as a file or a PIL image."
        )
    return Image.fromarray(pixels[..., 0].copy() if pixels.shape[2] == 1 else pixels.copy())


def _channels_last(pixels: np.ndarray, is_tensor: bool) -> np.ndarray:
    """Where both ends could be the channels, torch has them first and NumPy last."""
    if pixels.ndim == 2 and pixels.size:
        return pixels[..., None]
    first, last = (pixels.ndim == 3 and pixels.size and pixels.shape[end] in (1, 3, 4) for end in (0, -1))
    if not (first or last):
        raise TstError(f"Expected an image of (height, width, 3) or (3, height, width), not {pixels.shape}.")
    return pixels.transpose(1, 2, 0) if first and (is_tensor or not last) else pixels


def _from_floats(values: np.ndarray, preprocessing: Preprocessing) -> Decodable:
    """The 8-bit image behind a float one, so that nothing is normalised twice.

    The model's own input shows in that undoing its normalisation gives whole grey levels. It is not cropped again.
    """
    size = preprocessing.geometry.size
    if values.shape == (*size, 3):
        levels = 255 * ((values[..., ::-1] if preprocessing.bgr else values) * preprocessing.std + preprocessing.mean)
        if np.abs(levels - (whole := levels.round().clip(0, 255))).max() < ROUNDING:
            return whole.astype(np.uint8)
    least, most = values.min(), values.max()
    if least >= 0 and most <= 1:
        return Image.fromarray((255 * values).round().astype(np.uint8))
    raise TstError(
        f"An image of {values.shape[0]} by {values.shape[1]} has floats from {least:.3g} to {most:.3g}. Those are "
        f"neither pixels of 0 to 1, nor 8-bit pixels as this model takes them: {size[0]} by {size[1]}, with the mean "
        f"{list(preprocessing.mean)} and the deviation {list(preprocessing.std)}. {WITHOUT_TRANSFORM}."
    )


# A set of them


@dataclass(frozen=True)
class _Rows(Sequence):
    """Some rows of a data set."""

    dataset: Any
    rows: Sequence[int]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: Any) -> Any:
        return self.dataset[self.rows[position]]

    def __iter__(self) -> Iterator[Any]:
        return (self.dataset[row] for row in self.rows)


def _is_pair(data: Any) -> bool:
    """Whether it is (images, labels), and not two images."""
    if not (isinstance(data, tuple) and len(data) == 2) or isinstance(data[0], str | bytes | tuple | Mapping):
        return False
    return isinstance(data[0], Iterable) and (getattr(data[0], "ndim", 4) == 4 or np.ndim(data[1]) == 1)


def _is_hugging_face(data: Any) -> bool:
    return hasattr(data, "with_format") and hasattr(data, "features")


def _is_stream(data: Any) -> bool:
    """Whether it is an IterableDataset of either library. Those have a `__getitem__` that gives no row."""
    return any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)


def _items_of_loader(loader: Any) -> Iterable[Any]:
    """The items that a DataLoader draws from, each once. Its shuffling and its dropped last batch do not count."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler if loader.batch_sampler is None else None)
    if _is_stream(loader.dataset) or type(sampler).__name__ in WHOLE_SET_SAMPLERS:
        return _items(loader.dataset)
    rows = itertools.chain.from_iterable(loader.batch_sampler) if sampler is None else sampler
    return _Rows(_items(loader.dataset), sorted(set(map(int, rows))))


def _items_of_hugging_face(dataset: Any) -> Iterable[Any]:
    """With a column of images, the rows without their transform: the model gets new photos without it too."""
    features = dataset.features or {}
    if columns := {name: kind for name, kind in features.items() if type(kind).__name__ == "Image"}:
        dataset = dataset.with_format(None)
        for name, kind in columns.items():
            dataset = dataset.cast_column(name, replace(kind, decode=False))
    elif "pixel_values" in features:  # Or they would be lists.
        dataset = dataset.with_format("torch")
    return dataset


def _items(data: Any) -> Iterable[Any]:
    """The items of a data set in its own order, as raw as they can be had."""
    if hasattr(data, "batch_sampler") and hasattr(data, "dataset"):
        return _items_of_loader(data)
    if _is_hugging_face(data):
        return _items_of_hugging_face(data)
    if hasattr(data, "__getitem__") and isinstance(data, Sized) and not isinstance(data, Iterable):
        return _Rows(data, range(len(data)))  # A torch Dataset, which need not raise IndexError at its end.
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        remedy = " Give one of its splits." if isinstance(data, Mapping) else ""
        raise TstError(f"Expected a list of images or a data set, not {type(data).__name__}.{remedy}")
    if getattr(data, "ndim", 1) == 3 and {data.shape[0], data.shape[2]} & {3}:  # type: ignore[attr-defined]
        raise TstError("Expected many images, and this array may be one. Put its image or images in a list.")
    return data


def _image_and_fields(item: Any, column: str | None = None) -> tuple[Any, dict[str, Any]]:
    """An item's image, and its other values by name."""
    if isinstance(item, tuple | list) and item and not isinstance(item[0], int | float | list):
        return item[0], dict(zip(["label"], item[1:], strict=False))
    if not isinstance(item, Mapping) or item.keys() == {"bytes", "path"}:
        return item, {}
    keys = {str(key).lower(): key for key in item}
    if not (found := [keys[name] for name in ([column.lower()] if column else IMAGE_FIELDS) if name in keys]):
        raise TstError(f"The data has no column named image, only: {some(list(item), 12)}. Name one with path_column.")
    return item[found[0]], {str(key): value for key, value in item.items() if key not in found}


def each_given_image(data: Any, preprocessing: Preprocessing) -> Iterator[Decodable]:
    """The images of any data, one at a time and without their labels."""
    items = _items(data[0] if _is_pair(data) else data)
    return (as_decodable(_image_and_fields(item)[0], preprocessing) for item in items)


class GivenImages(StoredImages):
    """The images of a data set. It is read once for its labels, and again when they are decoded."""

    def __init__(self, name: str, data: Any, preprocessing: Preprocessing, column: str | None) -> None:
        self.name, self._preprocessing, self._column = name, preprocessing, column
        items = _items(data)
        has_rows = isinstance(items, Sequence | np.ndarray) or (_is_hugging_face(items) and not _is_stream(items))
        self._items: Any = items if has_rows else list(items)
        self.fields: list[dict[str, Any]] = []
        self._contents: list[Path | str] = []
        for row in range(len(self._items)):
            image, fields = self._item(row)
            self.fields.append({key: _plain(value) for key, value in fields.items()})
            self._contents.append(self._content(image, row))
        if not self.fields:
            raise TstError(f"There are no images in {name}.")
        if any(self._content(self._item(row)[0], row) != own for row, own in enumerate(self._contents[:READ_TWICE])):
            raise TstError(f"The images of {name} change each time, as under augmentation. {WITHOUT_TRANSFORM}.")

    def _item(self, row: int) -> tuple[Decodable, dict[str, Any]]:
        image, fields = _image_and_fields(self._items[row], self._column)
        image = as_decodable(image, self._preprocessing)
        self.are_normalised = isinstance(image, np.ndarray)
        return image, fields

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
    if _is_hugging_face(data):
        return getattr((data.features or {}).get(column), "names", None)
    if isinstance(names := getattr(data, "classes", None), list | tuple) and all(isinstance(own, str) for own in names):
        return list(names)
    return _declared_classes(data.dataset, column) if hasattr(data, "dataset") else None


def _read_split(name: str, data: Any, preprocessing: Preprocessing, settings: DataSettings) -> LabelledData:
    data, labels = data if _is_pair(data) else (data, None)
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
    if images.are_normalised:
        read.warnings.append(
            f"The tensors of {name} are already normalised, so they are taken as they are. New photos get the model's "
            "own resizing and crop, so the promise holds only if the tensors got those too."
        )
    return read


def _array(values: list[Any]) -> np.ndarray:
    is_uniform = len({(type(value), np.shape(value)) for value in values}) == 1
    return np.array(values) if is_uniform else np.fromiter(values, object)


def has_labels(data: Any, settings: DataSettings) -> bool:
    """Whether the data brings labels, by its form or by its first item."""
    if isinstance(data, Mapping) or _is_pair(data) or settings.label_column:
        return True
    fields = _image_and_fields(next(iter(_items(data)), None), settings.path_column)[1]
    return any(column_key(name) in TRUTH_COLUMNS and value is not None for name, value in fields.items())


def read_in_memory(data: Any, preprocessing: Preprocessing, settings: DataSettings) -> LabelledData:
    """Labelled images, or a mapping such as a `DatasetDict` from the names of splits to those."""
    if not isinstance(data, Mapping):
        return _read_split(IN_MEMORY, data, preprocessing, settings)
    whole, one_split = LabelledData({}, "by the names of its splits"), replace(settings, split_column="none")
    for name, own in data.items():
        if (split := SPLIT_NAMES.get(str(name).lower())) is None or split in whole.sources:
            raise TstError(f"The splits must be named train, val and test, each once, and not {some(list(data))}.")
        whole.add(split, _read_split(f"{IN_MEMORY} ({name})", own, preprocessing, one_split))
    return whole
