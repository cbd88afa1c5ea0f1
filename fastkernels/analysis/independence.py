"""Tests of independence on HSIC (Gretton et al. 2008)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastkernels._inputs.arguments import Sigma, make_problem, positive_number, require_choice, sigma_pair, whole_number
from fastkernels._inputs.arrays import paired_tensors
from fastkernels._inputs.columns import Data
from fastkernels.analysis.permutations import count_reaching
from fastkernels.analysis.similarity import centred_kernel
from fastkernels.functional import VANISHING_SIGMA, hsic, search_bandwidth

MAX_ROWS = 10_000  # for permutations, which hold both kernels whole, in float64


class IndependenceTest(NamedTuple):
    """What `independence_test` found.

    Attributes:
        statistic: Unbiased HSIC on the tested rows.
        pvalue: The chance of so large a statistic, if x and y were independent.
        scale: The scale that was used.

    Examples:
        >>> import torch, fastkernels as fk
        >>> fk.independence_test(torch.randn(20, 2), torch.randn(20, 3)).scale
        1.0
    """

    statistic: float
    pvalue: float
    scale: float


def independence_test(
    x: Data,
    y: Data,
    *,
    method: str = "permutation",
    permutations: int = 999,
    kernel: str = "rbf",
    sigma: Sigma = None,
    scale: float = 1.0,
    scales: Sequence[float] | None = None,
    standardize: bool = True,
    seed: int | None = None,
) -> IndependenceTest:
    """Test whether the paired rows of x and y are independent.

    Args:
        x: (n, d) rows, as a tensor, an array or a frame. They must be exchangeable, so not a time series.
        y: The same rows with a width of its own, or (n,) class labels.
        method: `"permutation"` is exact, and takes up to 10,000 rows. `"gamma"` is an approximation for any number of
            rows, in O(n·d) memory.
        permutations: How many. The p-value is at least 1 / (permutations + 1).
        kernel: With D the squared distance, `"rbf"` is exp(−D / 2s) and `"imq"` is 1 / √(1 + D/s). `"linear"` has no
            bandwidth.
        sigma: The bandwidth, with s = scale · sigma²: a number, a tensor, or a pair for the two sides. By default
            sigma² is the median of D.
        scale: Multiplies sigma².
        scales: A grid in place of `scale`. A random half of the rows chooses one and the other half is tested, which
            keeps the level.
        standardize: Scale each of a data frame's columns to unit variance, unless `sigma` is given.
        seed: Decides the draws. Without one, torch's global generator does.

    Returns:
        An `IndependenceTest`. A small `pvalue` is evidence of dependence.

    Examples:
        >>> import torch, fastkernels as fk
        >>> x = torch.linspace(-1, 1, 50)
        >>> fk.independence_test(x, x.square(), seed=0).pvalue
        0.001
    """
    require_choice("method", method, ("permutation", "gamma"))
    permutations, scale = whole_number("permutations", permutations, 1), positive_number("scale", scale)
    x, y = paired_tensors([x], [y], [standardize and each is None for each in sigma_pair(sigma)])
    problem = make_problem("hsic", x, y, kernel=kernel, sigma=sigma, scales=[scale], unbiased=True)
    x, y = problem.x.detach(), problem.y.detach()
    if x.device.type == "mps":  # which has no float64
        x, y = x.cpu(), y.cpu()
    least, most = (4, MAX_ROWS) if scales is None else (8, 2 * MAX_ROWS)
    if x.ndim != 2 or len(x) < least:
        raise ValueError(f"x: expected (n, d) with at least {least} rows, but got {tuple(x.shape)}")
    if method == "permutation" and len(x) > most:
        raise ValueError(f'x: expected at most {most:,} rows to permute, but got {len(x):,}; use method="gamma"')
    if not y.is_floating_point() and len(y.unique()) == len(y):
        raise ValueError("y: it is read as classes, but none repeats. If it is a measurement, convert it to floats")
    if not (x.isfinite().all() and y.isfinite().all()):
        return IndependenceTest(math.nan, math.nan, scale)
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    if scales is not None:
        order = torch.randperm(len(x), generator=generator, device="cpu").to(x.device)
        searched, tested = order.tensor_split([len(x) // 2])
        scale = float(search_bandwidth(x[searched], y[searched], kernel=kernel, sigma=sigma, scales=scales).scale)
        x, y = x[tested], y[tested]
    if method == "gamma":
        return IndependenceTest(*_gamma_test(x, y, kernel, sigma, scale), scale)
    if not y.is_floating_point():
        y = functional.one_hot(y.unique(return_inverse=True)[1])
    sigmas = sigma_pair(sigma)
    k, l = (centred_kernel(rows.double(), kernel, each, scale, True) for rows, each in zip((x, y), sigmas, strict=True))
    unit, observed = float(k.unit * l.unit), k.matrix.flatten() @ l.matrix.flatten()
    if unit == 0 or math.isnan(unit):
        return IndependenceTest(unit, 1 + unit, scale)
    reached = count_reaching(k.matrix, l.matrix, permutations, generator)
    return IndependenceTest(float(observed) * unit, (1 + reached) / (1 + permutations), scale)


def _gamma_test(x: Tensor, y: Tensor, kernel: str, sigma: Sigma, scale: float) -> tuple[float, float]:
    """Under independence, biased HSIC is about gamma-distributed. It is the unbiased one plus that gamma's mean."""
    if kernel == "linear":  # whose HSIC has the fourth power of the inputs' scale, which may not fit float32
        x, y = (each.double() if each.is_floating_point() else each for each in (x, y))
    n, x_sigma, y_sigma = len(x), *sigma_pair(sigma)
    statistic = float(hsic(x, y, kernel=kernel, sigma=sigma, scale=scale))
    (x_trace, x_self), (y_trace, y_self) = (
        _spectrum(rows, kernel, each, scale) for rows, each in ((x, x_sigma), (y, y_sigma))
    )
    if math.isnan(statistic) or min(x_trace, x_self, y_trace, y_self) <= 0:
        return statistic, 1 + 0 * statistic
    mean, variance = x_trace * y_trace / n, 2 * x_self * y_self / (n * (n - 3))
    shape, point = (
        torch.tensor([mean * mean, max(0, statistic + mean) * mean], dtype=torch.float64, device="cpu") / variance
    )
    return statistic, float(torch.special.gammaincc(shape, point))


