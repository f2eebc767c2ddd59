"""One row of the results as something to run: stored features in, logits out."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tst_utils.calibrators.classifier import Classifier

Predict = Callable[[np.ndarray, str], np.ndarray]
"""Takes features of (images, D) and a name for them that seeds any noise. Gives logits of (seeds, images, classes)."""


@dataclass(frozen=True)
class Predictor:
    model: str
    seeds: list[int]
    groups: Callable[[], Iterable[Predict]]
    """The seeds, loaded a group at a time."""
    mc_samples: int | None = None
    reestimated_bn: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    reads_layers: bool = False


def single_predictor(model: str, seed: int, classifier: Classifier, **others: Any) -> Predictor:
    def predict(features: np.ndarray, name: str) -> np.ndarray:
        return classifier(features)[None]

    return Predictor(model, [seed], lambda: [predict], **others)
