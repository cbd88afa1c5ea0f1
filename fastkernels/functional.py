"""CKA, HSIC, its variance, the bandwidth search and the MOKD loss.

Arguments that they share:

x            (n, dx) or (batch, n, dx). A 1-D tensor is one feature.
y            Likewise with its own width, or integer class labels (n,) or (batch, n).
kernel       "rbf", exp(−D / 2s); "imq", (1 + D/s)^(−1/2); or "linear". D is the squared distance.
sigma        s = scale · sigma². A number, a tensor, or a pair for x and y. None takes the median of D for sigma².
scale        A number, or a tensor with one value for each batch item.
sizes        Splits the rows of 2-D inputs into a ragged batch, with one result each.
median_grad  Differentiate through the median, which is otherwise a constant.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastkernels import autograd, backend, feature_space, ops, reference
from fastkernels.arguments import Number, Problem, Sigma, Sizes, make_problem, positive_number
from fastkernels.arrays import Data

DEFAULT_SCALES = (0.001, 0.01, 0.1, 0.2, 0.25, 0.5, 0.75, 0.8, 0.9, 1.0, 1.25, 1.5, 2.0, 5.0, 10.0)
VANISHING_SIGMA = 1e-15  # under it, the kernel of labels is 1 within a class and 0 between two


class BandwidthSearch(NamedTuple):
    """The best `scale` and its `index`; then `power`, `hsic` and `variance`, with one per scale last."""

    scale: Tensor
    index: Tensor  # type: ignore[assignment]
    power: Tensor
    hsic: Tensor
    variance: Tensor


def solve(problem: Problem) -> Tensor:
    if not backend.is_native(problem.x.device):
        return reference.dependence(problem)
    return feature_space.dependence(problem) if feature_space.applies(problem) else autograd.dependence(problem)


def cka(
    x: Data,
    y: Data,
    *,
    kernel: str = "rbf",
    sigma: Sigma = None,
    scale: Number = 1.0,
    unbiased: bool = False,
    sizes: Sizes = None,
    median_grad: bool = False,
) -> Tensor:
    """Centred kernel alignment (Kornblith et al. 2019). The unbiased estimate may be negative."""
    return solve(make_problem("cka", x, y, kernel, sigma, [scale], unbiased, sizes, median_grad))


def hsic(
    x: Data,
    y: Data,
    *,
    kernel: str = "rbf",
    sigma: Sigma = None,
    scale: Number = 1.0,
    unbiased: bool = True,
    sizes: Sizes = None,
    median_grad: bool = False,
) -> Tensor:
    """The Hilbert-Schmidt independence criterion."""
    return solve(make_problem("hsic", x, y, kernel, sigma, [scale], unbiased, sizes, median_grad))


def hsic_with_variance(
    x: Data,
    y: Data,
    *,
    kernel: str = "rbf",
    sigma: Sigma = None,
    scale: Number = 1.0,
    sizes: Sizes = None,
    median_grad: bool = False,
) -> tuple[Tensor, Tensor]:
    """Unbiased HSIC and the estimate of its variance (Song et al. 2012)."""
    result = solve(make_problem("variance", x, y, kernel, sigma, [scale], True, sizes, median_grad))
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
    """The first scale of greatest power, HSIC / √(variance + eps).

    Where no power is positive the scale is 1.0, and the index is that of 1.0 in `scales`, or -1.
    """
    eps = positive_number("eps", eps, or_zero=True)
    if not hasattr(scales, "__len__") or getattr(scales, "ndim", 1) != 1 or len(scales) == 0:
        raise ValueError(f"scales: expected a list of at least one number, but got {scales!r}")
    grid = scales.tolist() if isinstance(scales, Tensor) else [positive_number("scales", each) for each in scales]
    parts = [
        solve(make_problem("variance", x, y, kernel, sigma, grid[at : at + ops.MAX_TERMS], True, sizes, median_grad))
        for at in range(0, len(grid), ops.MAX_TERMS)
    ]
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
    """n · (−HSIC(Z, Y; scale_zy) + gamma · HSIC(Z, Z; scale_zz)), unbiased, of rows z that are already normalised."""
    scales = distinct_scales(scale_zy, scale_zz)
    return solve(make_problem("mokd", z, labels, kernel, sigma, scales, True, sizes, median_grad, gamma))


def distinct_scales(first: Number, second: Number) -> list[Number]:
    """One scale where both are known to be the same, so that one kernel serves both terms."""
    same = first is second if isinstance(first, Tensor) or isinstance(second, Tensor) else first == second
    return [first] if same else [first, second]
