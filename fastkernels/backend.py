"""The choice between the native kernels and the plain PyTorch formulas."""

from collections.abc import Iterator
from contextlib import contextmanager

from fastkernels._native import choice

BACKENDS = ("auto", "native", "reference")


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
    with choice.chosen(name):
        yield
