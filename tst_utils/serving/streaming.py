"""Answers to a stream of images, in its order. Threads decode ahead while the network runs."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tst_utils.data.pixels import DamagedImage, Encoded, open_image
from tst_utils.data.preprocessing import Geometry
from tst_utils.machine import own_cores
from tst_utils.parallel import map_in_threads, taking_turns
from tst_utils.serving.postprocess import Prediction
from tst_utils.serving.served import Served


class Reading(NamedTuple):
    """What became of one image."""

    name: str
    remarks: list[str]
    problem: str | None = None
    """Why it cannot be used, after its name."""
    pixels: np.ndarray | None = None
    """Until the network has seen them."""
    prediction: Prediction | None = None


def read(image: Encoded | Image.Image, geometry: Geometry, unnamed: str) -> Reading:
    name = str(image) if isinstance(image, Path) else unnamed
    try:
        with taking_turns() if isinstance(image, Image.Image) else nullcontext():  # Threads may share a PIL image.
            rgb, remarks = open_image(image, geometry)
            return Reading(name, remarks, pixels=geometry.apply(rgb))
    except DamagedImage as error:
        return Reading(name, [], f"{name}: {error}")


def _read_ahead(images: Iterable[Encoded | Image.Image], geometry: Geometry, ahead: int) -> Iterator[Reading]:
    def finish(item: Reading | partial[Reading]) -> Reading:
        return item if isinstance(item, Reading) else item()

    def begin(position: int, image: Encoded | Image.Image) -> Reading | partial[Reading]:
        """A PIL image is read at once, since its owner may close or change it before a thread gets to it."""
        task = partial(read, image, geometry, f"Image {position}")
        return task() if isinstance(image, Image.Image) else task

    return map_in_threads(finish, itertools.starmap(begin, enumerate(images)), own_cores(), ahead)


def _answered(served: Served, batch: list[Reading]) -> list[Reading]:
    if whole := {position: item.pixels for position, item in enumerate(batch) if item.pixels is not None}:
        verdicts = served.batch_verdicts(np.stack(list(whole.values())))
        for row, position in enumerate(whole):
            batch[position] = batch[position]._replace(pixels=None, prediction=verdicts.prediction(row, served.classes))
    return batch


def answered(served: Served, images: Iterable[Encoded | Image.Image]) -> Iterator[Reading]:
    network = served.network
    readings = _read_ahead(images, served.preprocessing.geometry, ahead=2 * network.batch)
    batches = iter(lambda: list(itertools.islice(readings, network.batch)), [])
    return itertools.chain.from_iterable(map_in_threads(partial(_answered, served), batches, network.threads))
