"""The whitened head: the cosine to each centroid, after whitening by the within-class scatter plus a ridge.

The ridge and the temperature are those under which the support set, left out one example at a time, is most
probable. docs/derivations.md has the closed form. The constants were chosen on validation classes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from url_models.methods.task import ENTRIES_AT_ONCE, Scorer, Task


class Prior(NamedTuple):
    """A log-normal prior, and the grid on which its posterior is worked out."""

    median: float
    spread: float  # the standard deviation of the logarithm
    points: int  # on each side of the median
    step: float  # between points, in standard deviations

    def grid(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Values, and their log prior."""
        deviations = self.step * torch.arange(-self.points, self.points + 1, dtype=like.dtype, device=like.device)
        return (math.log(self.median) + self.spread * deviations).exp(), -deviations.square() / 2


# They decide alone at one shot.
RIDGE_PRIOR = Prior(0.35, 0.7, points=2, step=1.0)  # in units of the within-class covariance's trace
SHARPNESS_PRIOR = Prior(8.0, 0.7, points=12, step=0.3)  # what multiplies the cosines
_MOST_LEFT_OUT = 1 << 18  # rows × classes. A few settings are being chosen, so a larger table adds only time
_LEAST_TRACE = 1e-6  # of unit rows: below it, the scatter is the rounding of duplicates


def unit_rows(features: Tensor, rooted: Tensor) -> Tensor:
    return functional.normalize(torch.where(rooted, features.sign() * features.abs().sqrt(), features))


def trust_in(task: Task) -> Tensor:
    """Return (n,) weights, by which each group of near-duplicates counts as one example."""
    ones = torch.ones_like(task.features[:, 0])
    return ones if task.groups is None else ones / task.groups.bincount()[task.groups]


@dataclass
class Whitened(Scorer, kind="whitened"):
    rooted: Tensor  # whether no support feature is negative, as after a ReLU. A square root then evens out their skew
    centre: Tensor  # (d,)
    deflation: Tensor  # (k, d): whitening is I − deflationᵀ deflation, up to a factor
    means: Tensor  # (classes, d), centred
    sharpness: Tensor

    def __call__(self, query: Tensor) -> Tensor:
        return self.sharpness * self.directions(query) @ self._whitened(self.means).T

    def directions(self, query: Tensor) -> Tensor:
        """Return (n, d) unit rows, whose products are the head's cosines."""
        return self._whitened(unit_rows(query, self.rooted) - self.centre)

    def _whitened(self, rows: Tensor) -> Tensor:
        return functional.normalize(rows - rows @ self.deflation.T @ self.deflation)


class _Products(NamedTuple):
    """Whitened products ⟨a, b⟩ = aᵀ(scatter + ridge)⁻¹b, each as (ridges, rows or 1, classes or 1)."""

    own_with_means: Tensor  # a row's own centroid, with every centroid
    means_squared: Tensor
    residual_with_means: Tensor
    residual_squared: Tensor


