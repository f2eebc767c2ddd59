"""The backend that runs an exported model in onnxruntime. Only writing a model needs the onnx library."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from tst_utils.data.preprocessing import Preprocessing
from tst_utils.decisions.thresholds import OOD_ACCEPTANCE, Cutoffs, Thresholds
from tst_utils.errors import TstError, checking, reading
from tst_utils.libraries import require
from tst_utils.machine import own_cores
from tst_utils.metrics.outcomes import likeliest
from tst_utils.parallel import open_session
from tst_utils.serving.folder import is_onnx_alone, is_stored_network
from tst_utils.serving.postprocess import BatchOutput, decide, decision_of, filled_to
from tst_utils.serving.record_checks import check_class_count
from tst_utils.storage.files import MODEL_RECORD, file_digest
from tst_utils.storage.migrations import Record
from tst_utils.storage.ownership import MODEL_ONNX, check_output, strip_onnx_paths

LARGEST_FILE = 2**31 - 1  # Of protobuf.
SMALLEST_PROBABILITY = np.finfo(np.float32).tiny
PLAIN_OUTPUTS = BatchOutput._fields[:6]  # Of a model without a shift score.
PHOTO_INPUT = "image"  # The input of a file with its preprocessing. Others have `pixels`.
WIDEST_BIAS = 30  # A graph with a wider one may round probabilities to 0, so that it cannot be taken off again.


class OnnxGraph:
    """An exported file's content, opened in onnxruntime."""

    def __init__(self, content: bytes, cores: int | None = None) -> None:
        """`cores` work on one image. All, the default, answer a lone image soonest; 1 gets through many soonest."""
        self.content, self._cores = content, cores
        self._session = open_session(content, cores or own_cores())
        self.outputs = tuple(output.name for output in self._session.get_outputs())

    def __reduce__(self) -> tuple[type, tuple[bytes, int | None]]:
        """A session cannot be pickled, so another process opens its own."""
        return OnnxGraph, (self.content, self._cores)

    @cached_property
    def classes(self) -> int:
        return self._session.get_outputs()[0].shape[1]

    @property
    def takes_photos(self) -> bool:
        return self._session.get_inputs()[0].name == PHOTO_INPUT

    @property
    def image_size(self) -> tuple[int, ...]:
        return tuple(self._session.get_inputs()[0].shape[2:])

    @cached_property
    def fixed_batch(self) -> int | None:
        size = self._session.get_inputs()[0].shape[0]
        return size if isinstance(size, int) else None

    @property
    def has_all_outputs(self) -> bool:
        """False before format version 3. Such a model has four outputs, and its thresholds cannot be changed."""
        return self.outputs in (PLAIN_OUTPUTS, BatchOutput._fields)

    def metadata(self, *names: str) -> dict[str, Any]:
        """The values of those names that it has."""
        stored = self._session.get_modelmeta().custom_metadata_map
        return {name: json.loads(stored[name]) for name in names if name in stored}

    @cached_property
    def cutoffs(self) -> Cutoffs:
        """The thresholds that are constants of the graph."""
        if record := self.metadata("tst").get("tst"):
            return Thresholds.from_dict(record["thresholds"]).cutoffs(self.classes)
        return _cutoffs_of_version_3(self.content, self.classes)

    def __call__(self, pixels: np.ndarray) -> BatchOutput:
        outputs = self._session.run(None, {"pixels": np.ascontiguousarray(filled_to(self.fixed_batch or 1, pixels))})
        outputs = [values[: len(pixels)] for values in outputs]
        if self.has_all_outputs:
            return BatchOutput(*outputs)
        probabilities, abstain, ood_score, ood = outputs
        top_class = np.arange(self.classes) == likeliest(probabilities)[:, None]
        return BatchOutput(probabilities, abstain, ood_score, ood, decision_of(abstain, ood), top_class)


