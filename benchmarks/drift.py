"""What `tst check` sees without labels: `python -m benchmarks.drift --data-dir DIR`.

A CIFAR ResNet is calibrated on the first 5,000 rows of CIFAR-10's test set. The other 5,000 give the clean sets, and
DIR/cifar10-corrupted.parquet, which is made from those, the corrupted ones.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import tst_utils
from benchmarks.cifar_resnet import PREPROCESSING, trained_resnet, write_unseen_splits
from tst_utils.data.parquet import built_in_parquet
from tst_utils.evaluation.findings import Comparison
from tst_utils.evaluation.survey import UNLABELLED, Batch, Survey
from tst_utils.report.table import Cell, Number, Table
from tst_utils.serving.decider import Verdicts
from tst_utils.serving.model_folder import Served

CLEAN_SIZES = (120, 2000)
DIGITS = {
    "Drift caught": 1,
    **{f"False alarms, {size:,}": 1 for size in CLEAN_SIZES},
    "Error of the estimated accuracy": 1,
    "Clean ECE": 2,
    "Shift ECE": 1,
}


@dataclass(frozen=True)
class Judged:
    """A model's verdicts on a file's images, so that any number of checks cost one pass."""

    model: Served
    pixels: np.ndarray
    verdicts: Verdicts
    labels: np.ndarray

    @classmethod
    def of(cls, model: Served, file: Path) -> "Judged":
        source = built_in_parquet([file])
        pixels = np.concatenate([block.pixels for block in source.stream(model.preprocessing.geometry)])
        verdicts = model.verdicts(pixels)
        return cls(model, pixels, verdicts, source.labels)

    def accuracy(self, rows: np.ndarray) -> float:
        return float(np.mean(self.verdicts.probabilities[rows].argmax(1) == self.labels[rows]))

    def check(self, rows: np.ndarray) -> Comparison:
        assert self.model.held_out is not None
        survey, verdicts = Survey(self.model, len(rows)), Verdicts(*(values[rows] for values in self.verdicts))
        survey.add(Batch(verdicts, np.full(len(rows), UNLABELLED), str, self.pixels[rows]))
        return Comparison.of(survey, self.model.held_out)


def measure(model: Served, clean_file: Path, corrupted_file: Path, draws: int, seed: int) -> list[float]:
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
    eces = [tst_utils.score(images.verdicts.probabilities, images.labels).ece for images in (clean, corrupted)]
    return [*(100 * float(np.mean(values)) for values in outcomes), *eces]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--draws", type=int, default=400, help="clean sets of each size, over all the calibrations")
    parser.add_argument("--calibrations", type=int, default=4, help="each with its own --split-seed")
    options = parser.parse_args()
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
                figures.append(measure(model._served, data / "test.parquet", corrupted, draws, seed))
            spreads = zip(np.mean(figures, 0), np.min(figures, 0), np.max(figures, 0), DIGITS.values(), strict=True)
            name = f"ResNet-{depth}{', --shift-aware' if shift_aware else ''}"
            rows.append([name, *(Number(mean, digits, interval=(low, high)) for mean, low, high, digits in spreads)])
    title = f"In percent: the mean of {options.calibrations} calibrations, and their range"
    print(Table("drift", title, ["Model", *DIGITS], rows).markdown())


if __name__ == "__main__":
    main()
