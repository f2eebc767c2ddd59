"""The calibrated model as a program uses it."""

import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from tst_utils.data.decoding import DamagedImage, open_image
from tst_utils.data.transforms import ToInput
from tst_utils.errors import TstError
from tst_utils.models.devices import without_tf32
from tst_utils.serving.decider import Prediction
from tst_utils.serving.decider_files import read_model_record
from tst_utils.serving.model_folder import Served, load_served, save_served
from tst_utils.serving.onnx import OnnxNetwork, export_onnx
from tst_utils.serving.pytorch import TorchNetwork
from tst_utils.serving.turns import taking_turns
from tst_utils.storage.files import atomic_path, write_new_folder
from tst_utils.storage.formats import MODEL_FORMAT
from tst_utils.storage.ownership import MODEL_RECORD, check_not_anothers
from tst_utils.system.user_code import NO_TRUST


class CalibratedModel:
    """Get one from `tst_utils.load` or `tst_utils.calibrate`."""

    def __init__(self, served: Served) -> None:
        self._served = served
        self._device = served.network.device
        self._to_input = ToInput(served.preprocessing, self._device)

    @property
    def classes(self) -> tuple[str, ...]:
        return self._served.classes

    @property
    def method(self) -> str:
        """The calibrator's name, as in the report. `base` means that nothing was changed."""
        return self._served.method

    def preprocess(self, image: str | Path | bytes | Image.Image) -> np.ndarray:
        """float32 of (3, height, width). A stack of these is the ONNX model's input."""
        with taking_turns():
            return self._pixels(image)[0].cpu().contiguous().numpy()

    def _pixels(self, image: str | Path | bytes | Image.Image) -> torch.Tensor:
        if not isinstance(image, str | Path | bytes | Image.Image):
            raise TstError(f"Expected a path, an image file's bytes or a PIL image, not {type(image).__name__}.")
        try:
            rgb = open_image(Path(image) if isinstance(image, str) else image)
        except DamagedImage as error:
            raise DamagedImage(f"{image if isinstance(image, str | Path) else 'The image'}: {error}") from error
        return self._to_input(torch.tensor(self._served.preprocessing.geometry.apply(rgb), device=self._device)[None])

    def predict(self, image: str | Path | bytes | Image.Image) -> Prediction:
        """One image at a time: in a batch, its neighbours would change the rounding, and so perhaps a verdict."""
        with taking_turns(), without_tf32(), torch.inference_mode():
            return self._served.network(self._pixels(image)).prediction(0, self.classes)

    def export_onnx(self, path: str | Path) -> float | None:
        """Write an ONNX model with a dynamic batch size, and check it in onnxruntime.

        Returns its largest difference from PyTorch in a probability, or None if the model is stored as ONNX already.
        """
        network = self._served.network
        if isinstance(network, OnnxNetwork) and Path(path).resolve() == network.path.resolve():
            return None
        check_not_anothers(Path(path), replaceable=Path(path).suffix == ".onnx" and not _is_stored_network(Path(path)))
        if isinstance(network, TorchNetwork):
            return export_onnx(network, self.classes, Path(path))
        with atomic_path(Path(path)) as scratch:
            shutil.copyfile(network.path, scratch)
        return None

    def save(self, folder: str | Path) -> None:
        """Write a folder that stands alone. It must be new or empty, or hold this very model already."""
        if not self._was_saved_by_an_earlier_release(Path(folder)):
            write_new_folder(Path(folder), self._write)

    def _write(self, folder: Path) -> None:
        if isinstance(self._served.network, OnnxNetwork):
            shutil.copytree(self._served.network.path.parent, folder, ignore=shutil.ignore_patterns("*.partial*"))
        else:
            save_served(self._served, folder, {})

    def _was_saved_by_an_earlier_release(self, folder: Path) -> bool:
        """Its files differ from those that we would write, so compare what they compute."""
        ours = self._served
        if not ((folder / MODEL_RECORD).exists() and MODEL_FORMAT.is_outdated(folder / MODEL_RECORD)):
            return False
        theirs = load_served(folder, torch.device("cpu"), NO_TRUST)
        if not (isinstance(ours.network, TorchNetwork) and isinstance(theirs.network, TorchNetwork)):
            return False
        return (ours.method, ours.classes) == (theirs.method, theirs.classes) and ours.network.is_like(theirs.network)


def _is_stored_network(path: Path) -> bool:
    if path.name != "model.onnx" or not (path.parent / MODEL_RECORD).exists():
        return False
    return read_model_record(path.parent).get("backbone", {}).get("architecture") == "onnx"
