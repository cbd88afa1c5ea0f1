"""Examples that are copies of each other: saved again, resized, or a moment apart.

Nearness is judged against the support set's own distances, so that a fixed camera's images don't all count as one.
"""

import numpy as np
import torch
from torch import Tensor

from url_models.methods.base import ENTRIES_AT_ONCE

# Squared distances, as shares of the usual one within a class. Features may vary in so few directions that different
# examples come close, and so they get the tighter limit.
NEAR_IN_PIXELS, NEAR_IN_FEATURES = 0.04, 0.002
_SAME = 1e-5  # of the squared distance to the nearest other class, for when most classmates are copies
_ROWS_FOR_SCALE = 1000


def originals(rows: Tensor, labels: Tensor, near: float) -> Tensor:
    """Return, for each of the (n, d) rows, the first original that it is a copy of, or else the row itself.

    A copy of a copy doesn't count, or all the frames of a video would be one example.
    """
    rows = rows - rows.mean(0)
    limit, numbers = _limit(rows, labels, near), np.arange(len(rows))
    first, step = numbers.copy(), max(1, ENTRIES_AT_ONCE // len(rows))
    for start in range(0, len(rows), step):
        nearby = (torch.cdist(rows[start : start + step], rows).square() <= limit).numpy(force=True)
        for row, is_near in enumerate(nearby, start):
            first[row] = numbers[is_near & (first == numbers)].min(initial=row)
    return torch.as_tensor(first, device=labels.device)


def distinct(originals: Tensor, labels: Tensor) -> Tensor:
    """The rows that are not copies of an earlier one with the same label."""
    firsts: dict[tuple[int, int], int] = {}
    for row, pair in enumerate(zip(originals.tolist(), labels.tolist(), strict=True)):
        firsts.setdefault(pair, row)
    return labels.new_tensor(list(firsts.values()))


def _limit(rows: Tensor, labels: Tensor, near: float) -> Tensor:
    order = labels.argsort(stable=True)
    # Neighbours in this order are mostly classmates, so a large set is sampled in pairs.
    sample = order[torch.arange(len(rows), device=rows.device) // 2 % (1 + len(rows) // _ROWS_FOR_SCALE) == 0]
    squared = torch.cdist(rows[sample], rows[sample]).square()
    classmates = labels[sample, None] == labels[sample]
    between = squared.masked_fill(classmates, torch.inf).amin(1).median().nan_to_num(posinf=0)
    within = squared[classmates.triu(1)]
    usual = within.quantile(0.75) if len(within) else between  # above the median, which copies would drag down
    return torch.maximum(near * usual, _SAME * between)
