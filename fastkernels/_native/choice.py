"""Whether a call takes the native kernels: what `use_backend` has chosen, and what the device has."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastkernels._native import engine, torch_state


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


_KEY = "fastkernels.backend"
_choice = _Choice()
_warned: set[str] = set()


@contextmanager
def chosen(name: str) -> Iterator[None]:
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
