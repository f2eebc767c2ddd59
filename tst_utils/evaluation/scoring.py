"""Run each model over stored features, and fill in its row of the results."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from tst_utils.calibrators.base import Classifier, check_finite, without_statistics
from tst_utils.config.stages import DEFAULT_BINS, DEFAULT_RESAMPLES
from tst_utils.console import counted
from tst_utils.data.feature_set import FeatureSet, chunk_rows
from tst_utils.decisions.ood import OodScore
from tst_utils.evaluation.results import COMPARED, Row
from tst_utils.metrics.intervals import Resampled, noise_floor, resample
from tst_utils.metrics.outcomes import ModelOutputs, Outcomes, bin_of
from tst_utils.metrics.scores import (
    NEED_ALL_PROBABILITIES,
    OOD_METRICS,
    FullOutcomes,
    Tally,
    all_figures,
    expected_error,
    roc_curve,
    tally_figures,
)
from tst_utils.metrics.significance import BLOCKS, blocks_of
from tst_utils.parallel import ALONE, Processes
from tst_utils.registry import BASE_MODEL, TEMPERATURE
from tst_utils.storage.arrays import write_npz
from tst_utils.storage.ownership import report_folder

Predict = Callable[[np.ndarray, str], np.ndarray]
"""From features of (images, D), and a name for them that seeds any noise, to logits of (seeds, images, classes)."""
Arrays = dict[str, np.ndarray]
"""Named arrays whose first dimension is the seeds."""


@dataclass(frozen=True)
class Predictor:
    """A model to score, with all its seeds. It becomes one row of the results."""

    model: str
    seeds: list[int]
    load: Callable[[], Iterable[Predict]]
    """Yields the seeds a group at a time, so that they need not all fit in memory."""
    mc_samples: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    reads_layers: bool = False
    """Whether it takes the statistics of the backbone's layers, which may follow the features."""
    reestimated_bn: bool = False
    """Whether it takes the features of the backbone with re-estimated batch norm."""

    @classmethod
    def of(cls, model: str, classifier: Classifier, seed: int = 0, **others: Any) -> Self:
        """The predictor of a single classifier, which draws no noise."""
        return cls(model, [seed], lambda: [lambda features, _: classifier(features)[None]], **others)


@dataclass(frozen=True)
class EvaluationSets:
    """The features of the images that models are scored on. The keys are the sets' names in the results."""

    test: FeatureSet
    shift: dict[str, FeatureSet] = field(default_factory=dict)
    ood: dict[str, FeatureSet] = field(default_factory=dict)
    ood_scores: Sequence[OodScore] = ()
    """The OOD scores that read features, and not a model's logits."""
    channels: tuple[int, ...] = ()
    """The channels of the backbone's hooked layers, if their statistics follow the features."""
    training: dict[str, list[FeatureSet]] = field(default_factory=dict)
    """A run's `train` and `val`, each pooled from its parts."""

    def without_statistics(self) -> "EvaluationSets":
        cut = functools.partial(without_statistics, channels=self.channels)
        return EvaluationSets(
            cut(self.test),
            {data: cut(images) for data, images in self.shift.items()},
            {data: cut(images) for data, images in self.ood.items()},
            self.ood_scores,
            training={data: list(map(cut, parts)) for data, parts in self.training.items()},
        )


def score_models(
    models: Sequence[tuple[Predictor, EvaluationSets]],
    bins: int = DEFAULT_BINS,
    resamples: int = DEFAULT_RESAMPLES,
    processes: Processes = ALONE,
) -> list[Row]:
    """A row for each predictor on its sets, with paired differences from the base model and the temperature."""
    scored: list[tuple[Row, Resampled]] = []
    for predictor, sets in counted(models, "evaluating", len(models)):
        if scored:  # The scores that read features are the same for every model, so the first row alone has them.
            sets = replace(sets, ood_scores=())
        scored.append(_score(predictor, sets, bins, resamples, processes))
    references = {row.model: resampled for row, resampled in scored if row.model in (BASE_MODEL, TEMPERATURE)}
    for row, resampled in scored:
        row.versus = {model: resampled.minus(other) for model, other in references.items() if model != row.model}
    return [row for row, _ in scored]


def score_model(predictor: Predictor, sets: EvaluationSets, bins: int) -> Row:
    """The row of a model that is compared with no other."""
    return _score(predictor, sets, bins, DEFAULT_RESAMPLES, ALONE)[0]


def score_guesses(model: str, confidence: np.ndarray, correct: np.ndarray, bins: int, groups: np.ndarray | None) -> Row:
    """The row of a model that gives only its top class. It lacks the figures that need all probabilities."""
    row, unknown = Row(model, None, [0]), np.zeros((1, len(correct)))
    outcomes = Outcomes(confidence[None].astype(np.float32), correct[None].astype(np.float64), unknown, unknown)
    _record_test(row, FullOutcomes(outcomes, np.zeros((1, 1, bins)), bins), DEFAULT_RESAMPLES, groups)
    for metric in NEED_ALL_PROBABILITIES:
        del row.figures["test"][metric]
        row.intervals.pop(metric, None)
    return row


