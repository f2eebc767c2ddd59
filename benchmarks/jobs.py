"""`tst calibrate` up to its thresholds, without the report and the export, so that many draws are affordable."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cifar_resnet import PREPROCESSING
from tst_utils import CalibratedModel
from tst_utils.commands.calibrate_fit import fit_and_choose, set_thresholds
from tst_utils.commands.calibrate_images import ImageInput
from tst_utils.commands.input_model import LoadedModel
from tst_utils.config.commands import CalibrateConfig
from tst_utils.console import Notes, ignore
from tst_utils.data.datasets import built_in_parquet
from tst_utils.data.images import ImageSet
from tst_utils.serving.torch_backend import TorchBackend
from tst_utils.training.runtime import Runtime


class Job:
    def __init__(self, config: CalibrateConfig, *from_python: Any) -> None:
        runtime, notes = Runtime(), Notes()
        self.input = ImageInput(config, LoadedModel.of(config, runtime, *from_python), runtime, notes)
        self.features, self.test = self.input.extract()
        self.choice = fit_and_choose(self.features, notes, config.shift_aware)
        self.store = self.input.store.hooked

    def model(self, review_unusual: bool = True) -> CalibratedModel:
        """The model that the command would store, with or without --no-review-unusual."""
        features = replace(self.features, reviews_unusual=self.features.reviews_unusual and review_unusual)
        postprocessor, held_out = set_thresholds(features, self.choice, self.input.config.promise(), ignore)
        store = self.store if postprocessor.classifier.channels else self.input.store
        backend = TorchBackend(store.backbone, postprocessor, None)
        return CalibratedModel(backend, self.input.classes, self.choice.name, held_out)


def cifar_images(file: Path) -> ImageSet:
    source = built_in_parquet([file])
    pixels = np.concatenate([block.pixels for block in source.stream(PREPROCESSING.geometry)])
    return ImageSet.whole(pixels, source.labels)


def link_into(folder: Path, files: Iterable[Path]) -> None:
    """A folder of classes, with some of another's files."""
    for file in files:
        (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
        (folder / file.parent.name / file.name).hardlink_to(file)
