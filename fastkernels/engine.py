"""Calls into the native modules: tensors become addresses, and torch allocates the workspace."""

import importlib
import os
import threading
from functools import cache
from typing import Any

import torch
from torch import Tensor

INTERFACE_VERSION = 1  # equals kInterfaceVersion in csrc/common/bindings.h
# Bytes of distance tiles that a call keeps. Beyond this it recomputes them, and memory is O(n·d).
TILE_BUDGET = {"cpu": 128 << 20, "cuda": 1280 << 20}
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
        remedy = "reinstall with nvcc on PATH and FASTKERNELS_CUDA=1" if device_type == "cuda" else "run pip install ."
        raise UnavailableError(f"the {device_type.upper()} module was not built ({remedy})") from error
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
            module.probe(device.index or 0)
        except RuntimeError as error:
            raise UnavailableError(
                f"{error}; the module was built for {module.ARCHITECTURES} "
                "(update the driver, or reinstall with this card in TORCH_CUDA_ARCH_LIST)"
            ) from error
    return module


def cpu_path() -> str:
    """The vector instructions in use: the best that the processor has, or those named by FASTKERNELS_CPU."""
    paths: tuple[str, ...] = load_module("cpu").PATHS
    chosen = os.environ.get("FASTKERNELS_CPU") or paths[0]
    if chosen not in paths:
        raise ValueError(f"FASTKERNELS_CPU: expected one of {', '.join(paths)} on this processor, but got {chosen!r}")
    return chosen


def run(entry: str, tensors: dict[str, Tensor | None], **fields: Any) -> None:
    """Call a module's entry. Tensors are contiguous, and on the device of `tensors["x"]`."""
    x = tensors["x"]
    assert x is not None
    device = x.device
    fields |= {name: tensor.data_ptr() for name, tensor in tensors.items() if tensor is not None}
    fields |= {"is_double": x.dtype == torch.float64, "tile_budget": TILE_BUDGET[device.type]}
    if device.type == "cuda":
        fields |= {"device": device.index, "stream": torch.cuda.current_stream(device).cuda_stream}
    else:
        fields |= {"threads": torch.get_num_threads(), "path": load_module("cpu").PATHS.index(cpu_path())}
    held = []  # torch's CUDA allocator reuses this only for later work on the same stream

    def allocate(size: int) -> int:
        held.append(workspace(size, device))
        return held[-1].data_ptr()

    getattr(module_for(device), entry)(fields, allocate)


def workspace(size: int, device: torch.device) -> Tensor:
    """Each thread keeps its last CPU workspace, since a fresh one costs a page fault for every 4 KB."""
    if device.type != "cpu" or size > _MOST_CACHED_BYTES:
        return torch.empty(size, dtype=torch.uint8, device=device)
    cached: Tensor | None = getattr(_workspaces, "cached", None)
    if cached is None or len(cached) < size:
        cached = _workspaces.cached = torch.empty(size, dtype=torch.uint8, device=device)
    return cached
