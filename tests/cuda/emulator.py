"""Builds csrc/cuda with the host compiler, and puts it where the CPU module would be."""

import ctypes
import hashlib
import importlib.util
import os
import re
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from fastkernels._native import engine

ROOT = Path(__file__).parents[2]
HEADERS = Path(__file__).parent / "emulation"
COMPILER = os.environ.get("CXX", "g++")
SANITIZERS = ("-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all", "--param=asan-stack=0", "-g1")


def _compile(source, sources, flags):
    """An object file, kept under a hash of all that goes into it."""
    inputs = sorted([*(sources / "common").iterdir(), *(sources / "cuda").iterdir(), *HEADERS.iterdir()])
    if source.name == "module.cpp":
        inputs = [source, sources / "common/bindings.h", sources / "common/problem.h"]
    key = repr((flags, COMPILER, sysconfig.get_config_var("EXT_SUFFIX"), [path.read_bytes() for path in inputs]))
    target = ROOT / "build/emulation" / f"{source.stem}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.o"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        pybind11 = importlib.util.find_spec("pybind11") or importlib.util.find_spec("torch")
        includes = [HEADERS, sources, Path(pybind11.origin).parent / "include", sysconfig.get_path("include")]
        command = [COMPILER, "-std=c++17", "-fPIC", "-fvisibility=hidden", "-fcf-protection=none", *flags]
        command += [
            "-DFK_PATH=gpu",
            '-DFK_ARCHITECTURES="host"',
            '-DFK_TOOLKIT="none"',
            *(f"-I{folder}" for folder in includes),
        ]
        _make(target, [*command, "-x", "c++", "-c", source])
    return target


def _make(target, command):
    """Tests run in several processes, so a file appears only once it is whole."""
    partial = target.with_suffix(f".{os.getpid()}.partial")
    subprocess.run([*command, "-o", partial], check=True)
    partial.rename(target)


def build(sources=ROOT / "csrc", flags=()):
    with ThreadPoolExecutor() as pool:
        bindings = pool.submit(_compile, sources / "cuda/module.cpp", sources, ())
        kernels = _compile(sources / "cuda/entry.cu", sources, ("-O1", *flags))
    library = kernels.with_name(f"{kernels.stem}-{bindings.result().stem}.so")
    if not library.exists():
        _make(library, [COMPILER, "-shared", *flags, kernels, bindings.result()])
    return library


class Launch(NamedTuple):
    kernel: str  # its name, with any template arguments
    blocks: int


class Emulator:
    """The emulated module. Each call names a device and a stream, which every launch checks."""

    def __init__(self, library):
        spec = importlib.util.spec_from_file_location("emulated._fastkernels_cuda", library)
        self.module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.module)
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
            getattr(self.module, entry)(fields | engine.gpu_fields(device=1, stream=1234), host)

        return call


@cache
def load():
    return Emulator(os.environ.get("EMULATED_LIBRARY") or build())
