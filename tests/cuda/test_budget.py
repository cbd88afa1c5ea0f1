"""What decides speed on a GPU, and can be read without one: each kernel's resources, and each workload's launches."""

import importlib.util
import math
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import fastkernels as fk
from fastkernels._inputs.arguments import Request
from fastkernels._native import engine, reductions
from tests.cuda import emulator

MULTIPROCESSORS, MEMORY = 132, 80 << 30  # of an H100


def cuobjdump(*options):
    """From the toolkit, or the copy that Triton ships."""
    module, triton = importlib.util.find_spec("_fastkernels_cuda"), importlib.util.find_spec("triton")
    shipped = [str(Path(triton.origin).parent / "backends/nvidia/bin")] if triton else []
    path = os.pathsep.join([*os.get_exec_path(), *shipped])
    if not (module and shutil.which("cuobjdump", path=path) and shutil.which("nvdisasm", path=path)):
        pytest.skip("needs the CUDA module, cuobjdump and nvdisasm")
    return subprocess.run(
        ["cuobjdump", *options, module.origin], env=os.environ | {"PATH": path}, capture_output=True, text=True
    ).stdout


def readable(listing):
    return re.sub(r"void |fk::(gpu::)?", "", subprocess.check_output(["c++filt"], input=listing, text=True))


def test_registers_spills_and_shared_memory():
    listing = readable(cuobjdump("--dump-resource-usage"))
    kernels = re.findall(r"Function (.*)\n\s*REG:(\d+) STACK:(\d+) SHARED:(\d+)", listing)
    assert len(kernels) == listing.count("Function") > 50
    for name, registers, stack, shared in kernels:
        # Two blocks of 256 threads fit a multiprocessor, but for float64 and rare work.
        runs_alone = re.search(r"double|WithVariance|^mend_|^settle_medians|^recount_distances|^by_blocks", name)
        assert int(registers) <= (255 if runs_alone else 128), name
        # A spill shows as stack. Only the kernels that make terms have any, for the arrays that a term is made of.
        assert int(stack) <= (512 if name.startswith(("settle_medians", "recount_distances")) else 0), name
        assert int(shared) <= 48 << 10, name  # which every GPU gives without being asked


@cache
def tile_kernels():
    """The instructions for sm_90 of each kernel that streams float tiles."""
    names = re.findall(
        r"Function (\w+(?:sum_tiles|write_weights|15count_distances)\w+):", cuobjdump("--dump-resource-usage")
    )
    if "90-real" not in engine.load_module("cuda").ARCHITECTURES:
        pytest.skip("the module was not built for sm_90")
    listing = readable(cuobjdump("--dump-sass", "--gpu-architecture", "sm_90", "--function", ",".join(set(names))))
    return {
        part.split("(Workspace")[0]: re.findall(r"/\*[0-9a-f]{4}\*/\s+(?:@\S+ )?(?!NOP)([A-Z][\w.]*)", part)
        for part in listing.split("Function : ")[1:]
    }


@pytest.mark.parametrize(
    "name",
    [
        "count_distances<float>",
        *(f"sum_tiles<{family}, (Pass)0, float>" for family in ("MedianRbf", "Rbf")),
        *(f"write_weights<{family}, {pieces}>" for family in ("MedianRbf", "Rbf") for pieces in (1, 2)),
    ],
)
def test_the_rbf_tile_kernels_stream(name):
    code = tile_kernels()[name]

    def count(pattern):
        return sum(bool(re.match(pattern, instruction)) for instruction in code)

    assert len(code) <= 2800
    assert count(r"LDG(?!.*128)") <= 16
    assert count("BAR") <= 3
    assert count(r"D(ADD|MUL|FMA|SETP)|.*F64") == 0
    # A run's loads, of one side or of two, are all issued before any arithmetic on them.
    steps = "".join("L" if re.match("LDG.*128", step) else "-" for step in code if re.match("LDG.*128|FFMA", step))
    assert "L" * (8 if name.startswith("count") else 16) in steps


class Work(NamedTuple):
    launches: list[emulator.Launch]  # of our own kernels
    products: list[emulator.Product]  # the calls to cuBLAS
    workspace: int

    def grids(self, *kernels):
        return [launch.blocks for launch in self.launches if launch.kernel.startswith(kernels)]

    def multiply_adds(self, is_gram):
        return sum(math.prod(product[1:5]) for product in self.products if product.is_gram == is_gram)


