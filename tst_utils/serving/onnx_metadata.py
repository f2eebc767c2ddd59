"""What an ONNX file holds beside its graph, so that it is served and checked without its folder."""

import base64
import json
import math
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.numpy

from tst_utils.config.names import check_classes
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.decisions.thresholds import OOD_ACCEPTANCE, HeldOut, Thresholds
from tst_utils.errors import TstError
from tst_utils.serving.held_out_file import packed, unpacked
from tst_utils.serving.onnx import OnnxNetwork, cutoffs_in
from tst_utils.serving.postprocess import DECISIONS, BatchOutput
from tst_utils.serving.shipped import Shipped
from tst_utils.storage.formats import MODEL_FORMAT
from tst_utils.storage.ownership import strip_onnx_paths

LARGEST_FILE = 2**31 - 1  # Of protobuf.
UNKNOWN_METHOD = "unknown"


def check_fits_one_file(size: int, most: int = LARGEST_FILE) -> None:
    if size > most:
        raise TstError("The model is over the 2 GB that one ONNX file can hold.")


def with_metadata(network: OnnxNetwork, model: Shipped, preprocessing: Preprocessing) -> bytes:
    if model.method == UNKNOWN_METHOD:
        raise TstError("This ONNX file is from an earlier release, and can only be served. Export its folder again.")
    import onnx

    proto = onnx.load_from_string(network.content)
    strip_onnx_paths(proto.graph)
    for function in proto.functions:
        strip_onnx_paths(function)
    if not network.has_all_outputs:
        return proto.SerializeToString()
    thresholds = model.thresholds
    record = {"method": model.method, "thresholds": thresholds.to_dict()}
    if model.held_out:
        arrays, part = packed(model.held_out)
        record |= part | {"held_out_arrays": base64.b64encode(safetensors.numpy.save(arrays)).decode()}
    facts = {
        "classes": model.classes,
        "preprocessing": preprocessing.to_dict(),
        "decisions": DECISIONS,
        "promise": asdict(thresholds.promise) | {"guaranteed": thresholds.guaranteed},
        "tst": MODEL_FORMAT.stamped(record),
    }
    texts = {name: json.dumps(value) for name, value in facts.items()}
    del proto.metadata_props[:]
    check_fits_one_file(proto.ByteSize() + sum(len(text) + 100 for text in texts.values()))
    onnx.helper.set_model_props(proto, texts)
    return proto.SerializeToString()


def describes(network: OnnxNetwork, classes: tuple[str, ...], preprocessing: Preprocessing) -> bool:
    """Whether the network's metadata has these."""
    facts = network.metadata("classes", "preprocessing")
    same_classes = facts.get("classes") == list(classes)
    return same_classes and Preprocessing.from_dict(facts["preprocessing"]) == preprocessing


def is_export(path: Path) -> bool:
    """Whether the file is a calibrated ONNX model, which its outputs and its metadata show."""
    import onnx
    from google.protobuf.message import DecodeError

    with suppress(DecodeError):
        if path.stat().st_size <= LARGEST_FILE:
            model = onnx.load_from_string(path.read_bytes())
            outputs = tuple(output.name for output in model.graph.output[:2])
            return outputs == BatchOutput._fields[:2] and "preprocessing" in {fact.key for fact in model.metadata_props}
    return False


def record_in(network: OnnxNetwork, path: Path) -> tuple[dict[str, Any], HeldOut | None]:
    """`classes`, `preprocessing`, `method` and `thresholds`, as a folder's record has them."""
    if network.outputs[:2] != BatchOutput._fields[:2]:
        raise TstError(f"{path} is not calibrated. `tst calibrate --model {path} --data DATA --out FOLDER` does that.")
    facts = network.metadata("classes", "preprocessing", "promise", "tst")
    if not {"classes", "preprocessing"} <= facts.keys():
        raise TstError(f"{path} has lost its metadata, as some optimisers cause. Export it again from its folder.")
    facts["classes"] = check_classes(facts["classes"])
    if "tst" not in facts:
        return facts | {"method": UNKNOWN_METHOD, "thresholds": _earlier_thresholds(network, facts)}, None
    record = facts | MODEL_FORMAT.upgraded(facts["tst"], path)
    if "held_out" not in record:
        return record, None
    return record, unpacked(safetensors.numpy.load(base64.b64decode(record["held_out_arrays"])), record)


def _earlier_thresholds(network: OnnxNetwork, facts: dict[str, Any]) -> dict[str, Any]:
    """Earlier releases exported them as constants of the graph alone."""
    thresholds = Thresholds().to_dict()
    if not network.has_all_outputs:
        return thresholds
    cutoffs = cutoffs_in(network.content, network.classes)
    thresholds |= {name: values.tolist() for name, values in cutoffs._asdict().items()}
    [ood_below] = thresholds.pop("ood_below")
    rejects = ood_below > -math.inf
    ood = {"ood_acceptance": OOD_ACCEPTANCE, "ood_below": ood_below} if rejects else {}
    return thresholds | facts["promise"] | ood
