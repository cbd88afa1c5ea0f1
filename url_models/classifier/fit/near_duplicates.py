"""Near-duplicates: examples that were saved again, resized, or taken a moment apart.

All are learned from, but wherever an example is left out, its whole group is. Nearness is judged against the support
set's own distances, so that a fixed camera's images don't all count as one. Distances here are squared.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse import coo_array, csgraph
from torch import Tensor
from torch.nn import functional

from url_models.classifier.labels.targets import combinations
from url_models.methods.task import Task

# Shares of the distance to the other classes, chosen on validation classes with simulated bursts. Two examples are
# near if both their sketches and their features are, or their sketches alone very much so: saving can move features.
_NEAR_SKETCHES, _NEAR_FEATURES, _SAME_SKETCHES = 0.2, 0.15, 0.02
# Bare features have no such second opinion, and get tighter limits: shares of the usual distance within a class, and of
# the distance to the 16th nearest row, which keeps densely sampled rows of few columns apart.
_OF_CLASS, _OF_NEIGHBOURHOOD, _NEIGHBOURS = 0.002, 0.01, 16
_WINDOW = 1024  # rows that are compared with each other at once


def example_groups(task: Task, keys: Tensor, sketches: Tensor) -> Tensor:
    """Return a number for each example, which near-duplicates share."""
    task = task._replace(labels=combinations(task.labels))
    if len(keys) < 2:
        return torch.zeros_like(task.labels)
    if sketches.shape[1]:
        return _sketched_groups(task, keys, sketches)
    on_host = task._replace(features=task.features.cpu(), labels=task.labels.cpu())
    return _feature_groups(on_host, keys.numpy(force=True)).to(task.labels.device)


def _sketched_groups(task: Task, keys: Tensor, sketches: Tensor) -> Tensor:
    features = functional.normalize(task.features[:, : task.features.shape[1] - sum(task.views)]).cpu()
    labels, sketches = task.labels.cpu(), sketches.cpu()
    of_sketch, of_features = (_distances_to_other_classes(rows, labels) for rows in (sketches, features))

    def near(places: Tensor) -> Tensor:
        in_sketches, in_features = (
            _distances(rows[places]) / torch.minimum(scales[places, None], scales[places])
            for rows, scales in ((sketches, of_sketch), (features, of_features))
        )
        return (in_sketches < _SAME_SKETCHES) | (in_sketches < _NEAR_SKETCHES) & (in_features < _NEAR_FEATURES)

    return _connected(near, sketches, labels, keys.numpy(force=True)).to(task.labels.device)


def _feature_groups(task: Task, keys: np.ndarray) -> Tensor:
    """Do the same for bare features, with each column in units of its own spread."""
    rows, labels = task.features - task.features.mean(0), task.labels
    rows = rows / rows.std(0).clamp_min(torch.finfo(rows.dtype).tiny)

    def near(places: Tensor) -> Tensor:
        distances = _distances(rows[places])
        within = distances[(labels[places, None] == labels[places]).triu(1)]
        if not len(within):
            return distances < 0
        usual = within[:: 1 + len(within) // 4096].quantile(0.75)  # above the median, which copies would drag down
        neighbourhoods = distances.topk(min(1 + _NEIGHBOURS, len(places)), largest=False).values[:, -1:]
        return distances < (_OF_NEIGHBOURHOOD * neighbourhoods).clamp_max(_OF_CLASS * usual)

    return _connected(near, rows, labels, keys)


def with_groups(task: Task, groups: Tensor) -> Task:
    """Return the task with these groups, split by label: a copy under another label doesn't vouch for its original."""
    kinds, numbers = (groups * max(task.classes, len(groups)) + combinations(task.labels)).unique(return_inverse=True)
    return task._replace(groups=numbers if len(kinds) < len(groups) else None)


def _distances(rows: Tensor) -> Tensor:
    rows = rows - rows.mean(0)
    return torch.cdist(rows, rows).square()


def _distances_to_other_classes(rows: Tensor, labels: Tensor) -> Tensor:
    """Return each row's distance to the nearest tenth of the other classes' rows, past any two misfiled copies."""
    sample, scales = labels.argsort(stable=True)[:: math.ceil(len(rows) / _WINDOW)], []
    for part, own in zip(rows.split(_WINDOW), labels.split(_WINDOW), strict=True):
        distances = torch.cdist(part.double(), rows[sample].double()).square()
        others = distances.masked_fill(own[:, None] == labels[sample], torch.inf)
        scales.append(
            others.topk(min(max(3, len(sample) // 10), len(sample)), largest=False).values.nan_to_num(posinf=0).amax(1)
        )
    scale = torch.cat(scales).float()
    return scale.where(scale > 1e-8, torch.nan)  # with nothing to go by, nothing is near


def _connected(near: Callable[[Tensor], Tensor], rows: Tensor, labels: Tensor, keys: np.ndarray) -> Tensor:
    """Group true copies, and the rows that a chain of `near` pairs links, in time linear in the rows.

    The rows are sorted by class, and within it by their sum. Overlapping windows of that order are compared, which
    takes in every pair of classmates in classes of up to 512.
    """
    order = torch.from_numpy(np.lexsort((rows.sum(1).numpy(), labels.numpy())))
    _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
    pairs = [torch.stack([torch.arange(len(rows)), torch.from_numpy(firsts[kinds])], 1)]
    for start in range(0, max(1, len(rows) - _WINDOW // 2), _WINDOW // 2):
        places = order[start : start + _WINDOW]
        pairs.append(places[near(places).nonzero()])
    links = torch.cat(pairs).T.numpy()
    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(len(rows), len(rows)))
    return torch.from_numpy(csgraph.connected_components(graph, directed=False)[1]).long()
