"""A model's preprocessing as the start of its ONNX graph, which then takes a photo of any size.

ONNX's Resize lacks some of Pillow's filters, and runtimes differ in its antialiasing. So the graph works out Pillow's
weights for the pixels inside the crop, and resizes by two matrix products.
"""

import numpy as np
import onnx
from PIL import Image

from tst_utils.data.preprocessing import Geometry, Preprocessing
from tst_utils.errors import TstError
from tst_utils.parallel import open_session
from tst_utils.serving.onnx_backend import PHOTO_INPUT, check_fits_one_file

FIRST_OPSET = 13
PROBE_SIZES = ((333, 251), (300, 421), (40, 57))
# In grey levels. From release 13, Pillow goes down a tall photo before it goes across, and so rounds otherwise.
MEAN_TOLERANCE = 0.5

# From the distance `x` between a source pixel and a target's centre, in the filter's units, to the weight `w`.
# For the nearest pixel, Pillow adds up its steps, and their rounding settles the ties.
FILTERS = {
    "nearest": """
        w0 = Range(half_d, resized, one_d) w1 = Min(w0, one_d) w2 = Mul(w1, scale) w3 = CumSum(w2, axis_0)
        w4 = Sub(resized, one_d) w5 = Min(t1, w4) w6 = Max(w5, zero_d) w7 = Cast<to = 7>(w6) w8 = Gather(w3, w7)
        w9 = Floor(w8) w10 = Equal(w9, source) w = Cast<to = 1>(w10)""",
    "bilinear": "w0 = Sub(one, x) w = Relu(w0)",
    "bicubic": """
        w0 = Sub(one, x) w1 = Relu(w0) w2 = Sub(two, x) w3 = Relu(w2)
        w4 = Mul(w1, w1) w5 = Mul(w3, w3) w6 = Sub(w3, one) w7 = Mul(w5, w6) w8 = Mul(w7, half)
        w9 = Mul(w1, two) w10 = Sub(one, w9) w11 = Mul(w4, w10) w = Add(w8, w11)""",
    "lanczos": """
        w0 = Max(x, tiny) w1 = Mul(w0, pi) w2 = Div(w1, three) w3 = Sin(w1) w4 = Sin(w2) w5 = Mul(w3, w4)
        w6 = Mul(w1, w2) w7 = Div(w5, w6) w8 = Less(x, three) w = Where(w8, w7, zero)""",
}
CONSTANTS = """
    float zero = {0}, float tiny = {1e-6}, float half = {0.5}, float one = {1}, float two = {2}, float three = {3},
    float pi = {3.14159265}, float white = {255}, double zero_d = {0}, double half_d = {0.5}, double one_d = {1},
    int64[1] first = {0}, int64[2] column = {-1, 1}, int64 axis_0 = {0}, int64 axis_1 = {1}"""


def _weights_graph(geometry: Geometry, axis: int) -> str:
    """From the image's shape to a matrix of (source, target) along one axis."""
    side, resize = geometry.size[axis], geometry.resize or geometry.size
    resizing = "resized = Identity(wanted)"
    if isinstance(resize, int):
        resizing = "r0 = Mul(wanted, length) r1 = Min(height, width) r2 = Div(r0, r1) resized = Floor(r2)"
    cornering = "corner = Round(c1)" if geometry.round_crop else "c2 = Cast<to = 7>(c1) corner = Cast<to = 11>(c2)"
    return f"""
    weights (uint8[H, W, 3] image) => (float[N, {side}] weights)
    <{CONSTANTS}, double side = {{{side}}}, double wanted = {{{np.broadcast_to(resize, 2)[axis]}}}> {{
        s0 = Shape(image) shape = Cast<to = 11>(s0)
        height = Gather(shape, axis_0) width = Gather(shape, axis_1) length = Gather(shape, axis_{axis})
        {resizing}
        c0 = Sub(resized, side) c1 = Mul(c0, half_d) {cornering}
        t0 = Range(zero_d, side, one_d) t1 = Add(t0, corner) target = Add(t1, half_d)
        scale = Div(length, resized) centre = Mul(target, scale) unit = Max(scale, one_d)
        s1 = Range(zero_d, length, one_d) source = Reshape(s1, column)
        d0 = Add(source, half_d) d1 = Sub(d0, centre) d2 = Div(d1, unit) d3 = Cast<to = 1>(d2) x = Abs(d3)
        {FILTERS[geometry.interpolation]}
        total = ReduceSum(w, first) shares = Div(w, total)
        i0 = Greater(target, zero_d) i1 = Less(target, resized) inside = And(i0, i1)
        weights = Where(inside, shares, zero)
    }}"""


