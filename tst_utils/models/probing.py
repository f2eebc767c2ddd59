"""Find a network's class scores and its classifier by running it. So no architecture needs code of its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tst_utils.config.names import PredictionKind
from tst_utils.data.preprocessing import LUMA
from tst_utils.data.probabilities import PROBABILITY_FLOOR
from tst_utils.errors import TstError, first_line, some, unknown_name

PROBE_SCALES = (0.1, 1, 10)
MOST_HEADS = 3  # The classifier is among this many last layers of its width, as in a network with auxiliary heads.
MULTI_LABEL = "Multi-label models are not supported: calibration here needs one true class an image."

# What may follow the classifier, and the kind of output that this gives.
ENDINGS: dict[str, tuple[Callable[[Tensor], Tensor], PredictionKind]] = {
    "nothing": (lambda logits: logits, "logits"),
    "log-softmax": (lambda logits: logits.log_softmax(1), "logits"),
    "softmax": (lambda logits: logits.softmax(1), "probs"),
    "sigmoid": (torch.sigmoid, "probs"),
}

LinearLayer = nn.Linear | nn.Conv2d


@dataclass(frozen=True)
class OutputHints:
    """What the user or a record says of the class scores."""

    name: str | None = None
    """The name or the position of their output."""
    kind: PredictionKind = "auto"
    classes: int | None = None


NO_HINTS = OutputHints()


@dataclass(frozen=True)
class Interface:
    """What a network takes and gives: its channels, where its class scores are, and which layers make them."""

    gray: bool
    """Whether the network takes one channel."""
    output: str
    """The name or the position of the class scores among its outputs."""
    columns: int
    """The number of class scores, which is 1 where a single score tells two classes apart."""
    kind: PredictionKind = "auto"
    layers: tuple[str, ...] = ()
    """The linear layers or 1x1 convolutions whose mean is the logits. Empty where no features were found."""

    def scores(self, network: nn.Module, pixels: Tensor) -> Tensor:
        """The network's own class scores, as (images, columns)."""
        scores = _named_outputs(network(_to_gray(pixels) if self.gray else pixels))[self.output]
        return scores if scores.ndim == 2 else scores.reshape(-1, self.columns)

    def logits(self, scores: Tensor) -> Tensor:
        """The scores as logits, one a class. A single score is that of the second of two classes."""
        if self.columns == 1:
            scores = torch.cat([1 - scores if self.kind == "probs" else torch.zeros_like(scores), scores], 1)
        return scores.float().clamp_min(PROBABILITY_FLOOR).log() if self.kind == "probs" else scores


@torch.no_grad()
def probe_network(network: nn.Module, probe: Tensor, hints: OutputHints) -> Interface:
    """The network's interface, as a batch of made-up images shows it."""
    gray, outputs = _run_in_colour_or_gray(network, probe)
    name = _class_scores_among(outputs, hints)
    interface = Interface(gray, name, outputs[name][0].numel())
    if found := _with_classifier(interface, network, probe):
        return found
    # An OnnxClassifier has `score_kinds`, from the last operators of its graph.
    kind = hints.kind if hints.kind != "auto" else getattr(network, "score_kinds", {}).get(name, "auto")
    scores = torch.cat([interface.scores(network, scale * probe) for scale in PROBE_SCALES])
    return replace(interface, kind=_kind_of(scores.float(), kind))


