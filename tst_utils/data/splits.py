"""Training, validation and test sets: seeded, stratified, independent of each other, and the same in every stage."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import numpy as np

from tst_utils.config.inputs import DataSettings
from tst_utils.config.names import IN_MEMORY, locate_shift
from tst_utils.config.stages import Locations
from tst_utils.console import Description, Note, say, warn
from tst_utils.data.classes import sorted_classes, with_crab_respelt
from tst_utils.data.datasets import DATASETS, built_in_source, dataset_spec, demo_source
from tst_utils.data.groups import (
    NO_GROUPS,
    TEST_FRACTION,
    copies_among,
    cut_like,
    linked,
    merged,
    one_of_each,
    stratified_order,
    stratified_sample,
    stratified_split,
    thumbnails_of,
)
from tst_utils.data.images import ImageSet, Source, fingerprints_of
from tst_utils.data.labelled_data import LabelledData
from tst_utils.data.pixels import ImageWarnings, report_damaged
from tst_utils.data.preprocessing import Geometry
from tst_utils.data.user_data import described_sources, last_split_name, unlabelled_source, user_sources
from tst_utils.data.vocabulary import SPLITS
from tst_utils.errors import TstError, some
from tst_utils.parallel import ALONE, Processes
from tst_utils.storage.cache import cache_root
from tst_utils.storage.files import digest

UNEQUAL_RATIO = 5


@dataclass(frozen=True)
class Part:
    """Some rows of a source, not yet decoded."""

    source: Source
    rows: np.ndarray
    dropped: tuple[str, ...] = ()
    """Classes of the source that it has given up."""
    by_groups: bool = False
    """Whether it is cut and sampled by the source's groups. The splits of earlier runs were not."""

    @classmethod
    def whole(cls, source: Source, by_groups: bool = False) -> "Part":
        return cls(source, np.arange(len(source.labels)), by_groups=by_groups)

    @property
    def groups(self) -> np.ndarray | None:
        return self.source.groups[self.rows] if self.by_groups and self.source.groups is not None else None

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(name for name in self.source.classes if name not in self.dropped)

    def only(self, classes: Collection[str]) -> "Part":
        """The rows of these classes."""
        known, labels = np.isin(self.source.classes, list(classes)), self.source.labels[self.rows]
        dropped = (self.source.classes[label] for label in np.unique(labels[~known[labels]]))
        return replace(self, rows=self.rows[known[labels]], dropped=(*self.dropped, *dropped))

    def divide(self, fraction: float, *purpose: str | int) -> tuple["Part", "Part"]:
        """That fraction of the rows, and the rest."""
        taken, rest = stratified_split(self.source.labels[self.rows], fraction, *purpose, groups=self.groups)
        return replace(self, rows=self.rows[taken]), replace(self, rows=self.rows[rest])

    def limited(self, limit: int | None, seed: int) -> "Part":
        return replace(self, rows=self.rows[stratified_sample(self.source.labels[self.rows], limit, seed, self.groups)])


