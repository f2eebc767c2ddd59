"""A user's ONNX classifier, as a module that takes the same batches as any other network."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tst_utils.config.names import PredictionKind
from tst_utils.errors import TstError, reading, some
from tst_utils.models.backbone import Backbone
from tst_utils.models.supplied import PretrainedModel, Size, SuppliedSettings
from tst_utils.parallel import open_session
from tst_utils.storage.files import digest

INPUT_TYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16, "tensor(double)": torch.float64}
LARGEST_FILE = 2e9
PLACEHOLDER = "Classifier"
"""The operator that stands for the classifier while an export is traced."""

# ONNX operators that may stand between a model's last real computation and its output.
RESHAPING = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Cast")
ROUNDING = ("QuantizeLinear", "Round", "Floor")
SCALING = ("DequantizeLinear", "Add", "Sub", "Mul", "Div", "Clip")
# What an output holds, by that last computation.
KIND_AFTER: dict[str, PredictionKind] = {"Softmax": "probs", "Sigmoid": "probs"}
KIND_AFTER |= dict.fromkeys(("Gemm", "MatMul", "Conv", "LogSoftmax"), "logits")


def load_onnx(path: Path, supplied: SuppliedSettings) -> PretrainedModel:
    """The classifier in an ONNX file, without any final softmax, sigmoid or rounding that hides its logits."""
    import onnx

    with reading(path, "It must be a whole ONNX model, with any external data beside it."):
        model = onnx.load(path)
        if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > LARGEST_FILE:
            raise TstError(f"{path} is over the 2 GB that one ONNX file can hold. Use --predictions.")
        for output in model.graph.output:
            if output.type.tensor_type.elem_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16):
                _unround_probabilities(model.graph, output)
        network = OnnxClassifier(model.SerializeToString())
    if "decisions" in {fact.key for fact in model.metadata_props}:
        raise TstError(f"{path} is calibrated already. Give the model that it was made from.")
    if network.fixed_size and supplied.size not in (None, network.fixed_size):
        raise TstError(f"{path} takes images of {'x'.join(map(str, network.fixed_size))}. Drop --image-size.")
    preprocessing = supplied.whole_preprocessing(network.fixed_size)
    backbone = Backbone(network, preprocessing, is_users_code=True, hints=supplied.hints)
    if _uncover_logits(model.graph, backbone):
        hints = replace(supplied.hints, name=backbone.interface.output, kind="logits")
        backbone = Backbone(OnnxClassifier(model.SerializeToString()), preprocessing, is_users_code=True, hints=hints)
    return PretrainedModel.unnamed(backbone)


class OnnxClassifier(nn.Module):
    """An ONNX model in onnxruntime. It takes (images, channels, height, width), and gives its outputs by name."""

    def __init__(self, content: bytes) -> None:
        """Open a whole serialised model, which has no external data."""
        super().__init__()
        self.content, self._session = content, open_session(content)
        import onnx

        self.input = _image_input(self._session)
        sides = [side if isinstance(side, int) and side > 0 else None for side in self.input.shape]
        self.fixed_batch = sides[0]
        self.channels_last = sides[3] in (1, 3) and sides[1] not in (1, 3)
        height, width = sides[1:3] if self.channels_last else sides[2:]
        self.fixed_size: Size | None = (height, width) if height and width else None
        self.output_names = [output.name for output in self._session.get_outputs() if output.type in INPUT_TYPES]
        graph = onnx.load_from_string(content).graph
        self.score_kinds = {name: _kind_by_graph(graph, name) for name in self.output_names}
        # Dynamic quantisation scales by the whole batch, and images are served one at a time.
        self._one_by_one = any(node.op_type.startswith("DynamicQuantize") for node in graph.node)
        self._row_shapes: dict[str, tuple[int, ...]] = {}

    def __reduce__(self) -> tuple[type, tuple[bytes], dict[str, Any]]:
        """Make a copy open its own session, since one can be neither pickled nor copied."""
        return OnnxClassifier, (self.content,), {"_row_shapes": self._row_shapes}

    def extra_repr(self) -> str:
        return digest(self.content)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        images = (pixels.permute(0, 2, 3, 1) if self.channels_last else pixels).to(INPUT_TYPES[self.input.type])
        if torch.compiler.is_exporting():
            return self._placeholder(images)
        batches = images.cpu().contiguous().split(self.fixed_batch or (1 if self._one_by_one else len(images)))
        columns = zip(*map(self._run, batches), strict=True)
        outputs = dict(zip(self.output_names, map(np.concatenate, columns), strict=True))
        self._row_shapes = {name: values.shape[1:] for name, values in outputs.items()}
        return {name: torch.from_numpy(values).float() for name, values in outputs.items()}

    def _run(self, batch: Tensor) -> list[np.ndarray]:
        """The outputs for one batch, which is filled up if it is short of a fixed size."""
        rows = self.fixed_batch or len(batch)
        filled = batch if rows == len(batch) else batch[torch.arange(rows) % len(batch)]
        outputs = self._session.run(self.output_names, {self.input.name: filled.numpy()})
        if rows == 1:  # A squeeze may have taken the batch's axis.
            return [values if values.shape[:1] == (1,) else values[None] for values in outputs]
        return [np.atleast_1d(values)[: len(batch)] if rows > len(batch) else values for values in outputs]

    def _placeholder(self, images: Tensor) -> dict[str, Tensor]:
        """The outputs of a single node, in whose place an export puts this model's graph."""
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"tst::{PLACEHOLDER}",
            (images,),
            dtypes=[torch.float32] * len(self._row_shapes),
            shapes=[(images.shape[0], *shape) for shape in self._row_shapes.values()],
            version=1,
        )
        return dict(zip(self._row_shapes, outputs, strict=True))


