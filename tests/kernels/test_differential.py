"""Inputs on which a Gram product or a narrow operand is at its worst, on every path, against the float64 reference."""

from functools import cache
from itertools import product

import pytest
import torch

import fastkernels as fk
from tests.helpers import assert_close, with_gradients

N = 140
LABELS = torch.arange(N) % 10


def with_teacher(x, shown=None):
    """x, and a y that depends on it, or on what is `shown` of it."""
    shown = x if shown is None else shown
    return x, (shown @ torch.randn(x.shape[1], 24) / x.shape[1] ** 0.5).tanh() + 0.3 * torch.randn(N, 24)


def near_match():
    x = torch.randn(N, 4096).relu()
    return x, x + 0.05 * torch.randn_like(x)


def tight_classes():
    return torch.randn(10, 512)[LABELS] + 0.01 * torch.randn(N, 512)


def massive_columns():
    x, columns = torch.randn(N, 200), torch.arange(200)
    return with_teacher(x * (1 + 300 * (columns % 50 == 0)) + 1000 * (columns == 1), x)


def far_row():
    x = torch.randn(N, 100)
    return with_teacher(x * (1 + 1e6 * (torch.arange(N)[:, None] == 3)), x)


INPUTS = {
    "near match": near_match,
    "labels": lambda: (torch.randn(N, 300).relu() + 0.3 * torch.randn(10, 300)[LABELS], LABELS),
    "ten tight classes": lambda: with_teacher(tight_classes()),
    "ten tight classes and their labels": lambda: (tight_classes(), LABELS),
    "massive columns": massive_columns,
    "a row 1e6 times the rest": far_row,
}
FUNCTIONS = {
    "cka": fk.cka,
    "hsic": fk.hsic,
    "narrow": lambda x, y: fk.hsic(x, y, scale=0.2),
    "imq": lambda x, y: fk.cka(x, y, kernel="imq"),
    "linear": lambda x, y: fk.cka(x, y, kernel="linear"),
}


@cache
def case(name, dtype):
    """The input, and each function's exact value and gradient in x. They are made on the CPU, once for all paths."""
    with torch.device("cpu"), torch.random.fork_rng([]):
        torch.manual_seed(0)
        x, y = (rows.to(dtype) if rows.is_floating_point() else rows for rows in INPUTS[name]())
        widened = y.double() if y.is_floating_point() else y
        with fk.use_backend("reference"):
            return x, y, {key: with_gradients(lambda x, f=f: f(x, widened), x.double()) for key, f in FUNCTIONS.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", INPUTS)
def test_the_bounds_hold(target, name, dtype):
    x, y, exact = case(name, dtype)
    device = torch.empty(0).device
    half_value = 5e-4 if target.startswith(("emulated", "gpu")) else 1e-4
    bounds = (1e-4, 1e-4) if dtype == torch.float32 else (half_value, 1e-2)
    for key, function in FUNCTIONS.items():
        found = with_gradients(lambda x, f=function: f(x, y.to(device)), x.to(device))
        errors = [
            ((ours.cpu() - right).norm() / right.norm()).item() for ours, right in zip(found, exact[key], strict=True)
        ]
        assert errors[0] <= bounds[0] and errors[1] <= bounds[1], key


def halves(function):
    return lambda x, y, **options: function(x[::2], 2 * x[1::2], **options)


OPERATIONS = {
    "cka": fk.cka,
    "biased cka": lambda x, y, **options: fk.cka(x, y, unbiased=False, **options),
    "hsic": fk.hsic,
    "variance": lambda x, y, **options: fk.hsic_with_variance(x, y, **options)[1],
    "mmd": halves(fk.mmd),
    "masked loss": lambda x, y, **options: fk.CKALoss(pool="tokens", outliers=None, **options)(
        x[None], y[None], mask=torch.arange(len(x), device=x.device)[None] != 5
    ),
    "matrix": lambda x, y, **options: fk.cka_matrix([x.detach()], [y], **options),
    "independence": lambda x, y, **options: fk.independence_test(x, y, permutations=1, **options).statistic,
    "two samples": lambda x, y, **options: halves(fk.two_sample_test)(x, y, permutations=1, **options).statistic,
}
KERNELS = {name: {"kernel": name} for name in ("rbf", "imq", "linear", "polynomial", "energy")} | {
    "wide": {"scale": 1e4}
}


def assert_bounds_with_a_far_row(operation, kernel, factor, dtype, half_value=1e-4):
    x = torch.randn(60, 20)
    y = (x[:, :4].tanh() + 0.3 * torch.randn(60, 4)).to(dtype)
    x = (x * (1 + factor * (torch.arange(60)[:, None] == 2))).to(dtype)

    def value_and_gradient(x, y):
        value = torch.as_tensor(OPERATIONS[operation](x.requires_grad_(), y, **KERNELS[kernel]), dtype=torch.float64)
        return [value, *torch.autograd.grad(value, x)] if value.requires_grad else [value]

    with fk.use_backend("reference"):
        exact = value_and_gradient(x.double(), y.double())
    if exact[0].abs() > 1e37:  # the polynomial kernel's variance, which float32 can't hold
        return
    bounds = (1e-2, 1e-2) if operation == "variance" else (1e-4, 1e-4) if dtype == torch.float32 else (half_value, 1e-2)
    for ours, right, bound in zip(value_and_gradient(x, y), exact, bounds, strict=False):
        # A far row so rules a biased polynomial CKA that the gradient is under float64's rounding of the value.
        rounding = 1e-16 * exact[0].abs()
        assert (ours - right).norm() <= bound * right.norm() + rounding, (operation, factor, dtype)


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_operation_bears_a_far_row(kernel):
    for operation, factor, dtype in product(OPERATIONS, (1e2, 1e4, 1e6), (torch.float32, torch.bfloat16)):
        assert_bounds_with_a_far_row(operation, kernel, factor, dtype)


@pytest.mark.parametrize("kernel", ["energy", "wide"])
def test_a_far_row_on_every_path(target, kernel):
    for factor, dtype in ((5, torch.float32), (1e2, torch.bfloat16), (1e6, torch.float32)):
        assert_bounds_with_a_far_row("cka", kernel, factor, dtype, half_value=5e-4)


def test_the_energy_kernel_bears_a_fill_value():
    x, y = with_teacher(torch.randn(N, 3))
    near, far = x.clone(), x.clone()
    near[0, 0], far[0, 0] = 1e7, 1e20
    with fk.use_backend("reference"):
        exact = fk.cka(near, y, kernel="energy")
    assert_close(fk.cka(far, y, kernel="energy"), exact, 1e-4)
    assert_close(torch.func.vmap(lambda rows: fk.cka(rows, y, kernel="energy"))(far[None])[0], exact, 1e-4)
