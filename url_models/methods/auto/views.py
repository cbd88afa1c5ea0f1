"""A whitened head for each view of the images, and the weights by which their cosines are summed.

The first view is the final feature. Each of a backbone's stages adds two: its mean, and its means over a grid. The
constants were chosen on validation classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from url_models.methods.auto.whitening import Scatter, Whitened
from url_models.methods.base import Scorer, Task

_TOTAL_WEIGHT = 10.0
_STAGE_WEIGHTS = (0.3, 0.6, 1.0, 1.5, 1.0, 1.5)  # relative: each of three stages' mean and grid, from the earliest
_LEAST_SHARE, _MOST_SHARE = 0.25, 0.85  # of the total weight, for the stages together
_SPREAD_OF_EACH, _SPREAD_OF_ALL = 1.5, 0.5  # standard deviations of the weights' logarithms
_STEPS, _STEP_SIZE = 12, 0.7


@dataclass
class Blend(Scorer, kind="blend"):
    """Several `Whitened` heads, with their tensors side by side as the views are."""

    widths: tuple[int, ...]
    rooted: Tensor  # (views,)
    centre: Tensor  # (d,)
    deflation: Tensor  # (k, d), with rows of zeros where a view has fewer
    means: Tensor  # (classes, d)
    weights: Tensor  # (views,)

    def __call__(self, query: Tensor) -> Tensor:
        queries, centres, deflations, means = (
            tensor.split(list(self.widths), -1) for tensor in (query, self.centre, self.deflation, self.means)
        )
        heads = map(Whitened, self.rooted.unbind(), centres, deflations, means, self.weights.unbind())
        return torch.stack([head(rows) for head, rows in zip(heads, queries, strict=True)]).sum(0)


def blended(heads: Sequence[Whitened]) -> Scorer:
    if len(heads) == 1:
        return heads[0]
    most = max(len(head.deflation) for head in heads)
    return Blend(
        widths=tuple(len(head.centre) for head in heads),
        rooted=torch.stack([head.rooted for head in heads]),
        centre=torch.cat([head.centre for head in heads]),
        deflation=torch.cat(
            [functional.pad(head.deflation, (0, 0, 0, most - len(head.deflation))) for head in heads], 1
        ),
        means=torch.cat([head.means for head in heads], 1),
        weights=torch.stack([head.sharpness for head in heads]),
    )


class Views:
    """A support set's views, each with the ridge and the weight that suit it best."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.scatters = [Scatter(Task(part, task.labels, task.classes)) for part in self.split(task.features)]
        self.ridges, sharpnesses = zip(*(scatter.most_probable() for scatter in self.scatters), strict=True)
        self.weights = self._fitted_weights() if task.views else sharpnesses[0][None]

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        return rows.split([rows.shape[1] - sum(self.task.views), *self.task.views], 1)

    def heads(self) -> list[Whitened]:
        return list(map(Scatter.head, self.scatters, self.ridges, self.weights))

    def heads_on(self, rows: Tensor, labels: Tensor, trust: Tensor) -> list[Whitened]:
        """Fit heads with the same ridges and weights on other rows, each of which counts as much as its `trust`."""
        scatters = (Scatter(Task(part, labels, self.task.classes), trust) for part in self.split(rows))
        return list(map(Scatter.head, scatters, self.ridges, self.weights))

    def left_out_cosines(self, rows: slice) -> Tensor:
        """Return each row's cosines under heads fitted without it, as (rows, classes, views)."""
        pairs = zip(self.scatters, self.ridges, strict=True)
        return torch.stack([scatter.left_out_cosines(ridge, rows)[0] for scatter, ridge in pairs], 2)

    def _fitted_weights(self) -> Tensor:
        final, prior = self.scatters[0], self._prior_weights()
        if final.is_one_shot:
            return prior
        rows = final.sampled_rows()
        return _most_probable_weights(self.left_out_cosines(rows), final.targets(rows), prior)

    def _prior_weights(self) -> Tensor:
        """The more alike the final feature finds the classes, the farther they lie from what the backbone learned."""
        final = self.scatters[0]
        means = final.means + final.centre
        mean_cosine = (means.sum(0).square().sum() - means.square().sum()) / (final.classes * (final.classes - 1))
        share = mean_cosine.clamp_min(0).square().clamp(_LEAST_SHARE, _MOST_SHARE)
        stages = means.new_tensor(_STAGE_WEIGHTS).repeat(len(self.task.views) // len(_STAGE_WEIGHTS))  # by backbone
        return _TOTAL_WEIGHT * torch.cat([1 - share[None], share * stages / stages.sum()])


def _most_probable_weights(cosines: Tensor, targets: Tensor, prior: Tensor) -> Tensor:
    """Gauss–Newton on the weights' logarithms: the targets' cross-entropy, plus a normal prior about `prior`'s."""
    precision = torch.linalg.inv(_SPREAD_OF_EACH**2 * torch.eye(len(prior)).to(prior) + _SPREAD_OF_ALL**2)
    logarithms = prior.log()
    for _ in range(_STEPS):
        terms = cosines * logarithms.exp()  # of the logits, and also their derivatives
        probabilities = terms.sum(2).softmax(1) * targets.sum(1, keepdim=True)
        gradient = torch.einsum("nc,ncv->v", probabilities - targets, terms) + precision @ (logarithms - prior.log())
        deviations = (terms - torch.einsum("nc,ncv->nv", probabilities, terms)[:, None]).flatten(0, 1)
        curvature = (deviations.T * probabilities.flatten()) @ deviations + precision
        logarithms = logarithms - _STEP_SIZE * torch.linalg.solve(curvature, gradient).clamp(-1, 1)
    return logarithms.exp()
