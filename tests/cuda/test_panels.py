"""The driver that hands large products to the library, at sizes that need several panels, chunks and groups."""

import pytest
import torch

import fastkernels as fk
from fastkernels._native import engine
from tests.conftest import TARGETS
from tests.helpers import assert_close, assert_matches_reference, related, with_gradients
from tests.kernels.test_half_precision import assert_accurate

pytestmark = pytest.mark.parametrize("target", [name for name in TARGETS if name.endswith("-panels")], indirect=True)
TILE_BYTES = 2 * 64 * 64 * 4  # of both sides


@pytest.fixture
def budget(monkeypatch):
    return lambda tiles: monkeypatch.setattr(engine, "TILE_BUDGET", dict.fromkeys(("cpu", "cuda"), tiles * TILE_BYTES))


@pytest.mark.parametrize("tiles", [1000, 30])
def test_several_panels(target, budget, tiles):
    budget(tiles)
    x, y = related(590, 9, 3)
    assert_matches_reference(lambda x, y: fk.cka(x, y, median_grad=True), x, y)
    assert_accurate(fk.cka, x.relu().bfloat16(), y.half())


@pytest.mark.parametrize("problems", [1, 3])
def test_depth_in_chunks(target, problems):
    x, y = (each.view(problems, 9, -1) for each in related(9 * problems, 2 * 4096 + 5, 3))
    assert_matches_reference(fk.cka, x, y)
    assert_accurate(fk.cka, x.bfloat16(), y)


def test_groups_of_every_kind(target, budget, monkeypatch):
    """Small problems together, equal ones in the library's batch, and one beyond the budget."""
    budget(6)
    monkeypatch.setattr(engine, "LIBRARY_WORK", 50_000.0)
    sizes = [5, 9, 70, 70, 70, 200, 6, 6]
    x, y = related(sum(sizes), 8, 2)
    scale = torch.rand(len(sizes)) + 0.5
    assert_matches_reference(lambda x, y, scale: fk.cka(x, y, scale=scale, sizes=sizes), x, y, scale)


def test_halves_with_a_large_mean_beside_others(target):
    x, y = (each.view(3, 40, -1) for each in related(120, 30, 4))
    x[1] += 200
    assert_accurate(fk.cka, x.half(), y.half(), loss_scale=100.0)


def test_tf32_follows_torch(target):
    x, y = related(130, 64, 8)
    full = with_gradients(fk.cka, x.relu(), y)
    switch = torch.backends.cuda.matmul
    previous, switch.fp32_precision = switch.fp32_precision, "tf32"
    try:
        rounded = with_gradients(fk.cka, x.relu(), y)
    finally:
        switch.fp32_precision = previous
    assert not torch.equal(rounded[1], full[1])
    assert_close(rounded[0], full[0], 1e-4)
    assert_close(rounded[1], full[1], 1e-2)
