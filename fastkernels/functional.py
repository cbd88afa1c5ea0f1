"""CKA, HSIC, its variance, MMD, the bandwidth search and the MOKD loss."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkernels import reference
from fastkernels._inputs.arguments import Number, Sigma, Sizes, make_problem, positive_number, result_dtype
from fastkernels._inputs.columns import Data
from fastkernels._inputs.samples import Samples, pooled_samples
from fastkernels._native.contracts import MAX_TERMS
from fastkernels._native.paths import solve

DEFAULT_SCALES = (0.001, 0.01, 0.1, 0.2, 0.25, 0.5, 0.75, 0.8, 0.9, 1.0, 1.25, 1.5, 2.0, 5.0, 10.0)
VANISHING_SIGMA = 1e-15  # under it, the kernel of labels is 1 within a class and 0 between two
_MOST_IMBALANCE = 32  # of two samples' sizes, in float32. The larger one's weights cancel by the square of it


class BandwidthSearch(NamedTuple):
    """What `search_bandwidth` found. Any batch dimension comes first.

    Attributes:
        scale: The best scale, which can be another call's `scale`.
        index: Its place in the grid.
        power: (..., scales), differentiable, as the next two are.
        hsic: (..., scales), unbiased.
        variance: (..., scales).

    Examples:
        >>> import torch, fastkernels as fk
        >>> fk.search_bandwidth(torch.randn(20, 3), torch.arange(20) % 2).power.shape
        torch.Size([15])
    """

    scale: Tensor
    index: Tensor  # type: ignore[assignment]
    power: Tensor
    hsic: Tensor
    variance: Tensor


def cka(
    x: Data,
    y: Data,
    *,
    kernel: str = "rbf",
    sigma: Sigma = None,
    scale: Number = 1.0,
    unbiased: bool = True,
    sizes: Sizes = None,
    median_grad: bool | None = None,
) -> Tensor:
    """Centred kernel alignment (Kornblith et al. 2019): how alike two representations of the same rows are.

    It is 1 where they are the same up to a rotation, shift and scale, and near 0 where they are unrelated.

    Args:
        x: (n, d) rows, or (batch, n, d). A 1-D tensor is one feature. Arrays and data frames will do.
        y: The same rows with a width of its own, or integer class labels, (n,) or (batch, n).
        kernel: With D the squared distance, `"rbf"` is exp(−D / 2s), `"imq"` is 1 / √(1 + D/s) and `"energy"` is −√D.
            `"linear"` is x·y, and `"polynomial"` is (x·y / d + 1)³. Only the first two have a bandwidth.
        sigma: The bandwidth, with s = scale · sigma²: a number, a tensor, or a pair for the two sides. By default
            sigma² is the median squared distance.
        scale: Multiplies sigma²: a number, or a tensor with one value for each result.
        unbiased: Use the unbiased estimate, which needs 4 rows and may be negative. The biased one needs 2, and is too
            high on few rows.
        sizes: Splits the rows of 2-D inputs into problems of these sizes, which run in one call and give one result
            each.
        median_grad: How a gradient passes through the median. By default it has no part along a rescaling of the rows.
            True is the exact derivative, and False holds the median constant.

    Returns:
        A scalar, or one value for each batch item or size. It is differentiable, and float32 unless the input is
        float64.

    Examples:
        >>> import torch, fastkernels as fk
        >>> x = torch.randn(100, 8)
        >>> round(fk.cka(x, 3 * x + 1).item(), 4)
        1.0
        >>> fk.cka(x, torch.randn(100, 5), sizes=[60, 40]).shape
        torch.Size([2])
    """
    problem = make_problem(
        "cka", x, y, kernel=kernel, sigma=sigma, scales=[scale], unbiased=unbiased, sizes=sizes, median_grad=median_grad
    )
    return solve(problem)


def hsic(
    x: Data,
    y: Data,
    *,
    kernel: str = "rbf",
    sigma: Sigma = None,
    scale: Number = 1.0,
    unbiased: bool = True,
    sizes: Sizes = None,
    median_grad: bool | None = None,
) -> Tensor:
    """The Hilbert-Schmidt independence criterion (Gretton et al. 2005), which is 0 for independent x and y.

    Args:
        x: (n, d) rows, or (batch, n, d). A 1-D tensor is one feature. Arrays and data frames will do.
        y: The same rows with a width of its own, or integer class labels, (n,) or (batch, n).
        kernel: Its name, as in `cka`.
        sigma: The bandwidth, with s = scale · sigma²: a number, a tensor, or a pair for the two sides. By default
            sigma² is the median squared distance.
        scale: Multiplies sigma²: a number, or a tensor with one value for each result.
        unbiased: Use the unbiased estimate, which needs 4 rows and may be negative. The biased one needs 2, and is too
            high on few rows.
        sizes: Splits the rows of 2-D inputs into problems of these sizes, which run in one call and give one result
            each.
        median_grad: How a gradient passes through the median. By default it has no part along a rescaling of the rows.
            True is the exact derivative, and False holds the median constant.

    Returns:
        A scalar, or one value for each batch item or size. It is differentiable, and float32 unless the input is
        float64.

    Examples:
        >>> import torch, fastkernels as fk
        >>> x = torch.linspace(-1, 1, 100)
        >>> bool(fk.hsic(x, x.square()) > 0.01)  # dependent, though uncorrelated
        True
    """
    problem = make_problem(
        "hsic",
        x,
        y,
        kernel=kernel,
        sigma=sigma,
        scales=[scale],
        unbiased=unbiased,
        sizes=sizes,
        median_grad=median_grad,
    )
    return solve(problem)


def hsic_with_variance(
    x: Data,
    y: Data,
    *,
    kernel: str = "rbf",
    sigma: Sigma = None,
    scale: Number = 1.0,
    sizes: Sizes = None,
    median_grad: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Unbiased HSIC and the estimate of its variance (Song et al. 2012).

    Args:
        x: (n, d) rows, or (batch, n, d). A 1-D tensor is one feature. Arrays and data frames will do.
        y: The same rows with a width of its own, or integer class labels, (n,) or (batch, n).
        kernel: Its name, as in `cka`.
        sigma: The bandwidth, with s = scale · sigma²: a number, a tensor, or a pair for the two sides. By default
            sigma² is the median squared distance.
        scale: Multiplies sigma²: a number, or a tensor with one value for each result.
        sizes: Splits the rows of 2-D inputs into problems of these sizes, which run in one call and give one result
            each.
        median_grad: How a gradient passes through the median. By default it has no part along a rescaling of the rows.
            True is the exact derivative, and False holds the median constant.

    Returns:
        The value and the variance. Each is a scalar, or has one entry for each batch item or size, and is
        differentiable.

    Examples:
        >>> import torch, fastkernels as fk
        >>> x = torch.linspace(-1, 1, 100)
        >>> value, variance = fk.hsic_with_variance(x, x.square())
        >>> bool(value > 2 * variance.sqrt())
        True
    """
    problem = make_problem(
        "variance",
        x,
        y,
        kernel=kernel,
        sigma=sigma,
        scales=[scale],
        unbiased=True,
        sizes=sizes,
        median_grad=median_grad,
    )
    result = solve(problem)
    return result[..., 0, 0], result[..., 0, 1]


