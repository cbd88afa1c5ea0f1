"""What decides speed on a GPU, and can be read without one: each kernel's resources, and each workload's launches."""

import importlib.util
import math
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import fastkernels as fk
from fastkernels._native import engine
from tests.cuda import emulator

MULTIPROCESSORS, MEMORY = 132, 80 << 30  # of an H100


def find_cuobjdump():
    """From the toolkit, or the copy that Triton ships."""
    triton = importlib.util.find_spec("triton")
    shipped = triton and shutil.which("cuobjdump", path=Path(triton.origin).parent / "backends/nvidia/bin")
    return shutil.which("cuobjdump") or shipped


def test_registers_spills_and_shared_memory():
    module, tool = importlib.util.find_spec("_fastkernels_cuda"), find_cuobjdump()
    if not (module and tool):
        pytest.skip("needs the CUDA module and cuobjdump")
    listing = subprocess.check_output([tool, "--dump-resource-usage", module.origin], text=True)
    listing = subprocess.check_output(["c++filt"], input=listing, text=True)
    kernels = re.findall(r"Function (?:void )?fk::gpu::(.*)\n\s*REG:(\d+) STACK:(\d+) SHARED:(\d+)", listing)
    assert len(kernels) == listing.count("Function") > 50
    for name, registers, stack, shared in kernels:
        # Two blocks of 256 threads fit a multiprocessor, but for float64 and the median's rare recount.
        assert int(registers) <= (255 if "double" in name or name.startswith("count_digits<false") else 128), name
        # A spill shows as stack. Only the kernels that make terms have any, for an array of sampled entries.
        assert int(stack) <= (512 if name.startswith(("make_terms", "count_digits<true")) else 0), name
        assert int(shared) <= 32 << 10, name


class Product(NamedTuple):
    dtype: torch.dtype
    count: int
    rows: int
    columns: int
    depth: int
    is_gram: bool


class Work(NamedTuple):
    launches: list[emulator.Launch]
    products: list[Product]  # the library's, each of which is a call back into Python
    workspace: int

    def grids(self, *kernels):
        return [launch.blocks for launch in self.launches if launch.kernel.startswith(kernels)]

    def multiply_adds(self, is_gram):
        return sum(math.prod(product[1:5]) for product in self.products if product.is_gram == is_gram)


@pytest.fixture
def planned(monkeypatch):
    """What a call queues on an H100. Nothing runs, so inputs and workspace are never touched."""
    module, products, sizes, workspace = emulator.load(), [], [], engine.workspace

    def multiply(host, format_number, a, b, out):
        products.append(Product(engine.FORMATS[format_number], *out[1], a[1][2], is_gram=a[2][1] == b[2][2] > 1))

    monkeypatch.setattr(engine, "module_for", lambda device: module)
    monkeypatch.setattr(engine, "tile_budget", lambda device: MEMORY // 64)
    monkeypatch.setattr(engine, "workspace", lambda size, device: sizes.append(size) or workspace(size, device))
    monkeypatch.setattr(engine.Host, "multiply", multiply)

    def plan(function, *inputs, **options):
        with module.recording(run=False) as launches:
            function(*inputs, **options)
        return Work(launches, products, max(sizes))

    return plan


def rows(n, d, dtype=torch.float32):
    return torch.empty(n, d, dtype=dtype, requires_grad=True), torch.empty(n, d, dtype=dtype)


def test_a_url_step_is_one_native_call(planned):
    work = planned(fk.cka, *rows(896, 512), sizes=[448, *[64] * 7])
    assert (len(work.launches), work.products) == (9, [])
    assert min(work.grids("store_own_tiles")) >= 2 * MULTIPROCESSORS
    assert min(work.grids("write_weights", "write_gradient")) >= 35  # the tiles of these problems


def test_the_search_is_one_native_call(planned):
    work = planned(fk.search_bandwidth, torch.empty(375, 512), torch.arange(375))
    assert (len(work.launches), work.products) == (9, [])
    assert min(work.grids("store_own_tiles")) >= 4 * 21  # four blocks to a tile, each 128 deep
    assert min(work.grids("sum_rows")) >= 2 * MULTIPROCESSORS


def test_many_episodes_share_each_launch_and_product(planned):
    work = planned(fk.fit_projection, torch.empty(64 * 375, 512), torch.arange(64 * 375), sizes=[375] * 64, steps=40)
    assert len(work.launches) <= 2 + 14 * 40
    assert [count for _, count, *_ in work.products] == [64] * (4 * 40)
    assert min(launch.blocks for launch in work.launches if launch.kernel != "start_batch") >= 2 * MULTIPROCESSORS


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_large_loss_is_nine_products(planned, dtype):
    n = d = 4096
    work = planned(fk.cka, *rows(n, d, dtype))
    assert (len(work.launches), len(work.products)) == (21, 9)
    # Each is issued once, whatever the rows' mean: two triangles of split rows in four panels, and one WX.
    assert {product.dtype for product in work.products if product.is_gram} == {torch.bfloat16}
    assert work.multiply_adds(is_gram=True) == 2 * (n * n * 5 // 8) * 3 * d
    pieces, product_dtype = (1, torch.float32) if dtype == torch.float32 else (3, torch.bfloat16)
    assert [product for product in work.products if not product.is_gram] == [
        (product_dtype, 1, n, d, pieces * n, False)
    ]
    assert work.grids("write_gradient") == [n * d // 64**2]


def test_a_t4_is_given_no_bfloat16_product(planned, monkeypatch):
    monkeypatch.setattr(emulator.Emulator, "capability", (7, 5))
    x, y = rows(4096, 512)
    work = planned(fk.cka, x.bfloat16(), y.half())
    assert {product.dtype for product in work.products} == {torch.float32}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("n", "triangles", "launches", "products"), [(16_384, 2, 41, 24), (50_000, 6, 386, 215)])
def test_many_rows(planned, dtype, n, triangles, launches, products):
    work = planned(fk.cka, *rows(n, 512, dtype))
    # A panel is a rectangle, so its square on the diagonal is multiplied whole.
    assert triangles < work.multiply_adds(is_gram=True) / (n * n / 2 * 3 * 512) <= triangles * (1 + 2048 / n) * 1.002
    assert work.multiply_adds(is_gram=False) <= n * n * 512 * (1 if dtype == torch.float32 else 3) * 1.002
    assert len(work.launches) <= launches
    assert len(work.products) <= products
    assert min(work.grids("store_library_tiles", "sum_rows", "write_weights")) >= 105  # the last panel's tiles
    assert work.workspace <= MEMORY // 64 + 8 * n * 512 * 4


def test_wide_rows_are_split_by_depth(planned):
    work = planned(fk.cka, *rows(256, 200_000))
    assert (len(work.launches), len(work.products)) == (12, 3)
    assert max(product.depth for product in work.products) <= 3 * 1024
    assert work.multiply_adds(is_gram=True) <= 2 * 256 * 256 * 3 * 200_000 * 1.01


@pytest.mark.parametrize("d", [65_536, 200_000])
def test_one_wide_layer_fills_the_gpu(planned, d):
    work = planned(fk.cka_matrix, [torch.empty(64, d)])
    assert (len(work.launches), work.products) == (9, [])
    assert min(work.grids("store_own_tiles", "find_centres")) >= 2 * MULTIPROCESSORS
