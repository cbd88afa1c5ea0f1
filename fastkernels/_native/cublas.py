"""Lends torch's own cuBLAS to the CUDA module: a handle, and the address of one function."""

import ctypes
import os
import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch


class Library(NamedTuple):
    """Zeros stand for none, and leave every product to our own."""

    handle: int = 0
    gemm: int = 0


_verdicts: dict[int, bool] = {}  # by device: whether its cuBLAS gave the right product


def _warn(cause: str) -> None:
    warnings.warn(f"fastkernels uses its own, slower matrix product on the GPU: {cause}.", stacklevel=1)


@cache
def gemm_address() -> int:
    """Of the function in the copy that torch has loaded, which is the only one that knows torch's handles, or 0."""
    name = f"libcublas.so.{str(torch.version.cuda).split('.')[0]}"
    try:
        function = ctypes.CDLL(name, os.RTLD_NOLOAD).cublasGemmStridedBatchedEx
    except (OSError, AttributeError):
        _warn(f"this torch has not loaded {name}")
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def lend(device: int, multiplies_rightly: Callable[[Library], bool]) -> Library:
    """Return torch's cuBLAS, for one call on the current device.

    The handle carries the current stream and TF32 mode, so it is fetched each time. A device's first call checks one
    product, and waits for it. A graph's capture can't wait, so it does without until some other call has checked.
    """
    verdict = _verdicts.get(device)
    if verdict is False or not gemm_address() or (verdict is None and torch.cuda.is_current_stream_capturing()):
        return Library()
    library = Library(torch.cuda.current_blas_handle(), gemm_address())
    if verdict is None:
        _verdicts[device] = multiplies_rightly(library)
        if not _verdicts[device]:
            _warn("torch's cuBLAS did not give the right product")
            return Library()
    return library
