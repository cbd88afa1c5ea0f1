"""Half input, against the float64 reference on the same rounded input."""

import pytest
import torch

import fastkernels as fk
from fastkernels._native import engine
from tests.helpers import assert_close, related, with_gradients

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
FEATURES = {
    "relu": torch.relu,
    "mean-3": lambda x: x + 3,
    "mean-100": lambda x: x + 100,
    "one-large-channel": lambda x: x + 500 * (torch.arange(x.shape[1]) == 3),
    "tiny": lambda x: x * 1e-5,  # subnormal in float16
}
FUNCTIONS = {
    "rbf": fk.cka,
    "linear": lambda x, y: fk.cka(x, y, kernel="linear", unbiased=True),
    "ragged": lambda x, y: fk.cka(x, y, kernel="imq", sizes=[len(x) - 9, 9], median_grad=True),
    "variance": lambda x, y: fk.search_bandwidth(x, y, scales=[0.5, 2]).power,
}


def assert_accurate(function, x, y, loss_scale=1.0):
    value, *gradients = with_gradients(lambda x, y: loss_scale * function(x, y), x, y)
    with fk.use_backend("reference"):
        exact = with_gradients(lambda x, y: loss_scale * function(x, y), x.double(), y.double())
    assert value.dtype == torch.float32
    assert_close(value, exact[0], 1e-4)
    for gradient, expected, rows in zip(gradients, exact[1:], (x, y), strict=True):
        assert gradient.dtype == rows.dtype
        assert_close(gradient, expected, 1e-2)


def check_features(dtype, name):
    x, y = related(83, 75, 10)
    for function in (FUNCTIONS["rbf"], FUNCTIONS["linear"]):
        assert_accurate(function, FEATURES[name](x).to(dtype), y.to(dtype))


@HALVES
@pytest.mark.parametrize("name", FEATURES)
def test_features(target, tiles, dtype, name):
    check_features(dtype, name)


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_mixed_formats(target, function):
    x, y = related(70, 33, 5)
    assert_accurate(function, x.relu().bfloat16(), y)
    assert_accurate(function, x, y.bfloat16())
    assert_accurate(function, x.half(), y.bfloat16())


@HALVES
@pytest.mark.parametrize(("n", "d"), [(448, 512), (64, 20_001), (700, 5)])
def test_sizes_of_training(device, dtype, n, d):
    x, y = related(n, d, 16)
    for function in FUNCTIONS.values():
        assert_accurate(function, x.relu().to(device, dtype), y.to(device, dtype), loss_scale=64.0)


def test_a_float16_gradient_is_rounded_after_the_loss_scale(device):
    x, y = (rows.to(device).half() for rows in related(448, 512, 512))
    assert not with_gradients(lambda x: fk.hsic(x, y), x)[1].any()
    assert_accurate(fk.hsic, x, y, loss_scale=2.0**20)


@HALVES
def test_autocast_changes_nothing(device, dtype):
    x, y = (rows.to(device, dtype) for rows in related(40, 6, 3))
    with torch.autocast(device.type, dtype):
        inside, matrix = with_gradients(fk.cka, x, y), fk.cka_matrix([x], [y])
    assert all(map(torch.equal, inside, with_gradients(fk.cka, x, y)))
    assert_close(matrix[0, 0], inside[0], 1e-5)


@pytest.mark.parametrize(("n", "d", "kernel"), [(64, 30_000, "rbf"), (400_000, 32, "linear")])
def test_no_float32_copy(n, d, kernel):
    x, y = torch.randn(n, d).bfloat16().requires_grad_(), torch.randn(n, 8).bfloat16()
    vars(engine._workspaces).clear()
    with torch.profiler.profile(profile_memory=True) as profile:
        fk.cka(x, y, kernel=kernel).backward()
    sizes = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert max(sizes) == x.nbytes  # the gradient
