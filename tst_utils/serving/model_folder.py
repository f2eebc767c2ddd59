"""Write the folder of a calibrated model that takes images: its ONNX model, and its weights for a GPU."""

import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tst_utils.console import warn
from tst_utils.errors import TstError
from tst_utils.libraries import require
from tst_utils.serving.decider_files import ARRAYS
from tst_utils.serving.held_out_file import HELD_OUT
from tst_utils.serving.model_record import is_stored_network, read_model_record, write_model_record
from tst_utils.serving.onnx import OnnxNetwork
from tst_utils.serving.onnx_metadata import describes, is_export, with_metadata
from tst_utils.serving.shipped import Shipped
from tst_utils.storage.files import (
    atomic_path,
    digest,
    file_digest,
    files_in,
    open_output,
    real_path,
    remove,
    write_atomically,
    write_new_folder,
)
from tst_utils.storage.ownership import (
    CLASSIFIER_ONNX,
    MODEL_ONNX,
    MODEL_RECORD,
    REPORT,
    USERS_ONNX,
    check_output,
    clear_report_folder,
    is_of_a_report,
    strip_onnx_paths,
    without_paths,
)
from tst_utils.storage.stored_code import CODE_FOLDER

if TYPE_CHECKING:
    from tst_utils.serving.pytorch import TorchNetwork
    from tst_utils.serving.served import Served

WEIGHTS = {"transformers": "model", USERS_ONNX: CLASSIFIER_ONNX, "onnx": MODEL_ONNX}
"""By architecture. The others have model.safetensors."""
Parts = dict[str, Any]
"""Of the record."""


def write_onnx(served: "Served", path: Path, images: np.ndarray | None = None) -> float | None:
    """Returns its largest difference from PyTorch, where that is known. Any real `images` join that check."""
    network = served.network
    if not isinstance(network, OnnxNetwork):
        from tst_utils.serving.tracing import traced

        network = traced(network, images)
    content = with_metadata(network, served, served.preprocessing)
    with open_output(path) as stream:
        stream.write(content)
    return network.difference


def _write_onnx_alone(served: "Served", folder: Path, images: np.ndarray | None = None) -> Parts:
    write_onnx(served, folder / MODEL_ONNX, images)
    stored = {"architecture": "onnx", "digest": file_digest(folder / MODEL_ONNX)}
    return {"backbone": stored | {"preprocessing": served.preprocessing.to_dict()}}


def _write_onnx_copy(served: "Served", folder: Path, images: np.ndarray | None = None) -> Parts:
    """Beside the weights, which serve where the export fails."""
    try:
        difference = write_onnx(served, folder / MODEL_ONNX, images)
    except TstError as error:
        warn(f"The model is stored without an ONNX model, so serving it needs PyTorch. {error}")
        return {"onnx": {"refused": without_paths(str(error))}}
    return {"onnx": {"digest": file_digest(folder / MODEL_ONNX), "difference": difference}}


def _classifier_digest(folder: Path) -> str:
    return digest([file_digest(folder / CLASSIFIER_ONNX)])


def _strip_paths(backbone: Parts, folder: Path) -> Parts:
    """Take paths out of the files that others' tools wrote. Returns the backbone's part of the record."""
    if backbone["architecture"] == "transformers":
        config = json.loads((file := folder / "model/config.json").read_bytes())
        write_atomically(file, json.dumps(without_paths(config), indent=2))
    elif backbone["architecture"] == USERS_ONNX:
        import onnx

        strip_onnx_paths(model := onnx.load_from_string((file := folder / CLASSIFIER_ONNX).read_bytes()))
        write_atomically(file, model.SerializeToString())
        backbone = backbone | {"digest": _classifier_digest(folder)}
    return without_paths(backbone)


def _write_record(served: "Served", folder: Path, parts: Parts, origin: Parts) -> None:
    parts = parts | {"backbone": _strip_paths(parts["backbone"], folder)}
    if served.thresholds.ood_below is None:
        parts = parts | {"backbone": parts["backbone"] | {"features": False}}
    write_model_record(folder, served, parts | {"origin": origin})


def write_model(served: "Served", folder: Path, origin: Parts, images: np.ndarray | None = None) -> None:
    network = served.network
    if isinstance(network, OnnxNetwork) or served.model is None:
        parts = _write_onnx_alone(served, folder, images)
    else:
        parts = network.save(served.model, len(served.classes), folder) | _write_onnx_copy(served, folder, images)
    _write_record(served, folder, parts, origin)


