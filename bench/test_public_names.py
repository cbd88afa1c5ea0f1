"""Every op through its public name, on a small and a large input, against eager PyTorch at the same precision."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional

import fastkernels as fk
from bench import baselines
from bench.inputs import exactly, gradient

CLASSES, TOKENS, ORDERS = 10, 10, 199
PAPERS = {"unbiased": False, "median_grad": False}  # the form of CKA that the baselines compute


class Op(NamedTuple):
    ours: Callable
    eager: Callable
    has_gradient: bool = False
    takes_labels: bool = False  # with unit rows, and not a second array of rows
    is_exact: bool = True  # False where the result is random, or a count that one rounding can change


def as_sequences(loss):
    """Give a loss its rows as samples of ten tokens, of which the last three of every other sample are padding."""

    def on_rows(x, y):
        x, y = (rows.unflatten(0, (-1, TOKENS)) for rows in (x, y))
        lengths = TOKENS - 3 * (torch.arange(len(x), device=x.device) % 2)
        return loss(x, y, mask=torch.arange(TOKENS, device=x.device) < lengths[:, None])

    return on_rows


def token_means(tokens, mask):
    return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def metered(x, y):
    meter = fk.CKA()
    for batch in zip(x.chunk(2), y.chunk(2), strict=True):
        meter.update(*batch)
    return meter.compute().to(x.device)


def plain_mokd_loss(z, labels):
    l = baselines.label_kernel((labels[:, None] == labels).to(z.dtype), 1.0)
    return baselines.mokd_objective(z, l, l.sum(1), 1.0)


def plain_fit(x, labels):
    l = baselines.label_kernel((labels[:, None] == labels).to(x.dtype), 1.0)
    return baselines.descend(baselines.mokd_loss, x, 0.25, l, l.sum(1), 1.0)


def identities(x):
    return torch.eye(x.shape[1], dtype=x.dtype, device=x.device).expand(2, -1, -1)


def plain_copa_loss(x, labels):
    means = baselines.averaging_matrix(labels, x) @ x
    return baselines.copa_loss(*identities(x), x, means, labels, labels.bincount().to(x.dtype).log())


OPS = {
    "cka": Op(partial(fk.cka, **PAPERS), baselines.cka, True),
    "hsic": Op(partial(fk.hsic, median_grad=False), baselines.hsic, True),
    "hsic_with_variance": Op(
        lambda x, y: fk.hsic_with_variance(x, y, median_grad=False)[1], baselines.hsic_variance, True
    ),
    "cka, linear": Op(partial(fk.cka, kernel="linear", **PAPERS), baselines.linear_cka, True),
    "hsic, linear": Op(partial(fk.hsic, kernel="linear", **PAPERS), baselines.linear_hsic, True),
    "mmd": Op(fk.mmd, lambda x, y: baselines.mmd(torch.cat([x, y]), len(x), [1.0]), True),
    "mmd, linear": Op(partial(fk.mmd, kernel="linear"), baselines.linear_mmd, True),
    "HSICLoss": Op(fk.HSICLoss(median_grad=False), baselines.hsic, True),
    "MMDLoss": Op(
        fk.MMDLoss(scales=(0.5, 1, 2)), lambda x, y: baselines.mmd(torch.cat([x, y]), len(x), (0.5, 1, 2)), True
    ),
    "CKALoss, tokens": Op(
        as_sequences(fk.CKALoss(pool="tokens", **PAPERS)),
        as_sequences(lambda x, y, mask: 1 - baselines.cka(x[mask], y[mask])),
        True,
    ),
    "CKALoss, means": Op(
        as_sequences(fk.CKALoss(pool="mean", **PAPERS)),
        as_sequences(lambda x, y, mask: 1 - baselines.cka(token_means(x, mask), token_means(y, mask))),
        True,
    ),
    "search_bandwidth": Op(lambda z, labels: fk.search_bandwidth(z, labels).power, baselines.search, takes_labels=True),
    "mokd_loss": Op(partial(fk.mokd_loss, scale_zy=1.0, scale_zz=1.0, gamma=3), plain_mokd_loss, True, True),
    "fit_projection": Op(lambda x, labels: fk.fit_projection(x, labels).weight, plain_fit, takes_labels=True),
    "fit_copa": Op(lambda x, labels: fk.fit_copa(x, labels).weight, baselines.copa, takes_labels=True),
    "copa_loss": Op(lambda x, labels: fk.copa_loss(x, labels, identities(x)), plain_copa_loss, True, True),
    "cka_matrix": Op(
        lambda x, y: fk.cka_matrix(x.chunk(4, 1), y.chunk(4, 1), unbiased=False),
        lambda x, y: baselines.cka_matrix(x.chunk(4, 1), y.chunk(4, 1), "rbf"),
    ),
    "CKA": Op(metered, lambda x, y: baselines.batchwise_cka(x.chunk(2), y.chunk(2))),
    "mutual_knn": Op(fk.mutual_knn, baselines.mutual_knn, is_exact=False),
    "independence_test": Op(
        partial(fk.independence_test, method="permutation", permutations=ORDERS, scale=1.0),
        partial(baselines.permutation_test, permutations=ORDERS),
        is_exact=False,
    ),
    "two_sample_test": Op(
        partial(fk.two_sample_test, permutations=ORDERS, scale=1.0),
        partial(baselines.two_sample_test, permutations=ORDERS),
        is_exact=False,
    ),
    "witness": Op(lambda x, y: torch.cat(fk.witness(x, y)), baselines.witness),
    "kid": Op(fk.kid, baselines.kid),
    "cmmd": Op(fk.cmmd, baselines.cmmd),
    "precision_recall": Op(fk.precision_recall, baselines.precision_recall, is_exact=False),
}


def inputs_of(op, n, d, dtype, device):
    labels = torch.arange(n, device=device) % CLASSES
    x = (0.5 * torch.randn(CLASSES, d, device=device)[labels] + torch.randn(n, d, device=device)).relu()
    if op.takes_labels:
        return functional.normalize(x).to(dtype).requires_grad_(op.has_gradient), labels
    y = (0.7 * x + 0.7 * torch.randn_like(x)).relu()
    return x.to(dtype).requires_grad_(op.has_gradient), y.to(dtype)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"], indirect=True)
@pytest.mark.parametrize(("n", "d"), [(100, 96), (1500, 320)])
@pytest.mark.parametrize("name", OPS)
def test_op(device, compare, precision, name, n, d):
    op = OPS[name]
    x, other = inputs_of(op, n, d, precision.dtype, device)

    def call(function, x, other):
        return gradient(function, x, other) if op.has_gradient else partial(function, x, other)

    def eager(x, other):
        with precision.autocast(device):
            return op.eager(x, other)

    compare(
        f"{name}, {n:,} × {d}, {precision.name}",
        {"ours": call(op.ours, x, other), "eager": call(eager, x, other)},
        exact=exactly(lambda *inputs: call(op.ours, *inputs)(), x, other) if op.is_exact else None,
        bounds=precision.bounds,
        dtype=precision.dtype,
        budget=1,
        memory=False,
    )
    baselines.forget_triangles()
