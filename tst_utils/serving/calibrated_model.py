"""The calibrated model as a program uses it."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from tst_utils.console import warn
from tst_utils.data.pixels import DamagedImage, FirstRemarks, as_encoded, each_encoded
from tst_utils.serving.model_folder import check_onnx_output, current_onnx_file, write_onnx
from tst_utils.serving.onnx import OnnxNetwork
from tst_utils.serving.postprocess import Prediction
from tst_utils.serving.served import Served
from tst_utils.serving.streaming import Reading, answered, read
from tst_utils.storage.files import real_path
from tst_utils.storage.ownership import stored_files

GivenImage = str | Path | bytes | Image.Image


class CalibratedModel:
    """Get one from `tst_utils.load` or `tst_utils.calibrate`."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self._remarks = FirstRemarks()

    @property
    def classes(self) -> tuple[str, ...]:
        return self._served.classes

    @property
    def method(self) -> str:
        """The calibrator's name, as in the report. `base` means that nothing was changed."""
        return self._served.method

    @property
    def guaranteed(self) -> bool:
        """Whether the error rate and any coverage are proved."""
        return self._served.thresholds.guaranteed

    def preprocess(self, image: GivenImage) -> np.ndarray:
        """float32 of (3, height, width). A stack of these is the ONNX model's input."""
        return np.ascontiguousarray(self._served.preprocessing.normalised(self._pixels(image))[0])

    def _pixels(self, image: GivenImage) -> np.ndarray:
        reading = read(as_encoded(image), self._served.preprocessing.geometry, "The image")
        if reading.pixels is None:
            raise DamagedImage(reading.problem)
        self._remarks.warn(reading.name, reading.remarks)
        return reading.pixels[None]

    def predict(self, image: GivenImage) -> Prediction:
        return self._served.batch_verdicts(self._pixels(image)).prediction(0, self.classes)

    def predict_many(self, images: Iterable[GivenImage]) -> list[Prediction | None]:
        """What `predict` gives for each image, in order and faster. Only a few images are in memory at a time.

        An image that cannot be read gives None, and a warning.
        """
        return [self._prediction(reading) for reading in answered(self._served, each_encoded(images))]

    def _prediction(self, reading: Reading) -> Prediction | None:
        self._remarks.warn(reading.name, reading.remarks)
        if reading.problem:
            warn(reading.problem)
        return reading.prediction

    def export_onnx(self, path: str | Path, *, overwrite: bool = False) -> float | None:
        """Write an ONNX model with a dynamic batch size, which has been checked in onnxruntime.

        Returns its largest difference from PyTorch in a probability, or None if the model is stored as ONNX alone.
        An existing file that is no earlier export is replaced only with `overwrite`, and the model's own never.
        """
        path, network = Path(path), self._served.network
        if isinstance(network, OnnxNetwork) and real_path(path) == current_onnx_file(self._served):
            return network.difference
        source = self._served.opened.folder if self._served.opened else self._served.file
        check_onnx_output(path, overwrite, stored_files(source) if source else ())
        return write_onnx(self._served, path)

    def save(self, folder: str | Path) -> None:
        """Write a folder that stands alone. It must be new or empty, or hold this very model already."""
        self._served.save(Path(folder))
