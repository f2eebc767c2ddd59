"""From PyTorch to an ONNX model, which is checked against PyTorch before it is handed on."""

import copy
import logging
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tst_utils.data.preprocessing import Preprocessing
from tst_utils.decisions.ood import arrays_of, score_from_arrays
from tst_utils.decisions.thresholds import Cutoffs
from tst_utils.decisions.unusual import ShiftScore
from tst_utils.errors import TstError, first_line
from tst_utils.models.backbone import Backbone
from tst_utils.models.onnx_classifier import PLACEHOLDER, OnnxClassifier
from tst_utils.plugins import is_reference
from tst_utils.serving.onnx_backend import PLAIN_OUTPUTS, OnnxBackend, OnnxGraph, check_fits_one_file, serialise
from tst_utils.serving.postprocess import BatchOutput, Postprocessor
from tst_utils.serving.torch_backend import TorchBackend

LARGEST_WEIGHTS = 2 * 10**9  # Leaves room for the graph and the metadata.
TOLERANCES = {"probabilities": 1e-4, "ood_score": 1e-3, "shift_score": 1e-2}
# onnxruntime rounds at other places in a larger graph. One step of a logit near 30 moves a probability by up to 0.004
# in fp16, and by 0.05 in 8 bits.
FP16_TOLERANCE, INT8_TOLERANCE = 0.02, 0.1


def export(backend: TorchBackend, metadata: dict[str, Any], images: np.ndarray | None = None) -> tuple[bytes, float]:
    """An ONNX file's content, and its largest difference from PyTorch in a probability.

    The two are compared on made-up images, and on any real `images`.
    """
    if backend.precision != "fp32":
        raise TstError(
            f"Its thresholds were proved in {backend.precision}, and an ONNX model runs in fp32. "
            "For one, calibrate with --precision fp32."
        )
    batches = [_probe_images(backend.preprocessing, count) for count in (1, 5)] + ([] if images is None else [images])
    try:
        postprocessor = replace(backend.postprocessor, classifier=backend.postprocessor.classifier.rebuilt())
        backend = replace(backend, backbone=_plain_copy(backend.backbone), postprocessor=postprocessor)
        cutoffs = backend.thresholds.cutoffs(len(metadata["classes"]))
        model, tolerances = _trace(backend, cutoffs), TOLERANCES
        if isinstance(classifier := backend.backbone.network, OnnxClassifier):
            users = onnx.load_from_string(classifier.content)
            model, tolerances = _with_users_graph(model, users, classifier), _tolerances_for(users.graph)
        del model.graph.input[1:]  # The thresholds were traced as inputs, so that nothing is folded into them.
        used = {name for node in model.graph.node for name in node.input}  # onnxruntime warns of any other constant.
        constants = map(onnx.numpy_helper.from_array, cutoffs, cutoffs._fields)
        model.graph.initializer.extend(constant for constant in constants if constant.name in used)
        graph = OnnxGraph(serialise(model, cutoffs, metadata))
        exported = OnnxBackend(graph, backend.preprocessing, backend.thresholds)
        differences = [_differences(exported, backend, batch[: graph.fixed_batch]) for batch in batches]
    except TstError:
        raise
    except Exception as error:  # The errors of the optimiser and of onnxruntime share no other base.
        raise TstError(f"The model cannot be made to run in onnxruntime: {first_line(error)}.") from error
    largest = {name: float(np.max([of_batch[name] for of_batch in differences])) for name in differences[0]}
    for name, difference in largest.items():
        if not difference <= tolerances[name]:
            raise TstError(f"The ONNX model differs from PyTorch by {difference:.1e} in `{name}`, so it was not kept.")
    return graph.content, largest["probabilities"]


def check_exportable(backbone: Backbone) -> None:
    """Try a network that can only be stored as ONNX, before the long work."""
    plain, probe = _plain_copy(backbone), torch.ones(2, 3, *backbone.preprocessing.geometry.size)
    with torch.no_grad():
        if not torch.allclose(plain(probe), plain(probe), 1e-3, 1e-4, equal_nan=True):
            raise TstError("The network is random in eval mode. For F.dropout, pass training=self.training.")
    _program(plain, backbone.preprocessing, ("logits",))


