"""Export to ONNX, checked against PyTorch before the file takes its name."""

import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tst_utils.data.preprocessing import Preprocessing
from tst_utils.data.transforms import ToInput
from tst_utils.decisions.thresholds import Cutoffs, Thresholds
from tst_utils.errors import TstError, first_line
from tst_utils.metrics.outcomes import likeliest
from tst_utils.models.backbones.feature_extractor import Backbone
from tst_utils.models.backbones.from_onnx import OnnxClassifier
from tst_utils.models.onnx_runtime import open_session, require_onnx
from tst_utils.serving.decider import DECISIONS, Verdicts, decision_of
from tst_utils.serving.pytorch import TorchNetwork, Traceable, plain_copy
from tst_utils.serving.splice import spliced
from tst_utils.storage.files import atomic_path
from tst_utils.system.user_code import is_reference

TOLERANCE = 1e-4


def _with_thresholds(content: bytes, thresholds: Thresholds) -> bytes:
    """The thresholds are traced as inputs, so that nothing is folded into them. Here they become constants.

    A model from before format version 3 has no such names, and stays as it is.
    """
    import onnx

    model = onnx.load_from_string(content)
    graph = model.graph
    if len(graph.output) < len(Verdicts._fields):
        return content
    del graph.input[1:]
    constants = {constant.name: constant for constant in graph.initializer}
    classes = graph.output[0].type.tensor_type.shape.dim[1].dim_value
    for name, values in thresholds.cutoffs(classes)._asdict().items():
        constant = constants[name] if name in constants else graph.initializer.add()
        constant.CopyFrom(onnx.numpy_helper.from_array(values, name))
    promise = json.dumps(asdict(thresholds.promise) | {"guaranteed": thresholds.guaranteed})
    onnx.helper.set_model_props(model, {fact.key: fact.value for fact in model.metadata_props} | {"promise": promise})
    return model.SerializeToString()


class OnnxNetwork:
    device = torch.device("cpu")

    def __init__(self, path: Path, thresholds: Thresholds) -> None:
        require_onnx(f"Running {path}")
        self.path, self.thresholds = path.absolute(), thresholds
        self._session = open_session(self.content())

    def __reduce__(self) -> tuple[type, tuple[Path, Thresholds]]:
        """A session cannot be pickled, so another process opens the file again."""
        return OnnxNetwork, (self.path, self.thresholds)

    def content(self) -> bytes:
        return _with_thresholds(self.path.read_bytes(), self.thresholds)

    def is_stored_at(self, path: Path) -> bool:
        """With these very thresholds."""
        return path.resolve() == self.path.resolve() and path.read_bytes() == self.content()

    def with_thresholds(self, thresholds: Thresholds) -> "OnnxNetwork":
        return OnnxNetwork(self.path, thresholds)

    @property
    def classes(self) -> int:
        return self._session.get_outputs()[0].shape[1]

    @property
    def has_all_outputs(self) -> bool:
        return len(self._session.get_outputs()) == len(Verdicts._fields)

    def __call__(self, pixels: Tensor) -> Verdicts:
        outputs = self._session.run(None, {"pixels": pixels.cpu().contiguous().numpy()})
        if self.has_all_outputs:
            verdicts = Verdicts(*outputs)
            return verdicts._replace(ood_score=None, ood=None) if self.thresholds.ood_below is None else verdicts
        probabilities, abstain, ood_score, ood = outputs
        top_class = np.arange(self.classes) == likeliest(probabilities)[:, None]
        return Verdicts(probabilities, abstain, ood_score, ood, decision_of(abstain, ood), top_class)


def _probe_images(preprocessing: Preprocessing, count: int) -> Tensor:
    """Smooth blobs of colour, which keep a network nearer its usual range than white noise does."""
    coarse = 255 * torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(count))
    images = F.interpolate(coarse, preprocessing.geometry.size, mode="bilinear").byte().permute(0, 2, 3, 1)
    return ToInput(preprocessing, torch.device("cpu"))(images).contiguous()


def _program(
    module: nn.Module, preprocessing: Preprocessing, outputs: tuple[str, ...], cutoffs: Cutoffs | None = None
) -> "torch.onnx.ONNXProgram":
    require_onnx("Export")
    if sum(tensor.nbytes for tensor in module.state_dict().values()) > 2e9:
        raise TstError("The model is over the 2 GB that one ONNX file can hold.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    inputs: list[Any] = [_probe_images(preprocessing, 2)]
    shapes: list[Any] = [{0: torch.export.Dim("batch")}]
    names = ["pixels"]
    if cutoffs:
        inputs.append([torch.tensor(values) for values in cutoffs])
        names += Cutoffs._fields
        shapes.append([None] * len(cutoffs))
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                tuple(inputs),
                input_names=names,
                output_names=outputs,
                dynamic_shapes=tuple(shapes),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise TstError(f"PyTorch cannot export this model to ONNX: {first_line(error.__cause__ or error)}.") from error
    assert program is not None
    return program


def check_exportable(backbone: Backbone) -> None:
    copy, probe = plain_copy(backbone), torch.ones(2, 3, *backbone.preprocessing.geometry.size)
    with torch.no_grad():
        if not torch.allclose(copy(probe), copy(probe), 1e-3, 1e-4, equal_nan=True):
            raise TstError("The network is random in eval mode. For F.dropout, pass training=self.training.")
    _program(copy, backbone.preprocessing, ("logits",))


def export_onnx(network: TorchNetwork, classes: tuple[str, ...], path: Path) -> float:
    """Returns the largest difference in a probability between onnxruntime and PyTorch, over two batch sizes."""
    network, preprocessing = network.on_cpu(), network.backbone.preprocessing
    try:
        program = _program(Traceable(network), preprocessing, Verdicts._fields, network.cutoffs)
    except TstError as error:
        if is_reference(network.decider.classifier.kind):
            raise TstError(f"{error}\nA calibrator exports only if it uses what arrays and tensors share.") from error
        raise
    for graph in (program.model.graph, *program.model.functions.values()):
        for node in graph:
            node.metadata_props.clear()  # Stack traces, with the paths of the machine that exported it.
    facts = {"classes": classes, "preprocessing": preprocessing.to_dict(), "decisions": DECISIONS}
    program.model.metadata_props.update({name: json.dumps(value) for name, value in facts.items()})
    model, counts = program.model_proto, [1, 5]
    if isinstance(classifier := network.backbone.network, OnnxClassifier):
        model = spliced(model, classifier)
        counts = [classifier.fixed_batch] if classifier.fixed_batch else counts
    with atomic_path(path) as scratch:
        scratch.write_bytes(_with_thresholds(model.SerializeToString(), network.thresholds))
        exported = OnnxNetwork(scratch, network.thresholds)
        batches = [_probe_images(preprocessing, count) for count in counts]
        gaps = [exported(pixels).probabilities - network(pixels).probabilities for pixels in batches]
        difference = float(np.abs(np.concatenate(gaps)).max())
        if not difference <= TOLERANCE:
            raise TstError(
                f"The ONNX model's probabilities differ from PyTorch's by {difference:.1e}, so it was not kept."
            )
    return difference