@pytest.fixture
def planned(monkeypatch):
    """What a call queues on an H100. Nothing runs, so inputs and workspace are never touched."""
    module, sizes = emulator.load().install(monkeypatch), []
    monkeypatch.setattr(engine, "tile_budget", lambda device: MEMORY // 16)
    monkeypatch.setattr(engine, "workspace", lambda size, device: sizes.append(size) or torch.empty(1))

    def plan(function, *inputs, **options):
        sizes.clear()
        with module.recording(run=False) as (launches, products):
            function(*inputs, **options)
        return Work(launches, products, max(sizes))

    return plan


def rows(n, d, dtype=torch.float32):
    return torch.empty(n, d, dtype=dtype, requires_grad=True), torch.empty(n, d, dtype=dtype)


def test_a_url_step_is_one_native_call(planned):
    work = planned(fk.cka, *rows(896, 512), sizes=[448, *[64] * 7])
    assert (len(work.launches), work.products) == (14, [])
    assert work.grids("store_own_tiles") == [8 * 12 * 4 * 2 * 4]  # four blocks to each patch of either side


def test_the_search_is_one_native_call(planned):
    work = planned(fk.search_bandwidth, torch.empty(375, 512), torch.arange(375))
    assert (len(work.launches), len(work.products)) == (13, 1)
    assert work.grids("sum_tiles") == [6 * 15] * 2  # a block for each tile and scale


def test_many_episodes_share_each_launch_and_product(planned):
    work = planned(fk.fit_projection, torch.empty(64 * 375, 512), torch.arange(64 * 375), sizes=[375] * 64, steps=40)
    assert len(work.launches) <= 3 + 23 * 40
    assert [(product.count, product.dtype) for product in work.products] == [(64, torch.float16)] * (8 * 40)
    assert min(work.grids("count_distances", "sum_tiles", "write_weights")) >= 2 * MULTIPROCESSORS


@pytest.mark.parametrize(
    ("n", "d", "dtype", "launches", "products", "megabytes"),
    [
        (448, 512, torch.float32, 16, 5, 11),
        (2048, 768, torch.bfloat16, 16, 3, 47),
        (4096, 4096, torch.bfloat16, 16, 3, 271),
        (4096, 4096, torch.float16, 16, 3, 271),
        (4096, 4096, torch.float32, 17, 11, 587),
        (8192, 1024, torch.bfloat16, 16, 3, 496),
        (8192, 64, torch.float32, 16, 6, 550),
        (16_384, 1024, torch.bfloat16, 16, 3, 1772),
    ],
    ids=str,
)
def test_kept_tiles_are_multiplied_once(planned, n, d, dtype, launches, products, megabytes):
    work = planned(fk.cka, *rows(n, d, dtype))
    assert (len(work.launches), len(work.products)) == (launches, products)
    assert {product.dtype for product in work.products} == {torch.float16}  # which the T4 has too
    pieces, padded = 3 if dtype == torch.float32 else 1, math.ceil(n / 128) * 128
    # Two triangles, with the corners of their bands, and one WX.
    assert work.multiply_adds(is_gram=True) <= pieces * padded * (padded + 512) * d
    assert work.multiply_adds(is_gram=False) == pieces * padded * padded * d
    assert work.workspace <= megabytes << 20
    family = "Rbf" if dtype == torch.float32 else "MedianRbf"
    assert len(work.grids(f"sum_tiles<{family}", f"write_weights<{family}")) == 2
    assert max(work.grids("mend_", "recount_", "write_exact", "pull_exact")) <= 4 * MULTIPROCESSORS


def test_one_episode_takes_no_launches_for_splitting(planned):
    work = planned(fk.fit_projection, torch.empty(375, 512), torch.arange(375), loss="centroid", steps=40)
    assert len(work.launches) == 3 + 9 * 40
    assert work.grids("sum_classes") == [6 * 8 * 4] * 40  # a warp for each class and each 128 columns


@pytest.mark.parametrize(("pool", "launches"), [("tokens", 21), ("mean", 21)])
def test_a_masked_loss_on_four_layers(planned, pool, launches):
    """Torch launches at most one kernel for each of its ops, which tests/kernels/test_tokens.py counts."""
    xs, ys = zip(*(rows(4096, 1024, torch.bfloat16) for _ in range(4)), strict=True)
    xs, ys = ([layer.view(8, 512, 1024) for layer in side] for side in (xs, ys))
    work = planned(lambda: fk.CKALoss(pool=pool)(xs, ys, mask=torch.ones(8, 512)).backward())
    assert len(work.launches) == launches
    assert len(work.products) == (9 if pool == "tokens" else 0)


@pytest.mark.parametrize(
    ("n", "d", "dtype", "products", "megabytes"),
    [
        (16_384, 1024, torch.bfloat16, 4, 218),
        (4096, 768, torch.bfloat16, 4, 49),
        (16_384, 1024, torch.float32, 9, 490),
        (1_000_000, 64, torch.float16, 4, 530),
    ],
    ids=str,
)
def test_the_linear_kernel_is_a_few_products(planned, n, d, dtype, products, megabytes):
    work = planned(fk.cka, *rows(n, d, dtype), kernel="linear")
    assert (len(work.launches), len(work.products)) == (12, products)
    assert {product.dtype for product in work.products} == {torch.float16}
    # Three blocks of C, and the gradient's two blocks of M in two pieces. Split rows make each of those three.
    assert (
        sum(math.prod(product[1:5]) for product in work.products)
        <= (15 if dtype == torch.float32 else 7) * n * (d + 8) ** 2
    )
    assert work.workspace <= megabytes << 20


def test_the_linear_kernel_takes_tiles_where_rows_are_few(planned):
    assert planned(fk.cka, *rows(1024, 4096, torch.bfloat16), kernel="linear").grids("sum_tiles")


def test_a_matrix_of_layers_is_one_native_call(planned):
    layers = [torch.empty(1024, 768, dtype=torch.bfloat16) for _ in range(24)]
    work = planned(fk.cka_matrix, layers[:12], layers[12:])
    assert (len(work.launches), [product.count for product in work.products]) == (13, [24] * 8)


def test_resamples_are_drawn_on_the_device_and_multiplied_by_the_library(planned):
    x, request = torch.empty(20_000, 384), Request("hsic", "rbf", True, [1.0], [0.0, 1.0], 0.0, None, False)
    work = planned(lambda: reductions.quadratic_forms(x, None, reductions.resamples(x, 1000, 10_000, 0, 0), request))
    assert (len(work.launches), len(work.products)) == (16, 5)
    assert not work.grids("multiply_vectors")
    assert work.multiply_adds(is_gram=False) <= 20_500**2 * 1000  # a triangle, in two pieces


def test_neighbours_multiply_once_and_fill_the_gpu(planned):
    work = planned(reductions.neighbours, torch.empty(40_000, 1024), 5, 20_000)
    assert (len(work.launches), len(work.products)) == (7, 1)
    assert work.grids("meet_neighbours") == [1250] * 2


@pytest.mark.parametrize(("mean", "dtypes"), [(0.3, {torch.float16}), (100, set())])
def test_kid_is_split_unless_its_mean_is_large(planned, mean, dtypes):
    work = planned(fk.kid, *(torch.randn(2, 1000, 2048) + mean))
    assert {product.dtype for product in work.products} == dtypes


def test_a_given_bandwidth_reads_the_tiles_twice(planned):
    work = planned(fk.cka, *rows(8192, 1024, torch.bfloat16), sigma=3.0)
    assert (len(work.launches), len(work.products)) == (12, 3)
    assert not work.grids("count_distances")


def test_tf32_spares_a_product(planned, monkeypatch):
    monkeypatch.setattr(engine, "allows_tf32", lambda: True)
    assert planned(fk.cka, *rows(4096, 4096)).multiply_adds(is_gram=False) == 2 * 4096**3


@pytest.mark.parametrize(
    ("n", "launches", "products", "megabytes"), [(32_768, 171, 128, 819), (131_072, 651, 512, 3061)], ids=str
)
def test_slabs_are_multiplied_three_times(planned, n, launches, products, megabytes):
    work = planned(fk.cka, *rows(n, 768, torch.bfloat16))
    assert (len(work.launches), len(work.products)) == (launches, products)
    assert work.multiply_adds(is_gram=True) == 3 * n * (n + 4096) * 768
    assert work.multiply_adds(is_gram=False) == n * (n + 4096) * 768
    assert work.workspace <= megabytes << 20 <= MEMORY // 16


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 1024), (torch.bfloat16, 4096)])
def test_no_sum_is_too_long(planned, dtype, most):
    """A split product's two small terms come first, in the same sum."""
    n, d = 9000, 10_000
    work, small = planned(fk.cka, *rows(n, d, dtype)), 2 * d * (dtype == torch.float32)
    depths = [product.depth for product in work.products if product.is_gram]
    assert depths[0] == small + most and all(depth in (small + most, most, d % most) for depth in depths)
    if dtype == torch.float32:
        assert [product.depth for product in work.products if not product.is_gram][2:] == [4096, 4096, 896]


@pytest.mark.parametrize("d", [65_536, 200_000])
def test_few_wide_rows_fill_the_gpu(planned, d):
    work = planned(fk.cka, *rows(64, d, torch.bfloat16))
    assert (len(work.launches), work.products) == (10, [])
    assert min(work.grids("store_own_tiles", "find_extents", "pull_exact_tiles")) >= 2 * MULTIPROCESSORS
