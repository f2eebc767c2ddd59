"""What an evaluation found, as plain values. Reports are drawn from this alone."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tst_utils.errors import reading
from tst_utils.metrics.intervals import Interval
from tst_utils.storage.files import write_csv
from tst_utils.storage.formats import EVALUATION_FORMAT

COMPARED = {"test": ("accuracy", "ece", "nll", "brier"), "shift": ("accuracy", "ece", "nll"), "ood": ("auroc", "fpr95")}
"""The figures by which bases are compared."""


class Result(NamedTuple):
    """One line of results.csv."""

    model: str
    seed: int
    mc_samples: int | None
    data: str
    metric: str
    value: float


class TrainingCurves(NamedTuple):
    """What a model logged to TensorBoard while it trained."""

    model: str
    of_seeds: list[dict[str, dict[int, float]]]
    """Each seed's values, by tag and epoch."""
    chosen_epochs: list[int]


@dataclass
class Row:
    """One model at one number of Monte Carlo samples, over its seeds."""

    model: str
    mc_samples: int | None
    seeds: list[int]
    settings: dict[str, Any] = field(default_factory=dict)
    figures: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """One value for each seed, by the data's name and the metric's."""
    reliability: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """By data: each bin's `count`, and its summed `confidence` and `correct`, as means over seeds."""
    severity_ece: list[float] = field(default_factory=list)
    """The ECE at each severity of shift, with all corruptions pooled."""
    roc: list[float] = field(default_factory=list)
    """The `roc_curve` of OOD detection by the largest probability."""
    intervals: dict[str, Interval] = field(default_factory=dict)
    versus: dict[str, dict[str, Interval]] = field(default_factory=dict)
    """By reference model and metric: this row less that one, on the test set."""
    noise_floor: Interval | None = None
    images_behind_mce: int = 0
    left_out: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """The `COMPARED` figures with each block of images left out, as means over seeds."""

    @property
    def label(self) -> str:
        return self.model if self.mc_samples is None else f"{self.model}, m={self.mc_samples}"

    def has(self, data: str, metric: str) -> bool:
        return metric in self.figures.get(data, {})

    def mean(self, data: str, metric: str) -> float:
        return float(np.mean(self.figures[data][metric]))

    def standard_error(self, data: str, metric: str) -> float | None:
        values = self.figures[data][metric]
        return float(np.std(values, ddof=1) / np.sqrt(len(values))) if len(values) > 1 else None


@dataclass
class Evaluation:
    """The content of evaluation.json. Its first row is the base model."""

    title: str
    rows: list[Row]
    images: dict[str, int]
    """Each set's size, by its name: test, train, val, ood/NAME or shift/NAME."""
    bins: int
    shift: str | None = None
    """The official benchmark's name, `synthetic`, or words for a user's own images."""
    notes: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    """In a study: digests of the weights and images behind it."""
    descriptions: list[str] = field(default_factory=list)
    """Those of the notes that only say how the input was read."""

    @property
    def warnings(self) -> list[str]:
        return [note for note in self.notes if note not in self.descriptions]

    @property
    def ood_sets(self) -> list[str]:
        return [data.removeprefix("ood/") for data in self.images if data.startswith("ood/")]

    def row(self, model: str, mc_samples: int | None = None) -> Row | None:
        return next((row for row in self.rows if (row.model, row.mc_samples) == (model, mc_samples)), None)

    def without(self, metric: str) -> "Evaluation":
        rows = [
            replace(row, figures={data: {m: own[m] for m in own if m != metric} for data, own in row.figures.items()})
            for row in self.rows
        ]
        return replace(self, rows=rows)

    def results(self) -> Iterator[Result]:
        for row in self.rows:
            for data, figures in row.figures.items():
                for metric, values in figures.items():
                    for seed, value in zip(row.seeds, values, strict=True):
                        yield Result(row.model, seed, row.mc_samples, data, metric, value)

    def save(self, path: Path) -> None:
        EVALUATION_FORMAT.write(path, asdict(self))

    @classmethod
    def load(cls, path: Path) -> "Evaluation":
        from pydantic import TypeAdapter  # Slow to import.

        with reading(path):
            return TypeAdapter(cls).validate_python(EVALUATION_FORMAT.read(path))


def write_results(folder: Path, evaluation: Evaluation) -> None:
    write_csv(folder / "results.csv", [Result._fields, *evaluation.results()])
    evaluation.save(folder / "evaluation.json")
