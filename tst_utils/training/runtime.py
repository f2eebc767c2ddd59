"""The device, the precision and the other processes of a command."""

import ctypes
import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import metadata
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from tst_utils.console import warn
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


class Runtime(Processes):
    """A wrapper of Accelerate's PartialState, with ways to share work. A command makes one, and passes it on."""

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
