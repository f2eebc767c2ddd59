"""The device that a model runs on, its rounding and its random numbers."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from tst_utils.console import say
from tst_utils.errors import TstError
from tst_utils.machine import launcher_choices, nvidia_driver
from tst_utils.storage.tensors import read_only_tensor

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
CPU = torch.device("cpu")
FIRST_DRIVERS = {"12": 525, "13": 580}  # By CUDA's major version.
OLDER_BUILD = "Install torch 2.14 or older and its torchvision, built for CUDA 12.6: pytorch.org has the command."
ON_THE_CPU = "To use the CPU, set CUDA_VISIBLE_DEVICES= and leave out any GPU config."


def uses_gpu() -> bool:
    return torch.cuda.is_available() and not launcher_choices().cpu


def why_no_gpu() -> str:
    """A sentence on why `torch.cuda.is_available()` is false, with the remedy."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES is '{visible}', which hides every GPU."
    if (driver := nvidia_driver()) is None:
        return "No NVIDIA driver answers on this machine: see `nvidia-smi`."
    if (cuda := torch.version.cuda) is None:
        return f"torch {torch.__version__} is built without CUDA. pytorch.org has a build with it."
    if driver < (needed := FIRST_DRIVERS.get(cuda.partition(".")[0], 0)):
        remedy = OLDER_BUILD if driver >= FIRST_DRIVERS["12"] else "Update the driver."
        return f"This torch is built for CUDA {cuda}, which needs driver {needed}, and the driver is {driver}. {remedy}"
    return f"CUDA {cuda} does not start with driver {driver}: see `nvidia-smi` and CUDA_VISIBLE_DEVICES."


def has_unusable_gpu() -> bool:
    """Whether the machine has a GPU that nobody hid, and that torch cannot start."""
    is_hidden = launcher_choices().cpu or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not (is_hidden or torch.cuda.is_available()) and nvidia_driver() is not None


def check_kernels(device: torch.device) -> None:
    """Refuse a GPU that torch calls available but has no code for, such as a P100 or V100 under CUDA 13."""
    built = [int(found[1]) for name in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", name))]
    major, minor = torch.cuda.get_device_capability(device)
    if built and 10 * major + minor < min(built):
        raise TstError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}: its compute "
            f"capability is {major}.{minor}, and they start at {min(built) / 10}. {OLDER_BUILD} {ON_THE_CPU}"
        )


def check_cpu_is_meant() -> None:
    """Before work runs on the CPU, refuse if a GPU was wanted, and name one that goes unused."""
    if launcher_choices().cpu:
        return
    if launcher_choices().gpu:
        raise TstError(
            f"The launcher's config is for GPUs, and none can be used. {why_no_gpu()} "
            "For the CPU, launch with accelerate_configs/cpu.yaml."
        )
    if torch.backends.mps.is_available():
        say("This runs on the CPU: only NVIDIA's GPUs are supported, and not Apple's.")
    elif has_unusable_gpu():
        if torch.version.cuda:
            raise TstError(f"This machine's GPU cannot be used. {why_no_gpu()} {ON_THE_CPU}")
        say(f"This runs on the CPU. {why_no_gpu()}")


def default_device() -> torch.device:
    return torch.device("cuda" if uses_gpu() else "cpu")


def checked_device(name: str) -> torch.device:
    if name.startswith("cuda"):
        if not torch.cuda.is_available():
            raise TstError(f"The device is {name}, and PyTorch finds no GPU. {why_no_gpu()} Or give cpu.")
        check_kernels(torch.device(name))
    return torch.device(name)


@contextmanager
def convolutions_in(precision: str) -> Iterator[None]:
    """Run cuDNN's float32 convolutions in `ieee`, or in its default `tf32`, which rounds to 10 bits."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, precision
    try:
        yield
    finally:
        convolutions.fp32_precision = before


@contextmanager
def autocast(device: torch.device, precision: str) -> Iterator[None]:
    """torch's autocast for a value of --precision, under which fp32 really is fp32."""
    reduced = precision != "fp32"
    with convolutions_in("ieee"), torch.autocast(device.type, DTYPES[precision] if reduced else None, reduced):
        yield


@contextmanager
def seeded_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generators for a block of code, and put the caller's state back afterwards."""
    on_gpu = device.type != "cpu"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        seed_generators(seed, on_gpu)
        yield


def seed_generators(seed: int, on_gpu: bool) -> None:
    """Seed torch's global generators. Unlike `torch.manual_seed`, this is quick enough for every step."""
    torch.default_generator.manual_seed(seed)
    if on_gpu:
        torch.cuda.manual_seed(seed)


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """The array as a tensor on the device. On a CPU it is a view, which the caller must not write to."""
    return read_only_tensor(values).to(device)
