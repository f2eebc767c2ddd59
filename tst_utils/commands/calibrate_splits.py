"""A user's images, divided for calibration and labelled with the classes that the model will serve."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.calibrators.base import Classifier, classifier_of
from tst_utils.commands.input_model import LoadedModel
from tst_utils.config.commands import CalibrateConfig
from tst_utils.config.inputs import DataSettings
from tst_utils.config.names import locate_dataset, same_dataset
from tst_utils.console import Description, Notes, ignore
from tst_utils.data.classes import match_classes, match_further, outputs_by_name, outputs_of_classes
from tst_utils.data.groups import NO_GROUPS, stratified_split
from tst_utils.data.images import ArraySource, ImageSet
from tst_utils.data.in_memory import read_in_memory
from tst_utils.data.labelled_data import refuse_few_groups, refuse_twin_classes
from tst_utils.data.preprocessing import Geometry
from tst_utils.data.splits import (
    DatasetLoader,
    Part,
    Splits,
    classes_of,
    fitted_classes,
    groups_across,
    note_groups,
    with_groups,
)
from tst_utils.data.vocabulary import SPLITS, distinct_names, letters_and_digits
from tst_utils.errors import TstError, some
from tst_utils.parallel import Processes
from tst_utils.storage.arrays import cached_array
from tst_utils.storage.files import derive_seed, digest
from tst_utils.training.run import Run
from tst_utils.training.run_images import (
    changed_splits,
    load_splits,
    run_geometry,
    run_signatures,
    stored_parts,
    with_groups_of_run,
)

NARROW_SHARE = 1 / 3
UNSEEN_SHARE = 0.01
OOD_CHOOSING_SHARE, FEWEST_OOD_TO_DIVIDE = 1 / 3, 30


def load_images(
    model: LoadedModel, config: CalibrateConfig, notes: Notes, processes: Processes, given: Any = None
) -> tuple[Splits, DatasetLoader]:
    """The split `val`, and perhaps `train` and `test`, with their groups. A program's own images are `given`."""
    in_memory = partial(read_in_memory, given, model.backbone.preprocessing)
    assert config.data is not None
    data, geometry, run = locate_dataset(config.data), model.backbone.preprocessing.geometry, model.run
    if run:
        loader = run.dataset_loader(config, processes)
        asked_for = config.group_column or run.config.group_column
        if asked_for != NO_GROUPS:  # New data may hold the people that the run learnt from.
            config = replace(config, group_column=asked_for)
        loader = replace(loader, layout=replace(loader.layout, group_column=asked_for), in_memory=in_memory)
    if run and (whole := _splits_of_run(run, data, loader, config, notes)):
        refuse_few_groups([part.source for part in whole.parts.values()], asked_for)
        loader = replace(loader, limit=config.limit or run.config.limit)
        splits = _own_images(run, whole, loader, notes)
    else:
        loader = replace(DatasetLoader.of(config, processes), in_memory=in_memory)
        parts = _parts(loader, data)
        if not run and (unread := parts["val"].source.unread_splits):  # A run knows its training images.
            raise TstError(f"The model may have learnt from some of these images: {unread}")
        refuse_few_groups([part.source for part in parts.values()], config.group_column)
        refuse_twin_classes(() if config.as_is else classes_of(list(parts.values())))
        splits = loader.load(data, parts, geometry)
        splits = with_groups_of_run(run, splits, loader, notes.warn) if run else with_groups(splits, {})
        note_groups(splits, notes.warn)
    if len(classes := fitted_classes(splits.parts)) < 2:
        raise TstError(f"{config.data} has a single class, '{classes[0]}'. Calibration needs at least two.")
    return splits, loader


def _parts(loader: DatasetLoader, data: str) -> dict[str, Part]:
    """The splits: `val` calibrates. Any `train` trains a new classifier, and any `test` gives the report's figures."""
    parts = {split: Part.whole(source, by_groups=True) for split, source in loader.sources(data).items()}
    if len(parts) == 1:
        return {"val": parts.popitem()[1]}
    if "val" not in parts:  # The model may have learnt from `train`, so only the other split can calibrate.
        parts["val"] = parts.pop("test").only(parts["train"].classes)
    return {split: parts[split] for split in SPLITS if split in parts}


def _splits_of_run(run: Run, data: str, loader: DatasetLoader, config: CalibrateConfig, notes: Notes) -> Splits | None:
    """The run's splits, if `data` is what it was trained on, or a copy of that. The test split has no say."""
    geometry, fitted = run_geometry(run), ("train", "val")
    if same_dataset(data, run.config.dataset):
        return load_splits(run, loader, notes.warn, fitted)
    loader = replace(loader, layout=DataSettings.of(config))
    if "train" not in (sources := loader.sources(data)):
        return None
    parts = stored_parts(run, loader.divide(data, sources))
    spare = [
        len(parts[name].limited(loader.limit, loader.split_seed).rows) - run.split[name]["images"] for name in fitted
    ]
    if min(spare) < 0 or (max(spare) > 0 and not loader.skip_damaged):
        return None
    if not all(set(part.source.classes) & set(run.classes) for part in parts.values()):
        return None
    loader = replace(loader, skip_damaged=loader.skip_damaged or config.skip_damaged)
    splits = loader.load(data, parts, geometry, run.classes)
    return (
        None if changed_splits(run, splits, "rows", fitted) or changed_splits(run, splits, "pixels", fitted) else splits
    )


