"""Images that are not independent of each other: those of one patient or video, and copies of one photo.

A grouping is an integer for each image. Images with the same integer are one group.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import scipy  # Its parts load on first use, which serving never makes.

from tst_utils.data.vocabulary import NO_LABEL, folded, letters_and_digits
from tst_utils.errors import unknown_name
from tst_utils.storage.digests import derive_seed

USUAL_NAME = re.compile(
    r"(patient|subject|participant|person|video|group|lesion|slide)(id|uid|no|number|name)?"
    r"|(subj|case|study|exam|scan|series|specimen|clip|sequence)(id|uid|instanceuid)"
)
NO_GROUPS = "none"
MISSING = ("", "None", "nan", "<NA>", "NaT")
NO_ID = (*NO_LABEL, "none", "unknown", "-", "-1")
FEW_GROUPS = 10  # Up to this, a column such as `group` may as well hold a study's arms.


def group_columns(columns: Sequence[str], asked_for: str | None) -> list[str]:
    """The column that --group-column names, or else all that have a usual name."""
    if asked_for is None:
        return [name for name in columns if USUAL_NAME.fullmatch(letters_and_digits(name))]
    if asked_for in columns:
        return [asked_for]
    if asked_for == NO_GROUPS:
        return []
    raise unknown_name("--group-column", asked_for, columns)


def plain_id(cell: str) -> str:
    """One spelling for a group's id, such as 7 for 7.0 and p1 for P1. Empty where the cell says that there is none."""
    text = re.sub(r"^(-?\d+)[.,]0+$", r"\1", folded(cell).lower())
    return "" if text in NO_ID else text


def grouping_of(ids: Iterable[object]) -> np.ndarray:
    """By equal ids. An image whose id is missing or blank is a group of its own."""
    first: dict[str, int] = {}
    texts = enumerate(str(value).strip() for value in ids)
    return np.array([row if text in MISSING else first.setdefault(text, row) for row, text in texts], np.int64)


def merged(*groupings: np.ndarray) -> np.ndarray:
    """Images are together if a chain of the groupings links them."""
    count = len(groupings[0])
    firsts = []
    for groups in groupings:
        _, first, position = np.unique(groups, return_index=True, return_inverse=True)
        firsts.append(first[position])
    return linked(count, np.tile(np.arange(count), len(groupings)), np.concatenate(firsts))


def linked(count: int, rows: np.ndarray, partners: np.ndarray) -> np.ndarray:
    """The grouping of `count` images in which each of the `rows` is with its partner."""
    links = scipy.sparse.coo_array((np.ones(len(rows), bool), (rows, partners)), (count, count))
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1].astype(np.int64)


def one_of_each(groups: np.ndarray, seed: int = 0) -> np.ndarray:
    """The sorted rows of a random image of each group. The draw sees no label and no output."""
    order = np.random.PCG64(derive_seed("split", seed, "one of each")).random_raw(len(groups)).argsort(kind="stable")
    return np.sort(order[np.unique(groups[order], return_index=True)[1]])


def rows_with(groups: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The sorted rows of all images in the groups of these `rows`. Dividing one image of each divides the groups."""
    return np.flatnonzero(np.isin(groups, groups[rows]))


def mean_of_each(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    position = np.unique(groups, return_inverse=True)[1]
    return np.bincount(position, values) / np.bincount(position)
