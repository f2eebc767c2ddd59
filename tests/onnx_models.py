"""Tiny ONNX classifiers of 8x8 images, written by hand since an export takes seconds."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def write_onnx(path, weight, ending=None, batch="batch", channels_last=False, external=False, opset=13):
    """`weight` is (outputs, channels, 8, 8). The second output is the flattened input."""
    outputs, channels = weight.shape[:2]
    matrix = (weight.transpose(0, 2, 3, 1) if channels_last else weight).reshape(outputs, -1).astype(np.float32)
    shape = [batch, 8, 8, channels] if channels_last else [batch, channels, 8, 8]
    nodes = [
        helper.make_node("Flatten", ["image"], ["flat"]),
        helper.make_node("Gemm", ["flat", "weight"], ["linear"], transB=1),
        helper.make_node(ending or "Identity", ["linear"], ["scores"]),
    ]
    results = [
        helper.make_tensor_value_info("scores", TensorProto.FLOAT, [batch, outputs]),
        helper.make_tensor_value_info("flat", TensorProto.FLOAT, [batch, 64 * channels]),
    ]
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, shape)
    graph = helper.make_graph(nodes, "tiny", [image], results, [numpy_helper.from_array(matrix, "weight")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data", size_threshold=0)
    return path
