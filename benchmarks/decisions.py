"""What a calibrated model decides on new images, and what a check says of them: `make bench-decisions`.

The ResNets are calibrated on the first 5,000 rows of CIFAR-10's test set, and judged on the others and on
DIR/cifar10-corrupted.parquet. The pretrained models are calibrated on a draw from DIR/flowers.zip, and judged on the
photos that it left out, also under the synthetic corruptions.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

import tst_utils
from benchmarks.cifar_resnet import PREPROCESSING, trained_resnet, write_unseen_splits
from benchmarks.jobs import Job, cifar_images, link_into
from tst_utils import CalibratedModel
from tst_utils.calibrators.base import without_statistics
from tst_utils.config.commands import DEFAULT_ERROR_RATE, CalibrateConfig
from tst_utils.config.names import SEVERITIES, SYNTHETIC
from tst_utils.data.corruptions import CorruptedSet
from tst_utils.data.images import ImageSet
from tst_utils.evaluation.findings import Findings
from tst_utils.evaluation.monitor import UNLABELLED, Batch, StreamingStats
from tst_utils.metrics.intervals import share_interval
from tst_utils.report.tables import Cell, Number, Table
from tst_utils.serving.postprocess import ANSWER, BatchOutput
from tst_utils.serving.torch_backend import TorchBackend
from tst_utils.training.runtime import tune_process

PRETRAINED = {"ResNet-18": ("timm:resnet18.a1_in1k", 192), "DINOv2-small": ("hf:facebook/dinov2-small", 112)}
CASES = (
    *(("ResNet-18", photos) for photos in (800, 300)),
    *(("DINOv2-small", photos) for photos in (800, 300)),
    *((f"ResNet-{depth}{flag}", 5000) for depth in (20, 56) for flag in ("", ", --shift-aware")),
)
CLEAN_SIZES = 120, 500
CHECKED_DRAWS = 4

Figures = dict[str, list[float]]
"""For each column of a table, a draw's outcomes. A cell is the mean of those of all draws."""


@dataclass(frozen=True)
class Judged:
    """A model's outputs on some images, from their cached features."""

    model: CalibratedModel
    images: ImageSet
    output: BatchOutput

    @classmethod
    def of(cls, job: Job, model: CalibratedModel, images: ImageSet, rows: np.ndarray) -> "Judged":
        assert isinstance(model.backend, TorchBackend)
        postprocessor, features = model.backend.postprocessor, job.store.of(images, "judged").subset(rows)
        if not postprocessor.classifier.channels:
            features = without_statistics(features, job.store.backbone.channels)
        output = BatchOutput.joined(postprocessor(chunk.values) for chunk in features.chunks())
        return cls(model, images.subset(rows), output)

    @property
    def answered(self) -> np.ndarray:
        return self.output.decision == ANSWER

    @property
    def wrong(self) -> np.ndarray:
        return self.output.probabilities.argmax(1) != self.images.labels

    @property
    def error(self) -> list[float]:
        """Among the answers, if there are any."""
        return [self.wrong[self.answered].mean()] if self.answered.any() else []

    def check(self, rows: np.ndarray) -> tuple[Findings, float]:
        """What a check without labels finds on these rows, and their true accuracy in percent."""
        stats, pixels = StreamingStats(self.model, len(rows)), self.images.subset(rows).read(0, len(rows))
        output = BatchOutput(*(values[rows] for values in self.output))
        stats.add(Batch(output, np.full(len(rows), UNLABELLED), str, pixels))
        return Findings.of(stats, []), 100 * (1 - self.wrong[rows].mean())


