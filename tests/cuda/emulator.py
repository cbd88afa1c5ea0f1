"""Puts csrc/cuda, as the host compiler builds it, where the CPU module would be."""

import ctypes
import os
import re
import subprocess
from contextlib import contextmanager
from functools import cache, cached_property
from typing import NamedTuple

import torch

from fastkernels._native import cublas, engine
from tests import native_builds

DEVICE, STREAM, HANDLE = 1, 1234, 5678  # which the emulation expects


class Launch(NamedTuple):
    kernel: str  # its name, with any template arguments
    blocks: int


class Product(NamedTuple):
    dtype: torch.dtype
    count: int
    rows: int
    columns: int
    depth: int
    is_gram: bool  # or, in a head's fit, the projection


@contextmanager
def _listening(library, signature, listener, run):
    pointer, skips = (ctypes.c_long.in_dll(library, name) for name in ("emulated_listener", "emulated_skips"))
    callback = ctypes.CFUNCTYPE(None, *signature)(listener)
    pointer.value, skips.value = ctypes.cast(callback, ctypes.c_void_p).value, not run
    try:
        yield
    finally:
        pointer.value = skips.value = 0


class Emulator:
    """The emulated module. Each call names a device, a stream and a cuBLAS handle, which every launch checks."""

    def __init__(self, library):
        self.module = native_builds.load("emulated._fastkernels_cuda", library)
        self.path, self.library = library, ctypes.CDLL(str(library))
        self.cublas = ctypes.CDLL(str(native_builds.build_cublas()))
        self.device = ctypes.c_long.in_dll(self.library, "emulated_device")
        self.product_factor = ctypes.c_double.in_dll(self.cublas, "emulated_factor")

    def install(self, monkeypatch):
        """Takes the place of the native modules, and of torch's cuBLAS, which counts as checked."""
        monkeypatch.setattr(engine, "module_for", lambda device: self.module)
        monkeypatch.setattr(engine, "run_on_cpu", self.run)
        monkeypatch.setattr(
            cublas, "gemm_address", lambda: ctypes.cast(self.cublas.emulated_gemm, ctypes.c_void_p).value
        )
        monkeypatch.setattr(cublas, "_verdicts", {DEVICE: True})
        monkeypatch.setattr(torch.cuda, "current_blas_handle", lambda: HANDLE)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        return self

    def run(self, module, entry, arguments, host, path):
        self.device.value = 0
        engine.run_on_gpu(module, entry, arguments, host, DEVICE, STREAM)

    @cached_property
    def kernel_names(self):
        """By address in this process."""
        lines = subprocess.check_output(["nm", "--demangle", "--defined-only", self.path], text=True).splitlines()
        symbols = {name: int(address, 16) for address, _, name in (line.split(" ", 2) for line in lines)}
        base = ctypes.addressof(self.device) - symbols["emulated_device"]
        return {base + at: re.sub(r"^void |fk::(gpu::)?|\([^()]*\)$", "", name) for name, at in symbols.items()}

    @contextmanager
    def recording(self, run=True):
        """Gives the lists of the block's launches and of its calls to cuBLAS. Without `run` they are only counted."""
        launches, products, names = [], [], self.kernel_names

        def launched(kernel, blocks):
            launches.append(Launch(names[kernel], blocks))

        def multiplied(type_number, *shape):
            products.append(Product((torch.float32, torch.float64, torch.float16)[type_number], *shape))

        with (
            _listening(self.library, (ctypes.c_void_p, ctypes.c_long), launched, run),
            _listening(self.cublas, (ctypes.c_int, *[ctypes.c_long] * 4, ctypes.c_bool), multiplied, run),
        ):
            yield launches, products


@cache
def load():
    return Emulator(os.environ.get("EMULATED_LIBRARY") or native_builds.build_emulation())
