"""The device, the precision and the other processes, and what --compile does on them."""

import ctypes
import os
import platform
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import metadata
from typing import Any, NamedTuple, Self, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor

from tst_utils.console import say, warn
from tst_utils.errors import TstError
from tst_utils.machine import launcher_choices, own_cores, processor_lacks_bf16, processor_name
from tst_utils.models.devices import CPU, DTYPES, check_cpu_is_meant, check_kernels, uses_gpu
from tst_utils.parallel import Processes
from tst_utils.version import VERSION

T = TypeVar("T")

# Processes wait long for each other when one downloads, or trains a seed more than the rest. But the wait for a
# process that hangs must end well before a cluster's job does.
WAIT_MINUTES = 120
LIBRARIES = ("torch", "torchvision", "accelerate", "datasets", "transformers", "numpy", "pillow")
TRITON_FROM = (8, 0)  # The compute capability that its documents ask for. A T4 has 7.5.
WARM_UP_STEPS = 3  # Before a CUDA graph is captured.


class Runtime(Processes):
    """Accelerate's PartialState, with the ways to share work. A command makes one, and passes it on."""

    def __init__(self, cpu: bool = False) -> None:
        """Join the other processes, if there are any. `cpu` passes over any GPU, for a user who named the CPU."""
        if not (cpu or uses_gpu()):
            check_cpu_is_meant()
        self._state = PartialState(cpu=not uses_gpu(), timeout=_longest_wait())
        self.device: torch.device = CPU if cpu else self._state.device
        if self.on_gpu:
            check_kernels(self.device)
        self.rank: int = self._state.process_index
        self.world: int = self._state.num_processes
        expected = int(os.environ.get("WORLD_SIZE") or launcher_choices().processes or 1)
        if expected != self.world:
            raise TstError(
                f"The launcher was asked for {expected} processes, but {self.world} joined. "
                "For several CPU processes use accelerate_configs/cpu_2proc.yaml."
            )

    @property
    def on_gpu(self) -> bool:
        return self.device.type != "cpu"

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.on_gpu else processor_name()

    def precision(self, requested: str) -> str:
        """The precision that will really run, for a value of --precision."""
        native_bf16 = self.on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        chosen = choose_precision(requested, launcher_choices().precision, self.on_gpu, native_bf16)
        if chosen == "bf16" and (not native_bf16 if self.on_gpu else processor_lacks_bf16()):
            faster = "fp16" if self.on_gpu else "fp32"
            warn(f"bf16 is only emulated on this {self.device_name}, which is slow. --precision {faster} is faster.")
        return chosen

    def home_for(self, size: int) -> torch.device:
        """Where data of this many bytes should live: on the device, if that leaves room to compute."""
        return self.device if self.on_gpu and size < torch.cuda.mem_get_info(self.device)[0] // 4 else CPU

    def gather(self, value: T) -> list[T]:
        return gather_object([value])

    def barrier(self) -> None:
        self._state.wait_for_everyone()

    def describe(self) -> dict[str, Any]:
        """The hardware and the versions, as a stored record keeps them."""
        return {
            "hardware": {"device": self.device_name, "processes": self.world, "threads": torch.get_num_threads()},
            "versions": {"tst": VERSION, "python": platform.python_version()}
            | {name: metadata.version(name) for name in LIBRARIES},
        }


def _longest_wait() -> timedelta:
    minutes = os.environ.get("TST_WAIT_MINUTES", str(WAIT_MINUTES))
    if not (minutes.isdecimal() and 0 < int(minutes) < 10**6):
        raise TstError(f"TST_WAIT_MINUTES must be a whole number from 1 to 999999, not '{minutes}'.")
    return timedelta(minutes=int(minutes))


def choose_precision(requested: str, launched: str | None, gpu: bool, native_bf16: bool) -> str:
    """The flag's precision, else the launcher's, else the device's fastest."""
    fastest = "fp32"
    if gpu:
        fastest = "bf16" if native_bf16 else "fp16"
    chosen = (launched or fastest) if requested == "auto" else requested
    if chosen not in DTYPES:
        raise TstError(f"The launcher asks for {chosen}, which is not supported. Pass --precision fp32, fp16 or bf16.")
    if chosen == "fp16" and not gpu:
        raise TstError("fp16 needs a GPU, and none is in use. Pass --precision fp32 or bf16.")
    return chosen


@contextmanager
def explaining_out_of_memory(remedy: str) -> Iterator[None]:
    """Turn a lack of memory, on the host or the device, into an error that names the `remedy`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise TstError(f"Out of memory. {remedy}") from error
        raise


def tune_process(repeatable: bool = False) -> None:
    """Apply the process-wide speed settings. For the command line only: a library must not impose them."""
    if not launcher_choices().threads:
        torch.set_num_threads(own_cores())
    torch.backends.cudnn.benchmark = not repeatable  # Timing picks the algorithm, and so the rounding.
    with warnings.catch_warnings(action="ignore"):  # torch 2.9 calls this flag outdated, yet its exporter reads it.
        torch.backends.cudnn.allow_tf32 = False  # fp32 means fp32.
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands every large tensor back to the kernel, and the next step faults it in again.
        # Keeping them takes about 30% off a WRN's step on a CPU.
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 128 << 20)
        libc.mallopt(trim_threshold, 512 << 20)


# --compile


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