@dataclass(frozen=True)
class Draw:
    """A calibration, and the rows of the clean and of the corrupted images that are new to it."""

    job: Job
    clean: tuple[ImageSet, np.ndarray]
    corrupted: tuple[ImageSet, np.ndarray]
    sets: np.ndarray
    """The corruption and severity of each such corrupted image, as one number."""
    clean_sets: int
    """How many of each size are checked."""

    @cached_property
    def judged(self) -> list[tuple[Judged, Judged]]:
        """The clean and the corrupted images, without the rule for unusual images and with it."""
        models = (self.job.model(review_unusual) for review_unusual in (False, True))
        return [
            (Judged.of(self.job, model, *self.clean), Judged.of(self.job, model, *self.corrupted)) for model in models
        ]

    def on_clean_images(self) -> Figures:
        (plain, _), (reviewing, _) = self.judged
        errors = [share_interval(own.wrong[own.answered].sum(), own.answered.sum()) for own in (plain, reviewing)]
        return {
            "Accuracy": [1 - plain.wrong.mean()],
            "NLL": [tst_utils.score(plain.output.probabilities, plain.images.labels).nll],
            "Answered": [plain.answered.mean()],
            "Draws that answer nothing": [not plain.answered.any()],
            "Wrong answers": plain.error,
            "Over the rate": [bool(error and error.value > 100 * DEFAULT_ERROR_RATE) for error in errors],
            "Beyond noise": [bool(error and error.low > 100 * DEFAULT_ERROR_RATE) for error in errors],
        }

    def on_the_rule(self) -> Figures:
        (plain, plain_corrupted), (reviewing, corrupted) = self.judged
        return {
            "Clean: answered without": [plain.answered.mean()],
            "Clean: answered with": [reviewing.answered.mean()],
            "Corrupted: answered without": [plain_corrupted.answered.mean()],
            "Corrupted: answered with": [corrupted.answered.mean()],
            "Corrupted: wrong without": plain_corrupted.error,
            "Corrupted: wrong with": corrupted.error,
        }

    def on_checks(self, seed: int) -> tuple[Figures, Figures]:
        """The drift tests, and the estimated accuracy."""
        (clean, corrupted), generator = self.judged[1], np.random.default_rng(seed)
        shifted = [corrupted.check(np.flatnonzero(self.sets == name)) for name in np.unique(self.sets)]
        drift: Figures = {"Drift caught": [findings.fails for findings, _ in shifted]}
        unshifted = []
        for size in CLEAN_SIZES:
            samples = (generator.choice(len(clean.images), size, replace=False) for _ in range(self.clean_sets))
            unshifted += (checks := list(map(clean.check, samples)))
            drift[f"False alarms, {size:,}"] = [findings.fails for findings, _ in checks]
        return drift, _on_intervals("Clean", unshifted) | _on_intervals("Corrupted", shifted)


def _on_intervals(kind: str, checks: list[tuple[Findings, float]]) -> Figures:
    given = [(interval, truth) for findings, truth in checks if (interval := findings.estimated_accuracy)]
    return {
        f"{kind}: get one": [findings.estimated_accuracy is not None for findings, _ in checks],
        f"{kind}: it holds": [interval.low <= truth <= interval.high for interval, truth in given],
        f"{kind}: median width": [(interval.high - interval.low) / 100 for interval, _ in given],
    }


def cifar_draws(name: str, data_dir: Path, scratch: Path, draws: int) -> Iterator[Draw]:
    """The images are always the same, and the seed divides them."""
    classes, file = write_unseen_splits(data_dir, scratch / "data"), data_dir / "cifar10-corrupted.parquet"
    clean, corrupted = cifar_images(scratch / "data/test.parquet"), cifar_images(file)
    table = pq.read_table(file, columns=["corruption", "severity"])
    sets = 10 * np.unique(table["corruption"].to_numpy(), return_inverse=True)[1] + table["severity"].to_numpy()
    for seed in range(draws):
        settings = {"data": scratch / "data", "split_seed": seed, "shift_aware": "--shift-aware" in name}
        config = CalibrateConfig.from_dict({"model": name[:9], "out": scratch / "out"} | settings)
        job = Job(config, trained_resnet(int(name[7:9]), data_dir), classes, PREPROCESSING)
        yield Draw(job, (clean, np.arange(len(clean))), (corrupted, np.arange(len(corrupted))), sets, 100)


