"""The user's images, divided for calibration."""

from dataclasses import replace

import numpy as np

from tst_utils.commands.load import LoadedModel
from tst_utils.config.commands import CalibrateConfig
from tst_utils.config.inputs import DataSettings
from tst_utils.config.names import locate_dataset, same_dataset
from tst_utils.console import Notes
from tst_utils.data.groups import NO_GROUPS, TEST_FRACTION, stratified_split
from tst_utils.data.images import ArraySource, ImageSet
from tst_utils.data.listing import UNREAD_SPLITS, refuse_few_groups, refuse_twin_classes
from tst_utils.data.splits import (
    DataAccess,
    Part,
    Splits,
    classes_of,
    cut_by_groups,
    fitted_classes,
    note_groups,
    with_groups,
)
from tst_utils.errors import TstError
from tst_utils.parallel import Processes
from tst_utils.storage.arrays import cached_array
from tst_utils.storage.files import digest
from tst_utils.training.run import Run
from tst_utils.training.run_images import (
    differing,
    load_splits,
    run_geometry,
    run_traces,
    stored_parts,
    with_groups_of_run,
)


def _parts(access: DataAccess, data: str) -> dict[str, Part]:
    """`val` is for the fit and the choice, `test` for the report, and `train`, if given, for heads."""
    parts = {split: Part.whole(source, by_groups=True) for split, source in access.sources(data).items()}
    if len(parts) == 1:
        test, val = parts.popitem()[1].divide(TEST_FRACTION, access.split_seed, "test")
        return {"val": val, "test": test}
    if "val" not in parts:
        parts["test"] = parts["test"].only(parts["train"].classes)  # Half of it will calibrate, but brings no class.
    if "val" not in parts or "test" not in parts:
        # The model may have learnt from `train`, so the missing split is cut from the other one.
        held_out = parts.pop("val", None) or parts.pop("test")
        parts["val"], parts["test"] = held_out.divide(0.5, access.split_seed, "val")
    return {split: parts[split] for split in ("train", "val", "test") if split in parts}


def _splits_of_run(run: Run, data: str, access: DataAccess, config: CalibrateConfig, notes: Notes) -> Splits | None:
    """The run's splits, if `data` is what it was trained on, or a copy of that. The test split has no say."""
    geometry, fitted = run_geometry(run), ("train", "val")
    if same_dataset(data, run.config.dataset):
        return load_splits(run, access, notes.warn, fitted)
    access = replace(access, layout=DataSettings.of(config))
    if "train" not in (sources := access.sources(data)):
        return None
    parts = stored_parts(run, access.divide(data, sources))
    spare = [
        len(parts[name].limited(access.limit, access.split_seed).rows) - run.split[name]["images"] for name in fitted
    ]
    if min(spare) < 0 or (max(spare) > 0 and not access.skip_damaged):
        return None
    if not all(set(part.source.classes) & set(run.classes) for part in parts.values()):
        return None
    access = replace(access, skip_damaged=access.skip_damaged or config.skip_damaged)
    splits = access.load(data, parts, geometry, run.classes)
    return None if differing(run, splits, "rows", fitted) or differing(run, splits, "pixels", fitted) else splits


def _with_half_of_test_in_val(splits: Splits, access: DataAccess) -> Splits:
    """A run's val images picked its epoch, so only images from its test split can prove a promise."""
    val, test = splits.sets["val"], splits.sets["test"]
    rows, _ = stratified_split(test.labels, 0.5, access.split_seed, "val", groups=test.groups)
    both = val, test.subset(rows)
    path = access.cache / "images" / f"{digest(*(images.digest for images in both))}.npy"
    store = cached_array(path, len(val) + len(rows), lambda: (block for images in both for block in images.blocks()))
    labels = np.concatenate([images.labels for images in both])
    joined = ImageSet(store, np.arange(len(store)), labels, groups=np.concatenate([own.grouping for own in both]))
    part = Part.whole(ArraySource("the calibration images", store, labels, splits.classes))
    splits = splits.without({"test": np.isin(range(len(test)), rows)})
    return replace(splits, sets=splits.sets | {"val": joined}, parts=splits.parts | {"val": part})


def _own_images(run: Run, whole: Splits, access: DataAccess, notes: Notes) -> Splits:
    """Any other division would put images that the model learnt from among those that calibrate it."""
    splits = with_groups(whole, run_traces(run, whole))
    note_groups(splits, notes.warn)
    if not splits.may_prove.all():
        splits = _with_half_of_test_in_val(splits, access)
    return splits.limited(access.limit, access.split_seed)


def _new_images(run: Run | None, splits: Splits, access: DataAccess, notes: Notes) -> Splits:
    splits = with_groups_of_run(run, splits, access, notes.warn) if run else with_groups(splits, {})
    splits = cut_by_groups(splits, access.split_seed)
    note_groups(splits, notes.warn)
    return splits


def load_images(
    subject: LoadedModel, config: CalibrateConfig, notes: Notes, processes: Processes
) -> tuple[Splits, DataAccess]:
    """With their groups. Splits that are cut here share none; `ineligible_images` mends those that the user cut."""
    assert config.data is not None
    data, geometry, run = locate_dataset(config.data), subject.backbone.preprocessing.geometry, subject.run
    if run:
        access = run.data_access(config, processes)
        asked_for = config.group_column or run.config.group_column
        if asked_for != NO_GROUPS:  # New data may hold the people that the run learnt from.
            config = replace(config, group_column=asked_for)
        access = replace(access, layout=replace(access.layout, group_column=asked_for))
    if run and (whole := _splits_of_run(run, data, access, config, notes)):
        refuse_few_groups([part.source for part in whole.parts.values()], asked_for)
        access = replace(access, limit=config.limit or run.config.limit)
        splits = _own_images(run, whole, access, notes)
    else:
        access = DataAccess.of(config, processes)
        parts = _parts(access, data)
        for note in () if run else parts["val"].source.notes:  # A run knows its training images.
            if note.endswith(UNREAD_SPLITS):
                raise TstError(f"The model may have learnt from some of these images: {note}")
        refuse_few_groups([part.source for part in parts.values()], config.group_column)
        refuse_twin_classes(() if config.as_is else classes_of(list(parts.values())))
        splits = _new_images(run, access.load(data, parts, geometry), access, notes)
    if len(classes := fitted_classes(splits.parts)) < 2:
        raise TstError(f"{config.data} has a single class, '{classes[0]}'. Calibration needs at least two.")
    return splits, access
