"""From PyTorch to an ONNX graph, which is checked against PyTorch before it is handed on."""

import logging
import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tst_utils.data.preprocessing import Preprocessing
from tst_utils.decisions.thresholds import Cutoffs
from tst_utils.errors import TstError, first_line
from tst_utils.libraries import require
from tst_utils.models.backbone import Backbone
from tst_utils.models.onnx_classifier import OnnxClassifier
from tst_utils.plugins import is_reference
from tst_utils.serving.onnx import OnnxNetwork
from tst_utils.serving.onnx_metadata import check_fits_one_file
from tst_utils.serving.postprocess import BatchOutput
from tst_utils.serving.pytorch import TorchNetwork, Traceable, plain_copy
from tst_utils.serving.splice import spliced

EXPORT_LIBRARIES = ("onnx", "onnxscript", "onnxruntime")
LARGEST_WEIGHTS = 2 * 10**9  # Leaves room for the graph and the metadata.
TOLERANCES = {"probabilities": 1e-4, "ood_score": 1e-3}
# onnxruntime rounds at other places in a larger graph. One step of a logit near 30 moves a probability by up to 0.004
# in fp16, and by 0.05 in 8 bits.
FP16_TOLERANCE, INT8_TOLERANCE = 0.02, 0.1


def _probe_images(preprocessing: Preprocessing, count: int) -> np.ndarray:
    """Smooth blobs of colour, which keep a network nearer its usual range than white noise does."""
    coarse = 255 * torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(count))
    return F.interpolate(coarse, preprocessing.geometry.size, mode="bilinear").byte().permute(0, 2, 3, 1).numpy()


def _program(
    module: nn.Module, preprocessing: Preprocessing, outputs: tuple[str, ...], cutoffs: Cutoffs | None = None
) -> "torch.onnx.ONNXProgram":
    require("An export to ONNX", *EXPORT_LIBRARIES)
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


def _graph_of(network: TorchNetwork) -> bytes:
    try:
        program = _program(Traceable(network), network.backbone.preprocessing, BatchOutput._fields, network.cutoffs)
    except TstError as error:
        if is_reference(network.decider.classifier.kind):
            raise TstError(f"{error}\nA calibrator exports only if it uses what arrays and tensors share.") from error
        raise
    import onnx

    for graph in (program.model.graph, *program.model.functions.values()):
        for node in graph:
            node.metadata_props.clear()  # Stack traces, with the paths of the machine that exported it.
    model = program.model_proto
    if isinstance(classifier := network.backbone.network, OnnxClassifier):
        model = spliced(model, classifier)
    # The thresholds were traced as inputs, so that nothing is folded into them. Here they become constants.
    del model.graph.input[1:]
    for name, values in network.cutoffs._asdict().items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model.SerializeToString()


def _differences(exported: OnnxNetwork, network: TorchNetwork, images: np.ndarray) -> dict[str, float]:
    pixels = network.backbone.preprocessing.normalised(images)
    ours, theirs = exported(pixels)._asdict(), network(images)._asdict()
    return {name: float(np.abs(ours[name] - theirs[name]).max()) for name in TOLERANCES if theirs[name] is not None}


def _tolerances(network: TorchNetwork) -> dict[str, float]:
    """Wider ones for a user's ONNX model that computes in fewer bits."""
    if not isinstance(classifier := network.backbone.network, OnnxClassifier):
        return TOLERANCES
    import onnx

    graph = onnx.load_from_string(classifier.content).graph
    if any("QuantizeLinear" in node.op_type for node in graph.node):
        return dict.fromkeys(TOLERANCES, INT8_TOLERANCE)
    types = {graph.input[0].type.tensor_type.elem_type, *(weight.data_type for weight in graph.initializer)}
    types |= {to.i for node in graph.node if node.op_type == "Cast" for to in node.attribute if to.name == "to"}
    return dict.fromkeys(TOLERANCES, FP16_TOLERANCE) if onnx.TensorProto.FLOAT16 in types else TOLERANCES


def traced(network: TorchNetwork, images: np.ndarray | None = None) -> OnnxNetwork:
    """It is compared with PyTorch on made-up images, and on any real `images`."""
    if network.precision != "fp32":
        raise TstError(
            f"Its thresholds were proved in {network.precision}, and an ONNX model runs in fp32. "
            "For one, calibrate with --precision fp32."
        )
    batches = [_probe_images(network.backbone.preprocessing, count) for count in (1, 5)]
    batches += [] if images is None else [images]
    try:
        network = network.on_cpu()
        exported = OnnxNetwork(_graph_of(network), network.thresholds)
        differences = [_differences(exported, network, batch[: exported.fixed_batch]) for batch in batches]
    except TstError:
        raise
    except Exception as error:  # The errors of the optimiser and of onnxruntime share no other base.
        raise TstError(f"The model cannot be made to run in onnxruntime: {first_line(error)}.") from error
    largest = {name: float(np.max([of_batch[name] for of_batch in differences])) for name in differences[0]}
    tolerances = _tolerances(network)
    for name, difference in largest.items():
        if not difference <= tolerances[name]:
            raise TstError(f"The ONNX model differs from PyTorch by {difference:.1e} in `{name}`, so it was not kept.")
    exported.difference = largest["probabilities"]
    return exported
