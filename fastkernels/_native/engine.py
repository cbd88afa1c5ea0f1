"""Calls into the native modules: tensors become addresses, and torch lends memory and large products."""

import importlib
import os
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

INTERFACE_VERSION = 4  # equals kInterfaceVersion in csrc/common/bindings.h
FORMATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)  # in the order of the native enum
# Bytes of distance tiles that a call keeps. Beyond this it recomputes them, and memory is O(n·d).
# None stands for a 64th of the GPU's memory.
TILE_BUDGET: dict[str, int | None] = {"cpu": 128 << 20, "cuda": None}
# Multiply-adds from which a GPU's product goes to cuBLAS. Below it, the further launches cost more than they save.
LIBRARY_WORK = 2.0**30
_TO_BUILD = {
    "cpu": "install a C++17 compiler, such as g++, and run FASTKERNELS_NATIVE=1 pip install . again",
    "cuda": "reinstall with nvcc on PATH and FASTKERNELS_CUDA=1",
}
_MOST_CACHED_BYTES = 192 << 20
_workspaces = threading.local()


class UnavailableError(RuntimeError):
    """No native kernels serve this device. The message says why."""


@cache
def load_module(device_type: str) -> Any:
    if device_type not in TILE_BUDGET:
        raise UnavailableError(f"fastkernels has no kernels for {device_type} devices")
    try:
        module = importlib.import_module(f"_fastkernels_{device_type}")
    except ModuleNotFoundError as error:
        raise UnavailableError(f"the {device_type.upper()} module was not built ({_TO_BUILD[device_type]})") from error
    except ImportError as error:
        raise UnavailableError(f"the {device_type.upper()} module does not load ({error})") from error
    if module.INTERFACE_VERSION != INTERFACE_VERSION:
        raise UnavailableError(f"{module.__file__} belongs to another version of fastkernels (run pip install .)")
    return module


@cache
def module_for(device: torch.device) -> Any:
    module = load_module(device.type)
    if device.type == "cuda":
        try:
            with _selected(device):
                module.probe(device.index or 0)
        except RuntimeError as error:
            raise UnavailableError(
                f"{error}; the module was built by CUDA {module.TOOLKIT} for {module.ARCHITECTURES}. Reinstall with "
                f"the nvcc of CUDA {torch.version.cuda or 'as torch has it'} and this GPU in TORCH_CUDA_ARCH_LIST"
            ) from error
    return module


def _selected(device: torch.device) -> AbstractContextManager[Any]:
    """The module selects its device and leaves it so. Torch puts the caller's back, without making a context there."""
    return torch.cuda.device(device) if torch.cuda.is_available() else nullcontext()


def tile_budget(device: torch.device) -> int:
    budget = TILE_BUDGET[device.type]
    return torch.cuda.get_device_properties(device).total_memory // 64 if budget is None else budget


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def cpu_path() -> str:
    """The instructions in use: the processor's default ones, or those named by FASTKERNELS_CPU."""
    paths: tuple[str, ...] = load_module("cpu").PATHS
    chosen = os.environ.get("FASTKERNELS_CPU") or paths[0]
    if chosen == "amx" and chosen not in paths:  # one setting may serve machines of several kinds
        warnings.warn(
            f"FASTKERNELS_CPU: using {paths[0]}, since the processor, Linux or the build lacks amx", stacklevel=1
        )
        return paths[0]
    if chosen not in paths:
        raise ValueError(f"FASTKERNELS_CPU: expected one of {', '.join(paths)} on this processor, but got {chosen!r}")
    return chosen


