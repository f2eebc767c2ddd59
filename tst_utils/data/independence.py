"""Splits that share no group: no patient, video or photo has images in two of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tst_utils.data.copies import copies_among, thumbnails_of
from tst_utils.data.groups import merged, one_of_each
from tst_utils.data.images import ImageSet, fingerprints_of
from tst_utils.data.sampling import stratified_order, stratified_split
from tst_utils.data.splits import Splits
from tst_utils.errors import some
from tst_utils.system.console import Description, Note

Traces = dict[str, np.ndarray]
"""What some images are known by without their pixels: any of `thumbnails`, `fingerprints` and their groups' `ids`."""


def traces_of(splits: Splits, name: str, blocks: Iterable[np.ndarray] | None = None) -> Traces:
    """With a row for each image of a split. `blocks` are its pixels at another size."""
    part = splits.parts[name]
    found = [(thumbnails_of(block), fingerprints_of(block)) for block in blocks or splits.sets[name].blocks()]
    thumbnails, fingerprints = map(np.concatenate, zip(*found, strict=True))
    ids = np.array([ids[part.rows] for ids in part.source.group_ids.values()], np.uint64).reshape(-1, len(part.rows))
    return {"thumbnails": thumbnails, "fingerprints": fingerprints, "ids": ids.T}


def with_groups(splits: Splits, seen: Mapping[str, Traces], own: Sequence[Traces] = ()) -> Splits:
    """With the groups that columns, copies and chains of both make, across all splits.

    `seen` are the images that a run knows, as in `Splits.seen`. `own` has each split at the size of those.
    """
    own = own or [traces_of(splits, name) for name in splits.sets]
    ends = np.cumsum([len(images) for images in splits.sets.values()])
    thumbnails = [traces.get("thumbnails", own[0]["thumbnails"][:0]) for traces in (*own, *seen.values())]
    starts = np.cumsum([*map(len, thumbnails)])[len(own) - 1 : -1]
    copies, *theirs = np.split(copies_among(np.concatenate(thumbnails)), starts)
    fingerprints = np.concatenate([traces["fingerprints"] for traces in own])
    parts = [splits.parts[name] for name in splits.sets]
    named = [part.source.groups[part.rows] for part in parts if part.source.groups is not None]
    groups, known = merged(copies, fingerprints, np.concatenate(named or [copies])), {}
    for (role, traces), their_copies in zip(seen.items(), theirs, strict=True):
        is_seen = np.isin(copies, their_copies) | np.isin(fingerprints, traces.get("fingerprints", fingerprints[:0]))
        ids = traces.get("ids", fingerprints[:0])
        is_seen |= np.concatenate([np.isin(ours["ids"], ids[ids > 0]).any(1) for ours in own])
        known[role] = np.unique(groups[is_seen])
    of_splits = zip(splits.sets.items(), np.split(groups, ends[:-1]), strict=True)
    return replace(splits, sets={name: replace(images, groups=part) for (name, images), part in of_splits}, seen=known)


def cut_by_groups(splits: Splits, seed: int) -> Splits:
    """Splits that were cut from one source, and share a group, are cut again. They keep their shares, of the groups."""
    sets, parts = dict(splits.sets), dict(splits.parts)
    for source in dict.fromkeys(part.source for part in parts.values()):
        names = [name for name in reversed(sets) if parts[name].source is source]
        distinct = np.concatenate([np.unique(sets[name].grouping) for name in names])
        if len(np.unique(distinct)) == len(distinct):
            continue
        rows = np.concatenate([parts[name].rows for name in names])
        pool = ImageSet.joined([sets[name] for name in names]).subset(rows.argsort())
        rows, left = np.sort(rows), np.arange(len(rows))
        for done, name in enumerate(names):
            share = len(splits.sets[name]) / sum(len(splits.sets[other]) for other in names[done:])
            taken, rest = stratified_split(pool.labels[left], share, seed, name, groups=pool.grouping[left])
            sets[name], parts[name] = pool.subset(left[taken]), replace(parts[name], rows=rows[left[taken]])
            left = left[rest]
    return replace(splits, sets=sets, parts=parts)


def shared_with_earlier(splits: Splits) -> dict[str, np.ndarray]:
    """For val and test, a mask of the images whose group the model has learnt from, or an earlier split has."""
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
    masks, test = shared_with_earlier(splits), splits.sets["test"]
    masks["val"] |= repeated_in_val(splits)
    masks["test"] |= ~np.isin(range(len(test)), one_of_each(test.grouping, seed))
    return masks


def note_groups(splits: Splits, note: Note) -> None:
    """Say what was found, with examples to look at."""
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
