"""Whether `tst check` catches a rare class's growth, and what --reweight does, on draws from DIR/logits/*.npz."""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tst_utils
from tst_utils.report.tables import Cell, Number, Table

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
    parser.add_argument("--draws", type=int, default=400)
    options = parser.parse_args()
    print(*(table.markdown() for table in shares_tables(options.data_dir, options.draws)), sep="\n\n")


if __name__ == "__main__":
    main()