def _spectrum(rows: Tensor, kernel: str, sigma: Any, scale: float) -> tuple[float, float]:
    """Unbiased estimates of the sum of the centred kernel's eigenvalues, and of the sum of their squares."""
    n = len(rows)
    if not rows.is_floating_point():
        return _spectrum_of_labels(rows, kernel, sigma, scale)
    # Labels that are all distinct, under a vanishing bandwidth, have the identity as their kernel.
    identity = torch.arange(n, device=rows.device)
    trace = hsic(rows, identity, kernel=kernel, sigma=(sigma, VANISHING_SIGMA), scale=scale, unbiased=False)
    return float(trace) * (n - 1), float(hsic(rows, rows, kernel=kernel, sigma=sigma, scale=scale))


def _spectrum_of_labels(labels: Tensor, kernel: str, sigma: Any, scale: float) -> tuple[float, float]:
    """Their kernel is 1 within a class, and 1 − gap between two, so both sums follow from the classes' sizes."""
    n, sizes = len(labels), labels.unique(return_counts=True)[1].double()
    gap = _spectrum(torch.eye(4, dtype=torch.float64, device=labels.device), kernel, sigma, scale)[0]
    pairs, squared_row_sums = float((sizes * (sizes - 1)).sum()), float((sizes * (sizes - 1).square()).sum())
    squares = (pairs + pairs**2 / ((n - 1) * (n - 2)) - 2 * squared_row_sums / (n - 2)) / (n * (n - 3))
    return gap * (1 - pairs / (n * (n - 1))), gap**2 * squares
