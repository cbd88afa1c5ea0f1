"""Linear CKA and HSIC from d×d covariances: O(n·d²) work where the tiles would take O(n²·d)."""

from typing import NamedTuple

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
    # Below this, torch's several passes cost more than the fused tiles do.
    smallest = x.shape[-2] if request.sizes is None else min(request.sizes)
    return smallest >= 512 + 4 * (x.shape[-1] + y.shape[-1])


def dependence(problem: Problem) -> Tensor:
    request = problem.request
    if request.sizes is not None:
        return torch.stack([dependence(each) for each in reference.split(problem)])
    # The unbiased estimate is a small difference of large sums, and a GPU may round a float32 product to TF32.
    dtype = torch.float64 if request.unbiased or problem.x.device.type != "cpu" else problem.x.dtype
    with torch.autocast(problem.x.device.type, enabled=False):
        x, y = (_centred(each.to(dtype), request.unbiased) for each in problem[:2])
        result = _hsic(x, y, request.unbiased)
        if request.statistic == "cka":
            result = reference.normalised(result, _hsic(x, x, request.unbiased), _hsic(y, y, request.unbiased))
    return result.to(problem.x.dtype)


class _Side(NamedTuple):
    """The centred input is unit · (rows − mean)."""

    rows: Tensor
    mean: Tensor
    unit: Tensor


def _centred(x: Tensor, exactly: bool) -> _Side:
    """A sample's mean takes out nearly all of the offset in one pass, and a power of two keeps products in range."""
    sample = x.detach()[..., :: x.shape[-2] // 256 + 1, :]
    offsets = sample - sample[..., :1, :]
    largest = offsets.abs().amax((-2, -1), keepdim=True)
    unit = torch.where(largest > 0, largest, 1).log2().round().clamp(-120, 120).exp2()
    rows = torch.addcmul(-(sample[..., :1, :] + offsets.mean(-2, keepdim=True)) / unit, x, 1 / unit)
    mean = rows.mean(-2, keepdim=True)
    return _Side(rows - mean, 0 * mean, unit.double()) if exactly else _Side(rows, mean, unit.double())


def _hsic(x: _Side, y: _Side, unbiased: bool) -> Tensor:
    n, units = x.rows.shape[-2], (x.unit * y.unit).square()[..., 0, 0]
    entries = ((x.rows.mT @ y.rows).double() - n * x.mean.double().mT * y.mean).square().sum((-2, -1))
    if not unbiased:
        return units * entries / (n - 1) ** 2
    # K1 = 0, so without its diagonal K's row sums are minus the squared norms.
    a, b = x.rows.square().sum(-1), y.rows.square().sum(-1)
    total = entries + a.sum(-1) * b.sum(-1) / ((n - 1) * (n - 2)) - n / (n - 2) * (a * b).sum(-1)
    is_noise = total.abs() <= 64 * torch.finfo(torch.float64).eps * entries
    return units * total * ~is_noise / (n * (n - 3))
