"""Maximum mean discrepancy (Gretton et al. 2012).

It is a multiple of HSIC between the pooled rows and the sample that each came from. docs/derivations.md has the factor.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastkernels import contracts
from fastkernels.arguments import KERNELS, Number, as_rows, make_problem, require_choice, result_dtype
from fastkernels.arrays import Data, as_features, is_array
from fastkernels.functional import VANISHING_SIGMA, solve
from fastkernels.independence import independence_test
from fastkernels.loss import REDUCTIONS, keep_setting, reduced

_MOST_IMBALANCE = 32  # of the two sizes, in float32. The larger sample's weights cancel by the square of it


class TwoSampleTest(NamedTuple):
    """Unbiased MMD², and its p-value."""

    statistic: float
    pvalue: float


def _pooled(x: Data, y: Data, least: int) -> tuple[Tensor, Tensor, int, int]:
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
    rows, labels, m, n = _pooled(x, y, 2 if unbiased else 1)
    dtype, total = result_dtype(rows), m + n
    if max(m, n) > _MOST_IMBALANCE * min(m, n) and rows.device.type != "mps":
        rows = rows.double()
    problem = make_problem("hsic", rows, labels, kernel, (sigma, VANISHING_SIGMA), scales, unbiased, None, median_grad)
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
    """MMD² between the samples `x`, (m, d), and `y`, (n, d), or a batch of such pairs. Unbiased, it may be negative.

    `kernel`, `sigma`, `scale` and `median_grad` are as in `hsic`. The median is that of the pooled rows.

    >>> import torch, fastkernels as fk
    >>> round(fk.mmd(torch.zeros(3, 2), torch.ones(5, 2), kernel="linear").item(), 4)
    2.0
    """
    return _summed_over_scales(x, y, kernel, sigma, [scale], unbiased, median_grad)


class MMDLoss(nn.Module):
    """`mmd`, summed over `scales` in one pass, and reduced over any batch by "mean", "sum" or "none".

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


def two_sample_test(
    x: Data,
    y: Data,
    *,
    method: str = "permutation",
    permutations: int = 999,
    kernel: str = "rbf",
    sigma: Number | None = None,
    scale: float = 1.0,
    seed: int | None = None,
) -> TwoSampleTest:
    """Test whether `x`, (m, d), and `y`, (n, d), come from one distribution. The options are `independence_test`'s.

    >>> import torch, fastkernels as fk
    >>> fk.two_sample_test(torch.linspace(0, 1, 30), torch.linspace(1, 2, 20), seed=0).pvalue
    0.001
    """
    rows, labels, m, n = _pooled(x, y, 2)
    options: dict[str, Any] = {"method": method, "permutations": permutations, "kernel": kernel, "scale": scale}
    pvalue = independence_test(rows, labels, sigma=(sigma, None), seed=seed, **options).pvalue
    return TwoSampleTest(float(mmd(*rows.detach().split([m, n]), kernel=kernel, sigma=sigma, scale=scale)), pvalue)
