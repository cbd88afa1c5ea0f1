"""The path `amx`, at the shapes that reach each of its parts. Any processor runs it through the software model."""

import pytest
import torch

import fastkernels as fk
from fastkernels._native import engine
from tests.conftest import TARGETS
from tests.helpers import assert_close, assert_matches_reference, related, with_gradients
from tests.kernels.test_half_precision import assert_accurate

on_the_unit = pytest.mark.parametrize("target", [name for name in TARGETS if name.endswith("amx")], indirect=True)


@on_the_unit
@pytest.mark.parametrize(("n", "d"), [(32, 32), (33, 47), (113, 97), (200, 1100), (97, 2500), (50, 20_011)])
def test_edges_depths_and_streamed_rows(target, tiles, n, d):
    x, y = related(n, d, 35)
    assert_matches_reference(fk.cka, x, y, tolerance=2e-5)
    assert_accurate(lambda x, y: fk.cka(x, y, unbiased=False), x.relu().bfloat16(), (y + 30).bfloat16())
    assert_accurate(lambda x, y: fk.cka(x, y, kernel="linear"), (x + 30).half(), y.half(), loss_scale=256.0)


@on_the_unit
@pytest.mark.parametrize(
    "fit",
    [fk.fit_projection, fk.fit_copa, lambda *task, steps: fk.fit_projection(*task, loss="centroid", steps=steps)],
    ids=["mokd", "copa", "pa"],
)
def test_heads(target, fit):
    labels = torch.arange(140) % 35
    x = (0.6 * torch.randn(35, 130)[labels] + torch.randn(140, 130)).relu()
    ours = fit(x, labels, steps=10)
    with fk.use_backend("reference"):
        exact = fit(x.double(), labels, steps=10)
    assert_close(ours.losses, exact.losses, 1e-4)
    assert_close(ours.weight - torch.eye(130), exact.weight - torch.eye(130), 1e-3)


@on_the_unit
def test_torch_may_use_the_unit_between_calls(target):
    x, y = related(300, 256, 64)
    before = with_gradients(fk.cka, x, y)
    torch.ones(50, 77).bfloat16() @ torch.ones(77, 33).bfloat16()
    assert all(map(torch.equal, with_gradients(fk.cka, x, y), before))


@on_the_unit
def test_products_are_split(target):
    """The product of two low pieces is left out. Here it is all that the true product has."""
    x = torch.zeros(64, 64)
    x[0, :3], x[1, :3] = torch.tensor([[1 + 2**-9, 1, 2**-8], [1 + 2**-9, -1, -1]])
    assert x[0] @ x[1] == 2**-18
    labels = torch.arange(64).clamp_min(1)  # so that HSIC is a multiple of that product
    assert fk.hsic(x.double(), labels, kernel="linear") > 0
    assert fk.hsic(x, labels, kernel="linear") == 0


@pytest.mark.skipif("amx" in TARGETS, reason="needs a machine without AMX")
def test_asking_for_a_missing_unit_gives_the_default_path(monkeypatch):
    x, y = related(40, 40, 3)
    expected = fk.cka(x, y)
    monkeypatch.setenv("FASTKERNELS_CPU", "amx")
    with pytest.warns(UserWarning, match=f"using {engine.load_module('cpu').PATHS[0]}"):
        assert fk.cka(x, y) == expected


@pytest.mark.parametrize(
    ("call", "path"),
    [
        (lambda: fk.cka(*related(448, 512, 512)), "amx"),
        (lambda: fk.cka(*related(96, 5000, 8)), "amx"),
        (lambda: fk.cka(*related(64, 512, 512)), "avx512"),
        (lambda: fk.cka(*related(2048, 8, 8)), "avx512"),
        (lambda: fk.fit_projection(*related(375, 512, 0)), "avx512"),
    ],
)
def test_by_default_the_unit_leaves_heads_and_small_problems(monkeypatch, call, path):
    paths = []
    monkeypatch.setattr(engine.load_module("cpu"), "PATHS", ("amx", "avx512"))
    monkeypatch.setattr(engine, "run_on_cpu", lambda *arguments: paths.append(arguments[-1]))
    monkeypatch.delenv("FASTKERNELS_CPU", raising=False)
    call()
    monkeypatch.setenv("FASTKERNELS_CPU", "amx")
    call()
    assert paths == [path, "amx"]
