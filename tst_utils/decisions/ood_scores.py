"""The OOD scores that read features."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tst_utils.decisions.mahalanobis import Mahalanobis
from tst_utils.decisions.neighbours import NEIGHBOURS, Neighbours, unit_length
from tst_utils.metrics.array_ops import Array, namespace

Distance = Neighbours | Mahalanobis


@dataclass(frozen=True)
class WithRareClasses:
    """The largest of the distance's score and the rare classes' linear scores."""

    distance: Distance
    rare_weight: Array
    rare_bias: Array
    left_out: Array = None
    """Scores of reference images, each as if its group were new. They are not stored."""

    @property
    def name(self) -> str:
        return self.distance.name

    @property
    def width(self) -> int:
        return self.distance.width

    def __call__(self, features: Array) -> Array:
        xp, by_class = namespace(features), unit_length(features) @ self.rare_weight.T + self.rare_bias
        return xp.maximum(self.distance(features), xp.amax(by_class, axis=1))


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
