"""The default gradient through the median, and derivatives beyond the first."""

import pytest
import torch

import fastkernels as fk
from fastkernels import reference
from tests.helpers import assert_close, assert_matches_reference, related, with_gradients

DEFAULTS = {
    "cka": fk.cka,
    "hsic": lambda x, y: fk.hsic(x, y, kernel="imq", sizes=[len(x) - 30, 30]),
    "variance": lambda x, y: fk.hsic_with_variance(x, y)[1],
    "matrix": lambda x, y: fk.cka_matrix([x], [y]),
    "loss": lambda x, y: fk.CKALoss(pool="tokens")(
        x.view(10, -1, x.shape[1]), y.view(10, -1, y.shape[1]), mask=torch.arange(len(x)).view(10, -1) % 4 > 0
    ),
    "labels": lambda x, y: fk.HSICLoss()(x, (y[:, 0] > 0).long()) + 0 * y.sum(),
}


@pytest.mark.parametrize("function", DEFAULTS.values(), ids=DEFAULTS)
def test_no_gradient_along_a_rescaling(target, tiles, function):
    x, y = related(100, 33, 3)
    _, *gradients = with_gradients(function, x + 5, y)
    for rows, gradient in zip((x, y), gradients, strict=True):
        assert (gradient * rows).sum().abs() <= 1e-4 * gradient.norm() * rows.norm()
    assert gradients[0].any()


def test_the_default_is_a_bandwidth_in_proportion_to_the_variance(target, tiles):
    x, y = related(290, 5, 3, torch.float64)

    def spelled_out(x, y):
        def sigma(rows):
            variance = rows.var(0).sum()
            return torch.pdist(rows.detach()).median() * (variance / variance.detach()).sqrt()

        return fk.cka(x, y, sigma=(sigma(x), sigma(y)))

    for actual, expected in zip(with_gradients(fk.cka, x, y), with_gradients(spelled_out, x, y), strict=True):
        assert_close(actual, expected, 1e-9)
    constant = with_gradients(lambda x: fk.cka(x, y, median_grad=False), x)[1]
    assert (constant * x).sum().abs() > 1e-3 * constant.norm() * x.norm()


def test_independent_rows_are_no_match():
    x, y = torch.randn(2, 64, 768)
    assert max(abs(value) for value in (fk.cka(x, y), fk.cka_matrix([x], [y])[0, 0], 1 - fk.CKALoss()(x, y))) < 0.1


SMOOTH = {
    "cka": lambda x, y, sigma: fk.cka(x, y, sigma=sigma),
    "median": lambda x, y, sigma: fk.hsic(x, y, scale=sigma, median_grad=True, sizes=[4, 5]),
    "variance": lambda x, y, sigma: fk.hsic_with_variance(x, y, sigma=sigma, kernel="imq")[1],
    "mmd": lambda x, y, sigma: fk.mmd(x[:, :2], y, sigma=sigma),
}


@pytest.mark.parametrize("function", SMOOTH.values(), ids=SMOOTH)
def test_second_derivatives_equal_finite_differences(device, function):
    inputs = [
        tensor.to(device).requires_grad_() for tensor in (*related(9, 3, 2, torch.float64), torch.tensor(1.3).double())
    ]
    assert torch.autograd.gradgradcheck(function, inputs, atol=1e-8, fast_mode=True)


def test_every_way_to_a_hessian(device):
    x, y = (rows.to(device) for rows in related(7, 2, 2, torch.float64))

    def loss(x):
        return fk.CKALoss()(x, y).square()

    with fk.use_backend("reference"):
        expected = torch.autograd.functional.hessian(loss, x)
    for hessian in (torch.func.hessian(loss), torch.func.jacrev(torch.func.grad(loss))):
        assert_close(hessian(x), expected, 1e-9)
    assert_close(torch.autograd.functional.hessian(loss, x), expected, 1e-9)
    assert_close(torch.func.jvp(loss, (x,), (x.sin(),))[1], (with_gradients(loss, x)[1] * x.sin()).sum(), 1e-9)


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1), (torch.float32, 1e4), (torch.bfloat16, 1)])
def test_a_gradient_penalty_stays_in_the_inputs_precision(device, dtype, scale, monkeypatch):
    x, y = (rows.to(device, dtype).view(8, 10, -1) for rows in related(80, 16, 4))
    mask, centre, seen = torch.arange(80, device=device).view(8, 10) % 7 > 0, reference.centre, set()

    def penalty(x):
        (gradient,) = torch.autograd.grad(fk.CKALoss(pool="tokens")(x, y, mask=mask), x, create_graph=True)
        return gradient.float().square().sum()

    with fk.use_backend("reference"):
        expected = with_gradients(penalty, (scale * x).double())[1]
    monkeypatch.setattr(
        reference, "centre", lambda kernel, unbiased: seen.add(kernel.dtype) or centre(kernel, unbiased)
    )
    assert_close(with_gradients(penalty, scale * x)[1], expected, 1e-3 if dtype == torch.float32 else 2e-2)
    assert seen == {torch.float32}


def test_first_derivatives_stay_native(monkeypatch):
    x, y = related(20, 3, 2)
    expected = with_gradients(fk.cka, x, y)[1]
    monkeypatch.setattr(reference, "dependence", lambda *_, **__: pytest.fail("the n×n matrices were made"))
    assert torch.equal(torch.func.grad(fk.cka)(x, y), expected)
    assert torch.equal(torch.autograd.grad(fk.cka(x.requires_grad_(), y), x, create_graph=True)[0], expected)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_is_right_or_refuses(backend):
    x, y = related(20, 3, 2, torch.float64)

    def penalty(function):
        def of(x):
            (gradient,) = torch.autograd.grad(function(x, y), x, create_graph=True)
            return (gradient * x).square().sum()

        return with_gradients(of, x)[1]

    torch.compiler.reset()
    try:
        found = penalty(torch.compile(fk.cka, backend=backend, fullgraph=True))
    except RuntimeError as error:
        assert "double backward" in str(error) or "create_graph" in str(error)
    else:
        assert_close(found, penalty(fk.cka), 1e-9)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("real", [9, 450])
def test_masked_tokens_in_feature_space(unbiased, real):
    x, y = (rows.view(6, 100, -1) for rows in related(600, 3, 2))
    loss, mask = (
        fk.CKALoss(kernel="linear", pool="tokens", unbiased=unbiased),
        (torch.randperm(600) < real).view(6, 100),
    )
    assert_matches_reference(lambda x, y: loss(x, y, mask=mask), x + 1000, y + 5)
