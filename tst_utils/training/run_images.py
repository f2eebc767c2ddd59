"""A run's images, known by their content: its splits, whether they have changed, and which images it has seen."""

import io
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.config.names import RUN_RECORD
from tst_utils.config.stages import BaseConfig, Locations
from tst_utils.console import Note, Notes, warn
from tst_utils.data.datasets import DATASETS
from tst_utils.data.labelled_data import refuse_few_groups, refuse_twin_classes
from tst_utils.data.preprocessing import Geometry, Preprocessing
from tst_utils.data.splits import (
    DatasetLoader,
    ImageSignatures,
    Part,
    Splits,
    classes_of,
    cut_by_groups,
    fitted_classes,
    note_groups,
    repeated_in_val,
    shared_with_earlier,
    signatures_of,
    stored_geometry,
    with_groups,
)
from tst_utils.data.vocabulary import SPLITS
from tst_utils.errors import NotAvailable, TstError, reading
from tst_utils.parallel import Processes
from tst_utils.storage.files import digest, write_atomically
from tst_utils.storage.ownership import RUN_SPLIT, SEEN, TRAINED_ON
from tst_utils.training.run import Run

# The splits


def training_splits(
    config: BaseConfig, earlier: Run | None, loader: DatasetLoader, parts: dict[str, Part], geometry: Geometry
) -> tuple[Splits, dict[str, str]]:
    """The splits to train on, and the digests of their files. A new run on a user's data gets splits by groups."""
    parts, classes = (stored_parts(earlier, parts), earlier.classes) if earlier else (parts, fitted_classes(parts))
    if earlier or config.dataset in DATASETS:
        files = loader.digests(parts)
        return loader.load(config.dataset, parts, geometry, classes), files
    refuse_few_groups([part.source for part in parts.values()], config.group_column)
    refuse_twin_classes(() if config.as_is else classes_of(list(parts.values())))
    splits = with_groups(loader.load(config.dataset, parts, geometry, classes), _inherited_signatures(config))
    splits = cut_by_groups(splits, config.split_seed)
    note_groups(splits, Notes().warn)
    left_out = shared_with_earlier(splits)
    left_out["val"] |= repeated_in_val(splits)
    splits = splits.without(left_out).limited(config.limit, config.split_seed)
    if empty := [name for name, images in splits.sets.items() if not len(images)]:
        raise TstError(
            f"{config.dataset} leaves no {empty[0]} image that is independent of the other splits. Add other photos "
            "or groups. --split-column none cuts new splits, and --group-column none passes over a column of ids."
        )
    return splits, loader.digests(splits.parts)


def describe_split(splits: Splits) -> dict[str, dict[str, Any]]:
    """The value of `Run.split` for these splits."""
    described = {}
    for name, images in splits.sets.items():
        rows = digest(splits.parts[name].rows.data, images.labels.data)
        described[name] = {"images": len(images), "rows": rows, "pixels": images.digest}
    return described


def source_digests(parts: dict[str, Part]) -> dict[str, str]:
    """The value of `Run.sources` for these parts."""
    return {name: digest(part.source.labels.data) for name, part in parts.items()}


def save_split(run: Run, splits: Splits) -> None:
    """Store the rows of each split, and the traces of the images that the run will see."""
    signatures = _with_own_signatures(_inherited_signatures(run.config), run.config, splits)
    rows, trained_on, seen = io.BytesIO(), io.BytesIO(), io.BytesIO()
    np.savez_compressed(rows, allow_pickle=False, **{name: part.rows for name, part in splits.parts.items()})
    np.save(trained_on, np.unique(signatures["train"].pop("fingerprints")))
    np.savez(
        seen, allow_pickle=False, **{f"{role}_{kind}": own[kind] for role, own in signatures.items() for kind in own}
    )
    for name, content in ((RUN_SPLIT, rows), (TRAINED_ON, trained_on), (SEEN, seen)):
        write_atomically(run.folder / name, content.getvalue())


