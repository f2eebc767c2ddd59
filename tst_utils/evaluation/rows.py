"""Run each model over stored features, and fill in its row of figures."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tst_utils.calibrators.base import Classifier, check_finite, without_statistics
from tst_utils.config.stages import DEFAULT_BINS, DEFAULT_RESAMPLES
from tst_utils.console import progress
from tst_utils.data.feature_set import FeatureSet, chunk_rows
from tst_utils.decisions.ood import OodScore
from tst_utils.evaluation.results import Row
from tst_utils.metrics.intervals import Resampled, noise_floor, resample
from tst_utils.metrics.outcomes import ModelOutputs, Outcomes, joined
from tst_utils.metrics.scores import (
    OF_ALL_CLASSES,
    OOD_METRICS,
    FullOutcomes,
    Tally,
    all_figures,
    expected_error,
    roc_curve,
    tally_figures,
)
from tst_utils.parallel import ALONE, Processes
from tst_utils.registry import BASE_MODEL, TEMPERATURE
from tst_utils.storage.arrays import write_npz
from tst_utils.storage.ownership import report_folder

# One row of the results as something to run: stored features in, logits out.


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


# Run a predictor over stored features, a chunk at a time and shared among processes.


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


# Fill in each predictor's row of figures.


@dataclass(frozen=True)
class EvaluationFeatures:
    test: FeatureSet
    tallied: dict[str, list[FeatureSet]] = field(default_factory=dict)
    """Other labelled data by its name in the results. Only its sums by bin are kept."""
    ood: dict[str, FeatureSet] = field(default_factory=dict)
    ood_scores: Sequence[OodScore] = ()
    """Those that read the features, as they are served."""
    channels: tuple[int, ...] = ()
    """Of the backbone's taps, if statistics follow the features."""

    def read_by(self, predictor: Predictor) -> "EvaluationFeatures":
        """Without the statistics, unless it takes them."""
        if predictor.reads_layers:
            return self
        alone = functools.partial(without_statistics, channels=self.channels)
        tallied = {data: list(map(alone, sets)) for data, sets in self.tallied.items()}
        ood = {data: alone(images) for data, images in self.ood.items()}
        return EvaluationFeatures(alone(self.test), tallied, ood, self.ood_scores)


def _join_scores(parts: Sequence[Scores], axis: int) -> Scores:
    return {score: np.concatenate([part[score] for part in parts], axis) for score in parts[0]}


def _record_figures(row: Row, data: str, figures: Mapping[str, np.ndarray]) -> None:
    row.figures[data] = {metric: values.tolist() for metric, values in figures.items()}


def _record_diagram(row: Row, data: str, total: Tally) -> None:
    row.reliability[data] = {name: getattr(total, name).mean(0).tolist() for name in ("count", "confidence", "correct")}


def _record_shift(row: Row, tallies: Mapping[str, Tally]) -> None:
    """Images are pooled first and binned after, as in the paper: this is not the mean of the parts' ECEs."""
    by_severity: dict[str, list[Tally]] = {}
    for data, total in tallies.items():
        if data.startswith("shift/"):
            _, _, *severity = data.split("/")  # A user's own images have none.
            by_severity.setdefault("".join(severity), []).append(total)
    if not by_severity:
        return
    pooled = [functools.reduce(operator.add, parts) for parts in by_severity.values()]
    whole = functools.reduce(operator.add, pooled)
    _record_figures(row, "shift", tally_figures(whole))
    _record_diagram(row, "shift", whole)
    if "" in by_severity:
        return
    if any(data.startswith("shift/synthetic-") for data in tallies):
        row.figures["shift"]["synthetic"] = [1.0] * len(row.seeds)  # The pooled lines say what they are, too.
    row.severity_ece = [float(expected_error(total).mean()) for total in pooled]


def _record_ood(row: Row, inside: Scores, outside: Mapping[str, Scores]) -> None:
    pooled = _join_scores(list(outside.values()), -1)
    for data, scores in {"ood": pooled, **outside}.items():
        row.figures[data] = {}
        for score, metric in itertools.product(inside, OOD_METRICS):
            name = metric.name if score == "msp" else f"{metric.name}_{score}"
            row.figures[data][name] = list(map(metric.function, inside[score], scores[score]))
    row.roc = np.mean(list(map(roc_curve, inside["msp"], pooled["msp"])), 0).tolist()


def _record_test(row: Row, test: FullOutcomes, resampled: Resampled, groups: np.ndarray | None) -> None:
    _record_figures(row, "test", all_figures(test))
    _record_diagram(row, "test", test.tally)
    row.intervals = resampled.intervals()
    row.noise_floor = noise_floor(test.outcomes.confidence, test.bins, groups)
    row.images_behind_mce = int(np.median(test.tally.images_behind_mce))


