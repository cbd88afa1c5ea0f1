"""Calls into the native modules: tensors become addresses, and torch lends memory and cuBLAS."""

import importlib
import math
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkernels._inputs.arguments import Request
from fastkernels._native import cublas

INTERFACE_VERSION = 6  # equals kInterfaceVersion in csrc/common/bindings.h
# Bytes of distance tiles that a call keeps. Beyond this it recomputes them, and memory is O(n·d).
# None stands for a 16th of the GPU's memory.
TILE_BUDGET: dict[str, int | None] = {"cpu": 128 << 20, "cuda": None}
# Multiply-adds from which a GPU's product goes to cuBLAS. Below it, the further launches cost more than they save.
LIBRARY_WORK = 2.0**26
_TO_BUILD = {
    "cpu": "install a C++17 compiler, such as g++, and run FASTKERNELS_NATIVE=1 pip install . again",
    "cuda": "run FASTKERNELS_CUDA=1 pip install . again. Under a driver older than CUDA 13, put its own nvcc on PATH",
}
_MOST_CACHED_BYTES = 192 << 20
_LEAST_TILE_BUDGET = 1 << 20  # below which a smaller one saves nothing
# A problem of fewer multiply-adds, or of narrower rows, is faster on `avx512` than on the matrix unit.
_LEAST_MATRIX_UNIT_WORK, _LEAST_MATRIX_UNIT_WIDTH = 1 << 24, 64
_workspaces = threading.local()
Listener = Callable[[float], None]  # gets the share of a long call that is done


class Plan(NamedTuple):
    """What calls of one shape and with one set of options share. A module's own copy of it is cached."""

    statistic: str
    kernel: str
    unbiased: bool
    proportional: bool
    scales: tuple[float, ...]
    bases: tuple[float, ...]
    gamma: float
    sizes: tuple[int, ...]
    repeats: int

    @staticmethod
    def of(request: Request, rows: Sequence[int], differentiates: bool = False) -> "Plan":
        """`rows` is the shape of the input less its width."""
        return Plan(
            request.statistic.replace("-", "_"),
            request.kernel,
            request.unbiased,
            differentiates and request.median_grad is None,
            tuple(request.scales),
            tuple(request.bases),
            request.gamma,
            tuple(request.sizes or rows[-1:]),
            math.prod(rows[:-1]),
        )


class Layer(NamedTuple):
    """An array of rows, and the fresh, contiguous one for what comes of it."""

    input: Tensor
    output: Tensor | None = None
    format: torch.dtype | None = None  # by default, the input's


class Member(NamedTuple):
    """A member of one of the module's enums."""

    enum: str
    name: str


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
    return torch.cuda.get_device_properties(device).total_memory // 16 if budget is None else budget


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


def run(entry: str, device: torch.device, listener: Listener | None = None, **arguments: Any) -> None:
    """Call one of the entries in csrc/common/bindings.h, which raises TypeError unless it gets exactly its arguments.

    Tensors become addresses, and None a null one. Outputs are fresh, so only inputs are ever copied to be contiguous.
    """
    module, host = module_for(device), Host(device, listener)
    native = {name: host.lend(module, name, value) for name, value in arguments.items()}
    if device.type == "cuda":
        with _selected(device):
            run_on_gpu(module, entry, native, host, device.index, torch.cuda.current_stream(device).cuda_stream)
    else:
        run_on_cpu(module, entry, native, host, _path_for(entry, arguments))


def _path_for(entry: str, arguments: dict[str, Any]) -> str:
    """Unless it was named, the matrix unit leaves heads and small problems to `avx512`, which is faster on them."""
    path = cpu_path()
    if path != "amx" or os.environ.get("FASTKERNELS_CPU") or "plan" not in arguments:
        return path
    n = max(arguments["plan"].sizes)
    width = max(layer.input.shape[-1] for layer in (*arguments["x"], *arguments.get("y", ())))
    width += arguments["vectors"].input.shape[-1] if "vectors" in arguments else 0
    is_large = n * n * width >= _LEAST_MATRIX_UNIT_WORK and width >= _LEAST_MATRIX_UNIT_WIDTH
    return path if is_large and entry != "projection" else "avx512"


