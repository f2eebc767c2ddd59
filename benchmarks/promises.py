"""Whether the error rate and the coverage hold: `python -m benchmarks.promises --data-dir DIR`.

Each DIR/logits/*.npz is a population. A draw takes images from it with replacement, `tst_utils.fit` chooses a
calibrator and sets the thresholds, and the whole population then gives the true rates.
"""

import argparse
import contextlib
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from mapie.classification import SplitConformalClassifier
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin

import tst_utils
from tst_utils.config.promise import Promise
from tst_utils.decisions.sample_size import divide_pool
from tst_utils.report.table import Cell, Number, Table

ERROR_RATE, COVERAGE = 0.05, 0.95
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


def calibrations(
    logits: np.ndarray, labels: np.ndarray, images: int, draws: int, **promise: Any
) -> Iterator[tuple[np.ndarray, bool, tst_utils.Answers]]:
    """Each draw's rows, whether it is guaranteed, and its answers for the whole population."""
    for draw in range(draws):
        rows = np.random.default_rng([images, draw]).integers(0, len(labels), images)
        with contextlib.redirect_stderr(io.StringIO()):
            calibrator = tst_utils.fit(logits[rows], labels[rows], kind="logits", **promise)
        yield rows, calibrator.guaranteed, calibrator.decide(logits, kind="logits")


def error_rate_trials(
    logits: np.ndarray, labels: np.ndarray, images: int, draws: int, error_rate: float, per_class: bool = False
) -> dict[str, float]:
    """Per class, a draw is broken if any class is."""
    trials: list[list[float]] = []
    promise = {"error_rate": error_rate, "per_class": per_class}
    for _, guaranteed, answers in calibrations(logits, labels, images, draws, **promise):
        answered, group = answers.decision == "answer", answers.label if per_class else 0 * labels
        wrong = answered & (answers.label != labels)
        broken = (np.bincount(group, wrong) > error_rate * np.bincount(group, answered)).any()
        trials.append([guaranteed, bool(broken), answered.mean()])
    return dict(zip(("Promised", "Broken", "Answered"), np.mean(trials, 0), strict=True))


def coverage_trials(
    logits: np.ndarray, labels: np.ndarray, images: int, draws: int, coverage: float, per_class: bool = False
) -> dict[str, float]:
    """MAPIE gets the same probabilities and threshold images. Alone, it gets the model's own and all the images."""
    reference = mapie_sets_per_class if per_class else mapie_sets
    by_class, sizes, own = [], [], softmax(logits.astype(np.float64), 1)
    for rows, _, answers in calibrations(logits, labels, images, draws, coverage=coverage, per_class=per_class):
        aside = rows[divide_pool(Promise(coverage=coverage), images, 0)[1]]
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


def error_rate_table(populations: dict[str, tuple[np.ndarray, np.ndarray]], draws: int, per_class: bool) -> Table:
    rows: list[list[Cell]] = []
    sizes = SIZES[-1:] if per_class else SIZES
    for name, population in populations.items():
        trials = [error_rate_trials(*population, images, draws, ERROR_RATE, per_class) for images in sizes]
        rows.append([name, *(" / ".join(f"{100 * trial[key]:.1f}" for trial in trials) for key in trials[0])])
    header, counts = ["Population", *trials[0]], " / ".join(f"{images:,}" for images in sizes)
    title = f"An error rate of {ERROR_RATE:.0%}{' per class' if per_class else ''}, {counts} images, {draws} draws"
    return Table("error-rate", title, header, rows)


def coverage_table(populations: dict[str, tuple[np.ndarray, np.ndarray]], draws: int, per_class: bool) -> Table:
    rows: list[list[Cell]] = []
    images = SIZES[-1] if per_class else SIZES[1]
    for name, population in populations.items():
        trial = coverage_trials(*population, images, draws, COVERAGE, per_class)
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
    options = parser.parse_args()
    files = {path.stem: np.load(path) for path in sorted(options.data_dir.glob("logits/*.npz"))}
    if not files:
        parser.error(f"{options.data_dir} has no logits/*.npz.")
    populations = {name: (file["logits"], file["labels"].astype(np.int64)) for name, file in files.items()}
    for table in (error_rate_table, coverage_table):
        for per_class in (False, True):
            print(table(populations, options.draws, per_class).markdown(), flush=True)


if __name__ == "__main__":
    main()
