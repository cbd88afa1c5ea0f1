"""MMD against its plain formula, and the two-sample test."""

import numpy as np
import pytest
import torch

import fastkernels as fk
from tests.helpers import assert_close, with_gradients


def plain_mmd(x, y, kernel="rbf", scales=(1.0,), unbiased=True):
    rows, m, n = torch.cat([x, y]).double(), len(x), len(y)
    squares = (rows[:, None] - rows).square().sum(2)
    u = squares / squares.detach()[tuple(torch.triu_indices(m + n, m + n, 1))].median()
    k = sum(
        {"rbf": (-u / scale / 2).exp(), "imq": (1 + u / scale).rsqrt(), "linear": rows @ rows.T}[kernel]
        for scale in scales
    )
    within = [
        (part.sum() - part.trace()) / (len(part) * (len(part) - 1)) if unbiased else part.mean()
        for part in (k[:m, :m], k[m:, m:])
    ]
    return sum(within) - 2 * k[:m, m:].mean()


def samples(m, n, dtype=torch.float64):
    return torch.randn(m, 7).to(dtype), (1.2 * torch.randn(n, 7) + 0.3).to(dtype)


@pytest.mark.parametrize(("kernel", "unbiased"), [("rbf", True), ("imq", False), ("linear", True)])
def test_values_and_gradients(target, tiles, kernel, unbiased):
    (x, y), scales = samples(101, 13), (0.25, 1, 4)
    found = with_gradients(fk.MMDLoss(kernel=kernel, scales=scales, unbiased=unbiased), x, y)
    expected = with_gradients(lambda x, y: plain_mmd(x, y, kernel, scales, unbiased), x, y)
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted, 1e-8)


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(("dtype", "m"), [(torch.float32, 2), (torch.float32, 200), (torch.bfloat16, 200)], ids=str)
def test_formats_and_unequal_sizes(backend, dtype, m):
    x, y = samples(m, 300, dtype)
    with fk.use_backend(backend):
        value, gradient = with_gradients(lambda y: fk.mmd(x, y), y)
    expected = with_gradients(lambda y: plain_mmd(x, y), y.double())
    assert_close(value, expected[0], 1e-4)
    assert_close(gradient, expected[1], 1e-4 if dtype == torch.float32 else 1e-2)


def test_against_scikit_learn_with_arrays_batches_and_a_learned_sigma():
    x, y = (rows.numpy() for rows in samples(9, 5))
    rbf_kernel = pytest.importorskip("sklearn.metrics.pairwise").rbf_kernel
    expected = sum(sign * rbf_kernel(a, b, gamma=1 / 16).mean() for sign, a, b in ((1, x, x), (1, y, y), (-2, x, y)))
    assert_close(fk.mmd(x, y, sigma=2.0, scale=2.0, unbiased=False), expected, 1e-10)
    assert_close(fk.mmd(np.stack([x, x]), np.stack([y, y]), sigma=8**0.5, unbiased=False), [expected] * 2, 1e-10)
    sigma = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda sigma: fk.MMDLoss(sigma=sigma)(*map(torch.tensor, (x, y))), sigma)


def test_it_compiles():
    (x, y), loss = samples(9, 5, torch.float32), fk.MMDLoss()
    found = with_gradients(torch.compile(loss, backend="aot_eager", fullgraph=True), x, y)
    assert_close(found[1], with_gradients(loss, x, y)[1], 1e-6)


def test_mistakes_are_named():
    x, y = samples(9, 5)
    for other, message in ((y[:, :3], "width"), (y[:1], "at least 2 rows in each"), (y.long(), "floating")):
        with pytest.raises(ValueError, match=message):
            fk.mmd(x, other)
