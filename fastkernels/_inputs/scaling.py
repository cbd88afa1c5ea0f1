"""Columns on one scale, whatever their units and however far their stray cells lie. Each takes (n, d) rows."""

import torch
from torch import Tensor

_LEAST_EMBEDDING_WIDTH = 100
# Between a column's standard deviation and the median column's. Those of ResNet's and DINOv2's features reach 3.
_MOST_RATIO_IN_A_TABLE, _MOST_RATIO_IN_AN_EMBEDDING = 2, 8
_LEAST_EVENNESS = 0.95  # a column's correlation with its normal scores: 0.98 if it is uniform, 0.90 if exponential


def unit_columns(rows: Tensor) -> Tensor:
    """Return each column in float64, with a mean of zero and, unless it is constant, a variance of one."""
    deviations = rows.double() - rows[:1].double()
    largest = deviations.abs().amax(0)
    deviations /= largest.where(largest > 0, 1)
    deviations -= deviations.mean(0)
    return deviations / deviations.square().sum(0).div(len(rows) - 1).sqrt().where(largest > 0, 1)


def on_one_scale(rows: Tensor, keeps_far_cells: bool = False) -> Tensor:
    """Scale each column to unit variance, once its far cells are drawn in.

    A column's fence lies twice as far from its median as nine in ten of the cells that differ from that: for a normal
    one, at 3.3 standard deviations. Cells beyond it keep their order, within twice the fence. With `keeps_far_cells`
    the scale is the same, but no cell is moved.
    """
    if len(rows) < 2:
        return rows
    deviations = rows.double() - rows.median(0).values.double()
    sizes = deviations.abs()
    ordinary = len(rows) - 1 - ((sizes > 0).sum(0, keepdim=True) + 8) // 10
    fences = 2 * sizes.sort(0).values.gather(0, ordinary)
    deviations /= fences.where(fences > 0, 1)
    drawn_in = torch.where(deviations.abs() > 1, 2 * deviations.sign() - 1 / deviations, deviations)
    spreads, means = torch.std_mean(drawn_in, 0)
    scaled = ((deviations.clamp(-1e12, 1e12) if keeps_far_cells else drawn_in) - means) / spreads.where(spreads > 0, 1)
    return scaled.to(torch.promote_types(rows.dtype, torch.float32))


def has_unlike_columns(rows: Tensor) -> bool:
    """Say whether some columns, or one far cell, would drown the others in a distance."""
    spreads = rows.double().std(0)
    ratios = spreads[spreads > 0] / spreads[spreads > 0].median()
    most = _MOST_RATIO_IN_A_TABLE if rows.shape[-1] < _LEAST_EMBEDDING_WIDTH else _MOST_RATIO_IN_AN_EMBEDDING
    return bool((ratios.maximum(1 / ratios) > most).any())


def is_embedding(rows: Tensor) -> bool:
    """Say whether these are many columns in one unit."""
    return rows.shape[-1] >= _LEAST_EMBEDDING_WIDTH and not has_unlike_columns(rows)


def mid_ranks(rows: Tensor) -> Tensor:
    """Return the share of its column that lies below each cell, counting half of those that are equal."""
    columns = rows.T.contiguous()
    ordered = columns.sort().values
    below, up_to = (torch.searchsorted(ordered, columns, right=right) for right in (False, True))
    return (below + up_to).T.double() / (2 * len(rows))


def normal_scores(ranks: Tensor) -> Tensor:
    return unit_columns(torch.special.ndtri(ranks))


def evened_out(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Replace those of these unit columns that are skewed or heavy-tailed by their normal scores, and say which."""
    scores = normal_scores(mid_ranks(columns))
    is_uneven = (scores * columns).sum(0) < _LEAST_EVENNESS * (len(columns) - 1)
    return scores.where(is_uneven, columns), is_uneven


def is_flag(rows: Tensor) -> Tensor:
    """Say which columns have at most two values."""
    return ((rows == rows.amin(0)) | (rows == rows.amax(0))).all(0)