@dataclass(frozen=True)
class Splits:
    """A data set's decoded splits, with the rows of their sources that they came from."""

    sets: dict[str, ImageSet]
    parts: dict[str, Part]
    classes: tuple[str, ...]
    val_from_train: bool
    test_only: tuple[str, ...] = ()
    """Classes whose test images were left out, since `classes` lacks them."""
    notes: tuple[str, ...] = ()
    """How the data and its images were read."""
    seen: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The groups that a run knows: under `train` those that it learnt from, under `val` those that picked its epoch."""

    @property
    def may_prove(self) -> np.ndarray:
        """A mask of the val images that picked no epoch. The others may only fit a calibrator."""
        return ~np.isin(self.sets["val"].grouping, self.seen.get("val", ()))

    def without(self, masks: Mapping[str, np.ndarray]) -> "Splits":
        """These splits without the images that a mask of their split marks."""
        sets, parts = dict(self.sets), dict(self.parts)
        for split, mask in masks.items():
            if mask.any():
                sets[split] = sets[split].subset(np.flatnonzero(~mask))
                parts[split] = replace(parts[split], rows=parts[split].rows[~mask])
        return replace(self, sets=sets, parts=parts)

    def with_test_from_val(self, rows: np.ndarray) -> "Splits":
        """These splits with some rows of `val` for a test split too."""
        part = replace(self.parts["val"], rows=self.parts["val"].rows[rows])
        return replace(
            self, sets=self.sets | {"test": self.sets["val"].subset(rows)}, parts=self.parts | {"test": part}
        )

    def limited(self, limit: int | None, seed: int) -> "Splits":
        samples = {name: stratified_sample(own.labels, limit, seed, own.groups) for name, own in self.sets.items()}
        return self.without({name: ~np.isin(range(len(self.sets[name])), rows) for name, rows in samples.items()})


@dataclass(frozen=True)
class DatasetLoader:
    """Finds a data set by its name or place, divides it into splits, and decodes as much of them as is asked for."""

    data_dir: Path | None = None
    cache_dir: Path | None = None
    limit: int | None = None
    split_seed: int = 0
    skip_damaged: bool = False
    fetch_built_in: bool = True
    processes: Processes = ALONE
    layout: DataSettings = field(default_factory=DataSettings)
    """The flags that say how a command's labelled data is read. They do not apply to OOD and shifted images."""
    quiet: bool = False
    """Whether to keep silent on how the data was read, as a check that only compares it does."""
    in_memory: Callable[[DataSettings], LabelledData] | None = None
    """Reads the data set IN_MEMORY."""

    @classmethod
    def of(cls, settings: Locations, processes: Processes) -> "DatasetLoader":
        """A loader with those of its fields that a command's settings have."""
        shared = {own.name for own in fields(cls)} & vars(settings).keys()
        return cls(
            processes=processes, layout=DataSettings.of(settings), **{name: getattr(settings, name) for name in shared}
        )

    @property
    def cache(self) -> Path:
        return cache_root(self.cache_dir)

    @property
    def data(self) -> Path | None:
        chosen = self.data_dir or os.environ.get("TST_DATA_DIR")
        if chosen and not Path(chosen).exists():
            raise TstError(f"The data folder {chosen} does not exist. Check --data-dir and TST_DATA_DIR.")
        return Path(chosen) if chosen else None

    def sources(self, dataset: str) -> dict[str, Source]:
        """The splits that a data set has. All processes must call this: one fetches, and all get its outcome."""
        return self.processes.main_first(lambda: self._sources(dataset))

    def _sources(self, dataset: str) -> dict[str, Source]:
        if self.in_memory and dataset == IN_MEMORY:
            return described_sources(self.in_memory(self.layout), dataset, self.layout, self.quiet)
        if dataset in DATASETS:
            harmless = ("as_is", "group_column") if self.layout.group_column == NO_GROUPS else ("as_is",)
            DataSettings.refuse(self.layout, f"is for your own data, not {dataset}", but=harmless)
            splits = DATASETS[dataset].splits
            return {split: built_in_source(dataset, split, self.data, self.fetch_built_in) for split in splits}
        if self.data and not Path(dataset).exists():  # A Hub id, or a run's data that has moved.
            places = [self.data / dataset.lstrip("/"), self.data / Path(dataset).name]
            if self.data.name == Path(dataset).name:
                places.append(self.data)
            dataset = next((str(place) for place in places if place.exists()), dataset)
        return user_sources(dataset, self.cache, self.processes, self.layout, self.quiet)

    def divide(self, dataset: str, sources: dict[str, Source], by_groups: bool = False) -> dict[str, Part]:
        """The train, val and test parts for training. Those that the data lacks are cut from its others."""
        parts = {split: Part.whole(source, by_groups) for split, source in sources.items()}
        if "train" not in parts:
            raise TstError(f"{dataset} has no training split, only {some(list(parts))}.")
        if "val" in parts and "test" not in parts:
            parts["val"], parts["test"] = parts["val"].divide(0.5, self.split_seed, "val")
        if "test" not in parts:
            parts["test"], parts["train"] = parts["train"].divide(TEST_FRACTION, self.split_seed, "test")
        if "val" not in parts:
            fraction = dataset_spec(dataset).val_fraction
            parts["val"], parts["train"] = parts["train"].divide(fraction, self.split_seed, "val")
        return {split: parts[split] for split in SPLITS}

    def digests(self, parts: dict[str, Part]) -> dict[str, str]:
        """A digest of the files and labels behind each part, without decoding an image."""
        found = {}
        for split, whole in parts.items():
            source, rows = whole.source, whole.limited(self.limit, self.split_seed).rows
            labels = source.labels[rows]
            found[split] = digest(source.content_digest(rows, self.cache), rows.data, labels.data, source.classes)
        return found

    def load(
        self, dataset: str, parts: dict[str, Part], geometry: Geometry, classes: tuple[str, ...] | None = None
    ) -> Splits:
        """Decode the parts. Of classes that are not among `classes`, test images are left out and others get -1."""
        parts = {split: part.limited(self.limit, self.split_seed) for split, part in parts.items()}
        classes = classes or classes_of(list(parts.values()))
        index = {name: label for names in (classes, with_crab_respelt(classes)) for label, name in enumerate(names)}
        if "test" in parts:
            parts["test"] = parts["test"].only(index)
        test_only = tuple(name for part in parts.values() for name in part.dropped)
        if empty := [split for split, part in parts.items() if not len(part.rows)]:
            others = f" Its classes {some(test_only)} are in no other split." if test_only else ""
            raise TstError(f"{dataset} has too few images to fill its {empty[0]} split.{others}")
        sets, parts, warnings = self._decode(parts, stored_geometry(dataset, geometry), index)
        if empty := [split for split, images in sets.items() if not len(images)]:
            raise TstError(f"No image in the {empty[0]} split of {dataset} can be read.")
        for warning in warnings:
            warn(warning)
        val_from_train = "val" in parts and "train" in parts and parts["val"].source is parts["train"].source
        notes = (*next(iter(parts.values())).source.notes, *warnings)
        return Splits(sets, parts, classes, val_from_train, test_only, notes)

    def _decode(
        self, parts: dict[str, Part], geometry: Geometry, index: Mapping[str, int]
    ) -> tuple[dict[str, ImageSet], dict[str, Part], list[str]]:
        """Each part's images with `index` for their labels, the parts without damaged rows, and the warnings."""
        sets, readable, remarks = {}, dict(parts), ImageWarnings()
        problems: list[str] = []
        for source in dict.fromkeys(part.source for part in parts.values()):
            # Splits that were cut from one source share a store, so they can be cut again once their copies are known.
            own = {split: part for split, part in parts.items() if part.source is source}
            rows = np.sort(np.concatenate([part.rows for part in own.values()]))
            images, damaged = source.load(rows, geometry, self.cache)
            problems += damaged.values()
            for position, kinds in images.remarks.items():
                remarks.add(source.describe(rows[position]), kinds)
            renumbered = np.array([index.get(name, -1) for name in source.classes])
            images = replace(images, labels=renumbered[images.labels])
            for split, part in own.items():
                positions = np.setdiff1d(rows.searchsorted(part.rows), list(damaged))
                sets[split], readable[split] = images.subset(positions), replace(part, rows=rows[positions])
        report_damaged(problems, self.skip_damaged)
        return {split: sets[split] for split in parts}, readable, remarks.sentences()

    def ood_source(self, name: str) -> Source:
        """The images of an OOD set. All processes must call this."""
        return self.processes.main_first(lambda: self._ood_source(name))

    def _ood_source(self, name: str) -> Source:
        if name == "demo-held-out":
            return demo_source("held_out")
        if name in DATASETS:
            return built_in_source(name, DATASETS[name].splits[-1], self.data, self.fetch_built_in)
        return unlabelled_source(name, self.cache, self.processes)

    def shift_source(self, name: str) -> Source:
        """A user's shifted images: the last split of the data that --shift names."""
        sources = replace(self, layout=DataSettings(group_column=NO_GROUPS)).sources(locate_shift(name))
        return sources[last_split_name(sources)]

    def digest_of(self, source: Source) -> str:
        return self.digests({"whole": Part.whole(source)})["whole"]

    def load_ood(self, name: str, geometry: Geometry) -> ImageSet:
        return self.load(name, {"ood": Part.whole(self.ood_source(name))}, geometry).sets["ood"]


