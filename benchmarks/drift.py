"""What `tst check` sees without labels: `python -m benchmarks.drift --data-dir DIR`.

A CIFAR ResNet is calibrated on the first 5,000 rows of CIFAR-10's test set. The other 5,000 give the clean sets, and
DIR/cifar10-corrupted.parquet, which is made from those, the corrupted ones.

With --shares, it draws from DIR/logits instead: whether a rare class's growth is caught, and what --reweight does.
"""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import tst_utils
from benchmarks.cifar_resnet import PREPROCESSING, trained_resnet, write_unseen_splits
from tst_utils import CalibratedModel
from tst_utils.data.datasets import built_in_parquet
from tst_utils.evaluation.findings import Comparison
from tst_utils.evaluation.monitor import UNLABELLED, Batch, StreamingStats
from tst_utils.report.tables import Cell, Number, Table
from tst_utils.serving.postprocess import BatchOutput

CLEAN_SIZES = (120, 2000)
DIGITS = {
    "Drift caught": 1,
    **{f"False alarms, {size:,}": 1 for size in CLEAN_SIZES},
    "Error of the estimated accuracy": 1,
    "Clean ECE": 2,
    "Shift ECE": 1,
}
CIFAR10, CIFAR100 = "cifar10_resnet-20", "cifar100_resnet-20"
PATHOLOGY, PNEUMONIA = "pathmnist_resnet50", "pneumoniamnist_resnet50"
GROWTH = ((CIFAR10, 4000), (CIFAR10, 2000), (CIFAR10, 1000), (CIFAR100, 8000), (CIFAR100, 4000), (CIFAR100, 2000))
SHARES: dict[str, Callable[[np.random.Generator, int], np.ndarray | None]] = {
    "unchanged": lambda generator, classes: None,
    "random": lambda generator, classes: generator.dirichlet(np.ones(classes)),
    "a tenth have 80%": lambda generator, classes: generator.permutation(36.0 ** (np.arange(classes) < classes / 10)),
}
REWEIGHTING = (
    (CIFAR100, 2000, 500, 0.15),
    (CIFAR10, 4000, 1000, 0.03),
    (PATHOLOGY, 4000, 1000, 0.05),
    (PNEUMONIA, 2000, 1000, 0.05),
)


@dataclass(frozen=True)
class Judged:
    """A model's outputs on a file's images, so that any number of checks cost one pass."""

    model: CalibratedModel
    pixels: np.ndarray
    output: BatchOutput
    labels: np.ndarray

    @classmethod
    def of(cls, model: CalibratedModel, file: Path) -> "Judged":
        source = built_in_parquet([file])
        pixels = np.concatenate([block.pixels for block in source.stream(model.preprocessing.geometry)])
        output = model.run(pixels)
        return cls(model, pixels, output, source.labels)

    def accuracy(self, rows: np.ndarray) -> float:
        return float(np.mean(self.output.probabilities[rows].argmax(1) == self.labels[rows]))

    def check(self, rows: np.ndarray) -> Comparison:
        assert self.model.held_out is not None
        stats, output = (
            StreamingStats(self.model, len(rows)),
            BatchOutput(*(values[rows] for values in self.output)),
        )
        stats.add(Batch(output, np.full(len(rows), UNLABELLED), str, self.pixels[rows]))
        return Comparison.of(stats, self.model.held_out)


def measure(model: CalibratedModel, clean_file: Path, corrupted_file: Path, draws: int, seed: int) -> list[float]:
    clean, corrupted = Judged.of(model, clean_file), Judged.of(model, corrupted_file)
    table = pq.read_table(corrupted_file, columns=["corruption", "severity"])
    kind, severity = table["corruption"].to_numpy(), table["severity"].to_numpy()
    kinds = [np.flatnonzero(kind == name) for name in np.unique(kind)]
    sets = [rows[severity[rows] == level] for rows in kinds for level in np.unique(severity)]
    generator = np.random.default_rng(seed)
    outcomes: list[list[float]] = [[bool(corrupted.check(rows).drifted) for rows in sets]]
    for size in CLEAN_SIZES:
        samples = (generator.choice(len(clean.pixels), size, replace=False) for _ in range(draws))
        outcomes.append([bool(clean.check(rows).drifted) for rows in samples])
    outcomes.append([abs(corrupted.check(rows).estimated_accuracy - corrupted.accuracy(rows)) for rows in kinds])
    eces = [tst_utils.score(images.output.probabilities, images.labels).ece for images in (clean, corrupted)]
    return [*(100 * float(np.mean(values)) for values in outcomes), *eces]


