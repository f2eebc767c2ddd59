"""The new images or predictions of a check, as a stream of the model's outputs. Nothing of them is cached."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.commands.check_log import logged_answers
from tst_utils.config.commands import CheckConfig
from tst_utils.config.inputs import LABEL_FLAGS, DataSettings, PredictionSettings, ScoreSettings
from tst_utils.config.names import IN_MEMORY, PredictionKind, locate_dataset
from tst_utils.console import Description, Notes, ignore, say
from tst_utils.data.class_columns import positions_in
from tst_utils.data.classes import outputs_of_classes
from tst_utils.data.folder_tables import has_metadata
from tst_utils.data.folders import possible_classes
from tst_utils.data.given_images import each_given_image
from tst_utils.data.groups import grouping_of
from tst_utils.data.images import BLOCK_IMAGES, Block, Source, decode_blocks
from tst_utils.data.in_memory import has_labels, read_in_memory
from tst_utils.data.labels import IGNORED
from tst_utils.data.pixels import ImageWarnings, each_image, is_image, loose_images, report_damaged
from tst_utils.data.predictions import (
    GivenPredictions,
    checked_labels,
    checked_values,
    counted_from,
    groups_note,
    groups_of,
    written_labels,
)
from tst_utils.data.splits import DatasetLoader, chosen_split
from tst_utils.data.user_data import is_archive, unpacked_folder
from tst_utils.errors import TstError, some
from tst_utils.evaluation.monitor import UNLABELLED, Batch, NewData, labels_among
from tst_utils.parallel import ALONE
from tst_utils.serving.log import Log
from tst_utils.serving.model import AnyModel, CalibratedModel, FittedCalibrator
from tst_utils.storage.cache import cache_root

ROUNDED_SHARE = 0.01

NameAndLabel = tuple[str, int]


def new_data(model: AnyModel, config: CheckConfig, values: Any, labels: Any, groups: Any, notes: Notes) -> NewData:
    """The data that `config` names, or else a program's own `values` with their `labels` and `groups`."""
    if isinstance(model, FittedCalibrator):
        if config.split:
            raise TstError("--split applies to labelled images, and this model takes predictions.")
        DataSettings.refuse(config, "applies to images, and this model takes predictions", but=LABEL_FLAGS)
        if values is None:
            return _predictions_in_file(model, config)
        return _predictions_in_memory(model, values, labels, config.kind, groups)
    if values is None:
        return _images_in_place(model, config, notes)
    values = list(values) if isinstance(values, Iterator) else values  # Its first item is read twice.
    if labels is None and not config.unlabelled and has_labels(values, config):
        in_memory = partial(read_in_memory, values, model.preprocessing)
        sources = replace(DatasetLoader.of(config, ALONE), in_memory=in_memory).sources(IN_MEMORY)
        data = _labelled_data(model, sources, config, notes)
    else:
        data = _images_in_memory(model, values, labels, config, notes)
    if groups is not None and len(groups := grouping_of(groups)) != data.count:
        raise TstError(f"There are {data.count:,} images and {len(groups):,} entries in `groups`.")
    return data if groups is None else replace(data, groups=groups)


# Images


def _images_in_place(model: CalibratedModel, config: CheckConfig, notes: Notes) -> NewData:
    data = locate_dataset(config.data)
    path = Path(data)
    if config.kind != "auto":
        raise TstError("This model takes images. Predictions go with a folder from `tst calibrate --predictions`.")
    if path.is_file() and not path.stat().st_size:
        raise TstError(f"{config.data} is empty, so there is nothing to check yet.")
    # With --label-column alone, a table of answers is one of images whose labels were corrected.
    if (config.labels or not config.label_column) and (log := Log.find(path, config)):
        ScoreSettings.refuse(config, "applies to predictions, and this is a log", but=LABEL_FLAGS)
        return logged_answers(model, log, config, notes)
    PredictionSettings.refuse(config, "applies to predictions or a log, and these are images", but=LABEL_FLAGS)
    if is_archive(path):
        path = unpacked_folder(path, cache_root(config.cache_dir))
    if is_image(path) and path.is_file():
        raise TstError(f"A check needs many images: give the folder, or ask `tst predict` about {config.data}.")
    unlabelled = _unlabelled_folder(model, path, config, notes) if path.is_absolute() and path.is_dir() else None
    if unlabelled:
        return unlabelled
    try:
        sources = DatasetLoader.of(config, ALONE).sources(data)
    except TstError as error:
        raise TstError(f"{error}\nThis model takes a folder of images, images with labels, or its own log.") from error
    return _labelled_data(model, sources, config, notes)


def _images_in_memory(model: CalibratedModel, images: Any, labels: Any, config: CheckConfig, notes: Notes) -> NewData:
    encoded = list(each_given_image(images, model.preprocessing, config.path_column))
    if not encoded:
        raise TstError("There are no images.")
    positions = np.full(len(encoded), UNLABELLED)
    if labels is not None:
        positions = positions_in(model.classes, written_labels(labels), None, "Image {}".format)
        positions[positions == IGNORED] = UNLABELLED
    if len(positions) != len(encoded):
        raise TstError(f"There are {len(encoded):,} images and {len(positions):,} labels.")
    names = (str(image) if isinstance(image, Path) else f"Image {row}" for row, image in enumerate(encoded))
    blocks = decode_blocks(encoded, len(encoded), model.preprocessing.geometry)
    batches = _batches(model, blocks, zip(names, positions.tolist(), strict=True), config.skip_damaged, notes)
    return NewData(len(encoded), labels is not None, batches)