def chosen_split(data: str, sources: Mapping[str, Source], asked_for: str | None) -> str:
    """The split that --split names, or else the last one that the data has."""
    split = asked_for or last_split_name(sources)
    if split not in sources:
        raise TstError(f"{data} has no {split} split, only {some(list(sources))}.")
    if len(sources) > 1 and asked_for is None:
        say(f"Taking the {split} split of {data}. --split picks another.")
    return split


def stored_geometry(dataset: str, geometry: Geometry) -> Geometry:
    """The geometry at which a data set is decoded. Built-in sets keep their size, and are resized on the device."""
    return Geometry((DATASETS[dataset].side,) * 2) if dataset in DATASETS else geometry


def fitted_classes(parts: dict[str, Part]) -> tuple[str, ...]:
    """The classes to train or calibrate for. The test split has no say in them."""
    return classes_of([part for split, part in parts.items() if split != "test"])


def classes_of(parts: list[Part]) -> tuple[str, ...]:
    """One list for all splits, so that labels keep their meaning where a split lacks a class."""
    names = {name for part in parts for name in part.classes}
    return next((part.classes for part in parts if set(part.classes) == names), None) or sorted_classes(names)


def data_warnings(splits: Splits) -> list[str]:
    """Warn of what would make the data's figures misleading, and return that after the notes on how it was read."""
    warnings = []
    in_any = {label for images in splits.sets.values() for label in np.unique(images.labels).tolist()}
    for split, images in splits.sets.items():
        if absent := [splits.classes[label] for label in sorted(in_any - set(images.labels.tolist()))]:
            warnings.append(f"The {split} split has no image of {some(absent)}.")
    if splits.test_only:
        warnings.append(f"Test images of {some(splits.test_only)} are left out: no other split has that class.")
    counts = np.bincount(splits.sets["val"].labels)
    present = np.flatnonzero(counts)
    rare, common = present[counts[present].argmin()], counts.argmax()
    if counts[common] >= UNEQUAL_RATIO * counts[rare]:
        warnings.append(
            f"The classes are very unequal: the val split has {counts[common]:,} images of {splits.classes[common]} "
            f"and {counts[rare]:,} of {splits.classes[rare]}. The probabilities are calibrated for these shares, and "
            "the figures say little about the rare classes."
        )
    for warning in warnings:
        warn(warning)
    return [*splits.notes, *warnings]


