"""Copies of one photo, also rescaled or recompressed ones, found by blurred thumbnails in about linear time.

The distance of two thumbnails is their largest difference, in grey levels, so a small object on a plain ground counts
in full. No fixed distance suits all data: two X-rays may be nearer than a small JPEG is to its original. So an image's
copies are those of its nearest images that a wide gap parts from the next. Among look-alikes there is no such gap, and
so no chain. `benchmarks/copies.py` measures both errors.
"""

import numpy as np
import scipy

from tst_utils.data.groups import linked

GREY_SIDE, COLOUR_SIDE = 8, 4
GREY = np.array([0.299, 0.587, 0.114])
# Compression harms colour most, so it counts a third.
CHANNELS = np.array([GREY, ([1, 0, 0] - GREY) / 3, ([0, 0, 1] - GREY) / 3], np.float32)
SAME, FARTHEST = 1, 14  # Up to the first distance no gap is needed, and beyond the second none is enough.
GAP = 2.5
MOST_COPIES = 32
DETAIL_TOLERANCE = 0.35
SEARCH_AXES, SEARCH_SLACK = 16, 6
CHUNK_IMAGES = 128


def _blur(side: int, cells: int) -> np.ndarray:
    """Gaussian weights of (cells, side), half a cell wide."""
    offsets = (np.arange(side) + 0.5) * cells / side - (np.arange(cells)[:, None] + 0.5)
    weights = np.exp(-2 * offsets**2) * (abs(offsets) < 4)  # Denormal numbers would be slow.
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def thumbnails_of(images: np.ndarray) -> np.ndarray:
    """Of (images, 96): 8x8 grey levels, then 4x4 of each of two colour differences."""
    count, height, width, _ = images.shape
    pixels, parts = images.reshape(count, height, -1).astype(np.float32), []
    for cells, channels in ((GREY_SIDE, CHANNELS[:1]), (COLOUR_SIDE, CHANNELS[1:])):
        across = np.einsum("xw,kc->wckx", _blur(width, cells), channels).reshape(3 * width, -1)
        parts.append((_blur(height, cells) @ pixels @ across).reshape(count, -1))
    return np.hstack(parts).astype(np.float16)


def copies_among(thumbnails: np.ndarray) -> np.ndarray:
    """The grouping in which the copies of a photo are together."""
    as_bytes = np.ascontiguousarray(thumbnails).view(f"V{thumbnails[0].nbytes}").ravel()
    _, first, position = np.unique(as_bytes, return_index=True, return_inverse=True)
    distinct = thumbnails[first].astype(np.float32)
    rows, partners = _before_a_gap(distinct)
    agree = _details_agree(distinct[rows], distinct[partners])
    return linked(len(distinct), rows[agree], partners[agree])[position]


def _before_a_gap(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of rows. An approximate search along the main axes gives each image a fixed number of candidates."""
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
    """Two photos of one fine texture have nearly the same flat thumbnail, but their faint details are unrelated."""
    grey = np.stack([first, second])[..., : GREY_SIDE**2].reshape(2, -1, GREY_SIDE, GREY_SIDE)
    details = np.diff(np.diff(grey, axis=2), axis=3)
    sizes = np.linalg.norm(details, axis=(2, 3)).max(0)
    return np.linalg.norm(details[0] - details[1], axis=(1, 2)) < DETAIL_TOLERANCE * sizes
