"""Put a user's ONNX graph in the place of its placeholder in an exported model."""

from typing import Any

from tst_utils.errors import TstError, first_line
from tst_utils.models.onnx_classifier import PLACEHOLDER, OnnxClassifier

PREFIX = "classifier/"


def _opsets(model: Any) -> dict[str, int]:
    return {"" if opset.domain == "ai.onnx" else opset.domain: opset.version for opset in model.opset_import}


def _in_one_opset(*models: Any) -> list[Any]:
    import onnx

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
    from onnx import TensorProto, helper

    shape = [-1, *(side.dim_value for side in target.type.tensor_type.shape.dim[1:])]
    return [
        helper.make_node("Cast", [source], [f"{source}/float"], to=TensorProto.FLOAT),
        helper.make_node("Constant", [], [f"{source}/shape"], value_ints=shape),
        helper.make_node("Reshape", [f"{source}/float", f"{source}/shape"], [target.name]),
    ]


def _copy_of(inner: Any, number: int) -> tuple[str, Any]:
    """The classifier's graph under a prefix of its own. A second, for mirror images, shares the first one's weights."""
    import onnx

    prefix = f"{PREFIX}{number}/"
    graph = onnx.compose.add_prefix_graph(inner.graph, prefix)
    if number:
        for weight in inner.graph.initializer:
            graph.node.insert(
                0, onnx.helper.make_node("Identity", [f"{PREFIX}0/{weight.name}"], [prefix + weight.name])
            )
        del graph.initializer[:]
    return prefix, graph


def spliced(exported: Any, classifier: OnnxClassifier) -> Any:
    import onnx

    values = {value.name: value for value in [*exported.graph.value_info, *exported.graph.output]}
    model, inner = _in_one_opset(exported, onnx.load_from_string(classifier.content))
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