# Splits that share no group: no patient, video or photo has images in two of them.


ImageSignatures = dict[str, np.ndarray]
"""What some images are known by without their pixels: any of `thumbnails`, `fingerprints` and their groups' `ids`."""


def signatures_of(splits: Splits, name: str, blocks: Iterable[np.ndarray] | None = None) -> ImageSignatures:
    """What each image of a split is known by. `blocks` are its pixels at another size."""
    part = splits.parts[name]
    found = [(thumbnails_of(block), fingerprints_of(block)) for block in blocks or splits.sets[name].blocks()]
    thumbnails, fingerprints = map(np.concatenate, zip(*found, strict=True))
    ids = np.array([ids[part.rows] for ids in part.source.group_ids.values()], np.uint64).reshape(-1, len(part.rows))
    return {"thumbnails": thumbnails, "fingerprints": fingerprints, "ids": ids.T}


def with_groups(splits: Splits, seen: Mapping[str, ImageSignatures], own: Sequence[ImageSignatures] = ()) -> Splits:
    """The splits with the groups that columns, copies and chains of both make, across all splits.

    `seen` are the images that a run knows, as in `Splits.seen`. `own` has each split at the size of those.
    """
    own = own or [signatures_of(splits, name) for name in splits.sets]
    thumbnails = [np.concatenate([images["thumbnails"] for images in own])]
    thumbnails += [theirs.get("thumbnails", thumbnails[0][:0]) for theirs in seen.values()]
    copies, *seen_copies = cut_like(copies_among(np.concatenate(thumbnails)), thumbnails)
    fingerprints = np.concatenate([images["fingerprints"] for images in own])
    parts = [splits.parts[name] for name in splits.sets]
    by_id = [part.source.groups[part.rows] for part in parts if part.source.groups is not None]
    groups = merged(copies, fingerprints, np.concatenate(by_id) if by_id else copies)

    seen_groups, nothing = {}, np.zeros(0, np.uint64)
    for (role, theirs), their_copies in zip(seen.items(), seen_copies, strict=True):
        ids = theirs.get("ids", nothing)
        shares_an_id = np.concatenate([np.isin(ours["ids"], ids[ids > 0]).any(1) for ours in own])
        is_identical = np.isin(fingerprints, theirs.get("fingerprints", nothing))
        seen_groups[role] = np.unique(groups[shares_an_id | is_identical | np.isin(copies, their_copies)])

    of_splits = zip(splits.sets.items(), cut_like(groups, splits.sets.values()), strict=True)
    sets = {name: replace(images, groups=grouping) for (name, images), grouping in of_splits}
    return replace(splits, sets=sets, seen=seen_groups)


