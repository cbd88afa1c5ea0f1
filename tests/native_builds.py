"""Builds of csrc/ that only the tests use. They are kept in build/emulation, under a hash of all that goes in.

`python -m tests.native_builds` makes the usual ones ahead of the tests. It needs pybind11, and not torch.
"""

import fcntl
import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMPILER = os.environ.get("CXX", "g++")
_MACROS = subprocess.run(f"{COMPILER} -march=native -dM -E - </dev/null", shell=True, capture_output=True).stdout
VECTORS = ("-mavx2", "-mfma", "-mf16c") if b"__AVX2__" in _MACROS else ()
EMULATION = ROOT / "tests/cuda/emulation"
SANITIZERS = ("-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all", "--param=asan-stack=0", "-g1")
# The CPU's paths whose special instructions can be spelled out, so that any processor runs the rest of their code.
SOFTWARE_PATHS = {
    "software-amx": ("-DFK_MATRIX_UNIT", "-DFK_SOFTWARE_MATRIX_UNIT"),
    "software-pairs": ("-DFK_SOFTWARE_PAIRS",),
}


def _compile(source, headers, flags):
    key = repr(
        (flags, COMPILER, sysconfig.get_config_var("EXT_SUFFIX"), [path.read_bytes() for path in [source, *headers]])
    )
    target = ROOT / "build/emulation" / f"{source.stem}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.o"
    pybind11 = importlib.util.find_spec("pybind11") or importlib.util.find_spec("torch")
    includes = [source.parents[1], Path(pybind11.origin).parent / "include", sysconfig.get_path("include")]
    command = [
        COMPILER,
        "-std=c++17",
        "-fPIC",
        "-fvisibility=hidden",
        *flags,
        *(f"-I{folder}" for folder in includes),
    ]
    return _make(target, [*command, "-x", "c++", "-c", source])


def _make(target, command):
    """Tests run in several processes. One makes the file, which appears only once it is whole, and the others wait."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            subprocess.run([*command, "-o", target.with_suffix(".partial")], check=True)
            target.with_suffix(".partial").rename(target)
    return target


def build(entry, shared_flags, flags, more_headers=()):
    """The library of a module. `shared_flags` also go to its bindings, which most changes leave as they are."""
    common = entry.parents[1] / "common"
    bindings_headers = [common / "bindings.h", common / "problem.h", *entry.parent.glob("permutations.h")]
    with ThreadPoolExecutor() as pool:
        bindings = pool.submit(_compile, entry.with_name("module.cpp"), bindings_headers, shared_flags)
        kernels = _compile(
            entry, sorted([*common.iterdir(), *entry.parent.iterdir(), *more_headers]), (*shared_flags, *flags)
        )
    library = kernels.with_name(f"{kernels.stem}-{bindings.result().stem}.so")
    return _make(library, [COMPILER, "-shared", *shared_flags, *flags, kernels, bindings.result()])


def build_alone(source, flags):
    """The library of one file, which may use csrc/common."""
    flags = ("-O3", f"-I{ROOT / 'csrc'}", *VECTORS, *flags)
    compiled = _compile(source, sorted((ROOT / "csrc/common").iterdir()), flags)
    return _make(compiled.with_suffix(".so"), [COMPILER, "-shared", compiled])


def load(name, library):
    spec = importlib.util.spec_from_file_location(name, library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build_software_path(name):
    flags = ("-O2", "-DFK_PATH=baseline", "-ffp-contract=fast", *VECTORS, *SOFTWARE_PATHS[name])
    return build(ROOT / "csrc/cpu/entry.cpp", ("-fopenmp",), flags)


@cache
def software_path(name):
    """A CPU module whose one path, `baseline`, is this one."""
    return load(f"{name}._fastkernels_cpu", build_software_path(name))


def build_emulation(sources=ROOT / "csrc", flags=()):
    names = ("-DFK_PATH=gpu", '-DFK_ARCHITECTURES="host"', '-DFK_TOOLKIT="none"')
    shared_flags = ("-fcf-protection=none", f"-I{EMULATION}", *names)
    return build(sources / "cuda/entry.cu", shared_flags, ("-O1", *flags), EMULATION.glob("*.h"))


def build_cublas():
    return build_alone(EMULATION / "cublas.cpp", ("-DFK_PATH=stand_in",))


if __name__ == "__main__":
    build_emulation()
    build_cublas()
    build_emulation(flags=SANITIZERS)
    for name in SOFTWARE_PATHS:
        build_software_path(name)
