"""How cuBLAS is found, checked and called, and the stand-in for it."""

import ctypes
import math
import warnings

import pytest
import torch

import fastkernels as fk
from fastkernels._inputs.arguments import Request
from fastkernels._native import cublas, engine, ops
from tests.cuda import emulator
from tests.helpers import assert_close, assert_matches_reference, related

find_gemm = cublas.gemm_address.__wrapped__


@pytest.fixture
def library(emulated, monkeypatch):
    monkeypatch.setattr(engine, "LIBRARY_WORK", -math.inf)
    yield emulated
    emulated.product_factor.value = 1


def products_of_a_right_call(library):
    with library.recording() as (_, products):
        assert_matches_reference(fk.cka, *related(20, 4, 3))
    return len(products)


@pytest.mark.skipif(not torch.version.cuda, reason="needs a torch that was built for CUDA")
def test_torchs_own_copy_is_found():
    assert find_gemm() != 0


def test_without_cublas_our_own_product_serves(library, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    with pytest.warns(UserWarning, match="slower matrix product.*libcublas.so.99"):
        address = find_gemm()
    monkeypatch.setattr(cublas, "gemm_address", lambda: address)
    assert products_of_a_right_call(library) == 0
    x, labels = related(20, 4, 0)
    assert fk.fit_projection(x, labels, steps=1).weight.isfinite().all()


def test_it_is_checked_once_and_only_that_waits(library):
    cublas._verdicts.clear()
    for waits in (1, 0):
        with library.recording() as (launches, products):
            fk.cka(*related(20, 4, 3))
        assert [launch.kernel for launch in launches].count("cudaStreamSynchronize") == waits
        assert len(products) == 2 + waits


def test_a_wrong_product_is_not_used(library):
    cublas._verdicts.clear()
    library.product_factor.value = 1.001
    with pytest.warns(UserWarning, match="did not give the right product"):
        assert products_of_a_right_call(library) == 1
    with warnings.catch_warnings(action="error"):
        assert products_of_a_right_call(library) == 0


def test_nor_is_a_cublas_that_fails(library, monkeypatch):
    cublas._verdicts.clear()
    monkeypatch.setattr(torch.cuda, "current_blas_handle", lambda: emulator.HANDLE + 1)
    with pytest.warns(UserWarning, match="did not give the right product"):
        assert products_of_a_right_call(library) == 0


def test_a_capture_uses_only_a_checked_cublas(library, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert products_of_a_right_call(library) > 0
    cublas._verdicts.clear()
    assert products_of_a_right_call(library) == 0


def test_the_handle_is_fetched_for_each_call(library, monkeypatch):
    fk.cka(*related(20, 4, 3))
    monkeypatch.setattr(torch.cuda, "current_blas_handle", lambda: emulator.HANDLE + 1)
    with pytest.raises(RuntimeError, match="cuBLAS: a product failed with status 1"):
        fk.cka(*related(20, 4, 3))


UNMENDED = {
    "large mean": lambda x: x + 100,
    "repeated padding": lambda x: torch.where(torch.arange(len(x))[:, None] % 3 == 0, x[0], x),
    "ten tight classes": lambda x: x[torch.arange(len(x)) % 10] + 1e-3 * x,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("spoil", UNMENDED.values(), ids=UNMENDED)
@pytest.mark.parametrize("base", [0.0, 80.0], ids=["median", "sigma"])
def test_no_product_is_discarded(library, dtype, spoil, base):
    """Spoiling the products changes the distance of nearly every pair, so each tile came from them."""
    x = spoil(torch.randn(280, 40)).to(dtype)
    request = Request("centred", "rbf", False, [1.0], [base, 1.0], 0.0, None, False)
    right = ops.centred_kernel(x, None, *request)[0]
    library.product_factor.value = 1 + 2.0**-10
    spoiled = ops.centred_kernel(x, None, *request)[0]
    # Centring moves a tile that ignored the products too, but by a sum of a row's term and a column's.
    interactions = (right - spoiled).diff(dim=0).diff(dim=1).abs()
    assert all(
        interactions[row : row + 10, column : column + 10].mean() > 1e-6
        for row, column in [(0, 20), (0, 128), (128, 150), (128, 260), (0, 260)]
    )


@pytest.fixture
def gemm(library):
    """Calls the stand-in for (16, 32) · (32, 8), with some of its arguments changed."""
    a, b, out = torch.ones(2, 16, 32).half(), torch.ones(2, 32, 8).half(), torch.full((2, 16, 8), torch.nan)
    a[:, :, 0], a[:, :, 1:] = 2.0**12, 2.0**-16 * 1.5
    one, zero = (ctypes.byref(ctypes.c_float(number)) for number in (1, 0))

    def call(**changes):
        given = {"handle": emulator.HANDLE, "transpose_a": 0, "transpose_b": 0, "m": 8, "n": 16, "k": 32, "alpha": one}
        given |= {"a": b.data_ptr(), "a_type": 2, "lda": 8, "a_step": 256}
        given |= {"b": a.data_ptr(), "b_type": 2, "ldb": 32, "b_step": 512, "beta": zero}
        given |= {"c": out.data_ptr(), "c_type": 0, "ldc": 8, "c_step": 128, "count": 2, "compute": 68, "algorithm": -1}
        values = [changes[name](value) if name in changes else value for name, value in given.items()]
        return library.cublas.emulated_gemm(*(ctypes.c_long(at) if isinstance(at, int) else at for at in values)), out

    return call


def test_the_stand_in_rounds_towards_zero(gemm):
    """Each run of 16 terms adds about three quarters of the sum's last digit."""
    status, out = gemm()
    assert status == 0
    assert_close(out, torch.full_like(out, 2.0**12), 0)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("lda", -8),
        ("ldb", -8),
        ("ldc", -4),
        ("c_step", -8),
        ("a", 2),
        ("c_type", 2),
        ("compute", 2),
        ("transpose_a", 3),
    ],
)
def test_the_stand_in_refuses_what_cublas_would(gemm, name, change):
    assert gemm(**{name: lambda value: value + change})[0] != 0