@contextmanager
def watching(layers: Iterable[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    """Call `hook(layer, inputs, output)` after each run of these layers. What it returns replaces the output."""
    with ExitStack() as hooks:
        for layer in dict.fromkeys(layers):
            hooks.enter_context(layer.register_forward_hook(hook))
        yield


def pooled(layer: nn.Module, values: Tensor) -> Tensor:
    """A layer's input or output as (images, width). A mean over positions commutes with a linear map."""
    if isinstance(layer, nn.Conv2d):
        return values.mean((2, 3))
    return values.flatten(1, -2).mean(1) if values.ndim > 2 else values


def _to_gray(pixels: Tensor) -> Tensor:
    red, green, blue = pixels.split(1, 1)
    return LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue


def _named_outputs(output: Any) -> dict[str, Tensor]:
    """A network's output tensors, by their names or positions."""
    # A bare tensor counts as `logits`, since Inception gives one to predict and a named tuple to train.
    if isinstance(output, Tensor) or hasattr(output, "logits"):
        return {"logits": getattr(output, "logits", output)}
    if hasattr(output, "_asdict"):
        output = output._asdict()
    if not isinstance(output, Mapping):
        output = dict(enumerate(output if isinstance(output, tuple | list) else []))
    return {str(name): value for name, value in output.items() if isinstance(value, Tensor)}


def _run_in_colour_or_gray(network: nn.Module, probe: Tensor) -> tuple[bool, dict[str, Tensor]]:
    """Whether the network takes gray images, and those of its outputs that have a row of numbers for each image."""
    failures: list[Exception] = []
    shapes = []
    for gray in (False, True):
        try:
            outputs = _named_outputs(network(_to_gray(probe) if gray else probe))
        except Exception as error:
            failures.append(error)
            continue
        if rows := {name: values for name, values in outputs.items() if _has_a_row_each(values, len(probe))}:
            return gray, rows
        shapes.append([tuple(values.shape) for values in outputs.values()])
    if shapes:
        raise TstError(
            f"The model is no classifier: for {len(probe)} images it gives {some(shapes[0]) or 'no tensor'}, "
            "and not a row of class scores for each."
        )
    height, width = probe.shape[2:]
    raise TstError(
        f"The model does not run on float32 images of {height}x{width}, in colour or gray: {first_line(failures[0])}."
    ) from failures[0]


def _has_a_row_each(values: Tensor, images: int) -> bool:
    is_flat = sum(side > 1 for side in values.shape[1:]) <= 1
    return values.is_floating_point() and values.shape[:1] == (images,) and is_flat


def _class_scores_among(outputs: Mapping[str, Tensor], hints: OutputHints) -> str:
    """The name of the output that holds the class scores."""
    if hints.name is not None:
        if hints.name.isdecimal() and hints.name not in outputs and int(hints.name) < len(outputs):
            return list(outputs)[int(hints.name)]
        if hints.name not in outputs:
            raise unknown_name("--output-name", hints.name, outputs)
        return hints.name
    widths = {name: values[0].numel() for name, values in outputs.items()}
    named = [name for name in outputs if name == "logits"]
    fitting = [name for name in outputs if max(2, widths[name]) == hints.classes]
    for names in (list(outputs), named, fitting):
        if len(names) == 1:
            return names[0]
    described = [f"{name} with {width} columns" for name, width in widths.items()]
    raise TstError(f"The model has several outputs: {some(described, 6)}. Name the class scores with --output-name.")


def _with_classifier(interface: Interface, network: nn.Module, probe: Tensor) -> Interface | None:
    """The interface with its classifier, or None if that is not found.

    The classifier is one of the linear layers that ran last or, as in a distilled model, the last two.
    """
    names = {layer: name for name, layer in network.named_modules() if _is_linear(layer)}
    calls: list[tuple[Any, bool]] = []

    def record(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if len(layer.weight) == interface.columns:
            calls.append((layer, bool(inputs) and _computes_its_linear_map(layer, inputs[0], output)))

    with watching(names, record):
        interface.scores(network, probe)
    singles = [[call] for call in reversed(calls[-MOST_HEADS:])]
    for candidate in [*singles, calls[-2:]] if len(calls) > 1 else singles:
        layers, are_plain = zip(*candidate, strict=True)
        if all(are_plain) and (ending := _ending(interface, network, probe, layers)):
            if ending == "sigmoid" and interface.columns > 1:
                raise TstError(
                    f"The model ends in a sigmoid for each of its {interface.columns} outputs. {MULTI_LABEL}"
                )
            return replace(interface, kind=ENDINGS[ending][1], layers=tuple(names[layer] for layer in layers))
    return None


def _is_linear(layer: nn.Module) -> bool:
    is_pointwise = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and layer.groups == 1
    return is_pointwise or isinstance(layer, nn.Linear)


def _computes_its_linear_map(layer: LinearLayer, given: Tensor, output: Tensor) -> bool:
    """Whether the layer's output is W x + b. A subclass may do more, such as normalise its weights."""
    if pooled(layer, given).shape[1:] != layer.weight.shape[1:2]:
        return False
    rebuilt, actual = F.linear(pooled(layer, given), layer.weight.flatten(1), layer.bias), pooled(layer, output)
    return rebuilt.shape == actual.shape and torch.allclose(rebuilt, actual, 1e-3, 1e-4)


def _ending(interface: Interface, network: nn.Module, probe: Tensor, layers: Sequence[nn.Module]) -> str | None:
    """The key in ENDINGS of what follows these layers, or None if it is something else.

    The layers are made to give known values of both signs, so that a ReLU cannot hide.
    """
    planted: list[Tensor] = []

    def plant(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
        values = torch.linspace(-4, 3 + len(planted), output.numel(), device=output.device).view(output.shape)
        planted.append(pooled(layer, values).clone())
        return values

    with watching(layers, plant):
        scores = interface.scores(network, probe)
    if any(values.shape != scores.shape for values in planted[-len(layers) :]):
        return None
    logits = torch.stack(planted[-len(layers) :]).mean(0)
    return next((name for name, (end, _) in ENDINGS.items() if torch.allclose(end(logits), scores, 1e-3, 1e-5)), None)


def _kind_of(scores: Tensor, known: PredictionKind) -> PredictionKind:
    """Whether the scores are logits or probabilities, for a network whose classifier was not found."""
    are_shares = bool(((scores >= 0) & (scores <= 1)).all())
    sum_to_one = are_shares and scores.shape[1] > 1 and bool(((scores.sum(1) - 1).abs() < 0.02).all())
    if known == "logits" or (known == "auto" and not are_shares):
        return "logits"
    if sum_to_one or (known == "probs" and are_shares and scores.shape[1] == 1):
        return "probs"
    if not are_shares:
        raise TstError("--output-kind is probs, but the model gives values outside 0 to 1.")
    if scores.shape[1] == 1:
        raise TstError("The model's one output could be a probability or a logit. Pass --output-kind probs or logits.")
    raise TstError(
        f"The model's outputs lie between 0 and 1 but do not sum to 1, as after a sigmoid. {MULTI_LABEL} "
        "If they are logits, pass --output-kind logits. If they are a rounded softmax, leave that out of the model."
    )
