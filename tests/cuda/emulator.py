"""Builds csrc/cuda with the host compiler, and puts it where the CPU module would be."""

import ctypes
import os
import re
import subprocess
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from fastkernels._native import engine
from tests import native_builds
from tests.native_builds import ROOT

HEADERS = Path(__file__).parent / "emulation"
SANITIZERS = ("-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all", "--param=asan-stack=0", "-g1")


def build(sources=ROOT / "csrc", flags=()):
    names = ("-DFK_PATH=gpu", '-DFK_ARCHITECTURES="host"', '-DFK_TOOLKIT="none"')
    shared_flags = ("-fcf-protection=none", f"-I{HEADERS}", *names)
    return native_builds.build(sources / "cuda/entry.cu", shared_flags, ("-O1", *flags), HEADERS.iterdir())


class Launch(NamedTuple):
    kernel: str  # its name, with any template arguments
    blocks: int


class Emulator:
    """The emulated module. Each call names a device and a stream, which every launch checks."""

    capability = (9, 0)

    def __init__(self, library):
        self.module = native_builds.load("emulated._fastkernels_cuda", library)
        self.path, self.library = library, ctypes.CDLL(str(library))

    def variable(self, name):
        return ctypes.c_long.in_dll(self.library, name)

    @cached_property
    def kernel_names(self):
        """By address in this process."""
        lines = subprocess.check_output(["nm", "--demangle", "--defined-only", self.path], text=True).splitlines()
        symbols = {name: int(address, 16) for address, _, name in (line.split(" ", 2) for line in lines)}
        base = ctypes.addressof(self.variable("emulated_device")) - symbols["emulated_device"]
        return {base + at: re.sub(r"^void |fk::(gpu::)?|\([^()]*\)$", "", name) for name, at in symbols.items()}

    @contextmanager
    def recording(self, run=True):
        """Gives the list of the block's launches. Without `run` they are only counted."""
        launches, names = [], self.kernel_names
        listener = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_long)(
            lambda kernel, blocks: launches.append(Launch(names[kernel], blocks))
        )
        self.variable("emulated_listener").value = ctypes.cast(listener, ctypes.c_void_p).value
        self.variable("emulated_skips").value = not run
        try:
            yield launches
        finally:
            self.variable("emulated_listener").value = self.variable("emulated_skips").value = 0

    def __getattr__(self, entry):
        def call(fields, host):
            self.variable("emulated_device").value = 0
            getattr(self.module, entry)(
                fields | engine.gpu_fields(device=1, stream=1234, capability=self.capability), host
            )

        return call


@cache
def load():
    return Emulator(os.environ.get("EMULATED_LIBRARY") or build())