def load_splits(run: Run, loader: DatasetLoader, note: Note = warn, names: Collection[str] = SPLITS) -> Splits:
    """The run's splits, for a later stage. Other rows are an error, and other pixels are noted."""
    splits = _read_splits(run, loader)
    if changed := changed_splits(run, splits, "rows", names):
        raise TstError(
            f"The {changed[0]} split of {run.config.dataset} is not the one that {run.folder} was trained with: "
            "its images, order or labels differ. Give the same data with --data-dir, or train a new run."
        )
    if changed := changed_splits(run, splits, "pixels", names):
        note(
            f"The {' and '.join(changed)} images have other pixels than when the run was trained: their files have "
            "changed, or Pillow's decoder has. The figures are for the images as they are now."
        )
    return splits


def _read_splits(run: Run, loader: DatasetLoader) -> Splits:
    name = run.config.dataset
    parts = stored_parts(run, loader.divide(name, loader.sources(name)))
    return loader.load(name, parts, run_geometry(run), run.classes)


def stored_parts(run: Run, parts: dict[str, Part]) -> dict[str, Part]:
    """The parts with the rows that the run cut by groups. One whose source has changed stays as it is."""
    if not (same := [name for name, found in source_digests(parts).items() if found == run.sources.get(name)]):
        return parts
    with reading(run.folder / RUN_SPLIT), np.load(run.folder / RUN_SPLIT) as rows:
        return parts | {name: replace(parts[name].only(run.classes), rows=rows[name]) for name in same}


def run_geometry(run: Run) -> Geometry:
    with reading(run.folder / RUN_RECORD):
        return Preprocessing.from_dict(run.result.model["preprocessing"]).geometry


# Whether the images have changed


def check_unchanged(run: Run, given: Locations, processes: Processes, names: Collection[str] = SPLITS) -> None:
    """Refuse a finished run whose images have changed. Nothing is decoded while their files are as they were."""
    loader, dataset = (
        replace(run.dataset_loader(given, processes), fetch_built_in=False, quiet=True),
        run.config.dataset,
    )
    try:
        parts = stored_parts(run, loader.divide(dataset, loader.sources(dataset)))
    except NotAvailable:
        warn(f"{dataset} is not at hand, so whether it has changed since {run.folder} was trained is not checked.")
        return
    files = loader.digests(parts)
    if _edited_splits(run, files, names):
        check_same_images(run, loader.load(dataset, parts, run_geometry(run), run.classes), files, names)


def check_same_images(run: Run, splits: Splits, files: dict[str, str], names: Collection[str] = SPLITS) -> None:
    """Refuse splits that are not the ones that the run was trained on. `files` are their files' digests."""
    edited = _edited_splits(run, files, names)
    changed = changed_splits(run, splits, "rows", names)
    # A run without digests of its files cannot tell changed files from a changed decoder.
    if run.files or run.environments[0]["versions"]["pillow"] == metadata.version("pillow"):
        changed = changed or changed_splits(run, splits, "pixels", edited)
    elif changed_splits(run, splits, "pixels", edited):
        warn(f"The images of {run.folder} have other pixels than in training: files changed, or Pillow's decoder did.")
    if changed:
        raise TstError(
            f"The images of {run.config.dataset} have changed since {run.folder} was trained on them "
            f"({', '.join(changed)}). Train on the new images with another --out, or restore the old ones."
        )


def _edited_splits(run: Run, files: dict[str, str], names: Collection[str]) -> list[str]:
    """The splits whose files are not known to be the run's. Their pixels may still be the same."""
    return [name for name in names if files[name] != run.files.get(name)]


def changed_splits(run: Run, splits: Splits, aspect: str, names: Collection[str] = SPLITS) -> list[str]:
    """The splits whose `rows` (with their labels) or `pixels` are not the run's."""
    found = describe_split(splits)
    return [name for name in names if found[name][aspect] != run.split[name][aspect]]


# The images that a run has seen. Their traces (fingerprints, thumbnails and group ids) find copies in other data.


def run_signatures(run: Run, splits: Splits) -> dict[str, ImageSignatures]:
    """The recorded traces, together with those of the run's own `splits`."""
    return _with_own_signatures(recorded_signatures(run.folder), run.config, splits)


