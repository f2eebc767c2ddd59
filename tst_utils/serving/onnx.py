"""Export to ONNX, checked against PyTorch before the file takes its name."""

import importlib.util
import json
import logging
import os
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tst_utils.data.preprocessing import Preprocessing
from tst_utils.data.transforms import ToInput
from tst_utils.errors import TstError, first_line
from tst_utils.models.backbones.feature_extractor import Backbone
from tst_utils.serving.decider import Verdicts
from tst_utils.serving.pytorch import TorchNetwork, Traceable, plain_copy
from tst_utils.serving.turns import never_free_after_a_fork
from tst_utils.storage.files import atomic_path
from tst_utils.system.user_code import is_reference

TOLERANCE = 1e-4


def require_onnx(purpose: str) -> None:
    if not all(importlib.util.find_spec(name) for name in ("onnx", "onnxscript", "onnxruntime")):
        raise TstError(f"{purpose} needs ONNX. Run `pip install onnx onnxscript onnxruntime`.")
    # Else importing onnxruntime starts a thread that uploads telemetry, and for which a forked child waits at its exit.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class OnnxNetwork:
    device = torch.device("cpu")

    def __init__(self, path: Path) -> None:
        require_onnx(f"Running {path}")
        import onnxruntime

        self.path = path.absolute()
        self._session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
        never_free_after_a_fork(self._session)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        """A session cannot be pickled, so another process opens the file again."""
        return OnnxNetwork, (self.path,)

    @property
    def classes(self) -> int:
        return self._session.get_outputs()[0].shape[1]

    def __call__(self, pixels: Tensor) -> Verdicts:
        return Verdicts(*self._session.run(None, {"pixels": pixels.cpu().contiguous().numpy()}))


def _probe_images(preprocessing: Preprocessing, count: int) -> Tensor:
    """Smooth blobs of colour, which keep a network nearer its usual range than white noise does."""
    coarse = 255 * torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(count))
    images = F.interpolate(coarse, preprocessing.geometry.size, mode="bilinear").byte().permute(0, 2, 3, 1)
    return ToInput(preprocessing, torch.device("cpu"))(images).contiguous()


def _program(module: nn.Module, preprocessing: Preprocessing, outputs: tuple[str, ...]) -> "torch.onnx.ONNXProgram":
    require_onnx("Export")
    if sum(tensor.nbytes for tensor in module.state_dict().values()) > 2e9:
        raise TstError("The model is over the 2 GB that one ONNX file can hold.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (_probe_images(preprocessing, 2),),
                input_names=["pixels"],
                output_names=outputs,
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise TstError(f"PyTorch cannot export this model to ONNX: {first_line(error.__cause__ or error)}.") from error
    assert program is not None
    return program


def check_exportable(backbone: Backbone) -> None:
    _program(plain_copy(backbone), backbone.preprocessing, ("logits",))


def export_onnx(network: TorchNetwork, classes: tuple[str, ...], path: Path) -> float:
    """Returns the largest difference in a probability between onnxruntime and PyTorch, over two batch sizes."""
    network, preprocessing = network.on_cpu(), network.backbone.preprocessing
    try:
        program = _program(Traceable(network), preprocessing, Verdicts._fields)
    except TstError as error:
        if is_reference(network.decider.classifier.kind):
            raise TstError(f"{error}\nA calibrator exports only if it uses what arrays and tensors share.") from error
        raise
    for graph in (program.model.graph, *program.model.functions.values()):
        for node in graph:
            node.metadata_props.clear()  # Stack traces, with the paths of the machine that exported it.
    facts = {"classes": classes, "preprocessing": preprocessing.to_dict()}
    program.model.metadata_props.update({name: json.dumps(value) for name, value in facts.items()})
    with atomic_path(path) as scratch:
        scratch.write_bytes(program.model_proto.SerializeToString())
        exported, batches = OnnxNetwork(scratch), [_probe_images(preprocessing, count) for count in (1, 5)]
        gaps = [exported(pixels).probabilities - network(pixels).probabilities for pixels in batches]
        difference = float(np.abs(np.concatenate(gaps)).max())
        if not difference <= TOLERANCE:
            raise TstError(
                f"The ONNX model's probabilities differ from PyTorch's by {difference:.1e}, so it was not kept."
            )
    return difference
