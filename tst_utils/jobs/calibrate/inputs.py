"""The user's model and images, made ready for calibration."""

from dataclasses import replace

import numpy as np

from tst_utils.calibrators.classifier import LastLayer
from tst_utils.config.job_settings import CalibrateConfig
from tst_utils.config.names import locate_dataset, same_dataset
from tst_utils.data.class_matching import match_classes, match_further
from tst_utils.data.sampling import TEST_FRACTION
from tst_utils.data.splits import DataAccess, Part, Splits, fitted_classes
from tst_utils.data.vocabulary import distinct_names
from tst_utils.errors import TstError, some
from tst_utils.jobs.subject import Subject
from tst_utils.system.console import Notes
from tst_utils.system.processes import Processes
from tst_utils.training.run import Run
from tst_utils.training.run_images import differing, load_splits, run_geometry


def _parts(access: DataAccess, data: str) -> dict[str, Part]:
    """`val` is for the fit and the choice, `test` for the report, and `train`, if given, for heads."""
    parts = {split: Part.whole(source) for split, source in access.sources(data).items()}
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


def _splits_of_run(run: Run, data: str, access: DataAccess, skip_damaged: bool, notes: Notes) -> Splits | None:
    """The run's splits, if `data` is what it was trained on, or a copy of that. The test split has no say."""
    geometry, fitted = run_geometry(run), ("train", "val")
    if same_dataset(data, run.config.dataset):
        return load_splits(run, access, notes.warn, fitted)
    if "train" not in (sources := access.sources(data)):
        return None
    parts = access.divide(data, sources)
    spare = [
        len(parts[name].limited(access.limit, access.split_seed).rows) - run.split[name]["images"] for name in fitted
    ]
    if min(spare) < 0 or (max(spare) > 0 and not access.skip_damaged):
        return None
    if not all(set(part.source.classes) & set(run.classes) for part in parts.values()):
        return None
    access = replace(access, skip_damaged=access.skip_damaged or skip_damaged)
    splits = access.load(data, parts, geometry, run.classes)
    return None if differing(run, splits, "rows", fitted) or differing(run, splits, "pixels", fitted) else splits


def load_images(
    subject: Subject, config: CalibrateConfig, notes: Notes, processes: Processes
) -> tuple[Splits, DataAccess]:
    assert config.data is not None
    data, geometry, run = locate_dataset(config.data), subject.backbone.preprocessing.geometry, subject.run
    if run and (whole := _splits_of_run(run, data, run.data_access(config, processes), config.skip_damaged, notes)):
        # Any other division would put images that the model learnt from among those that calibrate it.
        access = replace(run.data_access(config, processes), limit=config.limit or run.config.limit)
        splits = access.load(data, whole.parts, geometry, whole.classes) if config.limit else whole
        if run.config.epochs and run.config.select != "last":
            notes.warn(
                f"These validation images also picked the best epoch of {run.folder}, which flatters it slightly. "
                "For a strict promise, calibrate on new images."
            )
    else:
        access = DataAccess.of(config, processes)
        splits = access.load(data, _parts(access, data), geometry)
    if len(classes := fitted_classes(splits.parts)) < 2:
        raise TstError(f"{config.data} has a single class, '{classes[0]}'. Calibration needs at least two.")
    return splits, access


def align(subject: Subject, splits: Splits, keep_all: bool, notes: Notes) -> tuple[LastLayer | None, Splits]:
    """The model's own classifier if it has these classes, and the images labelled with the classes to serve.

    The test split has no say in them. Its images of other classes get the label -1.
    """
    fitted = fitted_classes(splits.parts)
    matched = match_classes(fitted, subject.outputs, notes.warn)
    if matched is None or subject.outputs is None:
        return None, _relabelled(splits, fitted, {name: label for label, name in enumerate(fitted)})
    keep_all |= 2 * len(matched) > len(subject.outputs)  # Then the others are rare here, not beside the point.
    kept = list(range(len(subject.outputs))) if keep_all else sorted(matched)
    if absent := [name.partition(",")[0] for index, name in enumerate(subject.outputs) if index not in matched]:
        fate = (
            "Fitted calibrators will learn to avoid them."
            if keep_all
            else "They are dropped; --keep-all-classes keeps them."
        )
        notes.warn(f"The data has no image to calibrate {len(absent)} of the model's classes: {some(absent)}. {fate}")
    classifier = LastLayer.of(subject.backbone.classifier, kept)
    # The data's spelling wins over the model's list of synonyms, and over a bare output number.
    spelt = {index: name for index, name in zip(matched, fitted, strict=True) if not name.isdecimal()}
    classes = distinct_names([spelt.get(index, subject.outputs[index]) for index in kept])
    output_of = match_further(splits.classes, dict(zip(fitted, matched, strict=True)), subject.outputs)
    label_of = {name: kept.index(output) for name, output in output_of.items() if output in kept}
    return classifier, _relabelled(splits, classes, label_of)


def _relabelled(splits: Splits, classes: tuple[str, ...], label_of: dict[str, int]) -> Splits:
    labels = np.array([label_of.get(name, -1) for name in splits.classes])
    sets = {split: replace(images, labels=labels[images.labels]) for split, images in splits.sets.items()}
    tested = [splits.classes[label] for label in np.unique(splits.sets["test"].labels)]
    test_only = (*splits.test_only, *(name for name in tested if name not in label_of))
    return replace(splits, sets=sets, classes=classes, test_only=test_only)
