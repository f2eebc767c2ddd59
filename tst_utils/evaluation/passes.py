"""Run a predictor over stored features, a chunk at a time and shared among processes."""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tst_utils.calibrators.classifier import check_finite
from tst_utils.data.feature_set import FeatureSet, chunk_rows
from tst_utils.decisions.ood_scores import OodScore
from tst_utils.evaluation.predictors import Predict
from tst_utils.metrics.calibration_error import FullOutcomes, Tally
from tst_utils.metrics.outcomes import ModelOutputs, Outcomes
from tst_utils.system.processes import Processes

T = TypeVar("T")
Scores = dict[str, np.ndarray]


class _Columns:
    """Named arrays of (..., images), of which each process fills its own chunks.

    They are allocated once: a small array kept from every chunk splits the heap, and memory grows by a chunk's logits.
    """

    def __init__(self, images: int) -> None:
        self._images = images
        self._arrays: Scores = {}

    def put(self, start: int, chunk: Scores) -> None:
        for name, values in chunk.items():
            if name not in self._arrays:
                self._arrays[name] = np.zeros((*values.shape[:-1], self._images))
            self._arrays[name][..., start : start + values.shape[-1]] = values

    def gathered(self, processes: Processes) -> Scores:
        shares = [share for share in processes.gather(self._arrays) if share]
        return {name: np.sum([share[name] for share in shares], 0) for name in shares[0]}


@dataclass(frozen=True)
class Passes:
    predict: Predict
    processes: Processes

    def predictions(self, name: str, features: FeatureSet) -> Iterator[tuple[int, FeatureSet, ModelOutputs]]:
        """This process's chunks. They start at fixed places, so noise is the same for any number of processes."""
        for rows in self.processes.share(chunk_rows(len(features))):
            chunk = features.subset(rows)
            logits = self.predict(chunk.values, f"{name}@{rows.start}")
            check_finite(logits, f"a model on {name}")
            yield rows.start, chunk, ModelOutputs(logits)

    def tally(self, name: str, sets: Sequence[FeatureSet], bins: int) -> Tally:
        local = None
        for position, features in enumerate(sets):
            for _, chunk, predictions in self.predictions(f"{name}/{position}", features):
                added = Tally.of(predictions.outcomes(chunk.labels), bins)
                local = added if local is None else local + added
        total = self._total(local)
        if (total.count.sum(-1) != sum(map(len, sets))).any():
            raise RuntimeError(f"The processes did not count each image of {name} once")
        return total

    def full_outcomes(self, name: str, features: FeatureSet, bins: int) -> FullOutcomes:
        columns, gaps = _Columns(len(features)), None
        for start, chunk, predictions in self.predictions(name, features):
            columns.put(start, vars(predictions.outcomes(chunk.labels)))
            added = predictions.classwise_gaps(chunk.labels, bins)
            gaps = added if gaps is None else gaps + added
        return FullOutcomes(Outcomes(**columns.gathered(self.processes)), self._total(gaps), bins)

    def ood_scores(self, name: str, features: FeatureSet, of_features: Sequence[OodScore]) -> Scores:
        columns = _Columns(len(features))
        for start, chunk, predictions in self.predictions(name, features):
            scores = {score.name: score(chunk.values)[None] for score in of_features}
            columns.put(start, predictions.ood_scores() | scores)
        return columns.gathered(self.processes)

    def _total(self, local: T | None) -> T:
        return functools.reduce(operator.add, [share for share in self.processes.gather(local) if share is not None])
