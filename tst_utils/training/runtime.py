"""The device, the precision and the other processes. One process is the case of a world of one."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import metadata
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedDataParallelKwargs, gather_object

from tst_utils.errors import TstError
from tst_utils.models.devices import uses_gpu, without_tf32
from tst_utils.system.console import warn
from tst_utils.system.launcher import launcher_choices
from tst_utils.system.machine import processor_lacks_bf16, processor_name
from tst_utils.system.processes import Processes
from tst_utils.version import VERSION

T = TypeVar("T")

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
LIBRARIES = ("torch", "torchvision", "accelerate", "datasets", "transformers", "numpy", "pillow")


class Runtime(Processes):
    """A command makes one, and passes it to all that it calls."""

    def __init__(self) -> None:
        # Processes wait long for each other when one downloads, or trains a seed more than the rest.
        self._state = PartialState(cpu=not uses_gpu(), timeout=timedelta(hours=24))
        self.device: torch.device = self._state.device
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
        """What will really run."""
        native_bf16 = self.on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        chosen = choose_precision(requested, launcher_choices().precision, self.on_gpu, native_bf16)
        if chosen == "bf16" and (not native_bf16 if self.on_gpu else processor_lacks_bf16()):
            faster = "fp16" if self.on_gpu else "fp32"
            warn(f"bf16 is only emulated on this {self.device_name}, which is slow. --precision {faster} is faster.")
        return chosen

    @contextmanager
    def autocast(self, precision: str) -> Iterator[None]:
        reduced = precision != "fp32"
        with without_tf32(), torch.autocast(self.device.type, DTYPES[precision] if reduced else None, reduced):
            yield

    def accelerator(self, precision: str, unused_parameters: bool) -> Accelerator:
        # Accelerate fixes one precision for the life of a process, and a study trains many bases in one.
        AcceleratorState._reset_state()
        parallel = DistributedDataParallelKwargs(find_unused_parameters=unused_parameters)
        return Accelerator(
            cpu=not self.on_gpu,
            mixed_precision="no" if precision == "fp32" else precision,
            kwargs_handlers=[parallel],
        )

    def has_room_for(self, size: int) -> bool:
        """Whether data of this many bytes may live on the device and leave room to compute."""
        return not self.on_gpu or size < torch.cuda.mem_get_info(self.device)[0] // 4

    def gather(self, value: T) -> list[T]:
        return gather_object([value])

    def barrier(self) -> None:
        self._state.wait_for_everyone()

    def describe(self) -> dict[str, Any]:
        return {
            "hardware": {"device": self.device_name, "processes": self.world, "threads": torch.get_num_threads()},
            "versions": {"tst": VERSION, "python": platform.python_version()}
            | {name: metadata.version(name) for name in LIBRARIES},
        }


def choose_precision(requested: str, launched: str | None, gpu: bool, native_bf16: bool) -> str:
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
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise TstError(f"Out of memory. {remedy}") from error
        raise
