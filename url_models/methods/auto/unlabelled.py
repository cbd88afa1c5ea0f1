"""Learning from unlabelled rows: labels spread to them along a graph of neighbours (Zhou et al. 2004).

Nothing asks the classes to be balanced. Rows of a foreign class are mostly each other's neighbours, and may all get one
label. So unlabelled rows can change an answer, but never make it surer than the labelled ones alone would be.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from url_models.methods.auto.views import Views
from url_models.methods.auto.whitening import unit_rows
from url_models.methods.task import Scorer, Task

MOST_ROWS = 2000  # the graph's solve and the scatter's axes take cubic time
_NEIGHBOURS, _REACH = 10, 0.7  # _REACH is the share of a label that passes on at each edge


def evenly_thinned(count: int) -> list[int]:
    """Return the places of at most 2,000 evenly spaced rows."""
    kept = min(count, MOST_ROWS)
    return [number * count // kept for number in range(kept)]


def thinned_by_class(task: Task) -> Task:
    """Return at most about 2,000 rows of a support set, with one or more of each class."""
    if len(task.labels) <= MOST_ROWS:
        return task
    order = task.labels.argsort(stable=True)
    firsts = task.labels[order].diff(prepend=order.new_tensor([-1])).nonzero()[:, 0]
    return task.rows(order[torch.cat([firsts, order.new_tensor(evenly_thinned(len(order)))]).unique()])


@dataclass
class Capped(Scorer, kind="capped"):
    """Ranks the classes as `informed` does, mixed with an even guess until it is no surer than `labelled` is."""

    informed: Scorer  # fitted with the unlabelled rows
    labelled: Scorer  # fitted without them

    def __call__(self, query: Tensor) -> Tensor:
        probabilities = self.informed(query).softmax(1)
        even = 1 / probabilities.shape[1]
        wanted, allowed = (
            (shares.amax(1, keepdim=True) - even).clamp_min(1e-4)
            for shares in (probabilities, self.labelled(query).softmax(1))
        )
        kept = (allowed / wanted).clamp_max(1)
        return (kept * probabilities + (1 - kept) * even).clamp_min(1e-30).log()


def guessed_labels(views: Views, unlabelled: Tensor, leanings: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return a label for each unlabelled row, and how far to trust it, from 0 to 1.

    `leanings` are (m, classes) probabilities from other evidence, such as the classes' names.
    """
    sources = thinned_by_class(views.task)
    alike = similarities(views, views.split(torch.cat([sources.features, unlabelled])))
    spread = _spread_labels(alike, sources)
    shares, guesses = (spread if leanings is None else functional.normalize(spread * leanings, p=1)).max(1)
    return guesses, shares.square()


def similarities(views: Views, parts: Sequence[Tensor]) -> Tensor:
    """Return the heads' weighted cosines between all pairs of rows, about the mean of all the rows."""
    total = parts[0].new_zeros(len(parts[0]), len(parts[0]))
    for head, part in zip(views.heads(), parts, strict=True):
        directions = replace(head, centre=unit_rows(part, head.rooted).mean(0)).directions(part)
        total += head.sharpness * directions @ directions.T
    return total / views.weights.sum()


def _spread_labels(alike: Tensor, task: Task) -> Tensor:
    """Return each class's share of the labels that reach an unlabelled row, as (m, classes). Zeros where none does."""
    count, labelled = len(alike), len(task.labels)
    nearest, places = alike.fill_diagonal_(-1).topk(min(_NEIGHBOURS, count - 1))
    edges = torch.zeros_like(alike).scatter_(1, places, nearest.clamp_min(0) ** 3)
    edges = edges + edges.T
    scale = edges.sum(1).clamp_min(1e-9).rsqrt()
    system = torch.eye(count).to(edges) - _REACH * scale[:, None] * edges * scale
    sources = functional.normalize(task.membership(), p=1).T  # each class sends the same amount
    arrived = torch.linalg.solve(system, functional.pad(sources, (0, 0, 0, count - labelled)))
    return functional.normalize(arrived[labelled:].clamp_min(0), p=1, eps=1e-7)