def flower_draws(name: str, photos: int, data_dir: Path, scratch: Path, draws: int) -> Iterator[Draw]:
    with zipfile.ZipFile(data_dir / "flowers.zip") as archive:
        archive.extractall(scratch / "flowers")
    files, (model, side), images = sorted(scratch.glob("flowers/**/*.jpg")), PRETRAINED[name], None
    for seed in range(draws):
        drawn, left_out = np.split(np.random.default_rng([photos, seed]).permutation(len(files)), [photos])
        link_into(scratch / str(seed), (files[row] for row in drawn))
        settings = {"model": model, "image_size": side, "data": scratch / str(seed), "out": scratch / "out"}
        job = Job(CalibrateConfig.from_dict(settings))
        clean, corrupted, sets = images = images or _flowers_and_corruptions(job.model(), files)
        rows = np.flatnonzero(np.isin(corrupted.grouping, left_out))
        yield Draw(job, (clean, left_out), (corrupted, rows), sets[rows], 10)


def _flowers_and_corruptions(model: CalibratedModel, files: list[Path]) -> tuple[ImageSet, ImageSet, np.ndarray]:
    """Each photo is under every corruption, at one severity. The group of such an image is its photo's row."""
    labels = np.array([model.classes.index(file.parent.name) for file in files])
    pixels = np.stack([model.preprocessing.geometry.apply(Image.open(file).convert("RGB")) for file in files])
    clean, fifths = ImageSet.whole(pixels, labels), {level: np.arange(level - 1, len(files), 5) for level in SEVERITIES}
    parts = [CorruptedSet.of(clean.subset(rows), kind, level) for kind in SYNTHETIC for level, rows in fifths.items()]
    photos = np.concatenate([part.rows for part in parts])
    corrupted = ImageSet.whole(np.concatenate([part.read(0, len(part)) for part in parts]), labels[photos])
    return clean, replace(corrupted, groups=photos), np.repeat(np.arange(len(parts)), list(map(len, parts)))


def _cell(column: str, values: list[float]) -> Cell:
    if column == "NLL":
        return Number(float(np.mean(values)), 3)
    return Number(100 * float((np.median if "median" in column else np.mean)(values)), 1) if values else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--draws", type=int, default=16, help=f"of the flowers. CIFAR-10 has {CHECKED_DRAWS} at most")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the models' names")
    options = parser.parse_args()
    tune_process()
    titles = "Clean images, with --no-review-unusual", "The rule for unusual images", "Drift", "The estimated accuracy"
    tables = [Table(title, f"{title}, in percent", [], []) for title in titles]
    for name, images in (case for case in CASES if any(part in case[0] for part in options.only)):
        by_table: list[list[Figures]] = [[] for _ in tables]
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
            if name in PRETRAINED:
                draws = flower_draws(name, images, options.data_dir, Path(scratch), options.draws)
            else:
                draws = cifar_draws(name, options.data_dir, Path(scratch), min(options.draws, CHECKED_DRAWS))
            for seed, draw in enumerate(draws):
                checks = draw.on_checks(seed) if seed < CHECKED_DRAWS else ()
                for own, figures in zip(by_table, (draw.on_clean_images(), draw.on_the_rule(), *checks), strict=False):
                    own.append(figures)
        for table, own in zip(tables, by_table, strict=True):
            table.header[:] = "Model", "Images", *own[0]
            cells = (_cell(column, [value for figures in own for value in figures[column]]) for column in own[0])
            table.rows.append([name, f"{images:,}", *cells])
        print(name, images, "is done", file=sys.stderr)
    print(*(table.markdown() for table in tables), sep="\n\n")


if __name__ == "__main__":
    main()