def _plain_copy(backbone: Backbone) -> Backbone:
    """A copy on the CPU and in the usual memory layout, as the exporter wants it."""
    return copy.deepcopy(backbone).to("cpu", memory_format=torch.contiguous_format).requires_grad_(False)  # type: ignore[call-overload]


def _probe_images(preprocessing: Preprocessing, count: int) -> np.ndarray:
    """Smooth blobs of colour, which keep a network nearer its usual range than white noise does."""
    coarse = 255 * torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(count))
    return F.interpolate(coarse, preprocessing.geometry.size, mode="bilinear").byte().permute(0, 2, 3, 1).numpy()


def _as_tensor(values: np.ndarray) -> Tensor:
    tensor = torch.tensor(values)
    return tensor.float() if tensor.is_floating_point() else tensor


class _Traceable(nn.Module):
    """A backend with tensors for its arrays, so that an export traces the code that is served."""

    def __init__(self, backend: TorchBackend) -> None:
        super().__init__()
        served = backend.postprocessor
        ood = served.ood and score_from_arrays(arrays_of(served.ood), _as_tensor)
        shift = served.shift and ShiftScore.from_arrays(served.shift.arrays(), _as_tensor)
        self.backbone = backend.backbone
        self.postprocessor = Postprocessor(served.classifier.rebuilt(_as_tensor), served.thresholds, ood, shift)
        # The exporter must know every module that runs.
        fields = vars(self.postprocessor.classifier.calibrator).values()
        self.parts = nn.ModuleList(part for part in fields if isinstance(part, nn.Module))
        self.eval()

    def forward(self, pixels: Tensor, cutoffs: list[Tensor]) -> tuple[Tensor, ...]:
        output = self.postprocessor(self.backbone.features(pixels), Cutoffs(*cutoffs))
        if output.ood is None:  # Every exported model has these outputs.
            unknown = torch.full_like(output.probabilities[:, 0], torch.nan)
            output = output._replace(ood_score=unknown, ood=torch.zeros_like(output.abstain))
        return tuple(values for values in output if values is not None)


def _trace(backend: TorchBackend, cutoffs: Cutoffs) -> Any:
    outputs = BatchOutput._fields if backend.postprocessor.shift else PLAIN_OUTPUTS
    try:
        program = _program(_Traceable(backend), backend.preprocessing, outputs, cutoffs)
    except TstError as error:
        if is_reference(backend.postprocessor.classifier.kind):
            raise TstError(f"{error}\nA calibrator exports only if it uses what arrays and tensors share.") from error
        raise
    for graph in (program.model.graph, *program.model.functions.values()):
        for node in graph:
            node.metadata_props.clear()  # Stack traces, with the paths of the machine that exported it.
    return program.model_proto


def _program(
    module: nn.Module, preprocessing: Preprocessing, outputs: tuple[str, ...], cutoffs: Cutoffs | None = None
) -> "torch.onnx.ONNXProgram":
    check_fits_one_file(sum(tensor.nbytes for tensor in module.state_dict().values()), LARGEST_WEIGHTS)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    inputs: list[Any] = [torch.from_numpy(preprocessing.normalised(_probe_images(preprocessing, 2))).contiguous()]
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
                optimize=cutoffs is not None,  # Without them it is only a trial.
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise TstError(f"PyTorch cannot export this model to ONNX: {first_line(error.__cause__ or error)}.") from error
    assert program is not None
    return program


def _differences(exported: OnnxBackend, backend: TorchBackend, images: np.ndarray) -> dict[str, float]:
    ours, theirs = exported(images)._asdict(), backend(images)._asdict()
    return {name: float(np.abs(ours[name] - theirs[name]).max()) for name in TOLERANCES if theirs[name] is not None}


