"""Run predictors over stored features, a chunk at a time and shared among processes, and fill in their rows."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from tst_utils.config.names import BASE_MODEL, TEMPERATURE
from tst_utils.errors import TstError
from tst_utils.evaluation.predictors import CHUNK_IMAGES, Predict, Predictor
from tst_utils.evaluation.results import Row
from tst_utils.metrics import ood
from tst_utils.metrics.bootstrap import Resampled, noise_floor, resample
from tst_utils.metrics.calibration_error import Tally, all_figures
from tst_utils.metrics.outcomes import Outcomes, Predictions
from tst_utils.system.console import progress
from tst_utils.training.feature_store import FeatureSet
from tst_utils.training.runtime import runtime

T = TypeVar("T")
Scores = dict[str, np.ndarray]


@dataclass(frozen=True)
class EvaluationFeatures:
    test: FeatureSet
    tallied: dict[str, list[FeatureSet]] = field(default_factory=dict)
    """Other labelled data by its name in the results. Only its sums by bin are kept."""
    ood: dict[str, FeatureSet] = field(default_factory=dict)
    bank: FeatureSet | None = None
    """The training features, for the nearest-neighbour score."""


def _own_chunks(features: FeatureSet) -> Iterator[tuple[int, Tensor, np.ndarray]]:
    # Chunks start at fixed places, so noise and results are the same for any number of processes.
    for start in runtime().share(range(0, len(features), CHUNK_IMAGES)):
        yield start, features.chunk(start, start + CHUNK_IMAGES), features.labels[start : start + CHUNK_IMAGES]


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

    def gathered(self) -> Scores:
        shares = [share for share in runtime().gather(self._arrays) if share]
        return {name: np.sum([share[name] for share in shares], 0) for name in shares[0]}


def _total(own: T | None) -> T:
    return functools.reduce(operator.add, [share for share in runtime().gather(own) if share is not None])


def _predictions(predict: Predict, name: str, features: FeatureSet) -> Iterator[tuple[int, Predictions, np.ndarray]]:
    for start, values, labels in _own_chunks(features):
        logits = predict(values, f"{name}@{start}")
        if not logits.isfinite().all():
            raise TstError(f"A model's logits on {name} are not finite. Its weights are damaged, or training diverged.")
        yield start, Predictions.from_logits(logits), labels


def tally(predict: Predict, name: str, sets: Sequence[FeatureSet], bins: int) -> Tally:
    own = None
    for position, features in enumerate(sets):
        for _, predictions, labels in _predictions(predict, f"{name}/{position}", features):
            chunk = Tally.of(predictions.outcomes(labels), bins)
            own = chunk if own is None else own + chunk
    total = _total(own)
    if (total.count.sum(-1) != sum(map(len, sets))).any():
        raise RuntimeError(f"The processes did not count each image of {name} once")
    return total


def outcomes_and_gaps(predict: Predict, name: str, features: FeatureSet, bins: int) -> tuple[Outcomes, np.ndarray]:
    columns, gaps = _Columns(len(features)), None
    for start, predictions, labels in _predictions(predict, name, features):
        columns.put(start, vars(predictions.outcomes(labels)))
        gaps = predictions.classwise_gaps(labels, bins) + (0 if gaps is None else gaps)
    return Outcomes(**columns.gathered()), _total(gaps)


def _join_scores(parts: Sequence[Scores], axis: int) -> Scores:
    return {score: np.concatenate([part[score] for part in parts], axis) for score in parts[0]}


def _ood_scores(predict: Predict, name: str, features: FeatureSet, bank: FeatureSet | None) -> Scores:
    columns = _Columns(len(features))
    for start, predictions, _ in _predictions(predict, name, features):
        scores = predictions.ood_scores()
        if bank is not None:
            similarities = ood.nearest_similarities(features.chunk(start, start + CHUNK_IMAGES), bank.values)
            scores["knn"] = similarities[None, :, -1].double().cpu().numpy()
        columns.put(start, scores)
    return columns.gathered()


def _record_figures(row: Row, data: str, figures: Mapping[str, np.ndarray]) -> None:
    row.figures[data] = {metric: values.tolist() for metric, values in figures.items()}


def _record_diagram(row: Row, data: str, total: Tally) -> None:
    row.reliability[data] = {name: getattr(total, name).mean(0).tolist() for name in ("count", "confidence", "correct")}


def _record_shift(row: Row, tallies: Mapping[str, Tally]) -> None:
    """Images are pooled first and binned after, as in the paper: this is not the mean of the parts' ECEs."""
    by_severity: dict[str, list[Tally]] = {}
    for data, total in tallies.items():
        if data.startswith("shift/"):
            by_severity.setdefault(data.rpartition("/")[2], []).append(total)
    if by_severity:
        pooled = [functools.reduce(operator.add, parts) for parts in by_severity.values()]
        whole = functools.reduce(operator.add, pooled)
        _record_figures(row, "shift", whole.figures())
        _record_diagram(row, "shift", whole)
        if any(data.startswith("shift/synthetic-") for data in tallies):
            row.figures["shift"]["synthetic"] = [1.0] * len(row.seeds)  # The pooled lines say what they are, too.
        row.severity_ece = [float(total.figures()["ece"].mean()) for total in pooled]


