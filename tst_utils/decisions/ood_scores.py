"""The OOD scores that read features."""

from collections.abc import Mapping
from dataclasses import fields

from tst_utils.decisions.mahalanobis import Mahalanobis
from tst_utils.decisions.neighbours import Neighbours
from tst_utils.metrics.array_ops import Array

OodScore = Neighbours | Mahalanobis
"""From features to a number an image. Higher is more familiar."""

TITLES = {Neighbours.name: "nearest neighbours", Mahalanobis.name: "Mahalanobis distance"}


def score_from_arrays(arrays: Mapping[str, Array]) -> OodScore:
    kind = Mahalanobis if "whitening" in arrays else Neighbours
    return kind(*(arrays[field.name] for field in fields(kind)))