@dataclass(frozen=True)
class Population:
    """A file's rows, drawn with replacement, so that every true rate is known."""

    logits: np.ndarray
    labels: np.ndarray
    generator: np.random.Generator

    @classmethod
    def of(cls, data_dir: Path, name: str) -> "Population":
        file = np.load(data_dir / f"logits/{name}.npz")
        return cls(file["logits"], file["labels"].astype(np.int64), np.random.default_rng(0))

    def chances(self, shares: np.ndarray | None) -> np.ndarray:
        weights = np.ones(len(self.labels)) if shares is None else (shares / np.bincount(self.labels))[self.labels]
        return weights / weights.sum()

    def draw(self, count: int, shares: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """With a little noise, so that a row that is drawn twice does not pass for a copy."""
        rows = self.generator.choice(len(self.labels), count, p=self.chances(shares))
        return self.logits[rows] + self.generator.normal(0, 1e-3, self.logits[rows].shape), self.labels[rows]


def growth_caught(population: Population, rows: int) -> list[bool]:
    """Of a random class, from 1% to 6% of 1,000 rows: whether that is drift, the class is named, and no change is."""
    classes = population.logits.shape[1]
    label = population.generator.integers(classes)
    old, new = (np.where(np.arange(classes) == label, share, (1 - share) / (classes - 1)) for share in (0.01, 0.06))
    model = tst_utils.fit(
        *population.draw(rows, old), error_rate=0.15, method="auto" if classes < 100 else "temperature"
    )
    grown, same = (tst_utils.check(model, population.draw(1000, shares)[0]) for shares in (new, old))
    return [grown["drift"], str(label) in grown["drifted_classes"], same["drift"]]


def reweighting(population: Population, rows: int, new_rows: int, rate: float, kind: str) -> list[float]:
    """Whether it is refused, and at the true new shares: the gain in accuracy, the answers, and a broken rate."""
    shares = SHARES[kind](population.generator, population.logits.shape[1])
    model = tst_utils.fit(*population.draw(rows, None), error_rate=rate, method="temperature")
    with tempfile.TemporaryDirectory() as folder:
        try:
            tst_utils.check(model, population.draw(new_rows, shares)[0], reweight=folder)
        except tst_utils.TstError:
            return [True, 0, 0, False]
        before, after = (each.decide(population.logits) for each in (model, tst_utils.load_calibrator(folder)))
    chances, right = population.chances(shares), after.label == population.labels
    answers, gain = (
        chances * (after.decision == "answer"),
        chances @ right - chances @ (before.label == population.labels),
    )
    return [False, gain, answers.sum(), answers @ ~right > rate * answers.sum()]


def shares_tables(data_dir: Path, draws: int) -> list[Table]:
    def means(outcome: Callable[..., list], name: str, *case: object) -> list[Cell]:
        population = Population.of(data_dir, name)
        with contextlib.redirect_stderr(io.StringIO()):
            return [Number(100 * mean, 1) for mean in np.mean([outcome(population, *case) for _ in range(draws)], 0)]

    grown: list[list[Cell]] = [[name, f"{rows:,}", *means(growth_caught, name, rows)] for name, rows in GROWTH]
    adjusted: list[list[Cell]] = [
        [case[0], kind, *means(reweighting, *case, kind)] for case in REWEIGHTING for kind in SHARES
    ]
    return [
        Table(
            "growth",
            "A class grows from 1% to 6%",
            ["Logits", "Calibration rows", "Drift", "Named", "False alarms"],
            grown,
        ),
        Table(
            "reweight", "--reweight", ["Logits", "New shares", "Refused", "Gain", "Answered", "Rate broken"], adjusted
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--draws", type=int, default=400, help="clean sets of each size, over all the calibrations")
    parser.add_argument("--calibrations", type=int, default=4, help="each with its own --split-seed")
    parser.add_argument("--shares", action="store_true", help="changes of the class shares, with --draws of each")
    options = parser.parse_args()
    if options.shares:
        print(*(table.markdown() for table in shares_tables(options.data_dir, options.draws)), sep="\n\n")
        return
    corrupted, draws = options.data_dir / "cifar10-corrupted.parquet", max(1, options.draws // options.calibrations)
    rows: list[list[Cell]] = []
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        classes = write_unseen_splits(options.data_dir, data)
        for depth, shift_aware in ((20, False), (20, True), (56, False), (56, True)):
            figures = []
            for seed in range(options.calibrations):
                model = tst_utils.calibrate(
                    trained_resnet(depth, options.data_dir),
                    data,
                    Path(scratch, f"{depth}-{shift_aware}-{seed}"),
                    classes=classes,
                    preprocessing=PREPROCESSING,
                    latent_dims=[],
                    shift_aware=shift_aware,
                    split_seed=seed,
                )
                figures.append(measure(model, data / "test.parquet", corrupted, draws, seed))
            spreads = zip(np.mean(figures, 0), np.min(figures, 0), np.max(figures, 0), DIGITS.values(), strict=True)
            name = f"ResNet-{depth}{', --shift-aware' if shift_aware else ''}"
            rows.append([name, *(Number(mean, digits, interval=(low, high)) for mean, low, high, digits in spreads)])
    title = f"In percent: the mean of {options.calibrations} calibrations, and their range"
    print(Table("drift", title, ["Model", *DIGITS], rows).markdown())


if __name__ == "__main__":
    main()