def _unlabelled_folder(model: CalibratedModel, folder: Path, config: CheckConfig, notes: Notes) -> NewData | None:
    """A folder of unlabelled images. None if it has a folder named like a class, a table of labels or parquet files."""
    if not config.unlabelled and (config.label_column or has_metadata(folder)):
        return None
    names = [] if config.unlabelled else possible_classes(folder)
    numbered = [name for name in names if name.isdecimal()]
    matched = (
        output for some_names in (names, numbered) for output in outputs_of_classes(some_names, model.classes, ignore)
    )
    if any(output is not None for output in matched):
        if loose := next(loose_images(folder), None):
            raise TstError(
                f"{folder} has class folders, and beside them images such as {loose.name}. "
                "Move those, or pass --unlabelled to check all images without labels."
            )
        return None
    if not (count := sum(1 for _ in each_image(folder))):
        if any(folder.rglob("*.parquet")):
            return None
        raise TstError(f"{folder} holds no images.")
    if config.split:
        raise TstError(f"--split is for labelled data, and the images in {folder} count as unlabelled.")
    if names:
        notes.warn(f"No folder in {folder} ({some(names)}) is named like a class, so its images count as unlabelled.")
    to_decode, to_name = itertools.tee(itertools.islice(each_image(folder), count))
    blocks = decode_blocks(to_decode, count, model.preprocessing.geometry)
    entries = ((str(path), UNLABELLED) for path in to_name)
    return NewData(count, False, _batches(model, blocks, entries, config.skip_damaged, notes))


def _labelled_data(model: CalibratedModel, sources: dict[str, Source], config: CheckConfig, notes: Notes) -> NewData:
    source = sources[chosen_split(config.data, sources, config.split)]
    # The warnings alone: a job may take any note for a fault.
    notes.lines += [note for note in source.notes if not isinstance(note, Description)]
    labels = np.full(len(source.labels), UNLABELLED)
    if not config.unlabelled:
        labels = labels_among(model.classes, source.labels, source.classes, notes, config.data == IN_MEMORY)
    entries = ((source.describe(row), labels[row]) for row in range(len(labels)))
    batches = _batches(model, source.stream(model.preprocessing.geometry), entries, config.skip_damaged, notes)
    return NewData(len(labels), bool((labels != UNLABELLED).any()), batches, groups=source.groups)


def _batches(
    model: CalibratedModel, blocks: Iterable[Block], entries: Iterable[NameAndLabel], skip_damaged: bool, notes: Notes
) -> Iterator[Batch]:
    entries, problems, remarks, answered, start = iter(entries), [], ImageWarnings(), False, 0
    blocks, at_once = iter(blocks), math.ceil(model.backend.batch / BLOCK_IMAGES)  # A GPU's batch may take several.
    for block in map(Block.joined, iter(lambda: list(itertools.islice(blocks, at_once)), [])):
        of_block = list(itertools.islice(entries, len(block.pixels)))
        problems += [f"{of_block[position][0]}: {reason}" for position, reason in block.damaged.items()]
        for position, kinds in block.remarks.items():
            remarks.add(of_block[position][0], kinds)
        whole = [position for position in range(len(of_block)) if position not in block.damaged]
        if whole:
            names, labels = zip(*(of_block[position] for position in whole), strict=True)
            pixels, answered = block.pixels[whole], True
            yield Batch(model.run(pixels), np.array(labels), names.__getitem__, pixels, start + np.array(whole))
        start += len(of_block)
    report_damaged(problems, skip_damaged)
    if not answered:
        raise TstError("None of the images can be read.")
    if problems:
        notes.add(f"{len(problems):,} of the images cannot be read, and are left out.")
    for sentence in remarks.sentences():
        notes.warn(sentence)


# Predictions


def _predictions_in_file(model: FittedCalibrator, config: CheckConfig) -> NewData:
    given = model.read(Path(config.data).expanduser(), config, with_labels=not config.unlabelled, with_groups=True)
    if given.labels is None and not config.unlabelled:
        say(f"{config.data} has no column or array named label, so it is checked without labels.")
    return _of_given(model, given)


def _predictions_in_memory(
    model: FittedCalibrator, values: Any, labels: Any, kind: PredictionKind, groups: Any = None
) -> NewData:
    given = model.form.given(values, kind, model.classes, groups)
    if labels is not None:
        given = replace(given, labels=positions_in(model.classes, written_labels(labels), given.names, given.row))
    return _of_given(model, given)


def _of_given(model: FittedCalibrator, given: GivenPredictions) -> NewData:
    values = checked_values(given)
    shape, is_rounded = values.shape, values.min() >= 0 and np.mean(values == 0) > ROUNDED_SHARE
    labels = np.full(shape[0], IGNORED) if given.labels is None else checked_labels(given, shape)
    if 0 < (ignored := np.sum(labels == IGNORED)) < len(labels):
        say(f"{ignored:,} rows have no label. They count for drift, and not for the figures by the labels.")
    labels = np.where(labels == IGNORED, UNLABELLED, labels)
    if (groups := groups_of(given)) is not None:
        say(groups_note(groups))
    return NewData(
        len(labels), bool(ignored < len(labels)), _prediction_batches(model, given, labels), bool(is_rounded), groups
    )


def _prediction_batches(model: FittedCalibrator, given: GivenPredictions, labels: np.ndarray) -> Iterator[Batch]:
    for rows, values in model.form.in_parts(given, model.classes):
        yield Batch(model.postprocessor(values), labels[rows], partial(counted_from, rows.start, given.image))