def run_on_cpu(module: Any, entry: str, arguments: dict[str, Any], host: "Host", path: str) -> None:
    machine = module.Machine(
        host=host, tile_budget=tile_budget(host.device), threads=torch.get_num_threads(), path=path
    )
    getattr(machine, entry)(**arguments)
    if host.workspace is not None and host.workspace.numel() <= _MOST_CACHED_BYTES:
        _workspaces.cached = host.workspace


def run_on_gpu(module: Any, entry: str, arguments: dict[str, Any], host: "Host", device: int, stream: int) -> None:
    """Queue a call on the current device. Where torch can't lend its workspace, it keeps fewer tiles."""
    budget = tile_budget(host.device)

    def machine(library: cublas.Library) -> Any:
        return module.Machine(
            host=host,
            tile_budget=budget,
            device=device,
            stream=stream,
            cublas_handle=library.handle,
            cublas_gemm=library.gemm,
            library_work=LIBRARY_WORK,
            tf32=allows_tf32(),
        )

    library = cublas.lend(device, lambda tried: machine(tried).check_cublas())
    while True:
        try:
            getattr(machine(library), entry)(**arguments)
        except torch.OutOfMemoryError:  # the workspace is asked for before anything is queued
            if budget < _LEAST_TILE_BUDGET:
                raise
            budget = min(budget, host.asked) // 4
        else:
            return


def permuted_sums(k: Tensor, l: Tensor, orders: Tensor) -> Tensor:
    """Σ_{j<i} K_ij L_πi,πj for each order π. K and L are contiguous float32 on the CPU, with under 2¹⁵ rows."""
    orders, sums = orders.short().contiguous(), k.new_empty(len(orders), dtype=torch.float64)
    load_module("cpu").permutations(
        k=k.data_ptr(),
        l=l.data_ptr(),
        orders=orders.data_ptr(),
        sums=sums.data_ptr(),
        n=len(k),
        count=len(orders),
        threads=torch.get_num_threads(),
    )
    return sums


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


@lru_cache(256)
def _native_plan(module: Any, plan: Plan) -> Any:
    names = {"statistic": getattr(module.Statistic, plan.statistic), "kernel": getattr(module.Kernel, plan.kernel)}
    return module.Plan(**plan._asdict() | names)


@cache
def _native_format(module: Any, dtype: torch.dtype) -> Any:
    return getattr(module.Format, str(dtype).removeprefix("torch."))


class Host:
    """Holds what one call has borrowed, and serves its callbacks: see `Runtime` in csrc/common/problem.h."""

    def __init__(self, device: torch.device, listener: Listener | None) -> None:
        self.device, self.listener = device, listener
        self.tensors: list[Tensor] = []
        self.workspace: Tensor | None = None
        self.asked = 0  # bytes, in the last request for memory

    def lend(self, module: Any, name: str, value: Any) -> Any:
        """Return an argument as the module takes it."""
        if value is None:
            return 0
        if isinstance(value, Tensor):
            self.tensors.append(tensor := value.contiguous())
            if not (address := tensor.data_ptr()) and tensor.numel():
                raise ValueError(f"{name}: the tensor has no memory, as when sharded training has freed its storage")
            return address
        if isinstance(value, list):
            return [self.lend(module, name, layer) for layer in value]
        if isinstance(value, Layer):
            addresses = self.lend(module, name, value.input), self.lend(module, name, value.output)
            return module.Layer(
                *addresses, value.input.shape[-1], _native_format(module, value.format or value.input.dtype)
            )
        if isinstance(value, Plan):
            return _native_plan(module, value)
        return getattr(getattr(module, value.enum), value.name) if isinstance(value, Member) else value

    def report(self, done: float) -> None:
        if self.listener:
            self.listener(min(1.0, done))

    def allocate(self, size: int) -> int:
        self.asked = size
        self.workspace = workspace(size, self.device)
        return self.workspace.data_ptr()
