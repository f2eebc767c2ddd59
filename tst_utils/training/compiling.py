"""What --compile does: fuse a model's kernels with torch.compile, and replay a whole step as one CUDA graph."""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from tst_utils.console import say, warn
from tst_utils.training.runtime import Runtime

TRITON_FROM = (8, 0)  # The compute capability that its documents ask for. A T4 has 7.5.
WARM_UP_STEPS = 3  # Before a CUDA graph is captured.

T = TypeVar("T")


class CompileMode(NamedTuple):
    """What --compile turns on."""

    kernels: bool = False
    """Fuse the model's kernels with torch.compile."""
    graph: bool = False
    """Replay a whole step as one CUDA graph."""

    @classmethod
    def choose(cls, runtime: Runtime, no_graph_for: str | None, wants_both: bool) -> Self:
        """The speed-ups that this device allows.

        `no_graph_for` names what a graph could not replay, if there is such a thing. Unless it `wants_both`, a step
        that gets a graph is not compiled.
        """
        graph = runtime.on_gpu and not no_graph_for
        kernels = has_compiler(runtime) and (wants_both or not graph)
        if kernels or graph:
            say(f"--compile uses {' and '.join(['torch.compile'] * kernels + ['a CUDA graph'] * graph)}.")
        else:
            warn(
                f"--compile changes nothing here. Triton, its compiler, needs compute capability 8.0, which the "
                f"{runtime.device_name} lacks, and a CUDA graph does not go with {no_graph_for}."
            )
        return cls(kernels, graph)

    def for_model(self, model: Callable[..., Any]) -> Any:
        return compiled(model) if self.kernels else model

    def for_step(self, step: Callable[..., T], optimizer: torch.optim.Optimizer) -> Callable[..., T]:
        return GraphedStep(step, optimizer) if self.graph else step


EAGER = CompileMode()


def has_compiler(runtime: Runtime) -> bool:
    return not runtime.on_gpu or torch.cuda.get_device_capability(runtime.device) >= TRITON_FROM


def compiled(function: Callable[..., Any]) -> Any:
    torch.compiler.reset()  # After eight versions of a function it stops compiling, and a study trains more models.
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # It advises TF32, but fp32 means fp32.
    return torch.compile(function, dynamic=False)


class GraphedStep:
    """A training step that is launched as one CUDA graph, once it has run a few times on input of one shape.

    A graph repeats the kernels and not the Python, so whatever changes between steps must come in as a tensor. Other
    shapes, such as an epoch's last batch, run as they are. The next call overwrites what a replay returns.
    """

    def __init__(self, step: Callable[..., Any], optimizer: torch.optim.Optimizer) -> None:
        self._step, self._optimizer = step, optimizer
        self._graph, self._stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        self._calls: Counter[tuple[object, ...]] = Counter()
        self._captured: tuple[object, ...] | None = None

    def __call__(self, *inputs: Any) -> Any:
        form = tuple(value.shape if isinstance(value, Tensor) else value for value in inputs)
        if self._captured is None:
            self._calls[form] += 1
            if self._calls[form] <= WARM_UP_STEPS:
                return self._warm_up(inputs)
            self._capture(inputs)
            self._captured = form
        if form != self._captured:
            return self._step(*inputs)
        for kept, value in zip(self._inputs, inputs, strict=True):
            if isinstance(value, Tensor):
                kept.copy_(value)
        self._graph.replay()
        return self._outputs

    def _warm_up(self, inputs: tuple[Any, ...]) -> Any:
        """Run a real step, in which cuDNN tunes and the optimizer makes its state, off the default stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = self._step(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs

    def _capture(self, inputs: tuple[Any, ...]) -> None:
        """Record the step without running it."""
        self._inputs = [value.clone() if isinstance(value, Tensor) else value for value in inputs]
        # Adam refuses a capture without this flag, and warns of any other step with it. The fused kernel ignores it.
        for group in self._optimizer.param_groups:
            group["capturable"] = True
        with torch.cuda.graph(self._graph, stream=self._stream):
            self._outputs = self._step(*self._inputs)
        for group in self._optimizer.param_groups:
            group["capturable"] = False
