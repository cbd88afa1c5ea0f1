"""Regression on a few columns whose effect may have any shape, in time and memory linear in the rows.

The model is a sum of Gaussian processes, each held as a block of features: lines, curves and steps along each column,
surfaces over all the columns, and surfaces over the directions in which the target changes. Each block's prior variance
is the one that makes the target likeliest (MacKay 1992), which for most is zero. Everything is float64 on the CPU.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastkernels._inputs.scaling import evened_out, is_flag
from fastkernels.stats.features import (
    ROWS_AT_ONCE,
    curves,
    principal_components,
    rbf,
    spread_out,
    surfaces,
    with_unit_spread,
)

_TUNING_STEPS, _DIRECTION_STEPS, _LOGISTIC_STEPS = 10, 6, 12
_COST_OF_A_BLOCK = 0.5  # in degrees of freedom. Without it, many blocks that fit only noise would stay
_LEAST_FREEDOM = 0.2  # the degrees of freedom under which a block is dropped
# The best predictor shrinks every effect a little. What it leaves of an effect on two variables would pass for their
# dependence, so the last fit takes a prior this many times as wide.
_UNDERSMOOTHING = 10
_MOST_STEPS, _LEAST_GAIN_OF_A_STEP = 4, 8  # in squared error, over the noise's variance


class Fit(NamedTuple):
    residuals: Tensor  # (n, targets)
    leverages: Tensor  # (n,): the weight of each row in its own prediction

    def left_out_error(self) -> float:
        """Return the mean squared residual of each row under a fit to the other rows."""
        return float((self.residuals / (1 - self.leverages[:, None])).square().mean())


class Regression:
    """Fits any targets to one z, whose (n, d) columns each have unit variance."""

    def __init__(self, z: Tensor) -> None:
        flags, (even, was_uneven) = is_flag(z), evened_out(z)
        measured, width = even[:, ~flags], int((~flags).sum())
        # Two classes lie as far apart as two typical values of a measurement, however rare they are.
        self.points = torch.cat([measured, z[:, flags] / (z.amax(0) - z.amin(0))[flags]], 1)
        self.lines = torch.cat([self.points, z[:, was_uneven]], 1)
        self.fineness = min(3.0, max(1.0, len(z) / 200) ** (1 / 3))  # more rows would show a finer misfit
        bandwidths = [1.5, 0.5 / self.fineness] + [0.1 / self.fineness] * (width <= 2)
        self.blocks = [self.lines, *(curves(column, bandwidth) for column in measured.T for bandwidth in bandwidths)]
        if width > 1:  # Effects that are too weak to be seen one by one may add up, so these blocks pool them.
            first, second = torch.triu_indices(width, width)
            self.blocks.append(torch.cat([curves(column, 1.0) for column in measured.T], 1))
            self.blocks.append(measured[:, first] * measured[:, second])
        self.blocks += self._surfaces(self.points, [1.0, 0.4])

    def fit(self, targets: Tensor, more_blocks: list[Tensor]) -> Fit:
        """Fit (n, k) centred targets, with one smoother for all of them."""
        return _ridge(self.blocks + more_blocks, targets)

    def blocks_along_gradients(self, targets: Tensor) -> list[Tensor]:
        """Return surfaces over the rows, stretched along the directions in which the targets change.

        The metric is the mean outer product of a fit's gradients, which is then refitted (Radhakrishnan et al. 2024).
        """
        if self.points.shape[1] == 1:
            return []
        targets, knots = principal_components(targets, 4), spread_out(self.points, int(160 * self.fineness**0.5))
        stretch, jitter = torch.eye(self.lines.shape[1]).double(), 1e-6 * torch.eye(len(knots))
        for _ in range(_DIRECTION_STEPS):
            points = 2 * with_unit_spread(self.lines @ stretch)
            kernel = rbf(points, points[knots])
            weights = torch.linalg.solve(kernel.T @ kernel + 0.3 * kernel[knots] + jitter, kernel.T @ targets)
            gradients = torch.cat(
                [kernel @ (own[:, None] * points[knots]) - (kernel @ own)[:, None] * points for own in weights.T]
            )
            values, vectors = torch.linalg.eigh(stretch @ (gradients.T @ gradients) @ stretch.T)
            stretch = vectors * (values / values[-1].clamp_min(1e-300)).clamp_min(0).sqrt()
        return self._surfaces(self.lines @ stretch, [1.5, 0.5])

    def step_blocks(self, targets: Tensor) -> list[Tensor]:
        """Return a block for each clear jump along a column, which curves would round off."""
        target, n = principal_components(targets, 1), len(targets)
        ordered, order = self.points.sort(0)
        below, steps = torch.arange(1, n)[:, None].double(), list[Tensor]()
        weights = (ordered[1:] > ordered[:-1]) * n / (below * (n - below))  # no step lies between equal values
        while len(steps) < _MOST_STEPS:
            inputs = torch.column_stack([self.lines, torch.ones(n), *steps])
            left = (target - inputs @ torch.linalg.lstsq(inputs, target, driver="gelsd").solution)[:, 0]
            gains = left[order].cumsum(0)[:-1].square() * weights
            if gains.max() <= _LEAST_GAIN_OF_A_STEP * left.var():
                break
            row, column = divmod(int(gains.argmax()), gains.shape[1])
            steps.append((self.points[:, column, None] > ordered[row, column]).double())
        return steps

    def logistic_blocks(self, flags: Tensor, predicted: Tensor) -> list[Tensor]:
        """Return a flag's probability under logistic regression, which may be far steeper than any curve, and that
        probability's derivatives in the weights."""
        inputs = torch.column_stack([self.lines, predicted, torch.ones_like(predicted)])
        weights, penalty = inputs.new_zeros(inputs.shape[1]), 1e-4 * torch.eye(inputs.shape[1]).double()
        for _ in range(_LOGISTIC_STEPS):  # Newton's
            chances = (inputs @ weights).sigmoid()
            slopes = inputs * (chances * (1 - chances))[:, None]
            weights += torch.linalg.solve(slopes.T @ inputs + penalty, (flags - chances) @ inputs - penalty @ weights)
        return [chances[:, None], slopes]

    def _surfaces(self, points: Tensor, bandwidths: list[float]) -> list[Tensor]:
        return surfaces(points, bandwidths, int(48 * self.fineness**1.5)) if points.shape[1] > 1 else []