def _pixels_graph(preprocessing: Preprocessing) -> str:
    """From the image and both matrices to the network's input. As in Pillow, each pass ends in whole grey levels."""
    height, width = preprocessing.geometry.size
    scale = ", ".join(f"{1 / (255 * std):.9e}" for std in preprocessing.std)
    offset = ", ".join(f"{-mean / std:.9e}" for mean, std in zip(preprocessing.mean, preprocessing.std, strict=True))
    return f"""
    pixels (uint8[H, W, 3] image, float[H, {height}] down, float[W, {width}] across)
    => (float[1, 3, {height}, {width}] pixels)
    <{CONSTANTS}, float[3, 1, 1] scale = {{{scale}}}, float[3, 1, 1] offset = {{{offset}}},
     int64[3] order = {{{"2, 1, 0" if preprocessing.bgr else "0, 1, 2"}}}> {{
        p0 = Transpose<perm = [2, 0, 1]>(image) planes = Cast<to = 1>(p0)
        a0 = MatMul(planes, across) a1 = Add(a0, half) a2 = Floor(a1) narrow = Clip(a2, zero, white)
        b0 = Transpose(down) b1 = MatMul(b0, narrow) b2 = Add(b1, half) b3 = Floor(b2) levels = Clip(b3, zero, white)
        n0 = Mul(levels, scale) n1 = Add(n0, offset) n2 = Gather(n1, order) pixels = Unsqueeze(n2, first)
    }}"""


def _front(preprocessing: Preprocessing) -> onnx.GraphProto:
    """The graph from `image` to `pixels`."""
    parts = {
        "down/": (_weights_graph(preprocessing.geometry, 0), {}),
        "across/": (_weights_graph(preprocessing.geometry, 1), {}),
        "photo/": (_pixels_graph(preprocessing), {"down": "down/weights", "across": "across/weights"}),
    }
    nodes, constants = [], []
    for prefix, (text, links) in parts.items():
        graph, shared = onnx.parser.parse_graph(text), links | {"image": PHOTO_INPUT, "pixels": "pixels"}
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [shared.get(name, prefix + name) for name in names]
        for constant in graph.initializer:
            constant.name = prefix + constant.name
        nodes += graph.node
        constants += graph.initializer
    used = {name for node in nodes for name in node.input}
    photo = onnx.helper.make_tensor_value_info(PHOTO_INPUT, onnx.TensorProto.UINT8, ["photo_height", "photo_width", 3])
    return onnx.helper.make_graph(nodes, "photo", [photo], graph.output, [own for own in constants if own.name in used])


def _check(front: onnx.ModelProto, preprocessing: Preprocessing) -> None:
    session, generator = open_session(front.SerializeToString()), np.random.default_rng(0)
    for size in PROBE_SIZES:
        photo = generator.integers(0, 256, (*size, 3), np.uint8)
        expected = preprocessing.normalised(preprocessing.geometry.apply(Image.fromarray(photo))[None])
        difference = 255 * min(preprocessing.std) * np.abs(session.run(None, {PHOTO_INPUT: photo})[0] - expected).mean()
        if not difference <= MEAN_TOLERANCE:
            raise TstError(
                f"In ONNX, the preprocessing is {difference:.2g} grey levels off. Drop --with-preprocessing."
            )


def with_photo_input(content: bytes, preprocessing: Preprocessing) -> bytes:
    """An exported file's content, changed to take one uint8 RGB image of (height, width, 3)."""
    model = onnx.load_from_string(content)
    [opset] = {entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")}
    if (interpolation := preprocessing.geometry.interpolation) not in FILTERS:
        raise TstError(f"--with-preprocessing lacks the filter {interpolation}, and has only {', '.join(FILTERS)}.")
    if opset < FIRST_OPSET or model.graph.input[0].type.tensor_type.shape.dim[0].dim_value > 1:
        raise TstError(f"--with-preprocessing needs a model of opset {FIRST_OPSET} or later that takes a single image.")
    front = _front(preprocessing)
    _check(onnx.helper.make_model(front, opset_imports=model.opset_import, ir_version=model.ir_version), preprocessing)
    for node in reversed(front.node):
        model.graph.node.insert(0, node)
    model.graph.initializer.extend(front.initializer)
    model.graph.input[0].CopyFrom(front.input[0])
    check_fits_one_file(model.ByteSize())
    return model.SerializeToString()