def search_bandwidth(
    x: Data,
    y: Data,
    *,
    kernel: str = "rbf",
    sigma: Sigma = None,
    scales: Sequence[float] | Tensor = DEFAULT_SCALES,
    eps: float = 1e-5,
    sizes: Sizes = None,
    median_grad: bool = False,
) -> BandwidthSearch:
    """Find the scale at which HSIC has the greatest test power, HSIC / √(variance + eps).

    Args:
        x: (n, d) rows, or (batch, n, d). A 1-D tensor is one feature. Arrays and data frames will do.
        y: The same rows with a width of its own, or integer class labels, (n,) or (batch, n).
        kernel: Its name, as in `cka`.
        sigma: The bandwidth, with s = scale · sigma²: a number, a tensor, or a pair for the two sides. By default
            sigma² is the median squared distance.
        scales: The multiples of sigma² to try.
        eps: Keeps the power finite where the variance vanishes.
        sizes: Splits the rows of 2-D inputs into problems of these sizes, which run in one call and give one result
            each.
        median_grad: Differentiate through the median, which is otherwise a constant.

    Returns:
        A `BandwidthSearch`, with the first best scale. Where no power is positive, the scale is 1.0, and the index is
        that of 1.0 in `scales`, or -1.

    Examples:
        >>> import torch, fastkernels as fk
        >>> x = torch.linspace(-1, 1, 200)
        >>> fk.search_bandwidth(x, (20 * x).sin(), scales=[0.01, 100]).index.item()
        0
    """
    eps = positive_number("eps", eps, or_zero=True)
    if not hasattr(scales, "__len__") or getattr(scales, "ndim", 1) != 1 or len(scales) == 0:
        raise ValueError(f"scales: expected a list of at least one number, but got {scales!r}")
    grid = scales.tolist() if isinstance(scales, Tensor) else [positive_number("scales", scale) for scale in scales]
    parts = []
    for start in range(0, len(grid), MAX_TERMS):
        some = grid[start : start + MAX_TERMS]
        problem = make_problem(
            "variance",
            x,
            y,
            kernel=kernel,
            sigma=sigma,
            scales=some,
            unbiased=True,
            sizes=sizes,
            median_grad=median_grad,
        )
        parts.append(solve(problem))
    value, variance, tried = (torch.cat(parts, -2) if len(parts) > 1 else parts[0]).unbind(-1)
    power = value * (variance + max(eps, torch.finfo(value.dtype).tiny)).rsqrt()
    best, index = power.detach().max(-1)
    scale = tried.detach().gather(-1, index.unsqueeze(-1)).squeeze(-1).masked_fill(best <= 0, 1.0)
    index = index.masked_fill(~(best > 0), grid.index(1.0) if 1.0 in grid else -1)
    return BandwidthSearch(scale, index, power, value, variance)


