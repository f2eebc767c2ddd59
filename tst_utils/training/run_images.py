"""A run's images, known by their content: whether they have changed, and which of them it trained on."""

import io
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.config.names import RUN_RECORD
from tst_utils.config.stages import BaseConfig, Locations
from tst_utils.console import warn
from tst_utils.data.images import ImageSet
from tst_utils.data.preprocessing import Geometry, Preprocessing
from tst_utils.data.splits import DataAccess, Part, Splits, Traces, stored_geometry, traces_of, with_groups
from tst_utils.data.vocabulary import SPLITS
from tst_utils.errors import NotAvailable, TstError, reading
from tst_utils.parallel import Processes
from tst_utils.storage.files import digest, write_atomically
from tst_utils.storage.ownership import RUN_SPLIT, SEEN, TRAINED_ON
from tst_utils.training.run import Run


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


def recorded_traces(folder: Path) -> dict[str, Traces]:
    """Of the images that a run learnt from, and of those that picked its epoch. An earlier release kept less."""
    traces: dict[str, Traces] = {}
    if (path := folder / SEEN).exists():
        with reading(path), np.load(path) as stored:
            for key, values in stored.items():
                role, _, kind = key.partition("_")
                traces.setdefault(role, {})[kind] = values
    if (fingerprints := recorded_training_images(folder)) is not None:
        traces.setdefault("train", {})["fingerprints"] = fingerprints
    return traces


def inherited_traces(config: BaseConfig) -> dict[str, Traces]:
    """A run that starts from another's weights has learnt from that one's images too."""
    return recorded_traces(config.init_weights.parent) if config.init_weights else {}


def _with_own_traces(traces: dict[str, Traces], config: BaseConfig, splits: Splits) -> dict[str, Traces]:
    for role in ("train", "val") if config.epochs and config.select != "last" else ("train",):
        own, others = traces_of(splits, role), traces.get(role, {})
        own["ids"] = np.unique(own["ids"])
        traces[role] = {kind: np.concatenate([rows, others.get(kind, rows[:0])]) for kind, rows in own.items()}
    return traces


def run_traces(run: Run, splits: Splits) -> dict[str, Traces]:
    """`splits` are the run's own."""
    return _with_own_traces(recorded_traces(run.folder), run.config, splits)


def save_split(run: Run, splits: Splits) -> None:
    traces = _with_own_traces(inherited_traces(run.config), run.config, splits)
    rows, trained_on, seen = io.BytesIO(), io.BytesIO(), io.BytesIO()
    np.savez_compressed(rows, allow_pickle=False, **{name: part.rows for name, part in splits.parts.items()})
    np.save(trained_on, np.unique(traces["train"].pop("fingerprints")))
    np.savez(seen, allow_pickle=False, **{f"{role}_{kind}": own[kind] for role, own in traces.items() for kind in own})
    for name, content in ((RUN_SPLIT, rows), (TRAINED_ON, trained_on), (SEEN, seen)):
        write_atomically(run.folder / name, content.getvalue())


def source_digests(parts: dict[str, Part]) -> dict[str, str]:
    return {name: digest(part.source.labels.data) for name, part in parts.items()}


def stored_parts(run: Run, parts: dict[str, Part]) -> dict[str, Part]:
    """With the rows that the run cut by groups, which are never cut again. A source that has changed gets none."""
    if not (same := [name for name, found in source_digests(parts).items() if found == run.sources.get(name)]):
        return parts
    with reading(run.folder / RUN_SPLIT), np.load(run.folder / RUN_SPLIT) as rows:
        return parts | {name: replace(parts[name].only(run.classes), rows=rows[name]) for name in same}


def differing(run: Run, splits: Splits, aspect: str, names: Collection[str] = SPLITS) -> list[str]:
    """The splits whose `rows` (with their labels) or `pixels` are not the run's."""
    found = describe_split(splits)
    return [name for name in names if found[name][aspect] != run.split[name][aspect]]


def run_geometry(run: Run) -> Geometry:
    with reading(run.folder / RUN_RECORD):
        return Preprocessing.from_dict(run.result.model["preprocessing"]).geometry


def _read_splits(run: Run, access: DataAccess) -> Splits:
    name = run.config.dataset
    parts = stored_parts(run, access.divide(name, access.sources(name)))
    return access.load(name, parts, run_geometry(run), run.classes)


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
        parts = stored_parts(run, access.divide(dataset, access.sources(dataset)))
    except NotAvailable:
        warn(f"{dataset} is not at hand, so whether it has changed since {run.folder} was trained is not checked.")
        return
    files = access.digests(parts)
    if any(files[name] != run.files.get(name) for name in names):
        check_same_images(run, access.load(dataset, parts, run_geometry(run), run.classes), files, names)


def _traces_from_data(run: Run, given: Splits, access: DataAccess) -> dict[str, Traces] | None:
    """A run without thumbnails needs its own images, unchanged: in their old place, or among those given."""
    with suppress(TstError):
        places = Locations(data_dir=access.data_dir, cache_dir=access.cache_dir)
        splits = _read_splits(run, replace(run.data_access(places, access.processes), quiet=True))
        if not differing(run, splits, "pixels", ["train"]):
            return run_traces(run, splits)
    is_given = "train" in given.sets and given.sets["train"].digest == run.split["train"]["pixels"]
    return run_traces(run, given) if is_given else None


def with_groups_of_run(run: Run, splits: Splits, access: DataAccess, note: Callable[[str], None]) -> Splits:
    """Other images than the run's own, with their groups, and with those of them that the run has seen."""
    seen = recorded_traces(run.folder)
    if not (run.folder / SEEN).exists():
        if (found := _traces_from_data(run, splits, access)) is None:
            unknown = "rescaled or recompressed copies of them" if seen else "them"
            note(
                f"The images that {run.folder} was trained on are gone or have changed, so nothing checks these images "
                f"for {unknown}. Restore them, or give their place with --data-dir."
            )
        seen = found or seen
    geometry = stored_geometry(run.config.dataset, run_geometry(run))
    own = [traces_of(splits, name, _as_stored(run, splits, name, access).blocks(geometry)) for name in splits.sets]
    return with_groups(splits, seen, own)


def _as_stored(run: Run, splits: Splits, name: str, access: DataAccess) -> ImageSet:
    """A run keeps built-in data at its own size and not the model's, so other images are read at that size too."""
    geometry, part = stored_geometry(run.config.dataset, run_geometry(run)), splits.parts[name]
    if splits.sets[name].store.shape[1:3] == geometry.size or geometry == run_geometry(run):
        return splits.sets[name]
    return part.source.load(part.rows, geometry, access.cache)[0]
