"""`torch.ops.fastkernels.*`, as an exported graph calls it: mismatched arguments raise before any kernel runs."""

import math

import pytest
import torch

import fastkernels as fk
from fastkernels._native import engine

X, LABELS = torch.randn(16, 4), torch.arange(16) % 2
REQUEST = {"kernel": "rbf", "unbiased": False, "scales": [1.0], "bases": [0.0, 0.0], "gamma": 0.0, "sizes": None}
COMMON = {"x": X, "factors": None, "median_grad": False, **REQUEST}
PAIR = {**COMMON, "y": X, "weights": None, "wanted": [True, False, False], "statistic": "cka"}
GOOD = {
    "dependence": PAIR,
    "half_dependence": {**PAIR, "x": X.half()},
    "centred_kernel": {**COMMON, "statistic": "centred"},
    "fit_projection": {**COMMON, "labels": LABELS, "steps": 1, "lr": 1.0, "weight_decay": 0.0, "history": False}
    | {"statistic": "mokd"},
}
BAD = {
    "x": [X[:0], X[:1], X[:, :0], X[0], X.long(), X.to(torch.float8_e5m2)],
    "y": [X[:4], X.double(), X[None], X[:, :0], X[:, 0], LABELS.int(), LABELS[:4], X.long()],
    "labels": [LABELS[:4], LABELS.int(), X],
    "factors": [torch.ones(1), torch.ones(2, 2), torch.ones(1, 2).double()],
    "weights": [torch.ones(2), torch.ones(()).double()],
    "wanted": [[], [True] * 4],
    "sizes": [[5000], [0, 16], [-5, 21], [], [15, 1], [2**62, 2**62, 2**62, 2**62 + 16]],
    "scales": [[], [1.0] * 65, [0.0], [math.nan]],
    "bases": [[], [0.0], [-1.0, 0.0]],
    "gamma": [math.inf],
    "statistic": ["median", "variance"],
    "kernel": ["gauss"],
    "steps": [-1, 2**40],
    "lr": [math.nan],
}
CASES = [
    pytest.param(operation, name, value, id=f"{operation}-{name}-{number}")
    for operation, arguments in GOOD.items()
    for name in BAD
    for number, value in enumerate(BAD[name] if name in arguments else [])
]


@pytest.mark.parametrize("operation", GOOD)
def test_matching_arguments(operation):
    assert all(result.isfinite().all() for result in getattr(torch.ops.fastkernels, operation)(**GOOD[operation]))


@pytest.mark.parametrize(("operation", "name", "value"), CASES)
def test_mismatched_arguments(monkeypatch, operation, name, value):
    monkeypatch.setattr(engine, "run", lambda *_, **__: pytest.fail("a kernel was called"))
    with pytest.raises(ValueError, match="expected"):
        getattr(torch.ops.fastkernels, operation)(**GOOD[operation] | {name: value})


def test_halves_have_an_operation_of_their_own():
    with pytest.raises(ValueError, match="half_dependence"):
        torch.ops.fastkernels.dependence(**GOOD["half_dependence"])


def test_freed_storage():
    x = X.clone()
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        fk.cka(x, X)