def mokd_loss(
    z: Tensor,
    labels: Tensor,
    *,
    scale_zy: Number,
    scale_zz: Number,
    gamma: float,
    kernel: str = "rbf",
    sigma: Sigma = None,
    sizes: Sizes = None,
    median_grad: bool = False,
) -> Tensor:
    """MOKD's objective (Tian et al. 2024): n · (−HSIC(Z, Y) + gamma · HSIC(Z, Z)), both unbiased.

    Args:
        z: (n, d) or (batch, n, d) rows that are already normalised.
        labels: Integer classes, (n,) or (batch, n).
        scale_zy: Multiplies sigma² in HSIC(Z, Y): a number, or a tensor such as `search_bandwidth` gives.
        scale_zz: The same for HSIC(Z, Z).
        gamma: The weight of HSIC(Z, Z).
        kernel: Its name, as in `cka`.
        sigma: The bandwidth, with s = scale · sigma²: a number, a tensor, or a pair for the two sides. By default
            sigma² is the median squared distance.
        sizes: Splits the rows of 2-D inputs into problems of these sizes, which run in one call and give one result
            each.
        median_grad: Differentiate through the median, which is otherwise a constant.

    Returns:
        A scalar, or one value for each batch item or size. It is differentiable, and float32 unless the input is
        float64.

    Examples:
        >>> import torch, fastkernels as fk
        >>> z = torch.nn.functional.normalize(torch.randn(20, 8, requires_grad=True))
        >>> fk.mokd_loss(z, torch.arange(20) % 4, scale_zy=1.0, scale_zz=1.0, gamma=3).backward()
    """
    scales = distinct_scales(scale_zy, scale_zz)
    problem = make_problem(
        "mokd",
        z,
        labels,
        kernel=kernel,
        sigma=sigma,
        scales=scales,
        unbiased=True,
        sizes=sizes,
        median_grad=median_grad,
        gamma=gamma,
    )
    return solve(problem)


