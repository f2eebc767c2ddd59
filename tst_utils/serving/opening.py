"""Open a calibrated model that takes images. On a CPU, one that has an ONNX model needs no torch."""

from pathlib import Path
from typing import Any

from tst_utils.console import Note
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.decisions.thresholds import Thresholds
from tst_utils.errors import TstError, checking, reading
from tst_utils.libraries import is_installed, require
from tst_utils.plugins import Trust
from tst_utils.serving.held_out_file import load_held_out
from tst_utils.serving.model_record import read_model_record
from tst_utils.serving.onnx import OnnxNetwork
from tst_utils.serving.onnx_metadata import record_in
from tst_utils.serving.record_checks import check_class_count
from tst_utils.serving.served import Opened, Served
from tst_utils.storage.files import file_digest
from tst_utils.storage.ownership import MODEL_ONNX, MODEL_RECORD


def _record_of_images(folder: Path) -> dict[str, Any]:
    record = read_model_record(folder)
    if "predictions" in record:
        raise TstError(
            f"{folder} was calibrated from predictions, so it has no network. "
            "Give it predictions, with `tst predict` or tst_utils.load_calibrator."
        )
    return record


def _is_onnx_alone(record: dict[str, Any]) -> bool:
    return record["backbone"]["architecture"] == "onnx"


def _served(network: Any, record: dict[str, Any], folder: Path) -> Served:
    model = None if _is_onnx_alone(record) else record["backbone"]["architecture"]
    classes, preprocessing = tuple(record["classes"]), Preprocessing.from_dict(record["backbone"]["preprocessing"])
    held_out, opened = load_held_out(record, folder), Opened(folder.absolute(), record)
    return Served(network, classes, preprocessing, record["method"], model, held_out, opened)


def _in_pytorch(record: dict[str, Any], folder: Path, device: str, trust: Trust) -> Served:
    require(f"Running {folder} from its weights", "torch")
    from tst_utils.serving.pytorch import TorchNetwork

    with reading(folder / MODEL_RECORD):
        return _served(TorchNetwork.load(record, folder, device, trust), record, folder)


def _in_onnxruntime(record: dict[str, Any], folder: Path, cores: int | None) -> Served:
    require(f"Running {folder}", "onnxruntime")
    path, stored = folder / MODEL_ONNX, record["backbone" if _is_onnx_alone(record) else "onnx"]
    if file_digest(path) != stored["digest"]:
        raise TstError(f"{path} is damaged or was replaced. Restore it from a good copy.")
    with reading(path):
        network = OnnxNetwork(path.read_bytes(), difference=stored.get("difference"), cores=cores)
    with checking(folder / MODEL_RECORD):
        check_class_count(record["classes"], network.classes)
        served = _served(network.with_thresholds(Thresholds.from_dict(record["thresholds"])), record, folder)
        network.check_size(served.preprocessing.geometry.size)
    return served


def _obstacle_to_onnx(record: dict[str, Any], folder: Path) -> str | None:
    if "onnx" not in record:
        return f"Its release stored no ONNX model. `tst export {folder} --out NEW` writes a copy that has one."
    if "refused" in record["onnx"]:
        return f"It has no ONNX model. {record['onnx']['refused']}"
    return None if is_installed("onnxruntime") else "Its ONNX model needs `pip install onnxruntime`."


def open_model(folder: Path, device: str, trust: Trust, note: Note, cores: int | None = None) -> Served:
    """`note` hears why a model runs elsewhere than in onnxruntime on a CPU, or in PyTorch on a GPU."""
    record, on_cpu = _record_of_images(folder), device.startswith("cpu")
    if _is_onnx_alone(record):
        if not on_cpu:
            note(f"{folder} is stored as ONNX, so it runs on the CPU.")
        return _in_onnxruntime(record, folder, cores)
    if on_cpu:
        if not (obstacle := _obstacle_to_onnx(record, folder)):
            return _in_onnxruntime(record, folder, cores)
        note(f"{folder} runs in PyTorch, which is slower. {obstacle}")
    return _in_pytorch(record, folder, device, trust)


def open_weights(folder: Path, device: str, trust: Trust) -> Served | None:
    """In PyTorch, on any device. None where the folder holds ONNX alone."""
    record = _record_of_images(folder)
    return None if _is_onnx_alone(record) else _in_pytorch(record, folder, device, trust)


def open_onnx_file(path: Path, cores: int | None) -> Served:
    require(f"Running {path}", "onnxruntime")
    with reading(path, "It must be a whole ONNX file from `tst export`."):
        content = path.read_bytes()
        network = OnnxNetwork(content, cores=cores)
        record, held_out = record_in(network, path)
        check_class_count(record["classes"], network.classes)
        preprocessing = Preprocessing.from_dict(record["preprocessing"])
        network.check_size(preprocessing.geometry.size)
        network = network.with_thresholds(Thresholds.from_dict(record["thresholds"]))
    return Served(
        network, tuple(record["classes"]), preprocessing, record["method"], None, held_out, file=path.absolute()
    )
