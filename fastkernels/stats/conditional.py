"""A test of whether x and y are independent given z, in time and memory linear in the rows.

Each side is regressed on z, and so are kernel features of what is left. Under the null, products of the two sides'
residuals have a mean of zero wherever z lies, and an error in one regression biases them only if the other shares it
(Shah and Peters 2020). The wild bootstrap judges their sums, so it bears variances that change with z.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastkernels._inputs.scaling import evened_out, is_flag, unit_columns
from fastkernels._native.engine import Listener
from fastkernels.stats import resampling
from fastkernels.stats.features import ROWS_AT_ONCE, curves, principal_components, surfaces, with_unit_spread
from fastkernels.stats.regression import Fit, Regression

# With fewer rows than these for each of z's columns, the regressions miss enough to raise the level.
_ROWS_FOR_A_MEASUREMENT, _ROWS_FOR_A_CLASS, _LEAST_ROWS = 20, 4, 20
_MOST_MEASUREMENTS, _MOST_CLASSES = 20, 1000
# Shares of a side's variance. Under the first, z fixes that side. Under the second, it does if the rest is smooth.
_LEAST_UNEXPLAINED, _MOST_MISFIT = 1e-5, 0.02
_MOST_LINES, _MOST_FEATURES, _MOST_FLAGS = 4, 48, 8  # of a side
_MOST_SAMPLED = 2048  # rows whose neighbours are sought


class _Residuals(NamedTuple):
    lines: Tensor  # (n, ≤ _MOST_LINES): of the side itself
    features: Tensor  # (n, ≤ _MOST_FEATURES): of its kernel features
    leverages: Tensor  # (n,)


def conditional_test(x: Tensor, y: Tensor, z: Tensor, count: int, key: int, listener: Listener) -> tuple[float, float]:
    """Return the residuals' HSIC and the p-value, for rows of measurements of which z's are not all the same."""
    with torch.device("cpu"):
        x, y, z = (columns[:, columns.any(0)] for columns in map(unit_columns, (x.cpu(), y.cpu(), z.cpu())))
        _require_enough_rows(z)
        regression, sides = Regression(z), []
        for rows in (x, y):
            if (side := _residuals(rows, regression) if rows.numel() else None) is None:
                return 0.0, 1.0
            sides.append(side)
            listener(0.4 * len(sides))
        first, second = sides
        places = principal_components(surfaces(regression.points, [1.0], 64)[0], 24, 1e-2)
        # Fitting shrinks a row's residuals by more than it shrinks their part in the sums.
        weights = (1 - (first.leverages * second.leverages).sqrt()).rsqrt()
        any_dependence, linear, changing_with_z = (
            _bootstrapped(factors, weights, count, key)
            for factors in (
                [first.features, second.features],
                [first.lines, second.lines],
                [first.lines, second.lines, places],
            )
        )
        evidence = resampling.as_evidence(torch.stack([any_dependence, linear, changing_with_z]))
        return float(any_dependence[0]), resampling.pvalue_of(evidence.logsumexp(0))


def _require_enough_rows(z: Tensor) -> None:
    classes = int(is_flag(z).sum())
    measurements = z.shape[1] - classes
    described = f"its {measurements} columns of measurements and {classes} classes or flags"
    if measurements > _MOST_MEASUREMENTS or classes > _MOST_CLASSES:
        raise ValueError(
            f"given: {described} are too many for the test to keep its level. It takes up to {_MOST_MEASUREMENTS} "
            f"and {_MOST_CLASSES:,}"
        )
    if len(z) < (least := max(_LEAST_ROWS, _ROWS_FOR_A_MEASUREMENT * measurements + _ROWS_FOR_A_CLASS * classes)):
        raise ValueError(
            f"given: {len(z)} rows are too few for the test to keep its level, since {described} need {least}. "
            "Give more rows, or fewer columns"
        )


def _residuals(rows: Tensor, regression: Regression) -> _Residuals | None:
    """Return what z leaves of one side, or None if it leaves nothing."""
    targets, fit, blocks = _best_fit(rows, regression)
    predicted = targets - fit.residuals
    flags = is_flag(rows).nonzero()[:_MOST_FLAGS, 0].tolist()
    for at in flags:
        blocks += regression.logistic_blocks((rows[:, at] > 0).double(), predicted[:, at])
    if flags:
        fit = regression.fit(targets, blocks)
    if _is_only_misfit(fit.residuals, regression.points):
        return None
    if rows.shape[1] == len(flags) == 1:  # every function of a flag is linear
        return _Residuals(fit.residuals, fit.residuals, fit.leverages)

    # The noise's spread and shape may still depend on z, most often through the prediction.
    noise = with_unit_spread(fit.residuals / (1 - fit.leverages[:, None]).sqrt())
    lines = principal_components(noise.clamp(-3, 3), _MOST_LINES)
    features = principal_components(surfaces(noise, [1.0], 128)[0], _MOST_FEATURES, 1e-2)
    leading = unit_columns(principal_components(predicted, 1))[:, 0]
    again = regression.fit(torch.cat([lines, features], 1), [*blocks, curves(leading, 1.5), curves(leading, 0.5)])
    lines, features = again.residuals.tensor_split([lines.shape[1]], 1)
    return _Residuals(lines, features, again.leverages.maximum(fit.leverages))


def _is_only_misfit(residuals: Tensor, points: Tensor) -> bool:
    """Say whether z fixes this side. Noise would be unrelated between neighbouring rows, and misfit is not."""
    unexplained = float(residuals.square().mean())
    if not _LEAST_UNEXPLAINED <= unexplained < _MOST_MISFIT:
        return unexplained < _LEAST_UNEXPLAINED
    rows = torch.arange(len(points))[:: 1 + len(points) // _MOST_SAMPLED]
    nearest = torch.cat([torch.cdist(points[some], points).topk(2, largest=False).indices for some in rows.split(32)])
    neighbours = nearest[:, 1].where(nearest[:, 1] != rows, nearest[:, 0])
    products = (residuals[rows] * residuals[neighbours]).sum(1)
    return bool(products.sum() > 4 * products.norm())  # about three standard errors, as many pairs count twice


def _best_fit(rows: Tensor, regression: Regression) -> tuple[Tensor, Fit, list[Tensor]]:
    """Fit skewed columns' normal scores, unless z predicts them clearly better as they are."""

    def fitted(targets: Tensor) -> tuple[Tensor, Fit, list[Tensor]]:
        blocks = regression.blocks_along_gradients(targets) + regression.step_blocks(targets)
        return targets, regression.fit(targets, blocks), blocks

    even, was_uneven = evened_out(rows)
    best = fitted(even)
    if was_uneven.any() and (raw := fitted(rows))[1].left_out_error() < 0.8 * best[1].left_out_error():
        return raw
    return best


def _bootstrapped(factors: list[Tensor], weights: Tensor, count: int, key: int) -> Tensor:
    """Return the mean over i ≠ j of the product of the factors' linear kernels, and `count` draws from its null."""
    n, found = len(weights), []
    diagonal = torch.stack([factor.square().sum(1) for factor in factors]).prod(0) @ weights.square()
    for done, signs in resampling.drawn_vectors(weights, torch.ones(n), None, count, key):
        sums = weights.new_zeros(math.prod(factor.shape[1] for factor in factors), signs.shape[1])
        for rows in torch.arange(n).split(ROWS_AT_ONCE):
            products, vectors = factors[0][rows], signs[rows] * weights[rows, None]
            for factor in factors[1:]:
                products = (products[:, :, None] * factor[rows, None, :]).flatten(1)
            if not done:
                vectors[:, 0] = 1
            sums.addmm_(products.T, vectors)
        found.append((sums.square().sum(0) - diagonal) / n**2)
    draws = torch.cat(found)
    under_permutations = math.sqrt(2) / n * math.prod(float((factor.T @ factor).norm()) / n for factor in factors)
    return resampling.with_least_spread(draws, under_permutations)