def _record_ood(row: Row, inside: Scores, outside: Mapping[str, Scores]) -> None:
    pooled = _join_scores(list(outside.values()), -1)
    for data, scores in {"ood": pooled, **outside}.items():
        row.figures[data] = {
            metric.__name__ + ("" if score == "msp" else f"_{score}"): list(map(metric, inside[score], scores[score]))
            for score in inside
            for metric in (ood.auroc, ood.fpr95)
        }
    row.roc = np.mean(list(map(ood.roc_curve, inside["msp"], pooled["msp"])), 0).tolist()


def record_test(row: Row, outcomes: Outcomes, gaps: np.ndarray, bins: int, resamples: int) -> Resampled:
    total, resampled = Tally.of(outcomes, bins), resample(outcomes, bins, resamples)
    _record_figures(row, "test", all_figures(outcomes, gaps, bins))
    _record_diagram(row, "test", total)
    row.intervals, row.noise_floor = resampled.intervals(), noise_floor(outcomes.confidence, bins)
    row.images_behind_mce = int(np.median(total.images_behind_mce))
    return resampled


@torch.no_grad()
def _score(predictor: Predictor, features: EvaluationFeatures, bins: int, resamples: int) -> tuple[Row, Resampled]:
    tested, tallies, scores = [], [], []
    # Distance to the training features does not depend on what reads them, so only the base model's row has it.
    bank = features.bank if predictor.model == BASE_MODEL else None
    detected = {"test": features.test, **features.ood} if features.ood else {}
    for predict in predictor.groups():
        tested.append(outcomes_and_gaps(predict, "test", features.test, bins))
        tallies.append({data: tally(predict, data, sets, bins) for data, sets in features.tallied.items()})
        scores.append({data: _ood_scores(predict, data, own, bank) for data, own in detected.items()})

    row = Row(predictor.model, predictor.mc_samples, predictor.seeds, predictor.settings)
    outcomes, gaps = Outcomes.join([own for own, _ in tested], 0), np.concatenate([own for _, own in tested])
    resampled = record_test(row, outcomes, gaps, bins, resamples)
    totals = {data: Tally.stack([group[data] for group in tallies]) for data in features.tallied}
    _record_shift(row, totals)
    for data, total in totals.items():
        _record_figures(row, data, total.figures())
    if features.ood:
        joined = {data: _join_scores([group[data] for group in scores], 0) for data in detected}
        _record_ood(row, joined.pop("test"), joined)
    return row, resampled


def score_all(
    predictors: Sequence[Predictor], features: Callable[[bool], EvaluationFeatures], bins: int, resamples: int
) -> list[Row]:
    """A row for each predictor, with paired differences from the base model and the temperature.

    `features` takes whether BatchNorm statistics are re-estimated.
    """
    loaded = {kind: features(kind) for kind in sorted({predictor.reestimated_bn for predictor in predictors})}
    scored = []
    with progress("evaluating", len(predictors)) as bar:
        for predictor in predictors:
            scored.append(_score(predictor, loaded[predictor.reestimated_bn], bins, resamples))
            bar.advance()
    references = {row.model: resampled for row, resampled in scored if row.model in (BASE_MODEL, TEMPERATURE)}
    for row, resampled in scored:
        row.versus = {model: resampled.minus(other) for model, other in references.items() if model != row.model}
    return [row for row, _ in scored]