def distinct_scales(first: Number, second: Number) -> list[Number]:
    """Return one scale where both are known to be the same, so that one kernel serves both terms."""
    same = first is second if isinstance(first, Tensor) or isinstance(second, Tensor) else first == second
    return [first] if same else [first, second]


def mmd(
    x: Data,
    y: Data,
    *,
    kernel: str = "rbf",
    sigma: Number | None = None,
    scale: Number = 1.0,
    unbiased: bool = True,
    median_grad: bool = False,
) -> Tensor:
    """The squared maximum mean discrepancy (Gretton et al. 2012): how far two samples' distributions differ.

    Args:
        x: (m, d) rows, or (batch, m, d). Arrays and data frames will do.
        y: (n, d), or (batch, n, d).
        kernel: Its name, as in `cka`.
        sigma: The bandwidth, with s = scale · sigma². By default sigma² is the pooled rows' median squared distance.
        scale: Multiplies sigma²: a number, or a tensor with one value for each result.
        unbiased: Use the unbiased estimate, which needs 2 rows in each sample and may be negative.
        median_grad: Differentiate through the median, which is otherwise a constant.

    Returns:
        A differentiable scalar, or one value for each batch item.

    Examples:
        >>> import torch, fastkernels as fk
        >>> round(fk.mmd(torch.zeros(3, 2), torch.ones(5, 2), kernel="linear").item(), 4)
        2.0
    """
    return summed_mmd(pooled_samples(x, y, 2 if unbiased else 1), kernel, sigma, [scale], unbiased, median_grad)


def summed_mmd(
    samples: Samples,
    kernel: str,
    sigma: Number | None,
    scales: Sequence[Number],
    unbiased: bool,
    median_grad: bool | None,
    keep: Tensor | None = None,
) -> Tensor:
    """Return MMD², summed over the scales. `keep` has a flag for each of x's rows and then y's.

    It is a multiple of HSIC between the pooled rows and the sample that each came from: see docs/derivations.md.
    """
    rows, is_y, m, n = samples
    least, dtype = 2 if unbiased else 1, result_dtype(rows)
    if max(m, n) > _MOST_IMBALANCE * min(m, n):
        rows = reference.widened(rows)
    labels, gain = is_y, 1
    if kernel == "linear":  # one column of 0 and 1 has half the centred kernel of two classes, and serves feature space
        labels, gain = is_y[:, None].to(rows.dtype).expand(*rows.shape[:-1], 1), 2
    problem = make_problem(
        "hsic",
        rows,
        labels,
        kernel=kernel,
        sigma=(sigma, VANISHING_SIGMA),
        scales=scales,
        unbiased=unbiased,
        median_grad=median_grad,
    )
    if keep is None:
        return (solve(problem) * (gain * mmd_over_hsic(m, n, unbiased, kernel))).to(dtype)
    sizes = torch.stack([keep[:m].sum(), keep[m:].sum()])
    first, second = sizes.clamp_min(least).to(reference.widest(rows.device))
    factor = gain * mmd_over_hsic(first, second, unbiased, kernel) * (sizes.min() >= least)
    return solve(problem._replace(keep=keep)).to(dtype) * factor.to(dtype)


def mmd_over_hsic(m: Any, n: Any, unbiased: bool, kernel: str) -> Any:
    gap = math.sqrt(2) if kernel == "energy" else 1  # of the labels' kernel, within a sample and between two
    total = m + n
    factor = total * (total - 1) / (m * n)
    return factor * ((total - 2) * (total - 3) / ((m - 1) * (n - 1)) if unbiased else factor) / (2 * gap)
