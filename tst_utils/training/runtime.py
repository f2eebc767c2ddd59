"""The device, the precision and the other processes. One process is the case of a world of one."""

import ctypes
import functools
import os
import platform
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedDataParallelKwargs, gather_object

from tst_utils.config.names import check_weights_path
from tst_utils.errors import TstError
from tst_utils.storage import files as storage
from tst_utils.system.console import warn
from tst_utils.system.launcher import launcher_choices
from tst_utils.system.machine import processor_lacks_bf16, processor_name, usable_cores
from tst_utils.training.spinning import spin_only_when_alone
from tst_utils.version import VERSION

T = TypeVar("T")

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
LIBRARIES = ("torch", "torchvision", "accelerate", "datasets", "transformers", "numpy", "pillow")


def uses_gpu() -> bool:
    return torch.cuda.is_available() and not launcher_choices().cpu


def default_device() -> torch.device:
    return torch.device("cuda" if uses_gpu() else "cpu")


@contextmanager
def without_tf32() -> Iterator[None]:
    """cuDNN rounds float32 to 10 bits by default. The calling program's own choice is put back afterwards."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


class Runtime:
    def __init__(self) -> None:
        # Processes wait long for each other when one downloads, or trains a seed more than the rest.
        self._state = PartialState(cpu=not uses_gpu(), timeout=timedelta(hours=24))
        self.device: torch.device = self._state.device
        self.rank: int = self._state.process_index
        self.world: int = self._state.num_processes
        self.is_main = self.rank == 0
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

    def seed_device(self, seed: int) -> None:
        """For dropout. Quick enough for every step, unlike `torch.manual_seed`, which visits every kind of device."""
        torch.default_generator.manual_seed(seed)
        if self.on_gpu:
            torch.cuda.manual_seed(seed)

    def has_room_for(self, size: int) -> bool:
        """Whether data of this many bytes may live on the device and leave room to compute."""
        return not self.on_gpu or size < torch.cuda.mem_get_info(self.device)[0] // 4

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's items. Nothing is padded, so nothing is counted twice."""
        return items[self.rank :: self.world]

    def gather(self, value: T) -> list[T]:
        """Every process's value, in order of rank."""
        return gather_object([value])

    def barrier(self) -> None:
        self._state.wait_for_everyone()

    def together(self, work: Callable[[], T]) -> list[T]:
        """Run `work` everywhere and gather the results. An error on one process is raised on all."""
        try:
            outcome: T | TstError | OSError = work()
        except (TstError, OSError) as error:
            outcome = error
        results = []
        for result in self.gather(outcome):
            if isinstance(result, TstError | OSError):
                raise result
            results.append(result)
        return results

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on the first process and give everyone its result."""
        return self.together(lambda: [work()] if self.is_main else [])[0][0]

    def main_first(self, work: Callable[[], T]) -> T:
        """Run `work` on the first process, then on the others, which find what it fetched. Errors are shared."""
        own: list[T] = []
        self.together(lambda: own.append(work()) if self.is_main else None)
        self.together(lambda: None if self.is_main else own.append(work()))
        return own[0]

    @contextmanager
    def writing(self, folder: Path) -> Iterator[None]:
        """Be the only job that writes to `folder`."""
        check_weights_path(folder)
        with ExitStack() as stack:
            self.on_main(lambda: stack.enter_context(storage.sole_writer(folder)))
            if not all(self.gather(folder.is_dir())):
                raise TstError(f"Not every machine sees {folder}. Put it on a shared file system.")
            yield
            self.barrier()

    def describe(self) -> dict[str, Any]:
        return {
            "hardware": {"device": self.device_name, "processes": self.world, "threads": torch.get_num_threads()},
            "versions": {"tst": VERSION, "python": platform.python_version()}
            | {name: metadata.version(name) for name in LIBRARIES},
        }


@functools.cache
def runtime() -> Runtime:
    return Runtime()


def choose_precision(requested: str, launched: str | None, gpu: bool, native_bf16: bool) -> str:
    chosen = requested if requested != "auto" else launched or ("bf16" if native_bf16 else "fp16" if gpu else "fp32")
    if chosen not in DTYPES:
        raise TstError(f"The launcher asks for {chosen}, which is not supported. Pass --precision fp32, fp16 or bf16.")
    if chosen == "fp16" and not gpu:
        raise TstError("fp16 needs a GPU, and none is in use. Pass --precision fp32 or bf16.")
    return chosen


def tune_process(repeatable: bool = False) -> None:
    """Process-wide speed settings, for the command line only: a library must not impose them."""
    if not launcher_choices().threads:
        torch.set_num_threads(max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    spin_only_when_alone()
    torch.backends.cudnn.benchmark = not repeatable  # Timing picks the algorithm, and so the rounding.
    with warnings.catch_warnings(action="ignore"):  # torch 2.9 calls this flag outdated, yet its exporter reads it.
        torch.backends.cudnn.allow_tf32 = False  # fp32 means fp32.
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands every large tensor back to the kernel, and the next step faults it in again.
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 128 << 20)
        libc.mallopt(trim_threshold, 512 << 20)


@contextmanager
def explaining_out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise TstError(f"Out of memory. {remedy}") from error
        raise