def groups_across(sets: Sequence[tuple[Splits, str]], geometry: Geometry) -> list[np.ndarray]:
    """One grouping for these splits of different data, by copies, ids and their own groups. It is cut as they are."""
    images = [splits.sets[name] for splits, name in sets]
    found = [signatures_of(splits, name, splits.sets[name].blocks(geometry)) for splits, name in sets]
    thumbnails, fingerprints = (np.concatenate([own[key] for own in found]) for key in ("thumbnails", "fingerprints"))
    rows = cut_like(np.arange(len(fingerprints)), images)
    owners = np.concatenate([own.repeat(known["ids"].shape[1]) for own, known in zip(rows, found, strict=True)])
    ids = np.concatenate([own["ids"].ravel() for own in found])
    _, first, position = np.unique(ids, return_index=True, return_inverse=True)
    by_id = linked(len(fingerprints), owners[ids > 0], owners[first[position]][ids > 0])
    own_groups = np.concatenate([len(sets) * own.grouping + number for number, own in enumerate(images)])
    return cut_like(merged(copies_among(thumbnails), fingerprints, by_id, own_groups), images)


def cut_by_groups(splits: Splits, seed: int) -> Splits:
    """The splits, cut again where those from one source share a group. They keep their shares, of the groups."""
    sets, parts = dict(splits.sets), dict(splits.parts)
    for source in dict.fromkeys(part.source for part in parts.values()):
        names = [name for name in reversed(sets) if parts[name].source is source]
        distinct = np.concatenate([np.unique(sets[name].grouping) for name in names])
        if len(np.unique(distinct)) == len(distinct):
            continue
        own = [(parts[name].rows, sets[name].rows, sets[name].labels, sets[name].grouping) for name in names]
        rows, in_store, labels, groups = map(np.concatenate, zip(*own, strict=True))
        pool, left = ImageSet(sets[names[0]].store, in_store, labels, groups=groups), rows.argsort()
        for done, name in enumerate(names):
            share = len(splits.sets[name]) / sum(len(splits.sets[other]) for other in names[done:])
            taken, rest = stratified_split(labels[left], share, seed, name, groups=groups[left])
            sets[name], parts[name] = pool.subset(left[taken]), replace(parts[name], rows=rows[left[taken]])
            left = left[rest]
    return replace(splits, sets=sets, parts=parts)


def shared_with_earlier(splits: Splits) -> dict[str, np.ndarray]:
    """A mask for val and for test, of the images whose group the model has learnt from, or an earlier split has."""
    earlier, masks = splits.seen.get("train", np.zeros(0, np.int64)), {}
    for name, images in splits.sets.items():
        if name != "train":
            masks[name] = np.isin(images.grouping, earlier)
        earlier = np.union1d(earlier, images.grouping)
    return masks


def repeated_in_val(splits: Splits) -> np.ndarray:
    """A mask of all but one of each set of identical images. Stored runs' answers depend on which one stays."""
    part = splits.parts["val"]
    order = stratified_order(np.zeros_like(part.source.labels), "copies")[part.rows].argsort()
    first = order[np.unique(splits.sets["val"].fingerprints[order], return_index=True)[1]]
    return ~np.isin(np.arange(len(order)), first)


def ineligible_images(splits: Splits, seed: int) -> dict[str, np.ndarray]:
    """Masks that leave each group in one split, each image once in val, and one image of each group in test."""
    masks = shared_with_earlier(splits)
    masks["val"] |= repeated_in_val(splits)
    if (test := splits.sets.get("test")) is not None:
        masks["test"] |= ~np.isin(range(len(test)), one_of_each(test.grouping, seed))
    return masks


def note_groups(splits: Splits, note: Note) -> None:
    """Say which groups were found and which images are left out, with examples to look at."""
    groups = np.concatenate([images.grouping for images in splits.sets.values()])
    if (counts := np.bincount(groups)).max() > 1:
        largest = [
            splits.parts[name].source.describe(row)
            for name, images in splits.sets.items()
            for row in splits.parts[name].rows[images.grouping == counts.argmax()]
        ]
        note(
            Description(
                f"The {len(groups):,} images count as {np.count_nonzero(counts):,} independent ones, since the copies "
                f"of a photo are one group, as are images with the same id. The largest group is {some(largest, 2)}."
            )
        )
    for name, mask in shared_with_earlier(splits).items():
        part, other = splits.parts[name], "a training image" if name == "val" else "a training or val image"
        if mask.any():
            note(
                f"Leaving out {mask.sum():,} of the {len(mask):,} {name} images, such as "
                f"{part.source.describe(part.rows[mask.argmax()])}. Each is {other}, a copy of one, or in its group."
            )
