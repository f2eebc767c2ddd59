"""Images that a program holds: lists, arrays, torch and Hugging Face data sets, and DataLoaders.

Those libraries' objects are known by their attributes, so that a light install needs neither.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tst_utils.data.pixels import Decodable
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.data.vocabulary import (
    IMAGE_COLUMNS,
    PATH_COLUMNS,
)
from tst_utils.errors import TstError, first_line, some

IMAGE_FIELDS = (*IMAGE_COLUMNS, "pixel_values", *PATH_COLUMNS)
ROUNDING = 0.25  # In grey levels. Enough for float16, and a wrong mean or deviation passes it at once.
LONGEST_ITEM = 3  # Such as (image, label, index).
WHOLE_SET_SAMPLERS = ("SequentialSampler", "RandomSampler", "DistributedSampler")
WITHOUT_TRANSFORM = "Give the images without their transform: as paths, PIL images or uint8 arrays"


# One image


def _is_stored_image(value: Any) -> bool:
    """Whether it is an image as `datasets` stores one."""
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}


def as_decodable(image: Any, preprocessing: Preprocessing) -> Decodable:
    """An image that a program gave, as `decode` takes it."""
    if _is_stored_image(image):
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
        if values.shape[:2] == size != preprocessing.geometry.resized(*size):
            raise TstError(
                "An image has floats of 0 to 1 in the model's input size, so it may or may not be cropped already. "
                f"{WITHOUT_TRANSFORM}. Or normalise them too."
            )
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
        try:
            return self.dataset[self.rows[position]]
        except OSError as error:
            problem = f"The data set cannot read its row {self.rows[position]}: {first_line(error)}"
            raise TstError(f"{problem}. Remove that image, or give the paths.") from error

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))


def is_pair(data: Any) -> bool:
    """Whether it is (images, labels), and not a set of two images or two items."""
    if not (isinstance(data, tuple | list) and len(data) == 2):
        return False
    images, labels = data
    if isinstance(images, tuple | list):
        return len(images) > LONGEST_ITEM or (isinstance(data, tuple) and isinstance(images, list))
    if hasattr(images, "ndim"):
        return images.ndim == 4 or np.ndim(labels) == 1
    return isinstance(images, Iterable) and not isinstance(images, str | bytes | Mapping)


def is_a(data: Any, name: str) -> bool:
    """Whether its class, or one that it inherits from, has this name."""
    return any(kind.__name__ == name for kind in type(data).__mro__)


def is_hugging_face(data: Any) -> bool:
    return hasattr(data, "with_format") and hasattr(data, "features")


def _items_of_loader(loader: Any) -> Iterable[Any]:
    """The items that a DataLoader draws from, each once. Its shuffling and its dropped last batch do not count."""
    sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler if loader.batch_sampler is None else None)
    if is_a(sampler, "WeightedRandomSampler"):
        return _Rows(items_of(loader.dataset), np.flatnonzero(sampler.weights).tolist())
    if is_a(loader.dataset, "IterableDataset") or type(sampler).__name__ in WHOLE_SET_SAMPLERS:
        return items_of(loader.dataset)
    rows = itertools.chain.from_iterable(loader.batch_sampler) if sampler is None else sampler
    return _Rows(items_of(loader.dataset), sorted(set(map(int, rows))))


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


def _is_untransformed(folder: Any) -> bool:
    return (
        not (folder.transform or folder.target_transform) and getattr(folder.loader, "__name__", "") == "default_loader"
    )


def items_of(data: Any) -> Iterable[Any]:
    """The items of a data set in its own order, as raw as they can be had."""
    if hasattr(data, "batch_sampler") and hasattr(data, "dataset"):
        return _items_of_loader(data)
    if is_hugging_face(data):
        return _items_of_hugging_face(data)
    if type(data).__name__ == "Subset":
        return _Rows(items_of(data.dataset), list(map(int, data.indices)))
    if type(data).__name__ == "ImageFolder" and _is_untransformed(data):
        return data.samples  # Its files, which are then read as a folder's are.
    if is_a(data, "DataFrame"):
        return data.to_dict("records")
    if hasattr(data, "__getitem__") and isinstance(data, Sized) and not isinstance(data, Iterable):
        return _Rows(data, range(len(data)))  # A torch Dataset, which need not raise IndexError at its end.
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        remedy = " Give one of its splits." if isinstance(data, Mapping) else ""
        raise TstError(f"Expected a list of images or a data set, not {type(data).__name__}.{remedy}")
    if getattr(data, "ndim", 1) == 3 and {data.shape[0], data.shape[2]} & {3}:  # type: ignore[attr-defined]
        raise TstError("Expected many images, and this array may be one. Put its image or images in a list.")
    return data


def image_and_fields(item: Any, column: str | None = None) -> tuple[Any, dict[str, Any]]:
    """An item's image, and its other values by name."""
    if isinstance(item, tuple | list) and item and not isinstance(item[0], int | float | list):
        return item[0], dict(zip(["label"], item[1:], strict=False))
    if not isinstance(item, Mapping) or _is_stored_image(item):
        return item, {}
    keys = {str(key).lower(): key for key in item}
    found = [keys[name] for name in ([column.lower()] if column else IMAGE_FIELDS) if name in keys]
    by_type = [key for key, value in item.items() if isinstance(value, Image.Image) or _is_stored_image(value)]
    if not (found := found or by_type * (len(by_type) == 1 and not column)):
        raise TstError(f"The data has no column named {column or 'image'}, only: {some(list(item), 12)}. Rename one.")
    return item[found[0]], {str(key): value for key, value in item.items() if key not in found}


def each_given_image(data: Any, preprocessing: Preprocessing, column: str | None = None) -> Iterator[Decodable]:
    """The images of any data, one at a time and without their labels."""
    items = items_of(data[0] if is_pair(data) else data)
    return (as_decodable(image_and_fields(item, column)[0], preprocessing) for item in items)
