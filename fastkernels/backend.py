"""The choice between the native kernels and the plain PyTorch formulas."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastkernels._native import engine, torch_state

BACKENDS = ("auto", "native", "reference")


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


_KEY = "fastkernels.backend"
_choice = _Choice()
_warned: set[str] = set()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Choose what computes the calls within the block, in this thread and in the backward passes that it starts.

    Args:
        name: `"reference"` for the plain PyTorch formulas, or `"native"` to insist on the kernels. `"auto"`, the
            default, uses the kernels where a device has them, and otherwise the formulas after one warning.

    Activation checkpointing runs a call again during backward. So enter the block within the checkpointed function,
    or call `backward` within the block. On a GPU with torch 2.9, only the first works.

    Examples:
        >>> import torch, fastkernels as fk
        >>> x = torch.randn(20, 3)
        >>> with fk.use_backend("reference"):
        ...     round(fk.cka(x, x).item(), 4)
        1.0
    """
    if name not in BACKENDS:
        raise ValueError(f"backend: expected one of {', '.join(BACKENDS)}, but got {name!r}")
    previous, _choice.name = _choice.name, name
    try:
        with torch_state.handed_to_backward(_KEY, name):
            yield
    finally:
        _choice.name = previous


def is_native(device: torch.device) -> bool:
    name = torch_state.inherited(_KEY) or _choice.name
    return name != "reference" and _has_kernels(device, name == "native")


@torch_state.constant_when_compiled
def _has_kernels(device: torch.device, required: bool) -> bool:
    try:
        if device.type != "meta":
            engine.module_for(device)
    except engine.UnavailableError as error:
        if required:
            raise
        if str(error) not in _warned:
            _warned.add(str(error))
            warnings.warn(f"Using the slower PyTorch reference on {device}: {error}.", stacklevel=5)
        return False
    return True