def _score(
    predictor: Predictor, sets: EvaluationSets, bins: int, resamples: int, processes: Processes
) -> tuple[Row, Resampled]:
    sets = sets if predictor.reads_layers else sets.without_statistics()
    of_groups = [_measure(predict, sets, bins, processes) for predict in predictor.load()]
    found = {name: _joined([group[name] for group in of_groups], 0) for name in of_groups[0]}

    row = Row(predictor.model, predictor.mc_samples, predictor.seeds, predictor.settings)
    gaps = found["outcomes"].pop("classwise_gaps")
    outcomes, blocks = Outcomes(**found["outcomes"]), blocks_of(sets.test.grouping)
    resampled = _record_test(row, FullOutcomes(outcomes, gaps, bins), resamples, sets.test.groups)
    _record_left_out(row, "test", _tally_by_block(outcomes, bins, blocks))
    if sets.shift:
        _record_pooled_shift(row, {data: Tally(**found[data]) for data in sets.shift})
        _record_left_out(row, "shift", Tally(**found["shift blocks"]))
    for data in (*sets.training, *sets.shift):
        _record_figures(row, data, tally_figures(Tally(**found[data])))
    if sets.ood:
        _record_ood(row, found["test"], {data: found[data] for data in sets.ood})
        outside = np.concatenate([found[data]["msp"] for data in sets.ood], -1)
        outside_blocks = np.concatenate([blocks_of(images.grouping) for images in sets.ood.values()])
        _record_ood_left_out(row, found["test"]["msp"], blocks, outside, outside_blocks)
    return row, resampled


def _joined(parts: Sequence[Arrays], axis: int) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts], axis) for name in parts[0]}


# Passes over the sets, a chunk at a time and shared among the processes.


def _measure(predict: Predict, sets: EvaluationSets, bins: int, processes: Processes) -> dict[str, Arrays]:
    """The test images' `outcomes`, and by a set's name its images' OOD scores or the fields of its `Tally`.

    Nothing is kept of single training or shifted images, so any number fits.
    """
    test, totals = sets.test, _Totals()
    for rows, outputs in _outputs(predict, "test", test, processes):
        totals.add(vars(outputs.outcomes(test.labels[rows])), rows, len(test))
        totals.add({"classwise_gaps": outputs.classwise_gaps(test.labels[rows], bins)})
    found = {"outcomes": totals.summed(processes)}

    shifted = _Totals()
    for data, parts in (sets.training | {data: [images] for data, images in sets.shift.items()}).items():
        totals = _Totals()
        for position, images in enumerate(parts):
            blocks = blocks_of(images.grouping) if data in sets.shift else None
            for rows, outputs in _outputs(predict, f"{data}/{position}", images, processes):
                outcomes = outputs.outcomes(images.labels[rows])
                totals.add(vars(Tally.of(outcomes, bins)))
                if blocks is not None:
                    shifted.add(vars(_tally_by_block(outcomes, bins, blocks[rows])))
        found[data] = totals.summed(processes)
        if (found[data]["count"].sum(-1) != sum(map(len, parts))).any():
            raise RuntimeError(f"The processes did not count each image of {data} once")
    if sets.shift:
        found["shift blocks"] = shifted.summed(processes)

    for data, images in {"test": test, **sets.ood}.items() if sets.ood else ():
        totals = _Totals()
        for rows, outputs in _outputs(predict, data, images, processes):
            of_features = {score.name: score(images.values[rows])[None] for score in sets.ood_scores}
            totals.add(outputs.ood_scores() | of_features, rows, len(images))
        found[data] = totals.summed(processes)
    return found


def _tally_by_block(outcomes: Outcomes, bins: int, blocks: np.ndarray) -> Tally:
    """Sums of (seeds, blocks, bins)."""
    flat = Tally.of(outcomes, BLOCKS * bins, bin_of(outcomes.confidence, bins) + bins * blocks)
    return Tally(*(sums.reshape(-1, BLOCKS, bins) for sums in vars(flat).values()))


def _outputs(
    predict: Predict, name: str, images: FeatureSet, processes: Processes
) -> Iterator[tuple[slice, ModelOutputs]]:
    """This process's chunks. They start at fixed rows, so any noise is the same for any number of processes."""
    for rows in processes.share(chunk_rows(len(images))):
        logits = predict(images.values[rows], f"{name}@{rows.start}")
        check_finite(logits, f"a model on {name}")
        yield rows, ModelOutputs(logits)


class _Totals:
    """Named arrays that start as zeros. Each process adds its chunks to its own, and then they are summed.

    They are allocated once: a small array kept from every chunk splits the heap, and memory grows by a chunk's logits.
    """

    def __init__(self) -> None:
        self._arrays: Arrays = {}

    def add(self, chunk: Arrays, rows: slice = slice(None), images: int | None = None) -> None:
        """Add sums or, with `rows` of all the `images`, a value for each image."""
        for name, values in chunk.items():
            if name not in self._arrays:
                self._arrays[name] = np.zeros((*values.shape[:-1], images or values.shape[-1]))
            self._arrays[name][..., rows] += values

    def summed(self, processes: Processes) -> Arrays:
        shares = [share for share in processes.gather(self._arrays) if share]
        return {name: np.sum([share[name] for share in shares], 0) for name in shares[0]}