def _tolerances_for(graph: Any) -> dict[str, float]:
    """The tolerances for a user's ONNX graph, which are wider if it computes in fewer bits."""
    if any("QuantizeLinear" in node.op_type for node in graph.node):
        return dict.fromkeys(TOLERANCES, INT8_TOLERANCE)
    types = {graph.input[0].type.tensor_type.elem_type, *(weight.data_type for weight in graph.initializer)}
    types |= {to.i for node in graph.node if node.op_type == "Cast" for to in node.attribute if to.name == "to"}
    return dict.fromkeys(TOLERANCES, FP16_TOLERANCE) if onnx.TensorProto.FLOAT16 in types else TOLERANCES


def _with_users_graph(exported: Any, users: Any, classifier: OnnxClassifier) -> Any:
    """The exported model, with the user's graph in the place of each placeholder that was traced for it."""
    values = {value.name: value for value in [*exported.graph.value_info, *exported.graph.output]}
    model, inner = _in_one_opset(exported, users)
    graph = model.graph
    used = {name for node in graph.node for name in node.input}
    places = [place for place, node in enumerate(graph.node) if node.op_type == PLACEHOLDER]
    for number, place in enumerate(reversed(places)):
        placeholder, (prefix, copy) = graph.node[place], _copy_of(inner, number)
        nodes = [onnx.helper.make_node("Identity", placeholder.input, [prefix + classifier.input.name]), *copy.node]
        for name, target in zip(classifier.output_names, placeholder.output, strict=False):
            if target in used:
                nodes += _shaped_output(prefix + name, values[target])
        graph.node.pop(place)
        for node in reversed(nodes):
            graph.node.insert(place, node)
        graph.initializer.extend(copy.initializer)
    model.functions.extend(inner.functions)
    opsets = _opsets(inner) | _opsets(model)
    del model.opset_import[:]
    model.opset_import.extend(onnx.helper.make_opsetid(*opset) for opset in opsets.items() if opset[0] != "tst")
    model.ir_version = max(model.ir_version, inner.ir_version)
    if classifier.fixed_batch:
        graph.input[0].type.tensor_type.shape.dim[0].dim_value = classifier.fixed_batch
    return model


def _opsets(model: Any) -> dict[str, int]:
    return {"" if opset.domain == "ai.onnx" else opset.domain: opset.version for opset in model.opset_import}


def _in_one_opset(*models: Any) -> list[Any]:
    version = max(_opsets(model)[""] for model in models)
    try:
        return [
            model if _opsets(model)[""] == version else onnx.version_converter.convert_version(model, version)
            for model in models
        ]
    except Exception as error:
        raise TstError(
            f"The classifier and its calibrator cannot be brought to ONNX opset {version}: {first_line(error)}. "
            "Export the classifier with opset 20, and calibrate that. `tst predict` serves this one as it is."
        ) from error


def _shaped_output(source: str, target: Any) -> list[Any]:
    """Nodes that give an output of the classifier the type and the shape that the placeholder promised."""
    shape = [-1, *(side.dim_value for side in target.type.tensor_type.shape.dim[1:])]
    return [
        onnx.helper.make_node("Cast", [source], [f"{source}/float"], to=onnx.TensorProto.FLOAT),
        onnx.helper.make_node("Constant", [], [f"{source}/shape"], value_ints=shape),
        onnx.helper.make_node("Reshape", [f"{source}/float", f"{source}/shape"], [target.name]),
    ]


def _copy_of(inner: Any, number: int) -> tuple[str, Any]:
    """The classifier's graph under a prefix of its own. A second, for mirror images, shares the first one's weights."""
    prefix = f"classifier/{number}/"
    graph = onnx.compose.add_prefix_graph(inner.graph, prefix)
    if number:
        for weight in inner.graph.initializer:
            graph.node.insert(
                0, onnx.helper.make_node("Identity", [f"classifier/0/{weight.name}"], [prefix + weight.name])
            )
        del graph.initializer[:]
    return prefix, graph
