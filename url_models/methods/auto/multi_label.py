"""Several labels for an example, or none: a ridge regression for each label, calibrated by leave-one-out.

An object may fill a small part of an image. So beside the final feature, a regression on the mean of the last stage's
grid scores each cell, and the best cell counts. The constants were chosen on montages of validation classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from url_models.backbones.embedder import GRID, STAGES
from url_models.methods.auto.whitening import trust_in, unit_rows
from url_models.methods.base import Method
from url_models.methods.task import Scorer, Task

_RIDGE = 0.3  # in units of the centred rows' mean squared norm
_TOTAL_SLOPE = 2.0  # the prior's, in log-odds for each standard deviation of a score
# Standard deviations of (a slope, the bias): of all labels' about the prior, and of each label's about all labels'.
_SHARED_SPREADS, _OWN_SPREADS = (1.0, 2.0), (0.3, 0.7)
_LEAST_THRESHOLD, _ABOVE_BASE_RATE = 0.25, 1.4
_LEAST_SLOPE, _MOST_STEPS, _LEAST_STEP = 0.01, 25, 1e-9
# A label is calibrated on at most so many rows with it, and so many without, or on more where labels are few.
_LEAST_STAND_INS, _STAND_INS_OF_ALL_LABELS = 96, 1 << 15


@dataclass
class BestCell(Scorer, kind="best cell"):
    """Each label's greatest linear score over some cells, which are `width` columns from `start`."""

    start: int
    width: int
    cells: int  # 1 for the final feature
    rooted: Tensor
    weight: Tensor  # (channels, labels)
    bias: Tensor  # (labels,)

    def __call__(self, query: Tensor) -> Tensor:
        return (_unit_cells(query, self.start, self.width, self.cells, self.rooted) @ self.weight).amax(1) + self.bias


@dataclass
class PerLabel(Scorer, kind="per label"):
    """Gives each label's log-odds."""

    whole: Scorer
    parts: Scorer | None
    thresholds: Tensor  # (labels,) probabilities

    def __call__(self, query: Tensor) -> Tensor:
        return self.whole(query) if self.parts is None else self.whole(query) + self.parts(query)


def _unit_cells(rows: Tensor, start: int, width: int, cells: int, rooted: Tensor) -> Tensor:
    """Return (n, cells, channels)."""
    flat = rows[:, start : start + width].unflatten(1, (-1, cells)).mT.flatten(0, 1)
    return unit_rows(flat, rooted).unflatten(0, (-1, cells))


class Regression:
    """Ridge regression of the labels on the mean of each row's cells, with a free intercept."""

    def __init__(self, task: Task, start: int, width: int, cells: int) -> None:
        self.place, self.rooted = (start, width, cells), task.features[:, start : start + width].min() >= 0
        trust = trust_in(task)[:, None].double()
        units, targets = _unit_cells(task.features, *self.place, self.rooted).double(), task.labels.double()
        self.centre = (trust * units.mean(1)).sum(0) / trust.sum()
        self.cells = units - self.centre
        self.means, self.targets = self.cells.mean(1), targets - (trust * targets).sum(0) / trust.sum()
        scatter = self.means.T @ (trust * self.means)
        ridge = (_RIDGE * scatter.trace() / trust.sum()).clamp_min(1e-8)
        self.solved = torch.linalg.solve(scatter + ridge * torch.eye(len(scatter)).to(scatter), self.means.T).T
        self.weight = self.solved.T @ (trust * self.targets)

    def left_out_scores(self) -> Tensor:
        """Return each row's best cell's scores under a regression on the other rows, as (n, labels)."""
        count = len(self.means)
        leverage = (self.solved * self.means).sum(1, keepdim=True) + 1 / count
        errors = (self.targets - self.means @ self.weight) / (1 - leverage).clamp_min(1e-6)
        cells = self.cells + self.means[:, None] / max(count - 1, 1)  # about the other rows' centre
        # Without row i, the weight is less by solved[i] · errors[i]ᵀ.
        return (cells @ self.weight - cells @ self.solved[:, :, None] * errors[:, None]).amax(1)

    def scorer(self, gain: Tensor, bias: Tensor, like: Tensor) -> BestCell:
        weight = self.weight * gain  # which is positive, so the best cell stays the best
        return BestCell(*self.place, self.rooted, weight.to(like), (bias - self.centre @ weight).to(like))


class MultiLabel(Method):
    """Takes a task whose labels are (n, classes) booleans."""

    def fit(self, task: Task) -> PerLabel:
        final = task.features.shape[1] - sum(task.views)
        places = [(0, final, 1)]
        if task.views:  # the first backbone's last grid
            places.append((final + sum(task.views[: 2 * STAGES - 1]), task.views[2 * STAGES - 1], GRID**2))
        distinct = task.rows(task.distinct())._replace(groups=None)
        regressions = [Regression(distinct, *place) for place in places]
        scores = torch.stack([regression.left_out_scores().T for regression in regressions], 2)
        gains, bias, probabilities = _calibration(scores, distinct.labels.T.double())
        if task.groups is not None:
            regressions = [Regression(task, *place) for place in places]
        whole, *parts = (
            regression.scorer(gain, bias / len(places), task.features)
            for regression, gain in zip(regressions, gains.T, strict=True)
        )
        return PerLabel(whole, parts[0] if parts else None, best_thresholds(probabilities).to(task.features))