def recorded_signatures(folder: Path) -> dict[str, ImageSignatures]:
    """The stored traces of the images that a run learnt from (`train`) and that picked its epoch (`val`)."""
    signatures: dict[str, ImageSignatures] = {}
    if (path := folder / SEEN).exists():
        with reading(path), np.load(path) as stored:
            for key, values in stored.items():
                role, _, kind = key.partition("_")
                signatures.setdefault(role, {})[kind] = values
    if (path := folder / TRAINED_ON).exists():
        with reading(path):
            signatures.setdefault("train", {})["fingerprints"] = np.load(path)
    return signatures


def _inherited_signatures(config: BaseConfig) -> dict[str, ImageSignatures]:
    """The traces of the run that --init-weights comes from, whose images this run has learnt from too."""
    return recorded_signatures(config.init_weights.parent) if config.init_weights else {}


def _with_own_signatures(
    signatures: dict[str, ImageSignatures], config: BaseConfig, splits: Splits
) -> dict[str, ImageSignatures]:
    for role in ("train", "val") if config.epochs and config.select != "last" else ("train",):
        own, others = signatures_of(splits, role), signatures.get(role, {})
        own["ids"] = np.unique(own["ids"])
        signatures[role] = {kind: np.concatenate([rows, others.get(kind, rows[:0])]) for kind, rows in own.items()}
    return signatures


def with_groups_of_run(run: Run, splits: Splits, loader: DatasetLoader, note: Note) -> Splits:
    """Splits of other data than the run's own, with their groups, and with the groups that the run has seen."""
    seen = recorded_signatures(run.folder)
    if not (run.folder / SEEN).exists():
        if (found := _signatures_from_data(run, splits, loader)) is None:
            unknown = "rescaled or recompressed copies of them" if seen else "them"
            note(
                f"The images that {run.folder} was trained on are gone or have changed, so nothing checks these images "
                f"for {unknown}. Restore them, or give their place with --data-dir."
            )
        seen = found or seen
    geometry = stored_geometry(run.config.dataset, run_geometry(run))
    own = []
    for name, images in splits.sets.items():
        # Traces of built-in data have the data's size, and not the model's.
        if images.store.shape[1:3] != geometry.size and geometry != run_geometry(run):
            part = splits.parts[name]
            images = part.source.load(part.rows, geometry, loader.cache)[0]
        own.append(signatures_of(splits, name, images.blocks(geometry)))
    return with_groups(splits, seen, own)


def _signatures_from_data(run: Run, given: Splits, loader: DatasetLoader) -> dict[str, ImageSignatures] | None:
    """The traces of a run that stored none, if its images are unchanged: in their old place, or among those given."""
    with suppress(TstError):
        places = Locations(data_dir=loader.data_dir, cache_dir=loader.cache_dir)
        splits = _read_splits(run, replace(run.dataset_loader(places, loader.processes), quiet=True))
        if not changed_splits(run, splits, "pixels", ["train"]):
            return run_signatures(run, splits)
    is_given = "train" in given.sets and given.sets["train"].digest == run.split["train"]["pixels"]
    return run_signatures(run, given) if is_given else None


def without_copies(run: Run, splits: Splits, note: Note) -> Splits:
    """Splits that were not cut by groups, less the val images that copy a training image or each other."""
    train, val, test = (splits.sets[name].fingerprints for name in SPLITS)
    leaks = np.isin(val, train).sum() + np.isin(test, np.union1d(train, val)).sum()
    if leaks and run.config.dataset not in DATASETS:
        note(f"Identical images in two splits flatter the figures ({leaks:,} found). A new run keeps them together.")
    if (trained_on := recorded_signatures(run.folder).get("train", {}).get("fingerprints")) is None:
        return splits
    spare = np.isin(val, np.union1d(trained_on, train)) | repeated_in_val(splits)
    if spare.all():
        note("Every validation image is also a training image, so no calibration here can be trusted.")
        return splits
    if spare.any():
        note(f"{spare.sum():,} validation images are copies of training images or of each other, and are left out.")
    return splits.without({"val": spare})
