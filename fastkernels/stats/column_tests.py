"""Which of a table's columns differ between two samples, from the same relabellings as the test of whole rows.

Every statistic here is about minus the log of its p-value. None depends on a column's units.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkernels._inputs.arrays import class_numbers
from fastkernels._inputs.columns import Table
from fastkernels._inputs.scaling import mid_ranks, normal_scores, unit_columns
from fastkernels.stats import resampling

_TAILS = (0.02, 0.1)  # shares of the rows, at each end of a column
_CELLS_AT_ONCE = 1 << 19


class ColumnTests(NamedTuple):
    pvalues: dict[Any, float]  # the strongest evidence first
    evidence: Tensor  # (1 + resamples,): of all the columns together


def column_tests(table: Table, is_y: Tensor, count: int, key: int) -> ColumnTests:
    """Test each column of two stacked samples.

    A p-value is the share of relabellings in which any column has as much evidence (Westfall and Young 1993).
    """
    import numpy as np

    numbers = [column for column in table.columns if not column.is_classes]
    classes = [column for column in table.columns if column.is_classes]
    step, smaller = max(1, _CELLS_AT_ONCE // max(len(is_y), 1024)), resampling.smaller_class(is_y)
    parts = []
    for _, drawn in resampling.drawn_vectors(is_y, smaller, int(smaller.sum()), count, key):
        members, found = drawn.float(), []
        for start in range(0, len(numbers), step):
            values = np.stack([column.values for column in numbers[start : start + step]], 1, dtype=float)
            found.append(_of_numbers(torch.from_numpy(values).to(is_y.device), members))
        found += [_of_classes(class_numbers(column).to(is_y.device), members) for column in classes]
        parts.append(torch.cat(found).cpu())
    each, pooled = torch.cat(parts, 1).double().tensor_split([len(numbers)])
    # A column of classes has two rows: for a change in a few of them, and for small changes in many.
    pooled = torch.logaddexp(pooled[::2], resampling.as_evidence(pooled[1::2])) - math.log(2)
    each, names = torch.cat([each, pooled]), [column.name for column in (*numbers, *classes)]
    strongest = each.amax(0)
    pvalues = {
        0 if names[at] is None else names[at]: resampling.pvalue_of(strongest, each[at, 0])
        for at in each[:, 0].argsort(descending=True, stable=True).tolist()
    }
    return ColumnTests(pvalues, each.logsumexp(0))


def _of_numbers(values: Tensor, members: Tensor) -> Tensor:
    """Return (columns, relabellings): the evidence of a shift, of another spread, and of a change in how many cells lie
    in a tail or have the commonest value."""
    (n, width), size = values.shape, int(members[:, 0].sum())
    ranks = mid_ranks(values)
    scores = normal_scores(ranks)
    smooth = torch.cat([scores, unit_columns(scores.square().round(decimals=9))], 1).float()
    shifts = (smooth.T @ members).square_() * (n / (2 * size * (n - size)))
    tails = [end < share for end in (ranks, 1 - ranks) for share in _TAILS]
    subsets = torch.cat([*tails, values == values.mode(0).values], 1).float()
    changes = _likelihood_ratios(subsets.T @ members, subsets.sum(0), size, n)
    # The shift has half of the weight, and the others share the rest.
    others = len(tails) + 2
    shifts[:width] += math.log(others)
    return torch.cat([shifts, changes]).unflatten(0, (-1, width)).logsumexp(0) - math.log(2 * others)


def _of_classes(classes: Tensor, members: Tensor) -> Tensor:
    """Return (2, relabellings): the log of the mean of the classes' likelihood ratios, and the sum of their logs."""
    totals = classes.unique(return_counts=True)[1]
    counts = members.new_zeros(len(totals), members.shape[1]).index_add_(0, classes, members)
    ratios = _likelihood_ratios(counts, totals.float(), int(members[:, 0].sum()), len(classes))
    return torch.stack([ratios.logsumexp(0) - math.log(len(totals)), ratios.sum(0)])


def _likelihood_ratios(counts: Tensor, totals: Tensor, size: int, n: int) -> Tensor:
    """Return half the G statistic of each subset of `totals` rows, of which `counts` are in the sample of `size`."""
    found, totals = torch.zeros_like(counts), totals[:, None]
    for within, total in ((counts, totals), (size - counts, n - totals)):
        for observed, share in ((within, size / n), (total - within, 1 - size / n)):
            found.addcmul_(observed, (observed.clamp_min(0.5) / (total * share).clamp_min(1e-9)).log_())
    return found
