"""The OOD scores that read features."""

from collections.abc import Callable, Mapping

import numpy as np

from tst_utils.decisions.mahalanobis import Mahalanobis
from tst_utils.decisions.neighbours import NEIGHBOURS, Neighbours
from tst_utils.decisions.rare_classes import Distance, WithRareClasses
from tst_utils.metrics.array_ops import Array

OodScore = Distance | WithRareClasses
"""From features to a number an image. Higher is more familiar."""

TITLES = {Neighbours.name: "nearest neighbours", Mahalanobis.name: "Mahalanobis distance"}


def arrays_of(score: OodScore) -> dict[str, np.ndarray]:
    if isinstance(score, WithRareClasses):
        return arrays_of(score.distance) | {"rare_weight": score.rare_weight, "rare_bias": score.rare_bias}
    return {name: np.atleast_1d(values) for name, values in vars(score).items()}


def score_from_arrays(
    stored: Mapping[str, np.ndarray], convert: Callable[[np.ndarray], Array] = np.asarray
) -> OodScore:
    arrays = {name: convert(values) for name, values in stored.items()}
    distance = (
        Mahalanobis(arrays["centre"], arrays["whitening"], arrays["class_means"])
        if "whitening" in arrays
        else Neighbours(arrays["bank"], int(stored["rank"].item()) if "rank" in stored else NEIGHBOURS)
    )
    return (
        WithRareClasses(distance, arrays["rare_weight"], arrays["rare_bias"]) if "rare_weight" in arrays else distance
    )