def row_of_guesses(
    model: str, confidence: np.ndarray, correct: np.ndarray, bins: int, groups: np.ndarray | None
) -> Row:
    """Without the figures that need the other classes' probabilities."""
    row, unknown = Row(model, None, [0], {}), np.zeros((1, len(correct)))
    outcomes = Outcomes(confidence[None].astype(np.float32), correct[None].astype(np.float64), unknown, unknown)
    resampled = resample(outcomes, bins, DEFAULT_RESAMPLES, groups)
    _record_test(row, FullOutcomes(outcomes, np.zeros((1, 1, bins)), bins), resampled, groups)
    for metric in OF_ALL_CLASSES:
        del row.figures["test"][metric]
        row.intervals.pop(metric, None)
    return row


def score_row(
    predictor: Predictor,
    features: EvaluationFeatures,
    bins: int = DEFAULT_BINS,
    resamples: int = DEFAULT_RESAMPLES,
    processes: Processes = ALONE,
) -> tuple[Row, Resampled]:
    tested, tallies, scores = [], [], []
    detected = {"test": features.test, **features.ood} if features.ood else {}
    for predict in predictor.groups():
        passes = Passes(predict, processes)
        tested.append(passes.full_outcomes("test", features.test, bins))
        tallies.append({data: passes.tally(data, sets, bins) for data, sets in features.tallied.items()})
        scores.append({data: passes.ood_scores(data, images, features.ood_scores) for data, images in detected.items()})

    row = Row(predictor.model, predictor.mc_samples, predictor.seeds, predictor.settings)
    outcomes = joined([group.outcomes for group in tested], 0)
    test = FullOutcomes(outcomes, np.concatenate([group.classwise_gaps for group in tested]), bins)
    resampled = resample(outcomes, bins, resamples, features.test.groups)
    _record_test(row, test, resampled, features.test.groups)
    totals = {data: joined([group[data] for group in tallies], 0) for data in features.tallied}
    _record_shift(row, totals)
    for data, total in totals.items():
        _record_figures(row, data, tally_figures(total))
    if features.ood:
        of_seeds = {data: _join_scores([group[data] for group in scores], 0) for data in detected}
        _record_ood(row, of_seeds.pop("test"), of_seeds)
    return row, resampled


def score_all(
    predictors: Sequence[Predictor],
    features_for: Callable[[Predictor], EvaluationFeatures],
    bins: int = DEFAULT_BINS,
    resamples: int = DEFAULT_RESAMPLES,
    processes: Processes = ALONE,
) -> list[Row]:
    """A row for each predictor, with paired differences from the base model and the temperature."""
    scored: list[tuple[Row, Resampled]] = []
    with progress("evaluating", len(predictors)) as bar:
        for predictor in predictors:
            features = features_for(predictor)
            if scored:  # Distance to the reference features does not depend on what reads them, so one row has it.
                features = replace(features, ood_scores=())
            scored.append(score_row(predictor, features, bins, resamples, processes))
            bar.advance()
    references = {row.model: resampled for row, resampled in scored if row.model in (BASE_MODEL, TEMPERATURE)}
    for row, resampled in scored:
        row.versus = {model: resampled.minus(other) for model, other in references.items() if model != row.model}
    return [row for row, _ in scored]


# `evaluate.py --save-predictions`: the very test logits behind each line of the results, as `tst score` reads them.


def _file_name(predictor: Predictor, seed: int) -> str:
    """A dot parts the pieces, since a head's own name may hold `-m10`."""
    samples = "" if predictor.mc_samples is None else f".m{predictor.mc_samples}"
    of_seed = f".seed{seed}" if len(predictor.seeds) > 1 else ""
    return f"{predictor.model}{samples}{of_seed}.npz"


def save_predictions(
    folder: Path,
    predictors: Sequence[Predictor],
    features_for: Callable[[Predictor], EvaluationFeatures],
    classes: Sequence[str],
) -> None:
    with report_folder(folder) as scratch:
        for predictor in predictors:
            test, seeds = features_for(predictor).test, iter(predictor.seeds)
            for predict in predictor.groups():
                chunks = [predictions.logits for _, _, predictions in Passes(predict, ALONE).predictions("test", test)]
                for logits in np.concatenate(chunks, 1, dtype=np.float32):
                    arrays = {"logits": logits, "labels": test.labels, "classes": np.array(classes)}
                    arrays |= {} if test.groups is None else {"groups": test.groups}
                    write_npz(scratch / _file_name(predictor, next(seeds)), arrays)