def current_onnx_file(served: "Served") -> Path | None:
    """The file that it was opened from, unless new thresholds or edits of the record have left that behind."""
    network = served.network
    if not (served.opened and isinstance(network, OnnxNetwork)):
        return None
    path = real_path(served.opened.folder / MODEL_ONNX)
    same_thresholds = served.opened.record["thresholds"] == served.thresholds.to_dict()
    if not (same_thresholds and describes(network, served.classes, served.preprocessing)):
        return None
    return path if path.is_file() and path.read_bytes() == network.content else None


def _weights_in(folder: Path, record: Parts) -> list[Path]:
    """The files of the backbone and the calibrator, and not the report, which shows some of the user's images."""
    backbone, calibrator = record.get("backbone"), record.get("calibrator", {})
    places = [folder / WEIGHTS.get(backbone["architecture"], "model.safetensors")] if backbone else []
    places += [folder / ARRAYS, *(code for code in folder.glob(f"{CODE_FOLDER}/*") if code.name in calibrator.values())]
    return [file for place in places for file in files_in(place)]


def _write_copy(served: "Served", folder: Path) -> None:
    """Of a model that runs in onnxruntime, and so has left its weights in the folder that it came from."""
    if served.model is None:
        return write_model(served, folder, {})
    source, record = served.opened or (None, {})
    if not (source and (source / MODEL_RECORD).exists() and read_model_record(source) == record):
        warn(f"{source} was changed or removed, so the new folder holds the ONNX model without the weights.")
        return write_model(served, folder, {})
    for file in _weights_in(source, record):
        with atomic_path(folder / file.relative_to(source)) as scratch:
            shutil.copyfile(file, scratch)  # Without its mode, which may be read-only.
    parts = {name: record[name] for name in ("backbone", "calibrator")}
    if parts["backbone"]["architecture"] == USERS_ONNX and _classifier_digest(folder) != parts["backbone"]["digest"]:
        raise TstError(f"{source / CLASSIFIER_ONNX} is damaged or was replaced. Restore it from a good copy.")
    return _write_record(served, folder, parts | _write_onnx_copy(served, folder), {})


def _write_again(served: "Served", network: "TorchNetwork", folder: Path, earlier: Path) -> None:
    """To be compared with the `earlier` folder. An export need not repeat to the byte, so its ONNX model stands."""
    parts = network.save(str(served.model), len(served.classes), folder)
    if onnx := read_model_record(earlier).get("onnx"):
        parts["onnx"] = onnx | ({"digest": file_digest(earlier / MODEL_ONNX)} if "digest" in onnx else {})
    _write_record(served, folder, parts, {})


def save_model(served: "Served", folder: Path) -> None:
    """The folder must be new or empty, or hold this very model already."""
    network = served.network
    if isinstance(network, OnnxNetwork):
        require("Writing a model's folder", "onnx")
        write_new_folder(folder, lambda scratch: _write_copy(served, scratch))
    elif served.model is None or not (folder / MODEL_RECORD).exists():
        write_new_folder(folder, lambda scratch: write_model(served, scratch, {}))
    else:
        write_new_folder(folder, lambda scratch: _write_again(served, network, scratch, folder))


def _remove_model(folder: Path) -> None:
    """Remove an earlier model with its report, which would pass for the new one's. A user's own files stay."""
    with suppress(TstError):  # There is no record, or none that says which files are its own.
        stale = _weights_in(folder, read_model_record(folder))
        stale += [folder / MODEL_ONNX] * is_stored_network(folder / MODEL_ONNX)
        for file in (folder / MODEL_RECORD, folder / HELD_OUT, *stale):
            remove(file)
    for path in filter(is_of_a_report, (folder / name for name in REPORT)):
        if path.is_dir():
            clear_report_folder(path)
        if not any(path.glob("[!.]*")):
            remove(path)


def save_as_asked(model: Shipped, folder: Path, overwrite: bool) -> None:
    """Save into a folder that `check_new_model` has passed."""
    if overwrite:
        write_new_folder(folder, model.save, lambda: _remove_model(folder))
    else:
        model.save(folder)


def check_onnx_output(path: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    require("Writing an ONNX file", "onnx")
    check_output(path, "export", lambda file: not is_stored_network(file) and is_export(file), overwrite, inputs)