def run(entry: str, tensors: dict[str, Tensor], fields: dict[str, Any]) -> None:
    """Call a module's entry with these fields. Tensors are contiguous, and on the device of `tensors["x"]`."""
    device = tensors["x"].device
    for name, tensor in tensors.items():
        fields[name] = tensor.data_ptr()
        if not fields[name] and tensor.numel():
            raise ValueError(f"{name}: the tensor has no memory, as when sharded training has freed its storage")
    fields["tile_budget"] = tile_budget(device)
    call, host = getattr(module_for(device), entry), Host(tensors, fields.pop("listener", None))
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device).cuda_stream
        with _selected(device):
            call(fields | gpu_fields(device.index, stream, torch.cuda.get_device_capability(device)), host)
    else:
        fields["threads"], fields["path"] = torch.get_num_threads(), load_module("cpu").PATHS.index(cpu_path())
        call(fields, host)
        if "workspace" in tensors and tensors["workspace"].numel() <= _MOST_CACHED_BYTES:
            _workspaces.cached = tensors["workspace"]


def permuted_sums(k: Tensor, l: Tensor, orders: Tensor) -> Tensor:
    """Σ_{j<i} K_ij L_πi,πj for each order π. K and L are contiguous float32 on the CPU, with under 2¹⁵ rows."""
    tensors = {
        "k": k,
        "l": l,
        "orders": orders.short().contiguous(),
        "sums": k.new_empty(len(orders), dtype=torch.float64),
    }
    sizes = {"n": len(k), "count": len(orders), "threads": torch.get_num_threads()}
    load_module("cpu").permutations({name: tensor.data_ptr() for name, tensor in tensors.items()} | sizes)
    return tensors["sums"]


def gpu_fields(device: int, stream: int, capability: tuple[int, int]) -> dict[str, Any]:
    """Return what the CUDA module must know of the GPU.

    Torch multiplies bfloat16 into float32 only from capability 8.0 on. Older GPUs, such as the T4, use float32.
    """
    products = {"library_work": LIBRARY_WORK, "tensor_cores": capability >= (8, 0), "tf32": allows_tf32()}
    return {"device": device, "stream": stream, **products}


def workspace(size: int, device: torch.device) -> Tensor:
    """Lend scratch memory for one call.

    Each thread keeps its last CPU workspace between calls, since a fresh one costs a page fault for every 4 KB.

    Torch's CUDA allocator reuses a freed one only for later work on the same stream.
    """
    if device.type == "cpu" and size <= _MOST_CACHED_BYTES:
        cached: Tensor | None = vars(_workspaces).pop("cached", None)  # a signal's handler may call us meanwhile
        if cached is not None and cached.numel() >= size:
            return cached
    return torch.empty(size, dtype=torch.uint8, device=device)


Listener = Callable[[float], None]  # gets the share of a long call that is done
View = tuple[int, tuple[int, ...], tuple[int, ...]]  # address, shape and strides


class Host:
    """Serves the native code's callbacks during one call: see `Runtime` in csrc/common/problem.h."""

    def __init__(self, tensors: dict[str, Tensor], listener: Listener | None) -> None:
        self.tensors, self.listener = tensors, listener

    def report(self, done: float) -> None:
        if self.listener:
            self.listener(min(1.0, done))

    def allocate(self, size: int) -> int:
        memory = self.tensors["workspace"] = workspace(size, self.tensors["x"].device)
        return memory.data_ptr()

    def multiply(self, format_number: int, a: View, b: View, out: View) -> None:
        dtype = FORMATS[format_number]
        left, right = self._view(a, dtype), self._view(b, dtype)
        product = self._view(out, torch.promote_types(dtype, torch.float32))
        with torch.autocast(product.device.type, enabled=False):
            if dtype == product.dtype:
                torch.bmm(left, right, out=product)
            elif product.device.type == "cuda":
                torch.bmm(left, right, out_dtype=product.dtype, out=product)
            else:  # the host emulation: a CPU's product has no float32 output for halves
                torch.bmm(left.float(), right.float(), out=product)

    def _view(self, view: View, dtype: torch.dtype) -> Tensor:
        address, shape, strides = view
        owner = next(tensor for tensor in self.tensors.values() if 0 <= address - tensor.data_ptr() < tensor.nbytes)
        offset = (address - owner.untyped_storage().data_ptr()) // dtype.itemsize
        return owner.detach().view(-1).view(dtype).as_strided(shape, strides, offset)
