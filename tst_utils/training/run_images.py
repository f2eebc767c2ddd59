"""A run's images, known by their content: whether they have changed, and which of them it trained on."""

import io
from collections.abc import Callable, Collection
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.config.names import RUN_RECORD
from tst_utils.config.stage_settings import Locations
from tst_utils.data.images import ImageSet
from tst_utils.data.preprocessing import Geometry, Preprocessing
from tst_utils.data.splits import DataAccess, Splits, stored_geometry
from tst_utils.data.vocabulary import SPLITS
from tst_utils.errors import NotAvailable, TstError, reading
from tst_utils.storage.digests import digest
from tst_utils.storage.files import write_atomically
from tst_utils.storage.ownership import RUN_SPLIT
from tst_utils.system.console import warn
from tst_utils.system.processes import Processes
from tst_utils.training.run import Run

TRAINED_ON = "trained-on.npy"


def describe_split(splits: Splits) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "images": len(images),
            "rows": digest(splits.parts[name].rows.data, images.labels.data),
            "pixels": images.digest,
        }
        for name, images in splits.sets.items()
    }


def recorded_training_images(folder: Path) -> np.ndarray | None:
    if not (path := folder / TRAINED_ON).exists():
        return None
    with reading(path):
        return np.load(path)


def save_split(run: Run, splits: Splits) -> None:
    """A run that starts from another's weights has learnt from that one's images too."""
    inherited = recorded_training_images(run.config.init_weights.parent) if run.config.init_weights else None
    fingerprints = splits.sets["train"].fingerprints
    rows, trained_on = io.BytesIO(), io.BytesIO()
    np.savez_compressed(rows, allow_pickle=False, **{name: part.rows for name, part in splits.parts.items()})
    np.save(trained_on, np.unique(fingerprints) if inherited is None else np.union1d(fingerprints, inherited))
    write_atomically(run.folder / RUN_SPLIT, rows.getvalue())
    write_atomically(run.folder / TRAINED_ON, trained_on.getvalue())


def differing(run: Run, splits: Splits, aspect: str, names: Collection[str] = SPLITS) -> list[str]:
    """The splits whose `rows` (with their labels) or `pixels` are not the run's."""
    found = describe_split(splits)
    return [name for name in names if found[name][aspect] != run.split[name][aspect]]


def run_geometry(run: Run) -> Geometry:
    with reading(run.folder / RUN_RECORD):
        return Preprocessing.from_dict(run.result.model["preprocessing"]).geometry


def _read_splits(run: Run, access: DataAccess) -> Splits:
    name = run.config.dataset
    return access.load(name, access.divide(name, access.sources(name)), run_geometry(run), run.classes)


def load_splits(
    run: Run, access: DataAccess, note: Callable[[str], None] = warn, names: Collection[str] = SPLITS
) -> Splits:
    """The run's splits, for a later stage. Other rows are an error, and other pixels are noted."""
    splits = _read_splits(run, access)
    if changed := differing(run, splits, "rows", names):
        raise TstError(
            f"The {changed[0]} split of {run.config.dataset} is not the one that {run.folder} was trained with: "
            "its images, order or labels differ. Give the same data with --data-dir, or train a new run."
        )
    if changed := differing(run, splits, "pixels", names):
        note(
            f"The {' and '.join(changed)} images have other pixels than when the run was trained: their files have "
            "changed, or Pillow's decoder has. The figures are for the images as they are now."
        )
    return splits


def check_same_images(run: Run, splits: Splits, files: dict[str, str], names: Collection[str] = SPLITS) -> None:
    """Refuse to take the run for one of these images, if it was trained on others. `files` are their files' digests."""
    edited = [name for name in names if files[name] != run.files.get(name)]
    changed = differing(run, splits, "rows", names)
    # A run without digests of its files cannot tell changed files from a changed decoder.
    if run.files or run.environments[0]["versions"]["pillow"] == metadata.version("pillow"):
        changed = changed or differing(run, splits, "pixels", edited)
    elif differing(run, splits, "pixels", edited):
        warn(f"The images of {run.folder} have other pixels than in training: files changed, or Pillow's decoder did.")
    if changed:
        raise TstError(
            f"The images of {run.config.dataset} have changed since {run.folder} was trained on them "
            f"({', '.join(changed)}). Train on the new images with another --out, or restore the old ones."
        )


def check_unchanged(run: Run, given: Locations, processes: Processes, names: Collection[str] = SPLITS) -> None:
    """The same for finished work, so nothing is decoded while the files are as they were."""
    access, dataset = replace(run.data_access(given, processes), fetch_built_in=False, quiet=True), run.config.dataset
    try:
        parts = access.divide(dataset, access.sources(dataset))
    except NotAvailable:
        warn(f"{dataset} is not at hand, so whether it has changed since {run.folder} was trained is not checked.")
        return
    files = access.digests(parts)
    if any(files[name] != run.files.get(name) for name in names):
        check_same_images(run, access.load(dataset, parts, run_geometry(run), run.classes), files, names)


def _training_fingerprints(run: Run, given: Splits, access: DataAccess) -> np.ndarray | None:
    if (recorded := recorded_training_images(run.folder)) is not None:
        return recorded
    # A run without that record needs its own training images, unchanged: among those given, or in their old place.
    if "train" in given.sets and given.sets["train"].digest == run.split["train"]["pixels"]:
        return given.sets["train"].fingerprints
    try:
        places = Locations(data_dir=access.data_dir, cache_dir=access.cache_dir)
        splits = _read_splits(run, run.data_access(places, access.processes))
    except TstError:
        return None
    return None if differing(run, splits, "pixels", ["train"]) else splits.sets["train"].fingerprints


def find_trained_on(run: Run, splits: Splits, access: DataAccess) -> dict[str, np.ndarray] | None:
    """For val and test, a mask of the images that the run trained on. None if it cannot tell."""
    trained_on = _training_fingerprints(run, splits, access)
    if trained_on is None:
        return None
    geometry = stored_geometry(run.config.dataset, run_geometry(run))
    return {name: np.isin(_as_stored(splits, name, geometry, access), trained_on) for name in ("val", "test")}


def _as_stored(splits: Splits, name: str, geometry: Geometry, access: DataAccess) -> np.ndarray:
    """Fingerprints at the size at which the run kept its images. For built-in data that is not the model's."""
    images: ImageSet = splits.sets[name]
    if images.store.shape[1:3] != geometry.size:
        part = splits.parts[name]
        images, _ = part.source.load(part.rows, geometry, access.cache)
    return images.fingerprints if images.store.shape[1:3] == geometry.size else images.fingerprints_at(geometry)
