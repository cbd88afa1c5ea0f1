"""Each row of the table in docs/api.md, and the hard cases for float32."""

import math

import pytest
import torch

import fastkernels as fk
from fastkernels._native import engine
from tests.helpers import assert_close, assert_matches_reference, related, with_gradients

KERNELS = pytest.mark.parametrize("kernel", ["rbf", "imq", "linear", "energy"])


@pytest.fixture(params=["kept", "recomputed", "reference"])
def everywhere(request, target, monkeypatch):
    if request.param == "recomputed":
        monkeypatch.setattr(engine, "TILE_BUDGET", {"cpu": 0, "cuda": 0})
    with fk.use_backend("reference" if request.param == "reference" else "native"):
        yield


def test_small_exact_values(everywhere):
    assert_close(fk.hsic(torch.arange(5.0), torch.arange(5.0), kernel="linear"), 31 / 6, 1e-6)
    x, y = torch.arange(4.0), torch.tensor([0.0, 1, 1, 0])
    assert_close(fk.hsic(x, y, kernel="linear"), -5 / 12, 1e-6)
    assert_close(fk.cka(x, y, kernel="linear", unbiased=True), -0.693375, 2e-6)
    labels = torch.tensor([0] * 8 + [1] * 2)
    for y in (labels, labels.float(), labels.bool(), labels * 2**60):
        assert_close(fk.cka(torch.arange(10.0), y, unbiased=False), 0.482466, 2e-6)


@KERNELS
def test_shift_and_scale(everywhere, kernel):
    x, y = related(50, 8, 4)
    value, gradient = with_gradients(lambda x: fk.cka(x, y, kernel=kernel), x)
    assert_close(fk.cka(x + 1000, y, kernel=kernel), value, 1e-4)
    for factor in (1e9, 1e-9, 1e25, 1e-25):
        scaled = with_gradients(lambda x: fk.cka(x, y, kernel=kernel), x * factor)
        assert_close(scaled[0], value, 1e-5)
        assert_close(scaled[1] * factor, gradient, 1e-4)


@KERNELS
def test_duplicate_rows(target, tiles, kernel):
    x, y = related(70, 40, 4)
    x[10:] = x[10]  # most pairs, so a median that counted them would be zero
    assert_matches_reference(lambda x, y: fk.cka(x, y, kernel=kernel), x, y)


@KERNELS
@pytest.mark.parametrize("unbiased", [False, True])
def test_equal_rows_and_one_class(everywhere, kernel, unbiased):
    x = torch.randn(13, 5)
    for pair in ((x, x[:1].expand(13, 5)), (x[:1].expand(13, 5), x), (x, torch.full((13,), 3))):
        for function in (fk.cka, fk.hsic):
            results = with_gradients(lambda x, y, f=function: f(x, y, kernel=kernel, unbiased=unbiased), *pair)
            assert all((result == 0).all() for result in results)


@KERNELS
def test_one_shot(everywhere, kernel):
    x = torch.randn(13, 5)
    for y in (torch.arange(13), torch.eye(13)):
        assert fk.hsic(x, y, kernel=kernel) == 0
        assert fk.cka(x, y, kernel=kernel, unbiased=True) == 0
        search = fk.search_bandwidth(x, y, kernel=kernel)
        assert (search.scale, search.index) == (1, fk.DEFAULT_SCALES.index(1))
    assert fk.search_bandwidth(x, torch.arange(13), scales=[0.5, 2])[:2] == (1, -1)


@KERNELS
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_a_bad_row_spoils_its_item_alone(everywhere, kernel, bad, side):
    inputs = [rows.view(3, 9, -1) for rows in related(27, 4, 2)]
    clean = with_gradients(lambda x, y: fk.cka(x, y, kernel=kernel), *inputs)
    inputs[side][1, 5, 1] = bad
    for spoiled, expected in zip(with_gradients(lambda x, y: fk.cka(x, y, kernel=kernel), *inputs), clean, strict=True):
        assert spoiled[1].isnan().all()
        assert torch.equal(spoiled[::2], expected[::2])
    assert fk.search_bandwidth(*inputs, kernel=kernel).scale.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize("name", ["sigma", "scale"])