def _with_half_of_test_in_val(splits: Splits, loader: DatasetLoader) -> Splits:
    """A run's val images picked its epoch, so only images from its test split can prove a promise."""
    val, test = splits.sets["val"], splits.sets["test"]
    rows, _ = stratified_split(test.labels, 0.5, loader.split_seed, "val", groups=test.groups)
    both = val, test.subset(rows)
    path = loader.cache / "images" / f"{digest(*(images.digest for images in both))}.npy"
    store = cached_array(path, len(val) + len(rows), lambda: (block for images in both for block in images.blocks()))
    labels = np.concatenate([images.labels for images in both])
    joined = ImageSet(store, np.arange(len(store)), labels, groups=np.concatenate([own.grouping for own in both]))
    part = Part.whole(ArraySource("the calibration images", store, labels, splits.classes))
    source, taken = splits.parts["test"].source, splits.parts["test"].rows[rows]
    part.source.group_ids = {name: np.pad(ids[taken], (len(val), 0)) for name, ids in source.group_ids.items()}
    splits = splits.without({"test": np.isin(range(len(test)), rows)})
    return replace(splits, sets=splits.sets | {"val": joined}, parts=splits.parts | {"val": part})


def _own_images(run: Run, whole: Splits, loader: DatasetLoader, notes: Notes) -> Splits:
    """The run's own splits. Any other division would calibrate the model on images that it learnt from."""
    splits = with_groups(whole, run_signatures(run, whole))
    note_groups(splits, notes.warn)
    if not splits.may_prove.all():
        splits = _with_half_of_test_in_val(splits, loader)
    return splits.limited(loader.limit, loader.split_seed)


def align_classes(model: LoadedModel, splits: Splits, keep_all: bool, notes: Notes) -> tuple[Classifier | None, Splits]:
    """The model's own classifier if it has these classes, and the images labelled with the classes to serve.

    The test split has no say in them. Its images of other classes get the label -1.
    """
    fitted = fitted_classes(splits.parts)
    _check_matchable(model, fitted)
    matched = match_classes(fitted, model.outputs, notes.warn)
    if matched is None or model.outputs is None:
        return None, _relabelled(splits, fitted, {name: label for label, name in enumerate(fitted)})
    keep_all = keep_all or not _is_narrower_task(splits, len(matched), len(model.outputs))
    kept = list(range(len(model.outputs))) if keep_all else sorted(matched)
    if absent := [name.partition(",")[0] for index, name in enumerate(model.outputs) if index not in kept]:
        notes.warn(
            f"The data has only {len(kept):,} of the model's {len(model.outputs):,} classes, so the others are "
            f"dropped: {some(absent)}. --keep-all-classes keeps them."
        )
    classifier = classifier_of(model.backbone, kept)
    # The data's spelling wins over the model's list of synonyms, and over a bare output number.
    spelt = {index: name for index, name in zip(matched, fitted, strict=True) if not name.isdecimal()}
    classes = distinct_names([spelt.get(index, model.outputs[index]) for index in kept])
    output_of = match_further(splits.classes, dict(zip(fitted, matched, strict=True)), model.outputs)
    label_of = {name: kept.index(output) for name, output in output_of.items() if output in kept}
    return classifier, _relabelled(splits, classes, label_of)


def _is_narrower_task(splits: Splits, present: int, outputs: int) -> bool:
    """Whether the data is about a few of the model's classes, and is no mere sample that misses the others."""
    labels = np.concatenate([images.labels for split, images in splits.sets.items() if split != "test"])
    # By Good and Turing, images of unseen classes are about as common as those that are alone in their class.
    alone = np.sum(np.bincount(labels) == 1)
    return present <= NARROW_SHARE * outputs and alone <= max(1, UNSEEN_SHARE * len(labels))


def _check_matchable(model: LoadedModel, classes: tuple[str, ...]) -> None:
    """A new classifier is no answer to names that were forgotten, and it needs features."""
    if not (unmatched := outputs_by_name(classes, model.outputs or (), ignore)[1]):
        return
    if model.needs_names or not (model.outputs or model.backbone.has_features):
        raise TstError(
            f"Nothing says which of the model's outputs are {some(unmatched)}. Name its {model.backbone.classes} "
            "classes with --classes FILE, one a line in the order of the outputs. "
            "With a single output, the negative class comes first. Numbered classes count from 0."
        )
    if not model.backbone.has_features:
        raise TstError(
            f"The model has no class {some(unmatched)}, only {some(model.outputs or ())}, and no features for a "
            "new classifier. Check --classes and the data's labels."
        )


