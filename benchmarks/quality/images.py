"""Every candidate of one `tst calibrate` job, on clean, corrupted and OOD images."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.cifar_resnet import PREPROCESSING, trained_resnet, write_unseen_splits
from benchmarks.jobs import Job, cifar_images
from benchmarks.quality.reference import NAME, fit_probmetrics
from tst_utils.calibrators.base import Classifier, outcomes_of, without_statistics
from tst_utils.config.commands import CalibrateConfig
from tst_utils.config.names import SEVERITIES, SYNTHETIC
from tst_utils.data.corruptions import CorruptedSet
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.images import ImageSet
from tst_utils.decisions.ood import TITLES
from tst_utils.metrics.intervals import Resampled, resample
from tst_utils.metrics.outcomes import ModelOutputs, Outcomes
from tst_utils.metrics.scores import OOD_METRICS
from tst_utils.registry import LINEAR_PROBE, TEMPERATURE
from tst_utils.report.tables import Cell, Number, Table
from tst_utils.training.features import FeatureStore

FLOWERS = {"flowers-resnet18": ("timm:resnet18.a1_in1k", 224), "flowers-dinov2": ("hf:facebook/dinov2-small", 112)}
CASES = ("resnet20", "resnet56", *FLOWERS)
LATENT_DIM = 128
LEFT_OUT = ("vector-scaling", "matrix-scaling-loose")


@dataclass(frozen=True)
class Case:
    name: str
    data_dir: Path
    scratch: Path

    def job(self, **settings: object) -> Job:
        common = {"out": self.scratch / "out", "data_dir": self.data_dir}
        if self.name in FLOWERS:
            model, side = FLOWERS[self.name]
            given = {"model": model, "image_size": side, "data": str(self.data_dir / "flowers.zip")}
            return Job(CalibrateConfig.from_dict(common | given | settings))
        folder = self.scratch / f"data-{len(list(self.scratch.glob('data-*')))}"
        classes = write_unseen_splits(self.data_dir, folder)
        if settings.get("latent_dims"):  # Only heads need the training images.
            for file in self.data_dir.glob("cifar10/*/train-*.parquet"):
                (folder / file.name).symlink_to(file)
        config = CalibrateConfig.from_dict(common | {"model": self.name, "data": str(folder)} | settings)
        network = trained_resnet(int(self.name.removeprefix("resnet")), self.data_dir)
        return Job(config, network, classes, PREPROCESSING)

    def corrupted(self, job: Job) -> dict[str, list[ImageSet]]:
        """By kind. Of the flowers, each severity gets its own fifth of the test images."""
        if self.name in FLOWERS:
            test = job.input.sets["test"]
            fifths = {level: test.subset(np.arange(level - 1, len(test), len(SEVERITIES))) for level in SEVERITIES}
            return {kind: [CorruptedSet.of(part, kind, level) for level, part in fifths.items()] for kind in SYNTHETIC}
        file = self.data_dir / "cifar10-corrupted.parquet"
        whole, kinds = cifar_images(file), pq.read_table(file, columns=["corruption"])["corruption"].to_numpy()
        return {kind: [whole.subset(np.flatnonzero(kinds == kind))] for kind in np.unique(kinds)}

    def tested(self, job: Job, store: FeatureStore) -> tuple[FeatureSet, FeatureSet]:
        """The features of the job's clean test images, and of all the corrupted ones."""
        parts = [store.of(images, kind) for kind, sets in self.corrupted(job).items() for images in sets]
        joined = FeatureSet(*(np.concatenate([vars(part)[name] for part in parts]) for name in ("values", "labels")))
        return store.of(job.input.sets["test"], "test"), joined


def _resampled(candidate: Classifier, images: FeatureSet, channels: tuple[int, ...]) -> Resampled:
    if not getattr(candidate, "channels", ()):
        images = without_statistics(images, channels)
    outcomes = Outcomes(*(values[None] for values in vars(outcomes_of(candidate, images)).values()))
    return resample(outcomes, 10, 2000)


def _with_probmetrics(job: Job) -> Classifier:
    classifier, fit = job.features.classifier, job.features.features.subset(job.features.split.fit)
    assert classifier is not None
    calibrated = fit_probmetrics(classifier(fit.values), fit.labels)
    return lambda features: calibrated(classifier(features))


def _row(name: str, clean: Resampled, shifted: Resampled, plain: Resampled) -> list[Cell]:
    figures = [(clean.intervals()["ece"], 2), (clean.minus(plain)["nll"], 3), (shifted.intervals()["ece"], 1)]
    ece, against, shift_ece = (
        Number(value.value, digits, interval=(value.low, value.high)) for value, digits in figures
    )
    accuracy, nll, shift_nll = clean.figures["accuracy"][0], clean.figures["nll"][0], shifted.figures["nll"][0]
    return [
        name,
        Number(accuracy, 1),
        ece,
        Number(nll, 3),
        replace(against, signed=True),
        shift_ece,
        Number(shift_nll, 3),
    ]


def _ood_table(case: Case, job: Job, plain: Classifier, served: str) -> Table:
    test = job.test.without_statistics()
    sets = [images.values for images in (test.test, *test.ood.values())]
    scores = {"largest probability": [ModelOutputs(plain(values)).ood_scores()["msp"] for values in sets]}
    scores |= {TITLES[score.name]: [score(values) for values in sets] for score in test.ood_scores}
    rows: list[list[Cell]] = [
        [name, *(Number(metric.function(*values), 3) for metric in OOD_METRICS)] for name, values in scores.items()
    ]
    title = f"{case.name} against {Path(job.input.config.ood[0]).name}. Chosen: {TITLES[served]}"
    return Table("ood", title, ["Score", *(metric.title for metric in OOD_METRICS)], rows)


def image_tables(name: str, data_dir: Path, scratch: Path) -> Iterator[Table]:
    case, ood = Case(name, data_dir, scratch), "tiny-imagenet-10.zip" if name in FLOWERS else "cifar100"
    ood = str(data_dir / ood) if name in FLOWERS else ood
    job = case.job(shift_aware=True, latent_dims=[LATENT_DIM], ood=ood)
    choice = job.choice
    candidates: dict[str, Classifier] = {row: fitted for row, fitted in choice.cv.fitted.items() if row not in LEFT_OUT}
    if job.features.classifier:
        candidates[NAME] = _with_probmetrics(job)
    candidates[f"auto: {choice.cv.winner}"] = choice.cv.fitted[choice.cv.winner]
    candidates["--shift-aware"] = choice.calibrated
    sets, channels = case.tested(job, job.store), job.store.backbone.channels
    results = {row: [_resampled(fitted, images, channels) for images in sets] for row, fitted in candidates.items()}

    mirrored = case.job(mirror=True)
    fitted, channels = mirrored.choice.calibrated, mirrored.store.backbone.channels
    sets = case.tested(job, mirrored.store)  # The first job's images, so that differences are paired.
    results["--mirror"] = [_resampled(fitted, images, channels) for images in sets]

    plain = TEMPERATURE if job.features.classifier else LINEAR_PROBE
    rows = [_row(row, clean, shifted, results[plain][0]) for row, (clean, shifted) in results.items()]
    header = ["Method", "Accuracy", "ECE", "NLL", "NLL less a temperature's", "Shift ECE", "Shift NLL"]
    capacity = choice.calibrated.findings()["capacity"]
    yield Table(name, f"{name}, where the shift-aware temperature is {capacity}", header, rows)
    assert job.features.ood is not None
    yield _ood_table(case, job, candidates[plain], job.features.ood.score.name)
