"""The documented bounds, for each operation × kernel × format × path, against the float64 reference."""

from functools import cache

import pytest
import torch

import fastkernels as fk
from fastkernels._inputs.arguments import KERNELS
from tests.helpers import assert_close, related, with_gradients

FORMATS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
FEATURES = {
    "normal": lambda x: x,
    "relu": torch.relu,
    "large-mean": lambda x: x + 30,
    "two-clusters": lambda x: x + 20 * (torch.arange(len(x))[:, None] % 2),
}
OPERATIONS = {
    "cka": lambda x, y, **options: fk.cka(x, y, unbiased=False, **options),
    "unbiased-cka": lambda x, y, **options: fk.cka(x, y, unbiased=True, **options),
    "wide-hsic": lambda x, y, **options: fk.hsic(
        x, y, **options, **({} if "linear" in options.values() else {"scale": 1e4})
    ),
    "hsic-with-labels": lambda x, y, **options: fk.hsic(x, (y[:, 0] > 0).long(), **options) + 0 * y[0, 0],
    "power": lambda x, y, **options: fk.search_bandwidth(x, y, scales=[0.25, 2], **options).power,
    "mmd": lambda x, y, **options: fk.mmd(x[::2], x[1::2].roll(1, 1) * 2, **options) + 0 * y[0, 0],
    "unequal-mmd": lambda x, y, **options: fk.mmd(x[5:], x[:5] * 2, **options) + 0 * y[0, 0],
}
N, WIDTH = 131, 100


@cache
def case(operation, kernel, dtype, features):
    """The function, its input, and its exact value and gradients. They are made on the CPU, once for all paths."""

    def function(x, y):
        return OPERATIONS[operation](x, y, kernel=kernel)

    with torch.device("cpu"), torch.random.fork_rng([]):
        torch.manual_seed(0)
        x, y = related(N, WIDTH, 40)
        x, y = FEATURES[features](x).to(dtype), y.to(dtype)
        with fk.use_backend("reference"):
            return function, x, y, with_gradients(function, x.double(), y.double())


def errors(operation, kernel, dtype, features):
    """Of the value, and of the gradient in x."""
    function, x, y, exact = case(operation, kernel, dtype, features)
    device = torch.empty(0).device
    loss_scale = 2.0 ** -round(exact[1].abs().max().log2().item())  # as float16 training has one
    ours = with_gradients(lambda x, y: loss_scale * function(x, y), x.to(device), y.to(device))
    return [((ours[at].cpu().double() / loss_scale - exact[at]).norm() / exact[at].norm()).item() for at in range(2)]


def beyond(value_bound, gradient_bound, operations, kernel, dtype, features):
    found = {(name, kind): errors(name, kernel, dtype, kind) for name in operations for kind in features}
    return {
        key: errors for key, errors in found.items() if not (errors[0] <= value_bound and errors[1] <= gradient_bound)
    }


@pytest.mark.parametrize("dtype", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize(
    "kernel", [name if name in ("rbf", "linear") else pytest.param(name, marks=pytest.mark.slow) for name in KERNELS]
)
def test_every_operation_keeps_the_bounds(target, kernel, dtype):
    assert not beyond(1e-4, 1e-4 if dtype == torch.float32 else 1e-2, OPERATIONS, kernel, dtype, FEATURES)


@pytest.mark.parametrize("kernel", ["rbf", "imq", "linear"])
def test_ordinary_float32_is_ten_times_inside_them(target, kernel):
    operations = ["cka", "unbiased-cka", "hsic-with-labels", "mmd"]
    assert not beyond(1e-5, 1e-5, operations, kernel, torch.float32, ["normal", "relu", "large-mean"])


@pytest.mark.parametrize(("n", "d", "kernel"), [(1000, 512, "linear"), (3000, 2, "rbf"), (700, 64, "rbf")])
def test_bfloat16_gradients_of_many_rows_with_two_labels(target, n, d, kernel):
    """All of a class's weights round the same way, so a W that is rounded to bfloat16 leaves several per cent."""
    if target.startswith("emulated") and n > 700:
        pytest.skip("too large for the emulation")
    x, labels = torch.randn(n, d).relu().bfloat16(), torch.arange(n) % 2
    ours, exact = (with_gradients(lambda x: fk.hsic(x, labels, kernel=kernel), rows)[1] for rows in (x, x.double()))
    assert_close(ours, exact, 1e-2)
