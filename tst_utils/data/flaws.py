"""What in a user's data would make its figures misleading."""

import numpy as np

from tst_utils.data.splits import Splits
from tst_utils.errors import some
from tst_utils.system.console import warn

UNEQUAL_RATIO = 5


def _unequal_classes(splits: Splits) -> list[str]:
    counts = np.bincount(splits.sets["val"].labels)
    present = np.flatnonzero(counts)
    rare, common = present[counts[present].argmin()], counts.argmax()
    if counts[common] < UNEQUAL_RATIO * counts[rare]:
        return []
    return [
        f"The classes are very unequal: the val split has {counts[common]:,} images of {splits.classes[common]} and "
        f"{counts[rare]:,} of {splits.classes[rare]}. The probabilities are calibrated for these shares, and the "
        "figures say little about the rare classes."
    ]


def data_warnings(splits: Splits) -> list[str]:
    """Warn of each flaw, and return the warnings after the notes on how the data was read."""
    warnings = []
    in_any = {label for images in splits.sets.values() for label in np.unique(images.labels).tolist()}
    for split, images in splits.sets.items():
        if absent := [splits.classes[label] for label in sorted(in_any - set(images.labels.tolist()))]:
            warnings.append(f"The {split} split has no image of {some(absent)}.")
    if splits.test_only:
        warnings.append(f"Test images of {some(splits.test_only)} are left out: no other split has that class.")
    warnings += _unequal_classes(splits)
    for warning in warnings:
        warn(warning)
    return [*splits.notes, *warnings]
