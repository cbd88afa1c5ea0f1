"""Examples that are copies of each other: saved again, resized, or a moment apart.

Nearness is judged against the support set's own distances, so that a fixed camera's images don't all count as one.
"""

import torch
from torch import Tensor

from url_models.adaptation.task import ENTRIES_AT_ONCE

# Of squared distances: shares of the usual one within a class, and of that to the nearest other class.
_NEAR, _SAME = 0.04, 1e-5
_ROWS_FOR_SCALE = 1000


def originals(spaces: list[Tensor], labels: Tensor) -> Tensor:
    """(n,): the first row that each row is a copy of in any of the (n, d) spaces, or else the row itself."""
    first = torch.stack([_first_nearby(rows - rows.mean(0), labels) for rows in spaces]).amin(0)
    while not torch.equal(first, first[first]):  # a copy of a copy
        first = first[first]
    return first


def distinct(originals: Tensor, labels: Tensor) -> Tensor:
    """The rows that are not copies of an earlier one with the same label."""
    firsts: dict[tuple[int, int], int] = {}
    for row, pair in enumerate(zip(originals.tolist(), labels.tolist(), strict=True)):
        firsts.setdefault(pair, row)
    return labels.new_tensor(list(firsts.values()))


def _first_nearby(rows: Tensor, labels: Tensor) -> Tensor:
    limit, numbers = _limit(rows, labels), torch.arange(len(rows), device=rows.device)
    found = []
    for part in numbers.split(max(1, ENTRIES_AT_ONCE // len(rows))):
        near = torch.cdist(rows[part], rows).square() <= limit
        found.append(torch.where(near, numbers, part[:, None]).amin(1))
    return torch.cat(found)


def _limit(rows: Tensor, labels: Tensor) -> Tensor:
    order = labels.argsort(stable=True)
    # Neighbours in this order are mostly classmates, so a large set is sampled in pairs.
    sample = order[torch.arange(len(rows), device=rows.device) // 2 % (1 + len(rows) // _ROWS_FOR_SCALE) == 0]
    squared = torch.cdist(rows[sample], rows[sample]).square()
    classmates = labels[sample, None] == labels[sample]
    between = squared.masked_fill(classmates, torch.inf).amin(1).median().nan_to_num(posinf=0)
    within = squared[classmates.triu(1)]
    usual = within.quantile(0.75) if len(within) else between  # above the median, which copies would drag down
    return torch.maximum(_NEAR * torch.minimum(usual, 4 * between), _SAME * between)
