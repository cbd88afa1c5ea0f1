"""Learning from unlabelled rows: labels spread to them along a graph of neighbours (Zhou et al. 2004).

Nothing asks the classes to be balanced. Rows of a foreign class are mostly each other's neighbours, so several labels
reach them about equally, and they earn little trust.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from url_models.methods.auto.views import Views
from url_models.methods.auto.whitening import Scatter, Whitened, unit_rows
from url_models.methods.base import Task

MOST_ROWS = 2000  # the graph's solve and the scatter's axes take cubic time
_NEIGHBOURS, _REACH = 10, 0.7  # _REACH is the share of a label that passes on at each edge


def evenly_thinned(count: int) -> list[int]:
    """Return the places of at most 2,000 evenly spaced rows."""
    kept = min(count, MOST_ROWS)
    return [number * count // kept for number in range(kept)]


def heads_with_unlabelled(views: Views, unlabelled: Tensor) -> list[Whitened]:
    """Fit each view on the support set and the guessed labels. The support set alone decides ridges and weights."""
    task = views.task
    parts = views.split(torch.cat([task.features, unlabelled]))
    shares, guesses = _spread_labels(similarities(views, parts), task).max(1)
    labels = torch.cat([task.labels, guesses])
    trust = torch.cat([shares.new_ones(len(task.labels)), shares.square()])
    scatters = (Scatter(Task(part, labels, task.classes), trust) for part in parts)
    return list(map(Scatter.head, scatters, views.ridges, views.weights))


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
