"""An exported model in onnxruntime: pixels in, verdicts out. This needs neither torch nor the onnx library."""

import json
from functools import cached_property
from typing import Any

import numpy as np

from tst_utils.decisions.thresholds import Cutoffs, Thresholds
from tst_utils.errors import TstError
from tst_utils.machine import own_cores
from tst_utils.metrics.outcomes import likeliest
from tst_utils.parallel import open_session
from tst_utils.serving.postprocess import BatchOutput, decision_of, filled_to

UNSET = Thresholds()


def _varint(number: int) -> bytes:
    """As protobuf writes a length: seven bits a byte, the lowest first."""
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number // 128)


def _place_of(name: str, size: int, content: bytes) -> slice:
    """Where a constant's `size` bytes lie. In a TensorProto, `raw_data` (field 9) follows `name` (field 8)."""
    header = b"\x42" + _varint(len(name)) + name.encode() + b"\x4a" + _varint(size)
    if (start := content.rfind(header)) < 0:
        raise TstError(f"The ONNX model has no threshold `{name}`. Export it again from its folder.")
    return slice(start + len(header), start + len(header) + size)


def cutoffs_in(content: bytes, classes: int) -> Cutoffs:
    blank = UNSET.cutoffs(classes)._asdict()
    return Cutoffs(*(np.frombuffer(content[_place_of(name, blank[name].nbytes, content)], "<f4") for name in blank))


def with_cutoffs(content: bytes, cutoffs: Cutoffs) -> bytes:
    for name, values in cutoffs._asdict().items():
        place, wanted = _place_of(name, values.nbytes, content), values.astype("<f4").tobytes()
        if content[place] != wanted:
            content = content[: place.start] + wanted + content[place.stop :]
    return content


class OnnxNetwork:
    precision = "fp32"

    def __init__(
        self,
        content: bytes,
        thresholds: Thresholds = UNSET,
        difference: float | None = None,
        cores: int | None = None,
        session: Any = None,
    ) -> None:
        """`content` is a whole model that has these thresholds. A `session` that is given runs it."""
        self.content, self.thresholds = content, thresholds
        self.difference = difference
        """The largest from PyTorch in a probability, where that is known."""
        self.cores = cores
        """For one image. All, the default, answer a lone image soonest, and 1 gets through many soonest."""
        self._session = session or open_session(content, cores or own_cores())
        self.outputs = tuple(output.name for output in self._session.get_outputs())

    def __reduce__(self) -> tuple[type, tuple[bytes, Thresholds, float | None, int | None]]:
        """A session cannot be pickled, so another process opens its own."""
        return OnnxNetwork, (self.content, self.thresholds, self.difference, self.cores)

    @cached_property
    def fixed_batch(self) -> int | None:
        size = self._session.get_inputs()[0].shape[0]
        return size if isinstance(size, int) else None

    @property
    def batch(self) -> int:
        """One image, where the model allows: in a batch, its neighbours could change the rounding."""
        return self.fixed_batch or 1

    @property
    def threads(self) -> int:
        """Whole images keep the cores busier than the parts of one do."""
        return own_cores()

    @cached_property
    def classes(self) -> int:
        return self._session.get_outputs()[0].shape[1]

    @property
    def has_all_outputs(self) -> bool:
        """A model from before format version 3 has four, and its thresholds cannot be changed."""
        return self.outputs == BatchOutput._fields

    def check_size(self, size: tuple[int, int]) -> None:
        if (own := tuple(self._session.get_inputs()[0].shape[2:])) != size:
            raise TstError(f"`size` is {list(size)}, and the ONNX model takes {list(own)}.")

    def with_thresholds(self, thresholds: Thresholds) -> "OnnxNetwork":
        content = with_cutoffs(self.content, thresholds.cutoffs(self.classes)) if self.has_all_outputs else self.content
        session = self._session if content is self.content else None
        return OnnxNetwork(content, thresholds, self.difference, self.cores, session)

    def metadata(self, *names: str) -> dict[str, Any]:
        """Those of the names that it has."""
        stored = self._session.get_modelmeta().custom_metadata_map
        return {name: json.loads(stored[name]) for name in names if name in stored}

    def __call__(self, pixels: np.ndarray) -> BatchOutput:
        outputs = self._session.run(None, {"pixels": np.ascontiguousarray(filled_to(self.batch, pixels))})
        outputs = [values[: len(pixels)] for values in outputs]
        if self.has_all_outputs:
            verdicts = BatchOutput(*outputs)
            return verdicts._replace(ood_score=None, ood=None) if self.thresholds.ood_below is None else verdicts
        probabilities, abstain, ood_score, ood = outputs
        top_class = np.arange(self.classes) == likeliest(probabilities)[:, None]
        return BatchOutput(probabilities, abstain, ood_score, ood, decision_of(abstain, ood), top_class)
