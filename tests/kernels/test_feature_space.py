"""Linear CKA and HSIC with many more rows than columns, against the reference's n×n matrices."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastkernels as fk
from tests.conftest import TARGETS
from tests.helpers import assert_close, assert_matches_reference, related, with_gradients

# A GPU takes feature space only with the library.
in_feature_space = pytest.mark.parametrize(
    "target", [name for name in TARGETS if not name.endswith("cuda")], indirect=True
)


def linear(function=fk.cka, **options):
    return lambda x, y: function(x, y, kernel="linear", **options)


def with_rows(x, rows, values):
    x = x.clone()
    x[rows] = values
    return x


@in_feature_space
@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("function", [fk.cka, fk.hsic])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_values_and_gradients(target, function, unbiased, dtype):
    x, y = related(301, 13, 3, dtype)
    assert_matches_reference(linear(function, unbiased=unbiased), x.relu() + 9, y)


@in_feature_space
@pytest.mark.parametrize("function", [fk.cka, fk.hsic])
@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16,) * 2, (torch.float16, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_halves_of_several_panels(target, function, dtypes):
    x, y = (rows.to(dtype) for rows, dtype in zip(related(700, 100, 107), dtypes, strict=True))
    found = with_gradients(lambda x, y: 256 * linear(function)(x, y), x.relu(), y)
    with fk.use_backend("reference"):
        exact = with_gradients(lambda x, y: 256 * linear(function)(x, y), x.relu().double(), y.double())
    for actual, expected, tolerance in zip(found, exact, (1e-4, 4e-3, 4e-3), strict=True):
        assert_close(actual, expected, tolerance)


HEAVY = {
    "one activation": lambda x, y: (with_rows(x, (5, 0), 1e6), y),
    "one row of each": lambda x, y: (with_rows(x, 5, 1e5 * x[5]), with_rows(y, 9, 1e3 * y[9])),
    "the same row": lambda x, y: (with_rows(x, 5, 1e4 * x[5]), with_rows(y, 5, 1e4 * y[5])),
    "a ladder": lambda x, y: (with_rows(x, slice(6), x[:6] * torch.logspace(1, 4, 6)[:, None]), y),
    "more than its places": lambda x, y: (with_rows(x, (slice(0, None, 10), 2), 3000.0), y),
    "mostly zeros": lambda x, y: (x * (torch.arange(len(x)) % 5 == 0)[:, None], y),
}


@in_feature_space
@pytest.mark.parametrize("spoil", HEAVY.values(), ids=HEAVY)
def test_heavy_rows(target, spoil):
    x, y = spoil(*related(260, 9, 5))
    for function, unbiased in ((fk.cka, True), (fk.hsic, True), (fk.cka, False)):
        if unbiased or spoil is not HEAVY["the same row"]:  # whose biased CKA is 1, with no gradient to speak of
            assert_matches_reference(linear(function, unbiased=unbiased), x, y)
    with fk.use_backend("reference"):
        exact = linear()(x.bfloat16().double(), y.bfloat16().double())
    assert_close(linear()(x.bfloat16(), y.bfloat16()), exact, 1e-4)


@in_feature_space
def test_any_size_of_number_and_nothing_to_measure(target):
    x, y = related(200, 5, 3)
    for moved in (x + 1000, x * 1e30, x * 1e-30):
        assert_matches_reference(linear(), moved, y)
    for flat in (x * 0 + 0.1, with_rows(x * 0, 3, 1.0), torch.eye(200)[:, :12]):
        assert not any(result.any() for result in with_gradients(linear(), flat, y))
    found = with_gradients(linear(), torch.stack([with_rows(x, (7, 1), torch.inf), x]), torch.stack([y, y]))
    assert all(result[0].isnan().all() and result[1].isfinite().all() for result in found)


@in_feature_space
def test_batches_and_masked_layers(target, tiles):
    x, y = related(600, 6, 3)
    assert_matches_reference(linear(sizes=[350, 240, 10]), x, y)
    assert_matches_reference(linear(fk.hsic), x.view(2, 300, 6), y.view(2, 300, 3))
    loss, x, y = fk.CKALoss(kernel="linear", pool="tokens"), x.view(6, 100, 6), y.view(6, 100, 3)
    for real in (3, 9, 450):
        mask = (torch.randperm(600) < real).view(6, 100)
        spoiled = (x + 1000).where(mask[..., None], torch.nan)
        assert_matches_reference(lambda x, y, mask=mask: loss([x, x[..., :2]], [y, y], mask=mask), spoiled, y)


@given(st.integers(600, 1500), st.integers(1, 130), st.integers(1, 130), st.sampled_from([1, 2, 5]), st.booleans())
def test_any_shape_on_any_number_of_threads(n, x_width, y_width, threads, is_cka):
    (x, y), before = related(n, x_width, y_width), torch.get_num_threads()

    def from_covariances(x, y):
        x, y = x - x.mean(0), y - y.mean(0)
        return (x.T @ y).square().sum() / ((x.T @ x).norm() * (y.T @ y).norm() if is_cka else (n - 1) ** 2)

    torch.set_num_threads(threads)
    try:
        found = with_gradients(linear(fk.cka if is_cka else fk.hsic, unbiased=False), x, y)
    finally:
        torch.set_num_threads(before)
    for actual, expected in zip(found, with_gradients(from_covariances, x.double(), y.double()), strict=True):
        assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("unbiased", [False, True])
def test_second_derivatives(unbiased):
    def penalty(x, y):
        (gradient,) = torch.autograd.grad(linear(unbiased=unbiased)(x, y), x, create_graph=True)
        return gradient.square().sum()

    x, y = related(200, 4, 3, torch.float64)
    assert_matches_reference(penalty, x, y)
    assert_matches_reference(penalty, with_rows(x, (5, 0), 1e4), y, tolerance=1e-6)


def test_time_and_memory_are_linear_in_the_rows():
    """An n×n matrix would take 160 GB here."""
    x, y = related(200_000, 2, 1)
    value = fk.cka(x.requires_grad_(), y, kernel="linear")
    torch.autograd.grad(value, x, create_graph=True)[0].square().sum().backward()
    x, y = x.detach().double() - x.detach().mean(0), y.double() - y.mean(0)
    assert_close(value, (x.T @ y).square().sum() / ((x.T @ x).norm() * (y.T @ y).norm()), 1e-4)