class Scatter:
    """A support set's unit rows, as class centroids and the residuals about them.

    `trust`, (n,) from 0 to 1, weighs rows whose labels are guesses. Leaving rows out assumes that there is none.
    Make one by `of_views`, which also finds its axes.
    """

    variances: Tensor
    axes: Tensor
    trace: Tensor  # of the within-class covariance

    def __init__(self, task: Task, trust: Tensor | None = None) -> None:
        self.labels, self.classes, self.rooted = task.labels, task.classes, task.features.min() >= 0
        self.rows = unit_rows(task.features, self.rooted)
        trust = torch.ones_like(self.rows[:, :1]) if trust is None else trust[:, None]
        means = task._replace(features=self.rows * trust).means() / task._replace(features=trust).means()
        self.residuals = (self.rows - means[task.labels]) * trust.sqrt()
        self.centre = means.sum(0) / (task.classes + 1)  # a few centroids fix it poorly, so the origin is one more
        self.means = means - self.centre
        sizes = self.rows.new_zeros(task.classes).index_add(0, task.labels, torch.ones_like(self.rows[:, 0]))
        self.class_sizes = sizes[task.labels]  # (n,): of each row's class
        self.is_one_shot = len(self.rows) == task.classes
        self._freedom = (trust.sum() - task.classes).clamp_min(1)

    @staticmethod
    def of_views(tasks: Sequence[Task], trust: Tensor | None = None) -> list["Scatter"]:
        """Return a scatter for each view of one support set. Their eigenproblems are solved together."""
        scatters = [Scatter(task, trust) for task in tasks]
        found = principal_axes([scatter.residuals[: 0 if scatter.is_one_shot else None] for scatter in scatters])
        for scatter, (variances, axes) in zip(scatters, found, strict=True):
            scatter.variances, scatter.axes = variances, axes
            scatter.trace = (variances.sum() / scatter._freedom).clamp_min(_LEAST_TRACE)
        return scatters

    def head(self, ridge: Tensor, sharpness: Tensor) -> Whitened:
        """Build the head. `ridge` is in units of the trace, here and below."""
        deflation = _deflation(self.variances, self.axes, ridge * self.trace)
        return Whitened(self.rooted, self.centre, deflation, self.means, sharpness)

    def deflation_with(self, shifts: Tensor, ridge: Tensor) -> Tensor:
        """Return the head's deflation, given more (k, d) ways in which a row can move and keep its class.

        They count for no more than the residuals do, as a fixed camera's images vary far less than their crops.
        """
        trace = shifts.square().sum(1).mean().clamp_min(_LEAST_TRACE)
        if not self.is_one_shot:
            shifts, trace = shifts * (self.trace / trace).clamp_max(1).sqrt(), self.trace
        return _deflation(*principal_axes([torch.cat([self.axes, shifts])])[0], ridge * trace)

    def gain(self) -> Tensor:
        """Return how much surer the head may be than leaving out shows, since that takes an example from each class."""
        has_classmate = self.class_sizes > 1
        return (1 + (has_classmate / (self.class_sizes - 1).clamp_min(1)).mean()).sqrt()

    def spread(self) -> Tensor:
        """Return 1 − the mean cosine between rows of different classes."""
        means = self.means + self.centre
        mean_cosine = (means.sum(0).square().sum() - means.square().sum()) / (self.classes * (self.classes - 1))
        return (1 - mean_cosine).clamp_min(_LEAST_TRACE)

    def most_probable(self) -> tuple[Tensor, Tensor]:
        """The ridge of greatest posterior probability, and the mean sharpness under it."""
        if self.is_one_shot:
            return self.rows.new_full((1,), RIDGE_PRIOR.median), self.rows.new_full((), SHARPNESS_PRIOR.median)
        ridges, ridge_prior = RIDGE_PRIOR.grid(self.rows)
        sharpnesses, sharpness_prior = SHARPNESS_PRIOR.grid(self.rows)
        rows = self.sampled_rows()
        likelihood = self._log_likelihood(self.left_out_cosines(ridges, rows), sharpnesses, rows)
        posterior = ridge_prior[:, None] + sharpness_prior + likelihood
        best = posterior.logsumexp(1).argmax(0, keepdim=True)
        return ridges[best], (posterior[best][0].softmax(0) @ sharpnesses.log()).exp()

    def sampled_rows(self) -> slice:
        """Return the rows to leave out in choosing the settings: all of them, unless they are very many."""
        return slice(None, None, math.ceil(len(self.rows) * self.classes / _MOST_LEFT_OUT))

    def in_parts(self) -> Iterator[slice]:
        """Rows whose tables over ridges and classes stay small."""
        step = max(1, ENTRIES_AT_ONCE // (8 * self.classes))
        return (slice(start, start + step) for start in range(0, len(self.rows), step))

    def own_class(self, rows: slice) -> Tensor:
        """Return the rows' labels one-hot, as (rows, classes)."""
        return functional.one_hot(self.labels[rows], self.classes).to(self.rows)

    def targets(self, rows: slice) -> Tensor:
        """Return the one-hot labels softened as Platt's (1999) are, with zeros for a class's only example."""
        has_classmate = self.class_sizes > 1
        doubt = 1 / (has_classmate.sum().to(self.rows) + 2)
        return ((1 - doubt) * self.own_class(rows) + doubt / self.classes) * has_classmate[rows, None]

    def _log_likelihood(self, cosines: Tensor, sharpnesses: Tensor, rows: slice) -> Tensor:
        """Return the rows' log-likelihood under each setting, as (ridges, sharpnesses)."""
        targets = self.targets(rows)
        matched = sharpnesses * (cosines * targets).sum((1, 2))[:, None]
        normalisers = torch.stack([(sharpnesses[:, None, None] * cosine).logsumexp(2) for cosine in cosines])
        return matched - normalisers @ targets.sum(1)

    def left_out_cosines(self, ridges: Tensor, rows: slice = slice(None)) -> Tensor:
        """Return each row's cosines to the centroids of a head fitted on all the others, as (ridges, rows, classes)."""
        own, count = self.own_class(rows), self.class_sizes[rows, None]
        pull = 1 / (count - 1).clamp_min(1)  # leaving a row out moves its centroid by −pull · residual
        products = _without_row(self._products(ridges * self.trace, rows), own, count * pull)
        # The centre moves too. So the row is its old centroid, and each centroid its old self, plus a share of the
        # row's residual.
        centre_share = pull / (self.classes + 1)
        return _cosines(products, own, row_share=1 + centre_share, mean_shares=centre_share - pull * own)

    def _products(self, ridges: Tensor, rows: slice) -> _Products:
        """Return the whitened products.

        (scatter + ridge)⁻¹ = (I − axesᵀ · damping · axes) / ridge, by Woodbury's identity.
        """
        labels, residuals, means = self.labels[rows], self.residuals[rows], self.means
        ridges = ridges[:, None, None]
        damping = 1 / (self.variances + ridges)
        means_on_axes, residuals_on_axes = means @ self.axes.T, residuals @ self.axes.T
        damped_means = (damping * means_on_axes).mT
        return _Products(
            own_with_means=(means[labels] @ means.T - means_on_axes[labels] @ damped_means) / ridges,
            means_squared=(means.square().sum(1) - damping @ means_on_axes.square().T) / ridges,
            residual_with_means=(residuals @ means.T - residuals_on_axes @ damped_means) / ridges,
            residual_squared=(residuals.square().sum(1)[:, None] - residuals_on_axes.square() @ damping.mT) / ridges,
        )


def _deflation(variances: Tensor, axes: Tensor, ridge: Tensor) -> Tensor:
    stretch = (1 + variances / ridge).sqrt()  # 1 − 1/stretch = variance / (ridge · stretch · (1 + stretch))
    return axes * (ridge * stretch * (1 + stretch)).rsqrt()[:, None]


def _without_row(old: _Products, own: Tensor, weight: Tensor) -> _Products:
    """The products once the scatter has lost weight · residual · residualᵀ, by Sherman and Morrison's formula."""
    gain = 1 / (1 - weight * old.residual_squared).clamp_min(1e-4)
    update = weight * gain * old.residual_with_means
    return _Products(
        own_with_means=old.own_with_means + update * _own_column(old.residual_with_means, own),
        means_squared=old.means_squared + update * old.residual_with_means,
        residual_with_means=gain * old.residual_with_means,
        residual_squared=gain * old.residual_squared,
    )


def _cosines(products: _Products, own: Tensor, row_share: Tensor, mean_shares: Tensor) -> Tensor:
    """Return the cosines between own centroid + row_share · residual, and each centroid + its mean_share · residual."""
    own_with_means, means_squared, residual_with_means, residual_squared = products
    residual_with_own = _own_column(residual_with_means, own)
    residual_with_row = residual_with_own + row_share * residual_squared
    row_with_means = own_with_means + row_share * residual_with_means + mean_shares * residual_with_row
    row_squared = _own_column(means_squared, own) + row_share * (residual_with_own + residual_with_row)
    moved_squared = means_squared + mean_shares * (2 * residual_with_means + mean_shares * residual_squared)
    return (row_with_means / (row_squared * moved_squared).clamp_min(1e-12).sqrt()).clamp(-1, 1)


def _own_column(table: Tensor, own: Tensor) -> Tensor:
    return (table * own).sum(2, keepdim=True)


def principal_axes(all_residuals: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each scatter's eigenvalues (k,), and orthogonal rows (k, d) with scatter = axesᵀ axes. k = min(n, d)."""
    are_wide = [len(rows) <= rows.shape[1] for rows in all_residuals]
    products = [
        rows @ rows.T if is_wide else rows.T @ rows for rows, is_wide in zip(all_residuals, are_wide, strict=True)
    ]
    found = []
    for rows, is_wide, (values, vectors) in zip(all_residuals, are_wide, _eigenpairs(products), strict=True):
        variances, vectors = values.clamp_min(0).to(rows), vectors.to(rows)
        found.append((variances, vectors.T @ rows if is_wide else variances.sqrt()[:, None] * vectors.T))
    return found


def _eigenpairs(matrices: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Solve in float64. Each call of the solver waits for a GPU, so there they go as one batch, padded to one size."""
    size = max(map(len, matrices))
    if matrices[0].is_cpu or not size:
        return [torch.linalg.eigh(matrix.double()) for matrix in matrices]
    # The padding's eigenvalues are −1, so they come first, and mix with none of the others.
    batch = -torch.eye(size, dtype=torch.float64, device=matrices[0].device).repeat(len(matrices), 1, 1)
    for padded, matrix in zip(batch, matrices, strict=True):
        padded[: len(matrix), : len(matrix)] = matrix
    solved = zip(map(len, matrices), *torch.linalg.eigh(batch), strict=True)
    return [(values[size - own :], vectors[:own, size - own :]) for own, values, vectors in solved]
