"""The user's images, divided for calibration."""

from dataclasses import replace

from tst_utils.config.calibrate_settings import CalibrateConfig
from tst_utils.config.input_settings import DataSettings
from tst_utils.config.names import locate_dataset, same_dataset
from tst_utils.data.sampling import TEST_FRACTION
from tst_utils.data.splits import DataAccess, Part, Splits, fitted_classes
from tst_utils.errors import TstError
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


def _splits_of_run(run: Run, data: str, access: DataAccess, config: CalibrateConfig, notes: Notes) -> Splits | None:
    """The run's splits, if `data` is what it was trained on, or a copy of that. The test split has no say."""
    geometry, fitted = run_geometry(run), ("train", "val")
    if same_dataset(data, run.config.dataset):
        return load_splits(run, access, notes.warn, fitted)
    access = replace(access, layout=DataSettings.of(config))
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
    access = replace(access, skip_damaged=access.skip_damaged or config.skip_damaged)
    splits = access.load(data, parts, geometry, run.classes)
    return None if differing(run, splits, "rows", fitted) or differing(run, splits, "pixels", fitted) else splits


def load_images(
    subject: Subject, config: CalibrateConfig, notes: Notes, processes: Processes
) -> tuple[Splits, DataAccess]:
    assert config.data is not None
    data, geometry, run = locate_dataset(config.data), subject.backbone.preprocessing.geometry, subject.run
    if run and (whole := _splits_of_run(run, data, run.data_access(config, processes), config, notes)):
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
