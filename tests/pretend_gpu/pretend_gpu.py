"""A GPU for machines that have none: CPU tensors that call themselves CUDA tensors, and are held to CUDA's rules.

A mark on a tensor's storage says that it is on the GPU. Every torch call is checked and passes the mark on, so it is an
error to mix devices, to hand a GPU tensor to NumPy, or to draw from the other device's generator. Below Python all is
on the CPU, so autograd, autocast, the loss scaler and DDP over gloo run for real, and CUDA's kernels and NCCL do not.
A CUDA graph records the operators below Python and repeats them on the same memory, as a real one does.
"""

import os
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch.distributed
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
MEMORY = 15_000_000_000
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to"}
INDEXING = {"__getitem__", "__setitem__"}
READS_A_VALUE = {"item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
CPU_ONLY_MODES = {"lanczos"}

state = SimpleNamespace(refuse_waits=False, capturing=False)


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def wait_for_gpu(reason):
    if state.refuse_waits:
        raise RuntimeError(f"{reason} waits for the GPU")


def move(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor):
        to_gpu = is_on_gpu(args[0])
    else:
        to_gpu = is_on_gpu(tensor) if device is None else device.type == "cuda"
    crosses = to_gpu != is_on_gpu(tensor)
    if crosses and not non_blocking:
        wait_for_gpu("A copy between devices")
    target = "cpu" if to_gpu or device is None else device
    moved = tensor.to(target, dtype, copy=copy or crosses, memory_format=layout or torch.preserve_format)
    moved.untyped_storage().on_gpu = to_gpu
    return moved


def convolve_as_tensor_cores_do(*args):
    """16 bits in and out, and float32 sums. A CPU's own 16-bit convolution is ten times as slow."""
    dtype = torch.get_autocast_dtype("cpu")
    with torch.autocast("cpu", enabled=False):
        return torch.conv2d(*(arg.to(dtype).float() if isinstance(arg, Tensor) else arg for arg in args)).to(dtype)


def check(name, args, kwargs, on_gpu):
    if name in INDEXING and is_on_gpu(args[0]):
        args = args[0], *args[2:]  # A GPU tensor takes indices from either device.
    given = tensors_in(args, kwargs)
    from_gpu = any(map(is_on_gpu, given))
    if from_gpu and name not in MAY_MIX and any(tensor.ndim and not is_on_gpu(tensor) for tensor in given):
        raise RuntimeError(f"Expected all tensors of {name} to be on the same device, but found {GPU} and cpu")
    if from_gpu and name in ("numpy", "__array__"):
        raise TypeError(f"can't convert {GPU} device type tensor to numpy")
    if from_gpu and kwargs.get("mode") in CPU_ONLY_MODES:
        raise NotImplementedError(f"{kwargs['mode']} runs on the CPU only")
    if from_gpu and name in READS_A_VALUE:
        wait_for_gpu(name)
    if (generator := kwargs.get("generator")) is not None and getattr(generator, "on_gpu", False) != on_gpu:
        raise RuntimeError(f"The generator of {name} is for the other device")


class CudasRules(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__" and (attribute := function.__self__.__name__) in ("device", "is_cuda", "is_cpu"):
            return (
                {"device": GPU, "is_cuda": True, "is_cpu": False}[attribute] if is_on_gpu(args[0]) else function(*args)
            )
        if name in ("cpu", "cuda"):
            return move(args[0], name)
        if name == "to":
            return move(*args, **kwargs)
        if name == "pin_memory":
            return args[0]
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name == "__deepcopy__":
            copy = function(*args)
            copy.untyped_storage().on_gpu = is_on_gpu(args[0])
            return copy
        given = tensors_in(args, kwargs)
        on_gpu = any(map(is_on_gpu, given))
        if kwargs.get("device") is not None:
            on_gpu = torch.device(kwargs["device"]).type == "cuda"
            kwargs |= {"device": "cpu"} if on_gpu else {}
            if on_gpu and name in ("tensor", "as_tensor"):  # Both fill the host's memory, and then copy it.
                return move(function(*args, **kwargs), GPU)
        check(name, args, kwargs, on_gpu)
        reduced = name == "conv2d" and torch.is_autocast_enabled("cpu")
        result = convolve_as_tensor_cores_do(*args) if reduced else function(*args, **kwargs)
        for tensor in tensors_in(result) if on_gpu else ():
            if not any(tensor is own for own in given):
                tensor.untyped_storage().on_gpu = True
        return result


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.on_gpu = torch.device(device).type == "cuda"

    @property
    def device(self):
        return GPU if self.on_gpu else torch.device("cpu")


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.before = [], {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        for storage in (tensor.untyped_storage() for tensor in tensors_in(args, kwargs)):
            if storage not in self.before:
                self.before[storage] = storage.clone()
        result = function(*args, **(kwargs or {}))
        if tensors_in(result) or function._schema.is_mutable:
            self.operations.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for function, args, kwargs, result in self.operations:
                for kept, new in zip(tensors_in(result), tensors_in(function(*args, **kwargs)), strict=True):
                    if kept.untyped_storage() is not new.untyped_storage():
                        kept.copy_(new)


@contextmanager
def capture(graph, stream):
    """A real capture runs nothing and may not wait, so what this one has changed is put back."""
    refused, state.refuse_waits, state.capturing = state.refuse_waits, True, True
    try:
        with graph:
            yield
    finally:
        state.refuse_waits, state.capturing = refused, False
    with torch._C.DisableTorchFunction():
        for storage, before in graph.before.items():
            storage.copy_(before)


def grouped_by_marked_device(tensors, with_indices=False):
    groups = torch._C._group_tensors_by_device_and_dtype(tensors, with_indices)
    return {(lists[0][0].device, dtype): (lists, indices) for (_, dtype), (lists, indices) in groups.items()}


def in_every_thread(run):
    def with_rules(self):
        with CudasRules():
            run(self)

    return with_rules


STREAM = SimpleNamespace(wait_stream=lambda _: None, is_capturing=lambda: state.capturing)
CARD = SimpleNamespace(total_memory=MEMORY, major=7, minor=5, name="pretend T4", multi_processor_count=40)
CUDA = {
    "CUDAGraph": Graph,
    "graph": capture,
    "current_stream": lambda *_: STREAM,
    "stream": nullcontext,
    "get_arch_list": lambda: ["sm_75"],
    "is_available": lambda: True,
    "device_count": lambda: 2,
    "current_device": lambda: GPU.index,
    "get_device_name": lambda *_: "pretend T4",
    "get_device_capability": lambda *_: (7, 5),
    "get_device_properties": lambda *_: CARD,
    "is_bf16_supported": lambda including_emulation=True: including_emulation,
    "is_current_stream_capturing": lambda: state.capturing,
    "mem_get_info": lambda *_: (MEMORY, MEMORY),
    "max_memory_reserved": lambda *_: 0,
    "set_sync_debug_mode": lambda mode: setattr(state, "refuse_waits", mode == "error"),
    "get_rng_state": lambda *_: torch.get_rng_state(),
    "set_rng_state": lambda state, *_: torch.set_rng_state(state),
    "set_device": lambda *_: None,
    "synchronize": lambda *_: None,
    "empty_cache": lambda: None,
    "set_per_process_memory_fraction": lambda *_: None,
}


def install():
    autocast, join, parallel = (
        torch.autocast.__init__,
        torch.distributed.init_process_group,
        torch.nn.parallel.DistributedDataParallel.__init__,
    )
    torch.autocast.__init__ = lambda self, device_type, *args, **kwargs: autocast(self, "cpu", *args, **kwargs)
    torch.distributed.init_process_group = lambda backend, device_id=None, **options: join("gloo", **options)
    torch.nn.parallel.DistributedDataParallel.__init__ = lambda self, module, device_ids, output_device, **options: (
        parallel(self, module, **options)
    )
    torch.Generator = Generator
    torch.accelerator.current_stream = lambda *_: STREAM
    torch.accelerator.current_device_index = lambda: GPU.index
    torch.accelerator.set_device_index = lambda _: None
    torch.optim.Optimizer._group_tensors_by_device_and_dtype = staticmethod(grouped_by_marked_device)
    torch.cuda.Stream.__new__ = lambda *_: STREAM
    threading.Thread.run = in_every_thread(threading.Thread.run)
    for name, stand_in in CUDA.items():
        setattr(torch.cuda, name, stand_in)
    CudasRules().__enter__()