def _image_input(session: Any) -> Any:
    inputs = session.get_inputs()
    if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in INPUT_TYPES:
        found = [f"{given.name}, a {given.type} of {given.shape}" for given in inputs]
        raise TstError(
            f"An ONNX classifier must take one batch of floating-point images, and this one takes {some(found)}. "
            "Export it so, or calibrate its stored outputs with --predictions."
        )
    return inputs[0]


# Read and change the end of the graph.


def _kind_by_graph(graph: Any, output: str) -> PredictionKind:
    node = _last_computation(graph, output)
    return "auto" if node is None else KIND_AFTER.get(node.op_type, "auto")


def _last_computation(graph: Any, output: str) -> Any:
    """The node that computes an output, but for reshaping and a bias. None if no node does."""
    producers = {name: node for node in graph.node for name in node.output}
    node = producers.get(output)
    while node is not None and node.op_type in RESHAPING:
        node = producers.get(node.input[0])
    if node is not None and node.op_type == "Add":  # A bias.
        products = [producers[name] for name in node.input if name in producers]
        return products[0] if [product.op_type for product in products] == ["MatMul"] else node
    return node


def _uncover_logits(graph: Any, backbone: Backbone) -> bool:
    """Take off a final softmax or sigmoid, which rounds the largest logits away. Returns whether there was one."""
    node = _last_computation(graph, backbone.interface.output)
    if backbone.interface.kind != "probs" or node is None or node.op_type not in ("Softmax", "Sigmoid"):
        return False
    _become(node, "Identity", node.input[:1])
    return True


def _unround_probabilities(graph: Any, output: Any) -> None:
    """Take off an 8-bit model's last rounding, after which probabilities neither sum to 1 nor give logits."""
    producers = {name: node for node in graph.node for name in node.output if node.op_type != "Constant"}
    node, steps = producers.get(output.name), []
    while node and node.op_type in RESHAPING + ROUNDING + SCALING:
        computed = [name for name in node.input if name in producers]
        if not computed or (len(computed) > 1 and node.op_type in SCALING):
            break
        steps.append((node, computed[:1]))
        node = producers[computed[0]]
    if node is None:
        return
    operators, last = [step.op_type for step, _ in steps], node.op_type
    if last in ("QLinearSoftmax", "QLinearSigmoid") and "DequantizeLinear" in operators:
        # onnxruntime's fused forms take integers, whose scale and zero point are the next two inputs.
        ending, given = steps[operators.index("DequantizeLinear")]
        _become(ending, last.removeprefix("QLinear"), given)
        _become(node, "DequantizeLinear", node.input[:3])
    elif last in ("Softmax", "Sigmoid", "Div") and set(operators) & set(ROUNDING):  # A softmax may be spelt out.
        for step, given in steps:
            if step.op_type == "Cast":
                target = next(setting for setting in step.attribute if setting.name == "to")
                target.i = output.type.tensor_type.elem_type
            elif step.op_type not in RESHAPING:
                _become(step, "Identity", given)
    else:
        return
    del graph.value_info[:]  # It has the integers' types.


def _become(node: Any, operator: str, inputs: list[str]) -> None:
    """Turn the node into a standard operator without attributes."""
    node.op_type, node.domain, node.input[:] = operator, "", inputs
    del node.attribute[:]
