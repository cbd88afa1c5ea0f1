"""What only the emulation can show. The tests in tests/kernels also run on it, as the target `emulated-cuda`."""

import math
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

import fastkernels as fk
from fastkernels._native import engine
from tests import native_builds
from tests.cuda.every_kernel import run_all
from tests.helpers import related, with_gradients

PLANTED_CHECK = "every_order_of_threads and kept"


@pytest.mark.parametrize("target", ["emulated-cuda", "emulated-library"], indirect=True)
@pytest.mark.parametrize("tiles", ["kept", pytest.param("recomputed", marks=pytest.mark.slow)], indirect=True)
def test_every_order_of_threads_gives_the_same_bits(target, tiles, monkeypatch):
    x, y = related(150, 70, 5)
    runs = []
    for order in ("forward", "reverse", "random"):
        monkeypatch.setenv("EMULATION_ORDER", order)
        runs.append(run_all(x, y))
    assert all(all(map(torch.equal, runs[0], run)) for run in runs[1:])


def test_the_sanitizers_calls_reach_every_kernel(emulated, monkeypatch):
    defined = {
        name
        for file in (native_builds.ROOT / "csrc/cuda").iterdir()
        for name in re.findall(r"(\w+)\(FK_ARGUMENT", file.read_text())
    }
    with emulated.recording() as (launches, _):
        for work in (engine.LIBRARY_WORK, -math.inf):
            monkeypatch.setattr(engine, "LIBRARY_WORK", work)
            run_all(*related(150, 70, 5))
    assert defined | {"cudaMemsetAsync"} == {launch.kernel.split("<")[0] for launch in launches}
    stages = re.compile(r"^by_(?:warps|blocks)<(\w+)")
    built, launched = (
        {stage for name in names for stage in stages.findall(name)}
        for names in (emulated.kernel_names.values(), (launch.kernel for launch in launches))
    )
    assert built == launched and built


def test_a_ragged_batch_takes_the_launches_of_one_problem(emulated):
    x, y = related(128, 4, 3)

    def launches(sizes):
        with emulated.recording() as (found, _):
            with_gradients(lambda x: fk.cka(x, y, sizes=sizes), x)
        return len(found)

    assert launches(None) == launches([72, *[8] * 7]) == 10


@pytest.mark.slow
def test_more_sizes_than_one_launch_carries(emulated):
    sizes = [2, 3] * 500
    x = torch.randn(sum(sizes), 1, dtype=torch.float64)
    expected = torch.stack([part.var() ** 2 for part in x.split(sizes)])
    torch.testing.assert_close(fk.hsic(x, x, kernel="linear", unbiased=False, sizes=sizes), expected, rtol=1e-9, atol=0)


def run_tests_with(library, selection, sanitized):
    environment = {**os.environ, "EMULATED_LIBRARY": str(library)}
    if sanitized:
        runtimes = [
            subprocess.check_output([native_builds.COMPILER, f"-print-file-name={name}"], text=True).strip()
            for name in ("libasan.so", "libstdc++.so")
        ]
        environment |= {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-m", "pytest", "-xqs", "-p", "no:cacheprovider", "tests/kernels", "tests/cuda"]
    return subprocess.run(
        [*command, "-k", selection],
        cwd=native_builds.ROOT,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.slow
def test_under_address_sanitizer():
    """Every kernel once, and the sizes at the edges of tiles, slabs and lists."""
    edges = "tile_edges whole_tiles more_layers_than odd_and_even_covers several_panels too_few_rows".split()
    selection = f"emulated and (every_order_of_threads or {' or '.join(edges)})"
    run = run_tests_with(native_builds.build_emulation(flags=native_builds.SANITIZERS), selection, sanitized=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.slow
def test_with_no_fault_planted_the_same_check_passes():
    run = run_tests_with(native_builds.build_emulation(flags=("-O0",)), PLANTED_CHECK, sanitized=False)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "right", "wrong", "sanitized", "sign"),
    [
        ("product.cuh", "__syncthreads();  // the layers are free", "", False, "1 failed"),
        ("weights.cuh", "if (kPieces > 1) __syncthreads();", "", False, "1 failed"),
        ("product.cuh", "k < end ? source.fetch", "k <= end ? source.fetch", True, "AddressSanitizer"),
    ],
    ids=["barrier", "barrier of a tile kernel", "off-by-one"],
)
def test_a_planted_fault_is_caught(tmp_path, file, right, wrong, sanitized, sign):
    sources = shutil.copytree(native_builds.ROOT / "csrc", tmp_path / "csrc")
    planted = sources / "cuda" / file
    assert right in planted.read_text()
    planted.write_text(planted.read_text().replace(right, wrong))
    library = native_builds.build_emulation(sources, ("-O0", *native_builds.SANITIZERS * sanitized))
    run = run_tests_with(library, PLANTED_CHECK, sanitized)
    assert sign in run.stdout + run.stderr