def test_a_bad_bandwidth_spoils_its_item_alone(everywhere, name):
    values = torch.tensor([1.5, 0, -1, math.nan, math.inf])
    result = fk.hsic(*related(40, 3, 0), sizes=[8] * 5, **{name: values})
    assert result.isnan().tolist() == [False, True, True, True, True]


@pytest.mark.parametrize("kernel", ["rbf", "imq"])
@pytest.mark.parametrize("scale", [0.02, 1e4, 1e12])
def test_narrow_and_wide_bandwidths(target, kernel, scale):
    assert_matches_reference(lambda x, y: fk.cka(x, y, kernel=kernel, scale=scale), *related(60, 4, 3))


def test_tight_clusters_far_apart(target, tiles):
    x, y = related(90, 30, 3)
    x[:15] += 3000
    with fk.use_backend("reference"):
        expected = fk.cka(x.double(), y.double())
    assert_close(fk.cka(x, y), expected, 1e-5)


def test_denormals_are_as_they_were():
    fk.cka(*related(300, 50, 3), scale=0.001)
    assert (torch.full((1 << 20,), 1e-38) / 4 > 0).all()


X, LABELS = torch.zeros(6, 3), torch.arange(6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fk.cka(X[:1], X[:1], unbiased=False), "at least 2 rows.*got 1"),
        (lambda: fk.hsic(X[:3], X[:3]), "at least 4 rows.*got 3"),
        (lambda: fk.cka(X, X[:5]), r"\(6,\).*\(5,\)"),
        (lambda: fk.cka(X, LABELS[:5]), r"\(6,\).*\(5,\)"),
        (lambda: fk.cka(X, X.long()), "y.float"),
        (lambda: fk.cka(X, X.to("meta")), "cpu.*meta"),
        (lambda: fk.cka(X, X, sigma=torch.ones((), device="meta")), "cpu.*meta"),
        (lambda: fk.cka(X.long(), X), "floating.*int64"),
        (lambda: fk.cka(X.tolist(), X), "tensor.*list"),
        (lambda: fk.cka(X[:, :0], X), "one feature"),
        (lambda: fk.cka(X.view(6, 3, 1, 1), X), r"flatten\(1\)"),
        (lambda: fk.cka(X, X, sizes=[3, 2]), "sum of 6.*got 5"),
        (lambda: fk.cka(X, X, sizes=[7, -1]), "at least 4.*got -1"),
        (lambda: fk.cka(X, X, sizes=[3.0, 3.0]), "whole numbers"),
        (lambda: fk.cka(X, X, sizes=6), "whole numbers"),
        (lambda: fk.cka(X[None], X[None], sizes=[6]), "2-D"),
        (lambda: fk.cka(X, X, sigma=0), "sigma.*> 0.*got 0"),
        (lambda: fk.cka(X, X, sigma=(1, 2, 3)), "pair"),
        (lambda: fk.cka(X, X, scale=math.nan), "scale.*nan"),
        (lambda: fk.cka(X, X, scale=torch.ones(2)), r"one value.*\(2,\)"),
        (lambda: fk.cka(X, X, kernel="gauss"), "rbf, imq, linear.*gauss"),
        (lambda: fk.search_bandwidth(X, X, scales=[]), "at least one"),
        (lambda: fk.search_bandwidth(X, X, scales=[1, -1]), "scales.*-1"),
        (lambda: fk.fit_projection(X, X), "integer class labels"),
        (lambda: fk.fit_projection(X, LABELS, steps=-1), "steps"),
        (lambda: fk.CKALoss()(X[None], X[None]), "batched=True"),
        (lambda: fk.CKALoss(reduction="max"), "reduction"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
