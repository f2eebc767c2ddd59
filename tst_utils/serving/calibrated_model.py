"""The calibrated model as a program uses it."""

from pathlib import Path

import numpy as np
from PIL import Image

from tst_utils.data.pixels import DamagedImage, as_encoded, open_image
from tst_utils.data.remarks import remark_on_one
from tst_utils.models.backbones.saving import ONNX_CLASSIFIER, ONNX_FILE
from tst_utils.serving.decider import Prediction
from tst_utils.serving.decider_files import read_model_record
from tst_utils.serving.model_folder import Served
from tst_utils.serving.onnx import OnnxNetwork, export_onnx
from tst_utils.serving.pytorch import TorchNetwork
from tst_utils.serving.turns import taking_turns
from tst_utils.storage.files import write_atomically
from tst_utils.storage.ownership import MODEL_RECORD, check_not_anothers
from tst_utils.system.console import warn


class CalibratedModel:
    """Get one from `tst_utils.load` or `tst_utils.calibrate`."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self._said: set[str] = set()

    @property
    def classes(self) -> tuple[str, ...]:
        return self._served.classes

    @property
    def method(self) -> str:
        """The calibrator's name, as in the report. `base` means that nothing was changed."""
        return self._served.method

    @property
    def guaranteed(self) -> bool:
        """Whether the error rate and any coverage are promised. If not, they are estimates."""
        return self._served.thresholds.guaranteed

    def preprocess(self, image: str | Path | bytes | Image.Image) -> np.ndarray:
        """float32 of (3, height, width). A stack of these is the ONNX model's input."""
        with taking_turns():
            return self._served.network_input(self._pixels(image))[0].cpu().contiguous().numpy()

    def _pixels(self, image: str | Path | bytes | Image.Image) -> np.ndarray:
        name, geometry = image if isinstance(image, str | Path) else "The image", self._served.preprocessing.geometry
        try:
            rgb, remarks = open_image(as_encoded(image), geometry)
        except DamagedImage as error:
            raise DamagedImage(f"{name}: {error}") from error
        for kind in sorted(set(remarks) - self._said):
            self._said.add(kind)
            warn(remark_on_one(str(name), kind))
        return geometry.apply(rgb)[None]

    def predict(self, image: str | Path | bytes | Image.Image) -> Prediction:
        """One image at a time: in a batch, its neighbours would change the rounding, and so perhaps a verdict."""
        with taking_turns():
            return self._served.verdicts(self._pixels(image)).prediction(0, self.classes)

    def export_onnx(self, path: str | Path) -> float | None:
        """Write an ONNX model with a dynamic batch size, and check it in onnxruntime.

        Returns its largest difference from PyTorch in a probability, or None if the model is stored as ONNX already.
        """
        network = self._served.network
        if isinstance(network, OnnxNetwork) and network.is_stored_at(Path(path)):
            return None
        check_not_anothers(Path(path), replaceable=Path(path).suffix == ".onnx" and not _is_stored_network(Path(path)))
        if isinstance(network, TorchNetwork):
            return export_onnx(network, self.classes, Path(path))
        write_atomically(Path(path), network.content())
        return None

    def save(self, folder: str | Path) -> None:
        """Write a folder that stands alone. It must be new or empty, or hold this very model already."""
        self._served.save(Path(folder))


def _is_stored_network(path: Path) -> bool:
    architectures = {"model.onnx": "onnx", ONNX_FILE: ONNX_CLASSIFIER}
    if path.name not in architectures or not (path.parent / MODEL_RECORD).exists():
        return False
    return read_model_record(path.parent).get("backbone", {}).get("architecture") == architectures[path.name]
