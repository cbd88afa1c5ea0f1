"""A p-value from a gamma distribution with the null's mean and variance (Gretton et al. 2008)."""

import math
from typing import Any

import torch
from torch import Tensor

from fastkernels._inputs.arguments import Problem, Sigma, sigma_pair
from fastkernels.functional import VANISHING_SIGMA, hsic
from fastkernels.stats.resampling import label_gaps


def gamma_tail(value: float, mean: float, variance: float) -> float:
    if not (mean > 0 and variance > 0):
        return 1.0
    shape, point = torch.tensor([mean * mean, max(0, value) * mean], dtype=torch.float64, device="cpu") / variance
    return float(torch.special.gammaincc(shape, point))


def gamma_test(problem: Problem, sigma: Sigma) -> tuple[float, float]:
    """Test independence without resampling.

    Under independence, biased HSIC is about gamma-distributed. It is the unbiased one plus that gamma's mean.
    """
    x, y, _, request, _ = problem
    n, kernel, (scale,), (x_sigma, y_sigma) = len(x), request.kernel, request.scales, sigma_pair(sigma)
    if kernel in ("linear", "energy"):  # whose HSIC grows with the inputs' scale, and may not fit float32
        x, y = (sample.double() if sample.is_floating_point() else sample for sample in (x, y))
    statistic = float(hsic(x, y, kernel=kernel, sigma=sigma, scale=scale))
    x_trace, x_self = _spectrum(x, kernel, x_sigma, scale)
    if y.is_floating_point():
        y_trace, y_self = _spectrum(y, kernel, y_sigma, scale)
    else:
        y_trace, y_self = _spectrum_of_labels(y, float(label_gaps(request)))
    mean = max(0, x_trace) * y_trace / n
    return statistic, gamma_tail(statistic + mean, mean, 2 * x_self * y_self / (n * (n - 3)))


def _spectrum(rows: Tensor, kernel: str, sigma: Any, scale: float) -> tuple[float, float]:
    """Unbiased estimates of the sum of the centred kernel's eigenvalues, and of the sum of their squares."""
    # Labels that are all distinct, under a vanishing bandwidth, have the identity as their kernel.
    identity, gap = torch.arange(len(rows), device=rows.device), math.sqrt(2) if kernel == "energy" else 1
    trace = hsic(rows, identity, kernel=kernel, sigma=(sigma, VANISHING_SIGMA), scale=scale, unbiased=False)
    return float(trace) * (len(rows) - 1) / gap, float(hsic(rows, rows, kernel=kernel, sigma=sigma, scale=scale))


def _spectrum_of_labels(labels: Tensor, gap: float) -> tuple[float, float]:
    """Return the spectrum's two sums for labels.

    Their kernel is 1 within a class, and 1 − gap between two, so both follow from the classes' sizes.
    """
    n, sizes = len(labels), labels.unique(return_counts=True)[1].double()
    pairs, squared_row_sums = float((sizes * (sizes - 1)).sum()), float((sizes * (sizes - 1).square()).sum())
    squares = (pairs + pairs**2 / ((n - 1) * (n - 2)) - 2 * squared_row_sums / (n - 2)) / (n * (n - 3))
    return gap * (1 - pairs / (n * (n - 1))), gap**2 * squares