def _relabelled(splits: Splits, classes: tuple[str, ...], label_of: dict[str, int]) -> Splits:
    labels = np.array([label_of.get(name, -1) for name in splits.classes])
    sets = {split: replace(images, labels=labels[images.labels]) for split, images in splits.sets.items()}
    tested = [splits.classes[label] for label in np.unique(splits.sets.get("test", splits.sets["val"]).labels)]
    test_only = (*splits.test_only, *(name for name in tested if name not in label_of))
    return replace(splits, sets=sets, classes=classes, test_only=test_only)


def load_train_data(
    config: CalibrateConfig,
    splits: Splits,
    held_out: np.ndarray,
    loader: DatasetLoader,
    geometry: Geometry,
    notes: Notes,
) -> ImageSet:
    """The images of --train-data, without the groups of test images and of the `held_out` rows of the val split.

    Those in the group of another val image get its number. The splits themselves stay as they are without them.
    """
    data, flags = locate_dataset(str(config.train_data)), DataSettings.of(config)
    is_of_same_kind = Path(data).suffix == Path(str(config.data)).suffix
    layout = flags if is_of_same_kind else DataSettings(group_column=flags.group_column)
    loader = replace(loader, layout=replace(layout, label_column=config.train_label_column or layout.label_column))
    try:
        sources = loader.sources(data)
    except TstError as error:
        raise TstError(str(error).replace("--label-column", "--train-label-column")) from error
    if len(sources) > 1 and "train" not in sources:
        raise TstError(f"--train-data takes a single split or the train split, and {data} has {some(list(sources))}.")
    part = Part.whole(sources.get("train") or sources.popitem()[1], by_groups=True)
    _check_same_ids(splits, part, config)
    more = loader.load(data, {"train": part}, geometry)
    notes.lines += more.notes

    outputs = outputs_of_classes(more.classes, splits.classes, notes.warn)
    labels = np.array([-1 if output is None else output for output in outputs])[more.sets["train"].labels]
    if unknown := [more.classes[label] for label in np.unique(more.sets["train"].labels[labels < 0])]:
        raise TstError(
            f"--train-data has classes that the model will not serve: {some(unknown)}. "
            f"Spell them like one of {some(splits.classes, 10)}, add them to --data, or leave them out."
        )

    sets = [(splits, "val"), (splits, "test"), (more, "train")]
    of_val, of_test, groups = groups_across(sets, geometry)
    leaks = np.isin(groups, np.concatenate([of_val[held_out], of_test]))
    if leaks.any():
        example = more.parts["train"].source.describe(more.parts["train"].rows[leaks.argmax()])
        line = f"Leaving out {leaks.sum():,} of the {len(leaks):,} images of --train-data, such as {example}."
        notes.warn(Description(f"{line} Each is a held-out or test image, a copy of one, or in its group."))
    if leaks.all():
        raise TstError("Every image of --train-data is a held-out or test image, or in its group. Give new ones.")
    first_free = 1 + max(images.grouping.max() for images in splits.sets.values())
    numbers = first_free + np.arange(len(of_val) + len(of_test) + len(groups))
    numbers[of_val] = splits.sets["val"].grouping
    return replace(more.sets["train"], labels=labels, groups=numbers[groups]).subset(np.flatnonzero(~leaks))


def _check_same_ids(splits: Splits, part: Part, config: CalibrateConfig) -> None:
    """Without the ids, a patient's other images could train the classifier that their held-out image is to test."""
    theirs = set(map(letters_and_digits, part.source.group_ids))
    if lacking := [name for name in splits.parts["val"].source.group_ids if letters_and_digits(name) not in theirs]:
        raise TstError(
            f"{config.data} is in groups by {some(lacking)}, and --train-data has no such column, so it may share "
            "groups with the held-out images. Give it as a table with that column."
        )


def divide_ood(sets: Mapping[str, ImageSet], seed: int) -> tuple[dict[str, ImageSet], dict[str, ImageSet]]:
    """The parts of the OOD sets that choose the served score, and the parts to report on. Copies stay together."""
    choosing, reported = {}, dict(sets)
    for name, images in sets.items():
        distinct = np.unique(images.fingerprints)
        if len(distinct) >= FEWEST_OOD_TO_DIVIDE:
            generator = np.random.default_rng(derive_seed("split", seed, "ood"))
            chooses = np.isin(
                images.fingerprints, generator.permutation(distinct)[: int(OOD_CHOOSING_SHARE * len(distinct))]
            )
            choosing[f"{name}, to choose"] = images.subset(np.flatnonzero(chooses))
            reported[name] = images.subset(np.flatnonzero(~chooses))
    return choosing, reported
