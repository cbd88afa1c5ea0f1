"""Maximum mean discrepancy (Gretton et al. 2012).

It is a multiple of HSIC between the pooled rows and the sample that each came from. docs/derivations.md has the factor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastkernels import reference
from fastkernels._inputs.arguments import KERNELS, Number, as_rows, make_problem, require_choice, result_dtype
from fastkernels._inputs.arrays import Data, as_features, is_array
from fastkernels._native import contracts
from fastkernels.functional import VANISHING_SIGMA, solve
from fastkernels.loss import REDUCTIONS, keep_setting, reduced

_MOST_IMBALANCE = 32  # of the two sizes, in float32. The larger sample's weights cancel by the square of it


def pooled_samples(x: Data, y: Data, least: int) -> tuple[Tensor, Tensor, int, int]:
    """All the rows, their labels, and the two samples' sizes."""
    device = next((each.device for each in (x, y) if isinstance(each, Tensor)), None)
    x = as_rows("x", as_features("x", x).to(device) if is_array(x) else x)
    y = as_rows("y", as_features("y", y).to(device) if is_array(y) else y)
    if (x.shape[:-2], x.shape[-1], x.device) != (y.shape[:-2], y.shape[-1], y.device):
        raise ValueError(
            f"y: expected the width, batch and device of x, {tuple(x.shape)} on {x.device}, "
            f"but got {tuple(y.shape)} on {y.device}"
        )
    m, n = x.shape[-2], y.shape[-2]
    if min(m, n) < least:
        raise ValueError(f"expected at least {least} rows in each sample for this estimator, but got {m} and {n}")
    with torch.autocast(x.device.type, enabled=False):
        return torch.cat([x, y], -2), torch.arange(m + n, device=x.device) >= m, m, n


def _summed_over_scales(
    x: Data, y: Data, kernel: str, sigma: Number | None, scales: Sequence[Number], unbiased: bool, median_grad: bool
) -> Tensor:
    rows, labels, m, n = pooled_samples(x, y, 2 if unbiased else 1)
    dtype, total = result_dtype(rows), m + n
    if max(m, n) > _MOST_IMBALANCE * min(m, n):
        rows = reference.widened(rows)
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
    factor = total * (total - 1) / (m * n)
    factor *= (total - 2) * (total - 3) / ((m - 1) * (n - 1)) if unbiased else factor
    return (solve(problem) * (factor / 2)).to(dtype)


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
        x: (m, d) rows, or (batch, m, d). NumPy arrays and pandas frames will do.
        y: (n, d), or (batch, n, d).
        kernel: With D the squared distance, `"rbf"` is exp(−D / 2s) and `"imq"` is 1 / √(1 + D/s). `"linear"` has no
            bandwidth.
        sigma: The bandwidth, with s = scale · sigma². By default sigma² is the median of D over the pooled rows.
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
    return _summed_over_scales(x, y, kernel, sigma, [scale], unbiased, median_grad)


class MMDLoss(nn.Module):
    """`mmd` of x, (m, d), and y, (n, d), summed over several bandwidths in one pass.

    Args:
        kernel: With D the squared distance, `"rbf"` is exp(−D / 2s) and `"imq"` is 1 / √(1 + D/s). `"linear"` has no
            bandwidth.
        sigma: The bandwidth, with s = scale · sigma². By default sigma² is the median of D over the pooled rows.
        scales: Multiples of sigma², at most 64.
        unbiased: Use the unbiased estimate, which needs 2 rows in each sample and may be negative.
        median_grad: Differentiate through the median, which is otherwise a constant.
        reduction: `"mean"`, `"sum"` or `"none"`, over a batch of pairs of samples.

    Examples:
        >>> import torch, fastkernels as fk
        >>> source = torch.randn(32, 8, requires_grad=True)
        >>> fk.MMDLoss()(source, torch.randn(48, 8) + 1).backward()
    """

    sigma: Any

    def __init__(
        self,
        *,
        kernel: str = "rbf",
        sigma: Number | None = None,
        scales: Sequence[float] = (0.25, 1.0, 4.0),
        unbiased: bool = True,
        median_grad: bool = False,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        require_choice("kernel", kernel, KERNELS)
        require_choice("reduction", reduction, REDUCTIONS)
        if not hasattr(scales, "__len__") or not 1 <= len(scales) <= contracts.MAX_TERMS:
            raise ValueError(f"scales: expected a list of 1 to {contracts.MAX_TERMS} numbers, but got {scales!r}")
        self.kernel, self.scales, self.unbiased = kernel, [float(each) for each in scales], unbiased
        self.median_grad, self.reduction = median_grad, reduction
        keep_setting(self, "sigma", sigma)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        losses = _summed_over_scales(x, y, self.kernel, self.sigma, self.scales, self.unbiased, self.median_grad)
        return reduced(losses, self.reduction)