def _ridge(blocks: list[Tensor], targets: Tensor) -> Fit:
    """Tune each block's prior variance, in units of the noise's, and fit. The first block is always kept."""
    n, means = len(targets), torch.cat([block.mean(0) for block in blocks])
    sizes = torch.tensor([block.shape[1] for block in blocks])
    block_of = torch.repeat_interleave(sizes)

    def centred_features() -> Iterator[Tensor]:
        for parts in zip(*(block.split(ROWS_AT_ONCE) for block in blocks), strict=True):
            yield torch.cat(parts, 1).sub_(means)

    gram, moments = means.new_zeros(len(means), len(means)), means.new_zeros(len(means), targets.shape[1])
    for features, some_targets in zip(centred_features(), targets.split(ROWS_AT_ONCE), strict=True):
        gram.addmm_(features.T, features)
        moments.addmm_(features.T, some_targets)

    def by_block(values: Tensor, kept: Tensor | slice) -> Tensor:
        return values.new_zeros(len(blocks)).index_add_(0, block_of[kept], values)

    def factored(variances: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the features Φ in use, their prior deviations s, and the Cholesky factor of I + s ΦᵀΦ s."""
        kept = variances[block_of].nonzero()[:, 0]
        deviations = variances[block_of[kept]].sqrt()
        matrix = gram[kept[:, None], kept].mul_(deviations).mul_(deviations[:, None])
        matrix.diagonal().add_(1)
        return kept, deviations[:, None], torch.linalg.cholesky(matrix)

    as_loud_as_noise = n / by_block(gram.diagonal(), slice(None)).clamp_min(1e-9)
    variances, total = as_loud_as_noise / 4, targets.square().sum(0).mean()
    for _ in range(_TUNING_STEPS):
        kept, deviations, lower = factored(variances)
        inverse = torch.cholesky_inverse(lower)
        weights = deviations * (inverse @ (deviations * moments[kept]))
        noise = (total - (weights * moments[kept]).sum(0).mean()).clamp_min(1e-12 * total + 1e-300) / (n - 1)
        freedom = by_block(1 - inverse.diagonal(), kept)
        tuned = by_block(weights.square().mean(1), kept) / (noise * (freedom + _COST_OF_A_BLOCK))
        variances = torch.where(freedom > _LEAST_FREEDOM, tuned.minimum(1e10 / n * as_loud_as_noise), 0)
        variances[0] = variances[0].clamp_min(as_loud_as_noise[0] * sizes[0] / n)

    # The smoother is 11ᵀ/n + BBᵀ, with B = Φ · to_basis.
    kept, deviations, lower = factored(_UNDERSMOOTHING * variances)
    to_basis = torch.linalg.solve_triangular(lower, deviations[:, 0].diag(), upper=False).T
    coordinates, predictions, leverages = to_basis.T @ moments[kept], [], []
    for features in centred_features():
        basis = features[:, kept] @ to_basis
        predictions.append(basis @ coordinates)
        leverages.append(basis.square().sum(1) + 1 / n)
    return Fit(targets - torch.cat(predictions), torch.cat(leverages).clamp_max(1 - 1e-9))
