"""Linear CKA and HSIC from d×d covariances: O(n·d²) work where the tiles would take O(n²·d)."""

import torch
from torch import Tensor

from fastkernels import reference
from fastkernels.arguments import Problem


def applies(problem: Problem) -> bool:
    x, y, factors, request = problem
    if request.kernel != "linear" or request.statistic not in ("cka", "hsic"):
        return False
    if factors is not None or not y.is_floating_point():
        return False
    # Below this, float64 products and several passes cost more than the fused tiles do.
    smallest = x.shape[-2] if request.sizes is None else min(request.sizes)
    return smallest >= 512 + 4 * (x.shape[-1] + y.shape[-1])


def dependence(problem: Problem) -> Tensor:
    request = problem.request
    if request.sizes is not None:
        return torch.stack([dependence(each) for each in reference.split(problem)])
    x, y = reference.centred_rows(problem.x.double()), reference.centred_rows(problem.y.double())
    result = _hsic(x, y, request.unbiased)
    if request.statistic == "cka":
        result = reference.normalised(result, _hsic(x, x, request.unbiased), _hsic(y, y, request.unbiased))
    return result.to(problem.x.dtype)


def _hsic(x: Tensor, y: Tensor, unbiased: bool) -> Tensor:
    """Of centred rows. Then K1 = 0, so without its diagonal K's row sums are minus the squared norms."""
    n = x.shape[-2]
    entries = (x.mT @ y).square().sum((-2, -1))
    if not unbiased:
        return entries / (n - 1) ** 2
    a, b = x.square().sum(-1), y.square().sum(-1)
    total = entries + a.sum(-1) * b.sum(-1) / ((n - 1) * (n - 2)) - n / (n - 2) * (a * b).sum(-1)
    is_noise = total.abs() <= 64 * torch.finfo(torch.float64).eps * entries
    return total * ~is_noise / (n * (n - 3))
