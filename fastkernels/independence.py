"""A permutation test of independence on HSIC (Gretton et al. 2007)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastkernels.arguments import Sigma, make_problem, positive_number, sigma_pair, whole_number
from fastkernels.functional import search_bandwidth
from fastkernels.similarity import centred_kernel

MAX_ROWS = 10_000  # both kernels are held whole, in float64
_ENTRIES_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 25}  # what stays in a processor's cache, and what fills a card


class IndependenceTest(NamedTuple):
    """Unbiased HSIC on the tested rows, its p-value, and the scale that was used."""

    statistic: float
    pvalue: float
    scale: float


def independence_test(
    x: Tensor,
    y: Tensor,
    *,
    permutations: int = 999,
    kernel: str = "rbf",
    sigma: Sigma = None,
    scale: float = 1.0,
    scales: Sequence[float] | None = None,
    seed: int | None = None,
) -> IndependenceTest:
    """Test whether the rows of x and y are independent. Rows must be exchangeable, so not a time series.

    The p-value counts the observed order, so it is at least 1 / (permutations + 1). With a grid of `scales`, a random
    half of the rows chooses one and the other half is tested, which keeps the level. Without a `seed`, torch's
    global generator draws the permutations.
    """
    permutations, scale = whole_number("permutations", permutations, 1), positive_number("scale", scale)
    x, y = (each.detach() for each in make_problem("hsic", x, y, kernel, sigma, [scale], True)[:2])
    least, most = (4, MAX_ROWS) if scales is None else (8, 2 * MAX_ROWS)
    if x.ndim != 2 or not least <= len(x) <= most:
        raise ValueError(f"x: expected (n, d) with {least} to {most:,} rows, but got {tuple(x.shape)}")
    if not (x.isfinite().all() and y.isfinite().all()):
        return IndependenceTest(math.nan, math.nan, scale)
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    if scales is not None:
        order = torch.randperm(len(x), generator=generator, device="cpu").to(x.device)
        searched, tested = order.tensor_split([len(x) // 2])
        scale = float(search_bandwidth(x[searched], y[searched], kernel=kernel, sigma=sigma, scales=scales).scale)
        x, y = x[tested], y[tested]
    if not y.is_floating_point():
        y = functional.one_hot(y.unique(return_inverse=True)[1])
    sigmas = sigma_pair(sigma)
    k, l = (centred_kernel(rows.double(), kernel, each, scale, True) for rows, each in zip((x, y), sigmas, strict=True))
    unit, observed = float(k.unit * l.unit), k.matrix.flatten() @ l.matrix.flatten()
    if unit == 0 or math.isnan(unit):
        return IndependenceTest(unit, 1 + unit, scale)
    # Orders that tie with the observed one, as discrete data gives, count whichever way they round.
    threshold = observed - 1e-12 * k.matrix.norm() * l.matrix.norm()
    reached = _count_reaching(k.matrix, l.matrix, threshold, permutations, generator)
    return IndependenceTest(float(observed) * unit, (1 + reached) / (1 + permutations), scale)


def _count_reaching(
    k: Tensor, l: Tensor, threshold: Tensor, permutations: int, generator: torch.Generator | None
) -> int:
    """How many random orders π have Σ K_ij L_πi,πj at or above the threshold. Centring commutes with π."""
    n, entries = len(k), _ENTRIES_AT_ONCE["cpu" if k.device.type == "cpu" else "cuda"]
    orders_at_once, rows_at_once = max(1, entries // (n * n)), max(1, entries // n)
    reached = k.new_zeros(())
    for done in range(0, permutations, orders_at_once):
        count = min(orders_at_once, permutations - done)
        orders = torch.rand(count, n, generator=generator, dtype=torch.float64, device="cpu").argsort(1).to(k.device)
        statistics = k.new_zeros(count)
        for start in range(0, n, rows_at_once):
            rows = l.index_select(0, orders[:, start : start + rows_at_once].flatten()).view(count, -1, n)
            permuted = rows.gather(2, orders[:, None, :].expand_as(rows))
            statistics += permuted.flatten(1) @ k[start : start + rows_at_once].flatten()
        reached += (statistics >= threshold).sum()
    return int(reached)
