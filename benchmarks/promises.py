"""Whether the error rate and the coverage hold: `python -m benchmarks.promises --data-dir DIR`.

Each DIR/logits/*.npz is a population. A draw takes images from it with replacement, `tst_utils.fit` chooses a
calibrator and sets the thresholds, and the whole population then gives the true rates. The served run needs
DIR/cifar10 and DIR/cnn-cifar10.safetensors.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mapie.classification import SplitConformalClassifier
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin

import tst_utils
from tst_utils.cli import run_command
from tst_utils.config.commands import Promise
from tst_utils.config.names import PredictionKind
from tst_utils.data.datasets import built_in_source
from tst_utils.decisions.guarantee import divide_pool
from tst_utils.report.tables import Cell, Number, Table
from tst_utils.serving.postprocess import ANSWER, BatchOutput

ERROR_RATE, COVERAGE = 0.05, 0.95
RUN_ERROR_RATE = 0.15  # The CNN is right on 71%, and at 5% most draws would answer nothing.
SIZES = (300, 1000, 3000)
SIZE_COLUMNS = ("Size", "MAPIE", "MAPIE with the top class", "MAPIE alone")


class GivenProbabilities(ClassifierMixin, BaseEstimator):
    """MAPIE wants a fitted classifier. This one's input is its output."""

    def fit(self, probabilities: np.ndarray, labels: Any = None) -> "GivenProbabilities":
        self.classes_ = np.arange(probabilities.shape[1])
        return self

    def predict_proba(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities

    def predict(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(1)


def mapie_sets(probabilities: np.ndarray, labels: np.ndarray, rows: np.ndarray, coverage: float) -> np.ndarray:
    """For every image, from a threshold that `rows` set. All classes where MAPIE finds them too few."""
    conformal = SplitConformalClassifier(GivenProbabilities().fit(probabilities), coverage, "lac", prefit=True)
    if len(rows) <= 1 / (1 - coverage):
        return np.ones(probabilities.shape, bool)
    with warnings.catch_warnings(action="ignore"):
        return conformal.conformalize(probabilities[rows], labels[rows]).predict_set(probabilities)[1][..., 0]


def mapie_sets_per_class(
    probabilities: np.ndarray, labels: np.ndarray, rows: np.ndarray, coverage: float
) -> np.ndarray:
    """Each class against the rest, with a threshold from its own images."""
    columns = []
    for label, column in enumerate(probabilities.T):
        both = np.stack([column, 1 - column], 1)
        columns.append(mapie_sets(both, 0 * labels, rows[labels[rows] == label], coverage)[:, 0])
    return np.stack(columns, 1)


@dataclass(frozen=True)
class Population:
    values: np.ndarray
    labels: np.ndarray
    kind: PredictionKind = "logits"
    groups: np.ndarray | None = None
    """Numbered from 0. A draw then takes whole groups, and the true rate is that of a random image of a group."""
    has_ids: bool = True
    repeats: tuple[int, int] = (1, 1)
    """How often a draw holds each of its rows, at least and at most."""

    @property
    def grouping(self) -> np.ndarray:
        return np.arange(len(self.labels)) if self.groups is None else self.groups

    def draw(self, count: int, seed: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Its rows and their ids. What is drawn twice is two independent draws, so it has two ids."""
        random, sizes = np.random.default_rng([count, seed]), np.bincount(self.grouping)
        members = np.split(self.grouping.argsort(kind="stable"), sizes.cumsum()[:-1])
        drawn = random.integers(0, len(sizes), count)
        rows, ids = np.concatenate([members[group] for group in drawn]), np.repeat(np.arange(count), sizes[drawn])
        repeats = random.integers(*self.repeats, len(rows), endpoint=True)
        return rows.repeat(repeats), ids.repeat(repeats) if self.has_ids else None


def repeated(population: Population) -> Population:
    return replace(population, repeats=(2, 6), has_ids=False)


def in_unequal_groups(population: Population) -> Population:
    """Mistakes lie mostly in groups of 1, and other groups have 6 images. So a count of rows flatters the model."""
    count, is_right = len(population.labels), population.values.argmax(1) == population.labels
    rank = (is_right + np.random.default_rng(0).normal(0, 0.7, count)).argsort().argsort()
    alone = count // 2
    return replace(population, groups=np.where(rank < alone, rank, alone + (rank - alone) // 6))


def rounded(population: Population, rounding: Callable[[np.ndarray], np.ndarray]) -> Population:
    """Without ids, so that rows which only rounding made equal could be taken for one image."""
    probabilities = rounding(softmax(population.values.astype(np.float64), 1))
    return replace(population, values=probabilities, kind="probs", has_ids=False)


ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "4 decimals": lambda probabilities: probabilities.round(4),
    "float16": lambda probabilities: probabilities.astype(np.float16),
    "8 bits": lambda probabilities: np.floor(256 * probabilities).clip(0, 255) / 256,
    "2 decimals": lambda probabilities: probabilities.round(2),
}


def calibrations(
    population: Population, count: int, draws: int, **promise: Any
) -> Iterator[tuple[np.ndarray, tst_utils.Answers]]:
    """Each draw's rows, and its answers for the whole population."""
    values, labels, kind = population.values, population.labels, population.kind
    for seed in range(draws):
        rows, ids = population.draw(count, seed)
        with contextlib.redirect_stderr(io.StringIO()):
            calibrator = tst_utils.fit(values[rows], labels[rows], groups=ids, kind=kind, **promise)
            answers = calibrator.decide(values, kind=kind)
        yield rows, answers


def error_rate_trials(
    population: Population, count: int, draws: int, error_rate: float = ERROR_RATE, per_class: bool = False
) -> dict[str, float]:
    """Per class, a draw is broken if any class is."""
    trials, weights = [], 1 / np.bincount(population.grouping)[population.grouping]
    for _, answers in calibrations(population, count, draws, error_rate=error_rate, per_class=per_class):
        answered, part = weights * (answers.decision == "answer"), answers.label * per_class
        wrong = answered * (answers.label != population.labels)
        broken = (np.bincount(part, wrong) > error_rate * np.bincount(part, answered)).any()
        trials.append([broken, answered.sum() / weights.sum()])
    return dict(zip(("Broken", "Answered"), np.mean(trials, 0), strict=True))


def served_run_trials(data_dir: Path, draws: int) -> dict[str, float]:
    """Each draw tunes the paper's CNN on its own sample of CIFAR-10, whose validation images pick the epoch."""
    source, trials = built_in_source("cifar10", "test", data_dir, False), []
    blocks: list[np.ndarray] = []
    for seed in range(draws):
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
            words = f"--model cnn --limit {SIZES[1]} --epochs 3 --seed {seed} --split-seed {seed}".split()
            places = {
                "data-dir": data_dir,
                "init-weights": data_dir / "cnn-cifar10.safetensors",
                "out": f"{scratch}/run",
            }
            words += [f"--{flag}={place}" for flag, place in (places | {"cache-dir": scratch}).items()]
            with contextlib.redirect_stdout(io.StringIO()):
                assert run_command("train-base", words, "tst") == 0
            model = tst_utils.load(f"{scratch}/run", error_rate=RUN_ERROR_RATE, device="cpu")
            geometry = model.preprocessing.geometry
            if not blocks:
                images = source.load(np.arange(len(source.labels)), geometry, Path(scratch))[0]
                blocks = list(images.blocks(geometry))
            output = BatchOutput.joined(map(model.backend, blocks))  # In blocks, which is quicker than serving.
        answered = output.decision == ANSWER
        wrong = answered & (output.probabilities.argmax(1) != source.labels)
        trials.append([wrong.sum() > RUN_ERROR_RATE * answered.sum(), answered.mean()])
    return dict(zip(("Broken", "Answered"), np.mean(trials, 0), strict=True))


def coverage_trials(
    population: Population, images: int, draws: int, coverage: float, per_class: bool = False
) -> dict[str, float]:
    """MAPIE gets the same probabilities and threshold images. Alone, it gets the model's own and all the images."""
    reference = mapie_sets_per_class if per_class else mapie_sets
    logits, labels = population.values, population.labels
    by_class, sizes, own = [], [], softmax(logits.astype(np.float64), 1)
    for rows, answers in calibrations(population, images, draws, coverage=coverage, per_class=per_class):
        aside = rows[divide_pool(Promise(coverage=coverage), np.ones(images, bool), 0)[1]]
        same, whole = reference(answers.probabilities, labels, aside, coverage), reference(own, labels, rows, coverage)
        by_class.append(np.bincount(labels, answers.shortlist[np.arange(len(labels)), labels]))
        with_top = same | (np.arange(logits.shape[1]) == answers.label[:, None])
        sizes.append([sets.sum(1).mean() for sets in (answers.shortlist, same, with_top, whole)])
    covered = np.mean(by_class, 0)
    return {
        "coverage": covered.sum() / len(labels),
        "coverage error": np.std(np.sum(by_class, 1) / len(labels)) / np.sqrt(draws),
        "lowest class": (covered / np.bincount(labels)).min(),
        **dict(zip(SIZE_COLUMNS, np.mean(sizes, 0), strict=True)),
    }


def _cell(trials: dict[str, float]) -> str:
    return f"{100 * trials['Broken']:.1f}, {100 * trials['Answered']:.1f}"


def error_rate_table(populations: dict[str, Population], draws: int, cases: list[str]) -> Table:
    rows: list[list[Cell]] = []
    for case in cases:
        rows.append([case, *(_cell(CASES[case](population, draws)) for population in populations.values())])
        print(*rows[-1], sep=" | ", file=sys.stderr)
    title = f"An error rate of {ERROR_RATE:.0%}: percent of {draws} draws that break it, and of images answered"
    return Table("error-rate", title, ["Case", *populations], rows)


def _case(count: int, change: Callable[[Population], Population] = replace, per_class: bool = False) -> Any:
    return lambda population, draws: error_rate_trials(change(population), count, draws, per_class=per_class)


CASES = {
    **{f"{count:,} rows": _case(count) for count in (60, 120, 200, *SIZES)},
    "3,000 rows, per class": _case(3000, per_class=True),
    "300 rows, each 2 to 6 times": _case(300, repeated),
    "The same, to 6 decimals": _case(300, lambda whole: repeated(rounded(whole, lambda values: values.round(6)))),
    "300 groups of unequal size": _case(300, in_unequal_groups),
    **{f"1,000 rows, {name}": _case(1000, partial(rounded, rounding=rounding)) for name, rounding in ROUNDINGS.items()},
}


def coverage_table(populations: dict[str, Population], draws: int, per_class: bool) -> Table:
    rows: list[list[Cell]] = []
    images = SIZES[-1] if per_class else SIZES[1]
    for name, population in populations.items():
        trial = coverage_trials(population, images, draws, COVERAGE, per_class)
        overall = Number(100 * trial["coverage"], 2, 100 * trial["coverage error"])
        sizes = (Number(trial[key], 3) for key in SIZE_COLUMNS)
        rows.append([name, overall, Number(100 * trial["lowest class"], 1), *sizes])
    header = ["Population", "Coverage", "Lowest class", *SIZE_COLUMNS]
    title = f"A coverage of {COVERAGE:.0%}{' per class' if per_class else ''}, {images:,} images, {draws} draws"
    return Table("coverage", title, header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--draws", type=int, default=400)
    parser.add_argument("--only", nargs="+", default=[""], help="Parts of the names of cases, `run` or `coverage`.")
    options = parser.parse_args()
    files = {path.stem: np.load(path) for path in sorted(options.data_dir.glob("logits/*.npz"))}
    if not files:
        parser.error(f"{options.data_dir} has no logits/*.npz.")
    populations = {name: Population(file["logits"], file["labels"].astype(np.int64)) for name, file in files.items()}
    wanted = [name for name in (*CASES, "run", "coverage") if any(part in name for part in options.only)]
    if cases := [name for name in wanted if name in CASES]:
        print(error_rate_table(populations, options.draws, cases).markdown(), flush=True)
    if "run" in wanted:
        print(
            f"A served run, at {RUN_ERROR_RATE:.0%}: {_cell(served_run_trials(options.data_dir, options.draws))}\n",
            flush=True,
        )
    for per_class in (False, True) if "coverage" in wanted else ():
        print(coverage_table(populations, options.draws, per_class).markdown(), flush=True)


if __name__ == "__main__":
    main()
