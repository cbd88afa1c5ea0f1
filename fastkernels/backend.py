"""The choice between the native kernels and the plain PyTorch formulas."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastkernels import engine

BACKENDS = ("auto", "native", "reference")


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


_choice = _Choice()
_warned: set[str] = set()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Within the block and in this thread, use the `"reference"` formulas, or insist on the `"native"` kernels.

    `"auto"`, the default, uses the kernels where a device has them, and otherwise the formulas after one warning.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend: expected one of {', '.join(BACKENDS)}, but got {name!r}")
    previous, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = previous


def is_native(device: torch.device) -> bool:
    return _choice.name != "reference" and _has_kernels(device, _choice.name == "native")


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


# torch.compile runs this instead of tracing it. The public decorator sets the same mark, but takes seconds to import.
_has_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]
