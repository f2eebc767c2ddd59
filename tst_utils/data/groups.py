"""Images that are not independent (one patient, copies of one photo), and samples that keep them together.

A grouping is an integer for each image. Images with the same integer are one group.
"""

import re
from collections.abc import Iterable, Sequence, Sized

import numpy as np
import scipy  # Its parts load on first use, which serving never makes.

from tst_utils.data.preprocessing import LUMA
from tst_utils.data.vocabulary import NO_LABEL, folded, letters_and_digits
from tst_utils.errors import unknown_name
from tst_utils.storage.files import derive_seed

USUAL_NAME = re.compile(
    r"(patient|subject|participant|person|video|group|lesion|slide)(id|uid|no|number|name)?"
    r"|(subj|case|study|exam|scan|series|specimen|clip|sequence)(id|uid|instanceuid)"
)
NO_GROUPS = "none"
MISSING = ("", "None", "nan", "<NA>", "NaT")
NO_ID = (*NO_LABEL, "none", "unknown", "-", "-1")
FEW_GROUPS = 10  # Up to this, a column such as `group` may as well hold a study's arms.
TEST_FRACTION = 0.2


class GroupedRows:
    """The base of the sets of images or features, which have a label for each row, and may have groups."""

    labels: np.ndarray
    groups: np.ndarray | None
    """A grouping, or None where all rows are independent."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def grouping(self) -> np.ndarray:
        return np.arange(len(self)) if self.groups is None else self.groups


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
    """The grouping by equal ids. An image whose id is missing or blank is a group of its own."""
    first: dict[str, int] = {}
    texts = enumerate(str(value).strip() for value in ids)
    return np.array([row if text in MISSING else first.setdefault(text, row) for row, text in texts], np.int64)


def merged(*groupings: np.ndarray) -> np.ndarray:
    """The grouping in which images are together if a chain of the given groupings links them."""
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


def cut_like(groups: np.ndarray, sets: Iterable[Sized]) -> list[np.ndarray]:
    """A grouping of several sets together, cut into a piece for each."""
    return np.split(groups, np.cumsum([len(own) for own in sets])[:-1])


def mean_of_each(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    position = np.unique(groups, return_inverse=True)[1]
    return np.bincount(position, values) / np.bincount(position)


# Seeded samples that keep the classes in proportion.


def stratified_order(labels: np.ndarray, *purpose: str | int) -> np.ndarray:
    """A random order in which every prefix has the classes in their overall proportions."""
    # NumPy promises that the raw stream never changes, so a stored run keeps its split.
    shuffled = np.random.PCG64(derive_seed("split", *purpose)).random_raw(len(labels)).argsort(kind="stable")
    grouped = labels[shuffled].argsort(kind="stable")
    counts = np.bincount(labels)
    position = np.empty(len(labels))
    rank_in_class = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    position[grouped] = (rank_in_class + 0.5) / np.repeat(counts, counts)
    return shuffled[position.argsort(kind="stable")]


def random_order(count: int, *purpose: str | int) -> np.ndarray:
    """A random order for judging fits. Stratified parts would reward a fit for learning chance class shares."""
    return stratified_order(np.zeros(count, np.int64), *purpose)


def stratified_sample(labels: np.ndarray, limit: int | None, seed: int, groups: np.ndarray | None = None) -> np.ndarray:
    """The sorted rows of at most `limit` images. An image of each group comes first, lest large groups be favoured."""
    if limit is None or limit >= len(labels):
        return np.arange(len(labels))
    firsts = np.arange(len(labels)) if groups is None else one_of_each(groups, derive_seed("limit", seed))
    parts = firsts, np.setdiff1d(np.arange(len(labels)), firsts)
    return np.sort(np.concatenate([rows[stratified_order(labels[rows], seed, "limit")] for rows in parts])[:limit])


def stratified_split(
    labels: np.ndarray, fraction: float, *purpose: str | int, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted rows of that fraction of the groups, and those of the rest. By default each row is a group."""
    groups = np.arange(len(labels)) if groups is None else groups
    # Not the draw that proofs make, whose labels would then be balanced between the sides.
    members = one_of_each(groups, derive_seed("stratify", *purpose))
    order = members[stratified_order(labels[members], *purpose)]
    taken = np.isin(groups, groups[order[: round(len(order) * fraction)]])
    return np.flatnonzero(taken), np.flatnonzero(~taken)