def _calibration(scores: Tensor, truth: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fit log-odds = scores · gains + bias, to (labels, n, views) scores and (labels, n) ones and zeros.

    The labels first share one logistic regression, on standardised scores. Each then departs from it as far as its own
    examples warrant. Return (labels, views) gains, (labels,) biases, and the (labels, n) probabilities.
    """
    (_, count, views), positives = scores.shape, truth.sum(1, keepdim=True)
    sides = torch.stack([1 - truth, truth], 1)  # (labels, 2, n)
    side_means = sides @ scores / sides.sum(2, keepdim=True).clamp_min(1)
    within = (scores - sides.mT @ side_means).square().sum(1, keepdim=True)
    spreads = ((within + 2 * scores.var(1, correction=0, keepdim=True)) / count).sqrt().clamp_min(1e-2)
    standardised = (scores - side_means[:, :1]) / spreads
    base = ((positives + 0.5) / (count - positives + 0.5)).log()
    # A label's only example with it, or without it, can't be foreseen once it is left out.
    counted = (torch.where(truth > 0, positives, count - positives) > 1).to(truth)
    doubt = 1 / (counted.sum() + 2)
    rows, weights = _stand_ins(standardised.sum(2), truth)
    inputs = functional.pad(standardised.take_along_dim(rows[..., None], 1), (0, 1), value=1)
    targets = (1 - doubt) * truth.gather(1, rows) + doubt / 2
    data = inputs, targets, weights * counted.gather(1, rows), base.expand_as(targets)

    def for_terms(slope: float, bias: float) -> Tensor:
        return scores.new_tensor([slope] * views + [bias])

    prior = for_terms(_TOTAL_SLOPE / views, -(_TOTAL_SLOPE**2) / 2)[None]
    shared = _logistic([part.flatten(0, 1)[None] for part in data], prior, for_terms(*_SHARED_SPREADS))
    own = _logistic(data, shared.expand(len(scores), -1), for_terms(*_OWN_SPREADS))
    gains = own[:, :-1].clamp_min(_LEAST_SLOPE) / spreads[:, 0]
    bias = own[:, -1] + base[:, 0] - (gains * side_means[:, 0]).sum(1)
    return gains, bias, ((scores * gains[:, None]).sum(2) + bias[:, None]).sigmoid()


def _stand_ins(scores: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Return a bounded number of each label's rows, and how many each stands for, so that time is linear in the labels.

    The rows on either side are ranked from the most mistaken. The first stand for themselves, and the later ones, which
    matter less and less, for runs that grow geometrically.
    """
    (labels, count), positives = truth.shape, truth.sum(1, keepdim=True)
    most = max(_LEAST_STAND_INS, _STAND_INS_OF_ALL_LABELS // labels)
    # Negatives from the highest score down, and then positives from the lowest up.
    order = torch.where(truth > 0, scores + 2 * scores.abs().max() + 1, -scores).argsort(dim=1, stable=True)
    rows, weights = [], []
    for first, size in ((0, count - positives), (count - positives, positives)):
        runs = min(most, int(size.max()))
        steps = torch.arange(runs + 1).to(truth)
        edges = torch.maximum(steps, (size + 1) ** (steps / max(runs, 1)) - 1).round().minimum(size)
        rows.append((first + (edges[:, :-1] + edges[:, 1:]) // 2).long().clamp_max(count - 1))
        weights.append(edges.diff())
    return order.gather(1, torch.cat(rows, 1)), torch.cat(weights, 1)


def _logistic(data: Sequence[Tensor], prior: Tensor, spreads: Tensor) -> Tensor:
    """Return each problem's most probable (terms,) coefficients, by Newton's steps."""
    inputs, targets, counted, offsets = data  # (problems, n, terms), and then each (problems, n)
    coefficients, precision = prior, spreads.square().reciprocal()
    for _ in range(_MOST_STEPS):
        probabilities = ((inputs * coefficients[:, None]).sum(2) + offsets).sigmoid()
        gradient = (inputs * (counted * (probabilities - targets))[:, :, None]).sum(1) + precision * (
            coefficients - prior
        )
        curvature = (
            inputs.mT @ (inputs * (counted * probabilities * (1 - probabilities))[:, :, None]) + precision.diag()
        )
        step = torch.linalg.solve(curvature, gradient)
        coefficients = coefficients - step / (2 * step.abs().amax(1, keepdim=True)).clamp_min(1)
        if step.abs().max() < _LEAST_STEP:
            break
    return coefficients


def best_thresholds(probabilities: Tensor) -> Tensor:
    """Half of the best F1 is its threshold, if the (labels, n) probabilities are calibrated (Lipton et al. 2014).

    A label that can't be foreseen would then be given to everything, so a threshold stays above its base rate.
    """
    found = probabilities.sort(descending=True).values.cumsum(1)
    given = torch.arange(1, found.shape[1] + 1).to(found)
    least = (_ABOVE_BASE_RATE * probabilities.mean(1)).clamp(_LEAST_THRESHOLD, 0.5)
    return torch.maximum((found / (given + found[:, -1:])).amax(1), least)
