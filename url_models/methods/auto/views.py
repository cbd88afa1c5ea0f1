"""A whitened head for each view of the images, and the weights by which their cosines are summed.

The first view is the final feature. Each of a backbone's stages adds two: its mean, and its means over a grid. The
constants were chosen on validation classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from url_models.methods.auto.whitening import Scatter, Whitened, trust_in, unit_rows
from url_models.methods.task import Scorer, Task

_TOTAL_WEIGHT = 10.0
_STAGE_WEIGHTS = (0.3, 0.6, 1.0, 1.5, 1.0, 1.5)  # relative: each of three stages' mean and grid, from the earliest
# The stages' share of the total weight. Its least value rises with the examples, which can then correct it.
_LEAST_SHARE, _SHARE_FOR_EACH_SHOT, _USUAL_SHARE, _MOST_SHARE = 0.03, 0.055, 0.25, 0.85
_EVEN_LAYOUT, _LAYOUT_SLOPE = 0.7, 8.0  # the share is halfway at the first, and its log-odds rise by the second
_SPREAD_OF_EACH, _SPREAD_OF_ALL = 1.5, 0.5  # standard deviations of the weights' logarithms
# At one shot, the log of the gain rises at these rates as two cosines' statistics depart from their usual values.
_USUAL_CROP_COSINE, _CROP_RATE, _USUAL_DEVIATION, _DEVIATION_RATE, _MOST_GAIN = 0.7, 2.5, 0.17, 9.0, 2.2
_PRIOR_PAIRS = 3  # of classes, at the usual deviation. A few classes say little of it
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
    further_deflation: Tensor | None = None  # the first view's rows beyond k, which crops bring

    def __call__(self, query: Tensor) -> Tensor:
        queries, centres, deflations, means = (
            tensor.split(list(self.widths), -1) for tensor in (query, self.centre, self.deflation, self.means)
        )
        if self.further_deflation is not None:
            deflations = (torch.cat([deflations[0], self.further_deflation]), *deflations[1:])
        heads = map(Whitened, self.rooted.unbind(), centres, deflations, means, self.weights.unbind())
        return torch.stack([head(rows) for head, rows in zip(heads, queries, strict=True)]).sum(0)


def blended(heads: Sequence[Whitened]) -> Scorer:
    if len(heads) == 1:
        return heads[0]
    most = max(len(head.deflation) for head in heads[1:])
    deflations, further = [head.deflation[:most] for head in heads], heads[0].deflation[most:]
    return Blend(
        widths=tuple(len(head.centre) for head in heads),
        rooted=torch.stack([head.rooted for head in heads]),
        centre=torch.cat([head.centre for head in heads]),
        deflation=torch.cat([functional.pad(rows, (0, 0, 0, most - len(rows))) for rows in deflations], 1),
        means=torch.cat([head.means for head in heads], 1),
        weights=torch.stack([head.sharpness for head in heads]),
        further_deflation=further.clone() if len(further) else None,
    )


class Views:
    """A support set's views, each with the ridge and the weight that suit it best."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.scatters = Scatter.of_views([Task(part, task.labels, task.classes) for part in self.split(task.features)])
        self.ridges, sharpnesses = zip(*(scatter.most_probable() for scatter in self.scatters), strict=True)
        self.weights = self._fitted_weights() if task.views else sharpnesses[0][None]

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        return rows.split([rows.shape[1] - sum(self.task.views), *self.task.views], 1)

    def heads(self) -> list[Whitened]:
        return list(map(Scatter.head, self.scatters, self.ridges, self.weights))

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

    def one_shot_gain(self, crops: Tensor) -> Tensor:
        """Return how much surer than its prior a head may be, where no example can be left out.

        It makes fewer mistakes if crops stay near their images, and if no two classes are much alike.
        """
        head, classes = self.heads()[0], self.task.classes
        directions = head.directions(self.split(self.task.features)[0])
        crop_cosine = (head.directions(crops.flatten(0, 1)).view_as(crops) * directions[:, None]).sum(2).mean()
        cosines, pairs = (directions @ directions.T).triu(1), classes * (classes - 1) / 2
        squares = cosines.square().sum() - cosines.sum().square() / pairs
        deviation = ((squares + _PRIOR_PAIRS * _USUAL_DEVIATION**2) / (pairs - 1 + _PRIOR_PAIRS)).sqrt()
        logarithm = _CROP_RATE * (crop_cosine - _USUAL_CROP_COSINE) + _DEVIATION_RATE * (_USUAL_DEVIATION - deviation)
        return logarithm.exp().clamp(1, _MOST_GAIN)

    def _likeness_to_drawings(self) -> Tensor:
        """Say from 0 to 1 whether the images are drawings, which share their colours and textures.

        At the first stage, drawings differ far more in their grids than in their means. That ratio is held against the
        last stage's.
        """
        spreads = torch.stack([scatter.spread() for scatter in self.scatters[1:]]).log()
        spreads = spreads.view(-1, len(_STAGE_WEIGHTS) // 2, 2)
        ratios = (spreads[:, :, 1] - spreads[:, :, 0]).mean(0)  # of each stage
        return (_LAYOUT_SLOPE * (ratios[0] - ratios[-1] - _EVEN_LAYOUT)).sigmoid()

    def _prior_weights(self) -> Tensor:
        """Early stages suit drawings, and on photographs see mostly the background."""
        final, per_backbone = self.scatters[0], len(_STAGE_WEIGHTS)
        least = min(_LEAST_SHARE + _SHARE_FOR_EACH_SHOT * (len(final.rows) / final.classes - 1), _USUAL_SHARE)
        share = least + (_MOST_SHARE - least) * self._likeness_to_drawings()
        stages = torch.stack(
            [torch.full_like(share, weight) for weight in _STAGE_WEIGHTS]
        )  # a copy from the host would wait
        stages = stages.repeat(len(self.task.views) // per_backbone)
        return _TOTAL_WEIGHT * torch.cat([1 - share[None], share * stages / stages.sum()])


def heads_for(
    task: Task, views: Views, guesses: tuple[Tensor, Tensor] | None = None, sureness: Tensor | float = 1.0
) -> list[Whitened]:
    """Fit each view's head on all of a task's rows, and on its unlabelled ones, given labels and trust for those."""
    rows, labels, scatters = task.features, task.labels, views.scatters
    trust = labelled_trust = trust_in(task)
    if guesses is not None and task.unlabelled is not None:
        rows, labels, trust = map(torch.cat, zip((rows, labels, trust), (task.unlabelled, *guesses), strict=True))
    if task.groups is not None or guesses is not None:
        scatters = Scatter.of_views([Task(part, labels, task.classes) for part in views.split(rows)], trust)
    gain = sureness * views.scatters[0].gain()
    final, *stages = map(Scatter.head, scatters, views.ridges, [gain * weight for weight in views.weights])
    if task.crops is not None:  # they add to the scatter, and not to the centroids: a crop may miss the subject
        crops = unit_rows(task.crops.flatten(0, 1), final.rooted).view_as(task.crops)
        shifts = (crops - scatters[0].rows[: len(crops), None]) * labelled_trust[:, None, None].sqrt()
        final = replace(final, deflation=scatters[0].deflation_with(shifts.flatten(0, 1), views.ridges[0]))
    return [final, *stages]


def _most_probable_weights(cosines: Tensor, targets: Tensor, prior: Tensor) -> Tensor:
    """Gauss–Newton on the weights' logarithms: the targets' cross-entropy, plus a normal prior about `prior`'s."""
    # The `_ex` solvers don't wait for a GPU to check that these matrices are regular, as they always are.
    precision = torch.linalg.inv_ex(torch.full_like(prior, _SPREAD_OF_EACH**2).diag() + _SPREAD_OF_ALL**2)[0]
    logarithms = prior.log()
    for _ in range(_STEPS):
        terms = cosines * logarithms.exp()  # of the logits, and also their derivatives
        probabilities = terms.sum(2).softmax(1) * targets.sum(1, keepdim=True)
        gradient = torch.einsum("nc,ncv->v", probabilities - targets, terms) + precision @ (logarithms - prior.log())
        deviations = (terms - torch.einsum("nc,ncv->nv", probabilities, terms)[:, None]).flatten(0, 1)
        curvature = (deviations.T * probabilities.flatten()) @ deviations + precision
        logarithms = logarithms - _STEP_SIZE * torch.linalg.solve_ex(curvature, gradient)[0].clamp(-1, 1)
    return logarithms.exp()
