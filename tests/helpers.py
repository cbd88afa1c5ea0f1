"""Inputs and comparisons that several test files share."""

import numpy as np
import torch

import fastkernels as fk


def golden_pair(case, dtype=torch.float64):
    r = np.random.RandomState(case["seed"])
    x = r.randn(case["n"], case["dx"])
    y = np.tanh(x @ r.randn(case["dx"], case["dy"]) / np.sqrt(case["dx"])) + 0.5 * r.randn(case["n"], case["dy"])
    return torch.tensor(x, dtype=dtype), torch.tensor(y, dtype=dtype)


def golden_task(case, dtype=torch.float64):
    r = np.random.RandomState(case["seed"])
    labels = np.concatenate([np.arange(case["classes"]), r.randint(case["classes"], size=case["n"] - case["classes"])])
    x = np.maximum(0.6 * r.randn(case["classes"], case["d"])[labels] + r.randn(case["n"], case["d"]), 0)
    return torch.tensor(x, dtype=dtype), torch.tensor(labels)


def assert_summary(tensor, summary, tolerance):
    assert_close(tensor.norm(), summary["norm"], tolerance)
    assert_close(tensor.flatten()[:4], summary["first"], 10 * tolerance)


def assert_close(actual, expected, tolerance):
    """Relative to the size of the expected value, with no absolute slack."""
    actual, expected = (torch.as_tensor(value, dtype=torch.float64).detach().cpu() for value in (actual, expected))
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * expected.norm(), f"{actual} is not {expected}"


def related(n, dx, dy, dtype=torch.float32):
    """x, and a y that depends on it: rows of width dy, or labels if that is 0."""
    x = torch.randn(n, dx, dtype=dtype)
    if dy == 0:
        return x, x[:, 0].argsort().argsort() * 3 // n * 1000 - 7
    return x, (x @ torch.randn(dx, dy, dtype=dtype) / dx**0.5).tanh() + 0.3 * torch.randn(n, dy, dtype=dtype)


def with_gradients(function, *inputs):
    """The outputs, then the gradients of a weighted sum of them in each floating input."""
    inputs = [argument.detach().requires_grad_(argument.is_floating_point()) for argument in inputs]
    outputs = function(*inputs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    total = sum(
        (output.flatten() * torch.linspace(1, 2, output.numel(), device=output.device)).sum() for output in outputs
    )
    return [*outputs, *torch.autograd.grad(total, [argument for argument in inputs if argument.requires_grad])]


def assert_matches_reference(function, *inputs, tolerance=None):
    tolerance = tolerance or (1e-9 if inputs[0].dtype == torch.float64 else 1e-4)
    ours = with_gradients(function, *inputs)
    with fk.use_backend("reference"):
        exact = with_gradients(
            function, *(argument.double() if argument.is_floating_point() else argument for argument in inputs)
        )
    for actual, expected in zip(ours, exact, strict=True):
        assert_close(actual, expected, tolerance)
