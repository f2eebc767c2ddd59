"""New data of either kind, as a stream of a model's verdicts."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tst_utils.evaluation.monitor import Batch


@dataclass(frozen=True)
class NewData:
    count: int
    """Damaged images included."""
    has_labels: bool
    batches: Iterator[Batch]
    """Nothing is computed until this is read."""
    is_rounded: bool = False
    """Of probabilities, where many were saved as 0."""
    groups: np.ndarray | None = None
    """An integer for each row. Rows with the same one are not independent, and count as one image."""