# Copies of one photo, also rescaled or recompressed ones, found by blurred thumbnails in about linear time.
#
# The distance of two thumbnails is their largest difference, in grey levels, so a small object on a plain ground counts
# in full. No fixed distance suits all data: two X-rays may be nearer than a small JPEG is to its original. So an
# image's copies are those of its nearest images that a wide gap parts from the next. Among look-alikes there is no such
# gap, and so no chain. `benchmarks/copies.py` measures both errors.


GREY_SIDE, COLOUR_SIDE = 8, 4
# Compression harms colour most, so it counts a third.
CHANNELS = np.array([LUMA, np.subtract([1, 0, 0], LUMA) / 3, np.subtract([0, 0, 1], LUMA) / 3], np.float32)
SAME, FARTHEST = 1, 14  # Up to the first distance no gap is needed, and beyond the second none is enough.
GAP = 2.5
MOST_COPIES = 32
DETAIL_TOLERANCE = 0.35
SEARCH_AXES, SEARCH_SLACK = 16, 6
CHUNK_IMAGES = 128


def thumbnails_of(images: np.ndarray) -> np.ndarray:
    """Each image's thumbnail of 96 values: 8x8 grey levels, then 4x4 of each of two colour differences."""
    count, height, width, _ = images.shape
    pixels, parts = images.reshape(count, height, -1).astype(np.float32), []
    for cells, channels in ((GREY_SIDE, CHANNELS[:1]), (COLOUR_SIDE, CHANNELS[1:])):
        across = np.einsum("xw,kc->wckx", _blur(width, cells), channels).reshape(3 * width, -1)
        parts.append((_blur(height, cells) @ pixels @ across).reshape(count, -1))
    return np.hstack(parts).astype(np.float16)


def _blur(side: int, cells: int) -> np.ndarray:
    """Gaussian weights of (cells, side), half a cell wide."""
    offsets = (np.arange(side) + 0.5) * cells / side - (np.arange(cells)[:, None] + 0.5)
    weights = np.exp(-2 * offsets**2) * (abs(offsets) < 4)  # Denormal numbers would be slow.
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def copies_among(thumbnails: np.ndarray) -> np.ndarray:
    """The grouping in which the copies of a photo are together."""
    as_bytes = np.ascontiguousarray(thumbnails).view(f"V{thumbnails[0].nbytes}").ravel()
    _, first, position = np.unique(as_bytes, return_index=True, return_inverse=True)
    distinct = thumbnails[first].astype(np.float32)
    rows, partners = _before_a_gap(distinct)
    agree = _details_agree(distinct[rows], distinct[partners])
    return linked(len(distinct), rows[agree], partners[agree])[position]


def _before_a_gap(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of rows that are nearer than a wide gap. An approximate search along the main axes finds them."""
    centred = thumbnails - thumbnails.mean(0)
    points = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -SEARCH_AXES:]
    tree, ranks = scipy.spatial.KDTree(points, leafsize=32), range(1, min(len(points), MOST_COPIES + 1) + 1)
    pairs = []
    for start in range(0, len(points), CHUNK_IMAGES):
        rows = tree.indices[start : start + CHUNK_IMAGES]  # In the tree's order, which suits the processor's cache.
        nearest = tree.query(points[rows], list(ranks), eps=SEARCH_SLACK)[1]
        distances = abs(thumbnails[nearest] - thumbnails[rows, None]).max(2)
        ordered = np.sort(distances)
        is_last = (ordered[:, :-1] <= FARTHEST) & (ordered[:, 1:] > GAP * ordered[:, :-1])
        reach = ordered[:, :-1].max(1, where=is_last, initial=SAME, keepdims=True)
        image, rank = np.nonzero((distances <= reach) & (nearest != rows[:, None]))
        pairs.append((rows[image], nearest[image, rank]))
    return np.concatenate([rows for rows, _ in pairs]), np.concatenate([partners for _, partners in pairs])


def _details_agree(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether each pair has the same faint details. Two photos of one fine texture differ in nothing else."""
    grey = np.stack([first, second])[..., : GREY_SIDE**2].reshape(2, -1, GREY_SIDE, GREY_SIDE)
    details = np.diff(np.diff(grey, axis=2), axis=3)
    sizes = np.linalg.norm(details, axis=(2, 3)).max(0)
    return np.linalg.norm(details[0] - details[1], axis=(1, 2)) < DETAIL_TOLERANCE * sizes