# From what the passes found to a row's figures.


def _record_figures(row: Row, data: str, figures: Arrays, diagram: Tally | None = None) -> None:
    row.figures[data] = {metric: values.tolist() for metric, values in figures.items()}
    if diagram:
        row.reliability[data] = {key: vars(diagram)[key].mean(0).tolist() for key in ("count", "confidence", "correct")}


def _record_test(row: Row, test: FullOutcomes, resamples: int, groups: np.ndarray | None) -> Resampled:
    """Record the test set's figures and intervals, and return the resamples behind those."""
    resampled = resample(test.outcomes, test.bins, resamples, groups)
    _record_figures(row, "test", all_figures(test), test.tally)
    row.intervals = resampled.intervals()
    row.noise_floor = noise_floor(test.outcomes.confidence, test.bins, groups)
    row.images_behind_mce = int(np.median(test.tally.images_behind_mce))
    return resampled


def _record_pooled_shift(row: Row, tallies: Mapping[str, Tally]) -> None:
    """Images are pooled first and binned after, as in the paper: this is not the mean of the sets' ECEs."""
    by_severity: dict[str, list[Tally]] = {}
    for data, total in tallies.items():
        _, _, *severity = data.split("/")  # A user's own images have none.
        by_severity.setdefault("".join(severity), []).append(total)
    pooled = [functools.reduce(operator.add, parts) for parts in by_severity.values()]
    whole = functools.reduce(operator.add, pooled)
    _record_figures(row, "shift", tally_figures(whole), whole)
    if "" in by_severity:
        return
    if any(data.startswith("shift/synthetic-") for data in tallies):
        row.figures["shift"]["synthetic"] = [1.0] * len(row.seeds)  # The pooled lines say what they are, too.
    row.severity_ece = [float(expected_error(total).mean()) for total in pooled]


def _record_ood(row: Row, inside: Arrays, outside: Mapping[str, Arrays]) -> None:
    pooled = _joined(list(outside.values()), -1)
    for data, scores in {"ood": pooled, **outside}.items():
        row.figures[data] = {}
        for score, metric in itertools.product(inside, OOD_METRICS):
            name = metric.name if score == "msp" else f"{metric.name}_{score}"
            row.figures[data][name] = list(map(metric.function, inside[score], scores[score]))
    row.roc = np.mean(list(map(roc_curve, inside["msp"], pooled["msp"])), 0).tolist()


def _record_left_out(row: Row, data: str, by_block: Tally) -> None:
    is_filled = by_block.count[0].any(-1)
    if is_filled.sum() > 1:
        others = Tally(*(sums.sum(1, keepdims=True) - sums[:, is_filled] for sums in vars(by_block).values()))
        figures = tally_figures(others)
        row.left_out[data] = {metric: figures[metric].mean(0).tolist() for metric in COMPARED[data]}


def _record_ood_left_out(
    row: Row, inside: np.ndarray, inside_blocks: np.ndarray, outside: np.ndarray, outside_blocks: np.ndarray
) -> None:
    if not (inside_blocks.any() and outside_blocks.any()):
        return
    figures = np.empty((len(OOD_METRICS), len(inside), BLOCKS))
    for seed, block in np.ndindex(figures.shape[1:]):
        # Sorted scores are found faster among the others.
        kept = np.sort(inside[seed, inside_blocks != block]), outside[seed, outside_blocks != block]
        figures[:, seed, block] = [metric.function(*kept) for metric in OOD_METRICS]
    row.left_out["ood"] = {metric.name: own.mean(0).tolist() for metric, own in zip(OOD_METRICS, figures, strict=True)}


def save_predictions(folder: Path, models: Sequence[tuple[Predictor, EvaluationSets]], classes: Sequence[str]) -> None:
    """Write the very test logits behind each line of the results, as `tst score` reads them."""
    with report_folder(folder) as scratch:
        for predictor, sets in models:
            test = sets.test if predictor.reads_layers else sets.without_statistics().test
            labels = {"labels": test.labels, "classes": np.array(classes)}
            labels |= {} if test.groups is None else {"groups": test.groups}
            seeds = iter(predictor.seeds)
            # MODEL.mSAMPLES.seedSEED.npz, with dots because a head's own name may hold `-m10`.
            stem = predictor.model if predictor.mc_samples is None else f"{predictor.model}.m{predictor.mc_samples}"
            for predict in predictor.load():
                chunks = [outputs.logits for _, outputs in _outputs(predict, "test", test, ALONE)]
                for logits in np.concatenate(chunks, 1, dtype=np.float32):
                    of_seed = f".seed{next(seeds)}" if len(predictor.seeds) > 1 else ""
                    write_npz(scratch / f"{stem}{of_seed}.npz", {"logits": logits, **labels})
