"""`torch.ops.fastkernels.*`, as an exported graph calls it: mismatched arguments raise before any kernel runs."""

import math

import pytest
import torch

import fastkernels as fk
from fastkernels._native import engine

X, LABELS = torch.randn(16, 4), torch.arange(16) % 2
TOKENS, FLAGS = X.view(2, 8, 4), torch.ones(1, 2, 8, dtype=torch.bool)
REQUEST = {"kernel": "rbf", "unbiased": False, "scales": [1.0], "bases": [0.0, 0.0], "gamma": 0.0, "sizes": None}
COMMON = {"x": X, "factors": None, "median_grad": False, **REQUEST}
PAIR = {**COMMON, "y": X, "weights": None, "wanted": [True, False, False], "statistic": "cka"}
GOOD = {
    "dependence": PAIR,
    "half_dependence": {**PAIR, "x": X.half()},
    "layer_dependence": {**REQUEST, "xs": [X, X], "ys": [X, X[:, :2]], "factors": None, "keep": None}
    | {"wanted": [True, False, False], "statistic": "cka", "median_grad": None},
    "choose_tokens": {"targets": [TOKENS], "x_mask": FLAGS[0], "y_mask": None, "samples": 2, "lengths": [8, 8]}
    | {"pool": "tokens", "skip_first": 0, "outliers": 3.0},
    "token_means": {"layers": [TOKENS], "flags": FLAGS},
    "spread_means": {"cotangents": [X[:2]], "flags": FLAGS, "narrow": [True]},
    "centred_kernel": {**COMMON, "statistic": "centred"},
    "fit_projection": {**COMMON, "labels": LABELS, "steps": 1, "lr": 1.0, "weight_decay": 0.0, "history": False}
    | {"statistic": "mokd"},
}
BAD = {
    "x": [X[:0], X[:1], X[:, :0], X[0], X.long(), X.to(torch.float8_e5m2)],
    "y": [X[:4], X.double(), X[None], X[:, :0], X[:, 0], LABELS.int(), LABELS[:4], X.long()],
    "xs": [[], [X], [X, X[:4]], [X, X.double()], [X, LABELS], [LABELS, X]],
    "ys": [[X, X[:4]], [X, LABELS], [LABELS, X], [LABELS, LABELS[:4]], [X.double()] * 2],
    "keep": [FLAGS, torch.ones(2, 16)],
    "targets": [[], [TOKENS] * 41, [X], [TOKENS[:1]], [TOKENS, TOKENS.double()], [TOKENS.long()]],
    "x_mask": [FLAGS, FLAGS[0].T],
    "samples": [3, -1],
    "lengths": [[8], [8, 9], [0, 0], [8, -1]],
    "pool": ["max"],
    "skip_first": [-1],
    "outliers": [math.nan],
    "layers": [[], [TOKENS] * 2, [X], [TOKENS[:, :3]]],
    "cotangents": [[X], [X[:2].double()], [X[:2].bfloat16()]],
    "flags": [FLAGS[0], FLAGS.long(), FLAGS[:, :1]],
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


def test_no_field_of_a_native_call_can_be_left_out_or_misspelt(target, monkeypatch):
    calls, run = [], engine.run
    monkeypatch.setattr(engine, "run", lambda *given, **named: calls.append((given, named)) or run(*given, **named))
    x, labels = torch.randn(16, 4), torch.arange(16) % 2
    fk.CKALoss(pool="mean")(x.view(8, 2, 4), x.view(8, 2, 4)), fk.cka_matrix([x]), fk.fit_projection(x, labels, steps=1)
    fk.two_sample_test(x, x, permutations=1), fk.mutual_knn(x, x)
    assert len({given[0] for given, _ in calls}) == 8
    for given, named in calls:
        for name, value in named.items():
            others = {key: other for key, other in named.items() if key != name}
            for changed in (others, {**others, f"{name}_": value}, {**named, "further": 0}):
                with pytest.raises(TypeError):
                    run(*given, **changed)
    plan = calls[-1][1]["plan"]
    for wrong in (plan._replace(kernel="gauss"), plan._replace(statistic="median")):
        with pytest.raises(AttributeError):
            run(*calls[-1][0], **calls[-1][1] | {"plan": wrong})


def test_freed_storage():
    x = X.clone()
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        fk.cka(x, X)
