"""The calibrated model as a program uses it."""

import filecmp
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from tst_utils.config.job_settings import ServingOptions
from tst_utils.config.names import check_weights_path
from tst_utils.data.decoding import DamagedImage, open_image
from tst_utils.data.folders import image_files
from tst_utils.data.transforms import ToInput
from tst_utils.errors import TstError
from tst_utils.serving.decider import ServedNetwork
from tst_utils.serving.model_folder import RECORD, Served, load_served, read_model_record, save_served
from tst_utils.serving.onnx import OnnxNetwork, export_onnx
from tst_utils.serving.turns import one_thread_after_a_fork, own_turn
from tst_utils.storage.files import atomic_path, remove_partial_files, scratch_beside
from tst_utils.storage.ownership import owner_of
from tst_utils.system.console import say
from tst_utils.training.runtime import default_device, without_tf32


@dataclass(frozen=True)
class Prediction:
    label: str
    confidence: float
    abstain: bool
    """The confidence is too low for the chosen error rate."""
    ood: bool
    """The image is less like the reference images than 95% of in-distribution ones are."""
    ood_score: float
    """Higher is more like them."""
    probabilities: dict[str, float]


class CalibratedModel:
    """Get one from `tst_utils.load` or `tst_utils.calibrate`."""

    def __init__(self, served: Served) -> None:
        self._served = served
        network = served.network
        self._device = network.neighbours.bank.device if isinstance(network, ServedNetwork) else torch.device("cpu")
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
        with own_turn():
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
        with own_turn(), without_tf32(), torch.inference_mode():
            probabilities, abstain, ood_score, ood = (
                output[0].cpu() for output in self._served.network(self._pixels(image))
            )
        by_class = dict(zip(self.classes, probabilities.tolist(), strict=True))
        label = max(by_class, key=by_class.__getitem__)
        return Prediction(label, by_class[label], bool(abstain), bool(ood), float(ood_score), by_class)

    def export_onnx(self, path: str | Path) -> float | None:
        """Write an ONNX model with a dynamic batch size, and check it in onnxruntime.

        Returns its largest difference from PyTorch in a probability, or None if the model is stored as ONNX already.
        """
        network = self._served.network
        if isinstance(network, OnnxNetwork) and Path(path).resolve() == network.path.resolve():
            return None
        _check_not_anothers(Path(path))
        if isinstance(network, ServedNetwork):
            return export_onnx(network, self.classes, Path(path))
        with atomic_path(Path(path)) as scratch:
            shutil.copyfile(network.path, scratch)
        return None

    def save(self, folder: str | Path) -> None:
        """Write a folder that stands alone. It must be new or empty, or hold this very model already."""
        folder = Path(folder)
        check_weights_path(folder)
        remove_partial_files(folder.parent, "")
        if not (folder.exists() and any(folder.iterdir())):
            with atomic_path(folder) as scratch:
                self._write(scratch)
        elif not self._is_stored_in(folder):
            raise TstError(f"{folder} is not empty. Choose a new folder.")

    def _write(self, folder: Path) -> None:
        if isinstance(self._served.network, OnnxNetwork):
            shutil.copytree(self._served.network.path.parent, folder, ignore=shutil.ignore_patterns("*.partial*"))
        else:
            save_served(self._served, folder, {})

    def _is_stored_in(self, folder: Path) -> bool:
        if not (folder / RECORD).exists():
            return False
        with scratch_beside(folder.resolve()) as scratch:
            self._write(scratch)
            names = [path.relative_to(scratch) for path in scratch.rglob("[!.]*") if path.is_file()]
            return len(filecmp.cmpfiles(scratch, folder, names, shallow=False)[0]) == len(names)


def _check_not_anothers(path: Path) -> None:
    """An export may replace an earlier export, but no file that a stored model or run needs."""
    owners = filter(None, map(owner_of, path.absolute().parents))
    if path.exists() and (owner := next(owners, None)):
        is_network = path.name == "model.onnx" and (path.parent / RECORD).exists()
        is_network = is_network and read_model_record(path.parent)["backbone"]["architecture"] == "onnx"
        if is_network or path.suffix != ".onnx":
            raise TstError(f"{path} is part of {owner}, and an export would write over it. Choose another name.")


def open_model(folder: Path, options: ServingOptions, device: str | None = None) -> CalibratedModel:
    one_thread_after_a_fork()
    if (folder / RECORD).exists():
        if options.head or options.error_rate:
            raise TstError(f"--head and --error-rate apply to a run. {folder} is a calibrated model, with its own.")
        place = torch.device(device) if device else default_device()
        served = load_served(folder, place)
        if isinstance(served.network, OnnxNetwork) and place.type != "cpu":
            say(f"{folder} is stored as ONNX, so it runs on the CPU.")
        return CalibratedModel(served)
    if not (folder / "config.yaml").exists():
        raise TstError(f"{folder} is neither a calibrated model nor a run: it has no {RECORD} and no config.yaml.")
    from tst_utils.jobs.export import serve_run

    served = serve_run(folder, options)
    if device and isinstance(served.network, ServedNetwork):
        served.network.to(device)
    return CalibratedModel(served)


def images_to_predict(places: Iterable[Path]) -> Iterator[Path]:
    for place in places:
        if not place.exists():
            raise TstError(f"{place} does not exist.")
        if not (files := image_files(place) if place.is_dir() else [place]):
            raise TstError(f"{place} holds no images.")
        yield from files