@dataclass(frozen=True)
class OnnxBackend:
    precision: ClassVar[str] = "fp32"

    graph: OnnxGraph
    preprocessing: Preprocessing
    thresholds: Thresholds
    """They differ from the graph's after --error-rate, --reweight or an edit of the record."""
    difference: float | None = None
    """The largest difference from PyTorch in a probability, where that is known."""

    @classmethod
    def of(cls, graph: OnnxGraph, record: Record, preprocessing: Record, difference: float | None = None) -> Self:
        """The backend that a record describes, which must fit the graph."""
        check_class_count(record["classes"], graph.classes)
        backend = cls(
            graph, Preprocessing.from_dict(preprocessing), Thresholds.from_dict(record["thresholds"]), difference
        )
        if (size := backend.preprocessing.geometry.size) != graph.image_size:
            raise TstError(f"`size` is {list(size)}, and the ONNX model takes {list(graph.image_size)}.")
        return backend

    @classmethod
    def load(cls, folder: Path, record: Record, cores: int | None) -> Self:
        require(f"Running {folder}", "onnxruntime")
        path, stored = folder / MODEL_ONNX, record["backbone" if is_onnx_alone(record) else "onnx"]
        if file_digest(path) != stored["digest"]:
            raise TstError(f"{path} is damaged or was replaced. Restore it from a good copy.")
        with reading(path):
            graph = OnnxGraph(path.read_bytes(), cores)
        with checking(folder / MODEL_RECORD):
            return cls.of(graph, record, record["backbone"]["preprocessing"], stored.get("difference"))

    def with_thresholds(self, thresholds: Thresholds) -> Self:
        return replace(self, thresholds=thresholds)

    @property
    def batch(self) -> int:
        """One image, where the model allows: in a batch, its neighbours could change the rounding."""
        return self.graph.fixed_batch or 1

    @property
    def threads(self) -> int:
        """The threads that run batches: whole images keep the cores busier than the parts of one do."""
        return own_cores()

    @cached_property
    def new_cutoffs(self) -> Cutoffs | None:
        """The thresholds to apply to the graph's probabilities. None where the graph's own decisions stand."""
        if not self.graph.has_all_outputs:
            return None
        wanted, own = self.thresholds.cutoffs(self.graph.classes), self.graph.cutoffs
        if all(map(np.array_equal, wanted, own)):
            return None
        if np.ptp(own.class_bias) > WIDEST_BIAS and not np.array_equal(wanted.class_bias, own.class_bias):
            raise TstError("The ONNX model holds a large `class_bias`. To change it, write a copy with `tst export`.")
        return wanted._replace(class_bias=wanted.class_bias - own.class_bias)

    def __call__(self, images: np.ndarray) -> BatchOutput:
        """The outputs for uint8 images of (count, height, width, 3)."""
        output = self.graph(self.preprocessing.normalised(images))
        if self.graph.has_all_outputs and self.thresholds.ood_below is None:
            output = output._replace(ood_score=None, ood=None)
        if (cutoffs := self.new_cutoffs) is None:
            return output
        logits = np.log(output.probabilities.clip(SMALLEST_PROBABILITY))
        decided = decide(logits, output.ood_score, output.shift_score, cutoffs)
        return decided if cutoffs.class_bias.any() else decided._replace(probabilities=output.probabilities)

    def export(self, metadata: dict[str, Any]) -> bytes:
        """The graph as a file's content, with this backend's thresholds."""
        import onnx

        model = onnx.load_from_string(self.graph.content)
        if self.graph.has_all_outputs:
            return serialise(model, self.thresholds.cutoffs(self.graph.classes), metadata)
        _strip_paths(model)
        return model.SerializeToString()


def check_fits_one_file(size: int, most: int = LARGEST_FILE) -> None:
    if size > most:
        raise TstError("The model is over the 2 GB that one ONNX file can hold.")


def serialise(model: Any, cutoffs: Cutoffs, metadata: dict[str, Any]) -> bytes:
    """An ONNX model as a file's content: with these thresholds and this metadata, and without local paths."""
    import onnx

    _strip_paths(model)
    constants = {constant.name: constant for constant in model.graph.initializer}
    used = {name for node in model.graph.node for name in node.input}
    is_needless = {
        "ood_below": np.isneginf(cutoffs.ood_below).all(),
        "unusual_rule": len(model.graph.output) == len(PLAIN_OUTPUTS),
    }
    for name, values in cutoffs._asdict().items():
        if is_needless.get(name) and name not in used:
            continue
        is_whole = name in constants and constants[name].data_type == onnx.TensorProto.FLOAT
        if not (is_whole and name in used):  # An optimiser may have merged or converted it.
            raise TstError(f"The ONNX model has no threshold `{name}`. Export it again from its folder.")
        constants[name].CopyFrom(onnx.numpy_helper.from_array(values, name))
    texts = {name: json.dumps(value) for name, value in metadata.items()}
    del model.metadata_props[:]
    check_fits_one_file(model.ByteSize() + sum(len(text) + 100 for text in texts.values()))
    onnx.helper.set_model_props(model, texts)
    return model.SerializeToString()


def _strip_paths(model: Any) -> None:
    for part in (model.graph, *model.functions):
        strip_onnx_paths(part)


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


def check_onnx_output(path: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    """Refuse to export to a file that is not ours to replace."""
    require("Writing an ONNX file", "onnx")
    check_output(path, "export", lambda file: not is_stored_network(file) and is_export(file), overwrite, inputs)


# Files from before format version 4 have no `tst` metadata, and can only be served.

UNKNOWN_METHOD = "unknown"
CUTOFFS_OF_VERSION_3 = Cutoffs._fields[:4]


def record_of_earlier_file(graph: OnnxGraph, metadata: dict[str, Any]) -> Record:
    """The `method` and `thresholds` that a later file has in its metadata."""
    thresholds = Thresholds().to_dict()
    if graph.has_all_outputs:
        thresholds |= {name: getattr(graph.cutoffs, name).tolist() for name in CUTOFFS_OF_VERSION_3}
        thresholds |= metadata["promise"]
        [ood_below] = thresholds["ood_below"]
        rejects = ood_below > -math.inf
        thresholds |= {"ood_acceptance": OOD_ACCEPTANCE, "ood_below": ood_below} if rejects else {"ood_below": None}
    return {"method": UNKNOWN_METHOD, "thresholds": thresholds}


def _cutoffs_of_version_3(content: bytes, classes: int) -> Cutoffs:
    """The graph's constants, read without the onnx library. In a TensorProto, the bytes follow the name."""
    cutoffs = Thresholds().cutoffs(classes)
    for name in CUTOFFS_OF_VERSION_3:
        pattern = b"\x42.%b\x4a[\x80-\xff]*[\0-\x7f](.{%d})" % (name.encode(), getattr(cutoffs, name).nbytes)
        if not (found := re.findall(pattern, content, re.S)):
            raise TstError(f"The ONNX model has no threshold `{name}`. Export it again from its folder.")
        cutoffs = cutoffs._replace(**{name: np.frombuffer(found[-1], "<f4")})
    return cutoffs
