"""`auto`: the cosine to each centroid, after whitening by the shrunk within-class scatter.

The shrinkage and the temperature are those under which the support set, left out one example at a time, is most
probable. docs/derivations.md has the closed form. The constants were chosen on validation classes.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from url_models.adaptation.method import Method
from url_models.adaptation.task import ENTRIES_AT_ONCE, Scorer, Task

# Log-normal priors, as (median, standard deviation of the logarithm). They decide alone at one shot.
RIDGE_PRIOR = (0.35, 0.7)  # in units of the within-class covariance's trace
SHARPNESS_PRIOR = (8.0, 0.7)  # what multiplies the cosines
_RIDGE_STEPS, _SHARPNESS_STEPS = (2, 1.0), (12, 0.3)  # points on each side of the median, and deviations apart
_LEAST_TRACE = 1e-6  # of unit rows: below it, the scatter is the rounding of duplicates


def _unit_rows(features: Tensor, rooted: Tensor) -> Tensor:
    return functional.normalize(torch.where(rooted, features.sign() * features.abs().sqrt(), features))


@dataclass
class Whitened(Scorer, kind="whitened"):
    rooted: Tensor  # whether no support feature is negative, as after a ReLU. A square root then evens out their skew
    centre: Tensor  # (d,)
    deflation: Tensor  # (k, d): whitening is I − deflationᵀ deflation, up to a factor
    means: Tensor  # (classes, d), centred
    sharpness: Tensor

    def __call__(self, query: Tensor) -> Tensor:
        rows = _unit_rows(query, self.rooted) - self.centre
        return self.sharpness * self._direction(rows) @ self._direction(self.means).T

    def _direction(self, rows: Tensor) -> Tensor:
        return functional.normalize(rows - rows @ self.deflation.T @ self.deflation)


class Auto(Method):
    name = "auto"

    def fit(self, task: Task) -> Whitened:
        rooted = task.features.min() >= 0
        task = task._replace(features=_unit_rows(task.features, rooted))
        means = task.means()
        residuals = task.features - means[task.labels]
        centre = means.sum(0) / (task.classes + 1)  # a few centroids fix it poorly, so the origin counts as one more
        means = means - centre
        if len(residuals) == task.classes:
            return Whitened(rooted, centre, residuals[:0], means, means.new_full((), SHARPNESS_PRIOR[0]))
        variances, axes = principal_axes(residuals)
        trace = (variances.sum() / (len(residuals) - task.classes)).clamp_min(_LEAST_TRACE)
        ridges, ridge_prior = _grid(RIDGE_PRIOR, _RIDGE_STEPS, means)
        sharpnesses, sharpness_prior = _grid(SHARPNESS_PRIOR, _SHARPNESS_STEPS, means)
        posterior, step = ridge_prior[:, None] + sharpness_prior, max(1, ENTRIES_AT_ONCE // (8 * task.classes))
        for rows in (slice(start, start + step) for start in range(0, len(residuals), step)):
            cosines = left_out_cosines(task, means, residuals, variances, axes, ridges * trace, rows)
            posterior = posterior + _log_likelihood(task, cosines, sharpnesses, rows)
        best = posterior.logsumexp(1).argmax(0, keepdim=True)
        ridge, sharpness = ridges[best] * trace, (posterior[best][0].softmax(0) @ sharpnesses.log()).exp()
        stretch = (1 + variances / ridge).sqrt()  # 1 − 1/stretch = variance / (ridge · stretch · (1 + stretch))
        return Whitened(rooted, centre, axes * (ridge * stretch * (1 + stretch)).rsqrt()[:, None], means, sharpness)


def _grid(prior: tuple[float, float], steps: tuple[int, float], like: Tensor) -> tuple[Tensor, Tensor]:
    """Values, and their log prior."""
    deviations = steps[1] * torch.arange(-steps[0], steps[0] + 1, dtype=like.dtype, device=like.device)
    return (math.log(prior[0]) + prior[1] * deviations).exp(), -deviations.square() / 2


def principal_axes(residuals: Tensor) -> tuple[Tensor, Tensor]:
    """The scatter's eigenvalues (k,), and orthogonal rows (k, d) with scatter = axesᵀ axes. k = min(n, d)."""
    wide = len(residuals) <= residuals.shape[1]
    variances, vectors = torch.linalg.eigh((residuals @ residuals.T if wide else residuals.T @ residuals).double())
    variances, vectors = variances.clamp_min(0).to(residuals), vectors.to(residuals)
    return variances, vectors.T @ residuals if wide else variances.sqrt()[:, None] * vectors.T


def left_out_cosines(
    task: Task,
    means: Tensor,
    residuals: Tensor,
    variances: Tensor,
    axes: Tensor,
    ridges: Tensor,
    rows: slice = slice(None),
) -> Tensor:
    """(ridges, rows, classes): each row's cosines to the centroids of a head fitted on all the other rows."""
    labels, residuals = task.labels[rows], residuals[rows]
    own, count = functional.one_hot(labels, task.classes).to(means), _class_sizes(task)[rows, None]
    pull = 1 / (count - 1).clamp_min(1)  # leaving a row out moves its centroid by −pull · residual
    # Products aᵀ (scatter + ridge)⁻¹ b among means (m) and each row's residual (r).
    m, r, damping = means @ axes.T, residuals @ axes.T, 1 / (variances + ridges[:, None, None])
    own_mm = (means[labels] @ means.T - m[labels] @ (damping * m).mT) / ridges[:, None, None]
    same_mm = (means.square().sum(1) - damping @ m.square().T) / ridges[:, None, None]
    rm = (residuals @ means.T - r @ (damping * m).mT) / ridges[:, None, None]
    rr = (residuals.square().sum(1, keepdim=True) - r.square() @ damping.mT) / ridges[:, None, None]
    # The scatter loses count · pull · r rᵀ, and Sherman and Morrison give the new products.
    gain = 1 / (1 - count * pull * rr).clamp_min(1e-4)
    update, rm_own = count * pull * gain, (rm * own).sum(2, keepdim=True)
    cross = own_mm + update * rm_own * rm
    squares = same_mm + update * rm.square()
    rm, rm_own, rr = gain * rm, gain * rm_own, gain * rr
    # The row is now its mean + a·r, and each centroid its mean + b·r, since the centre moves too.
    a, b = 1 + pull / (task.classes + 1), pull / (task.classes + 1) - pull * own
    row_squares = (squares * own).sum(2, keepdim=True) + 2 * a * rm_own + a * a * rr
    norms = (row_squares * (squares + 2 * b * rm + b * b * rr)).clamp_min(1e-12).sqrt()
    return ((cross + b * rm_own + a * rm + a * b * rr) / norms).clamp(-1, 1)


def _class_sizes(task: Task) -> Tensor:
    """(n,): of each row's class."""
    return task.labels.bincount()[task.labels].to(task.features)


def _log_likelihood(task: Task, cosines: Tensor, sharpnesses: Tensor, rows: slice) -> Tensor:
    """(ridges, sharpnesses), over rows whose class has another. Targets are softened as Platt's (1999) are."""
    own, usable = functional.one_hot(task.labels[rows], task.classes).to(cosines), (_class_sizes(task) > 1).to(cosines)
    doubt = 1 / (usable.sum() + 2)
    matched = (cosines * ((1 - doubt) * own + doubt / task.classes)).sum(2)
    by_ridge = [(sharpnesses[:, None, None] * each).logsumexp(2) for each in cosines]
    return (sharpnesses[:, None] * matched[:, None] - torch.stack(by_ridge)) @ usable[rows]
