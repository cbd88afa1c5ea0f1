"""Every rank's rows as one batch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastkernels._inputs.arguments import Sizes, checked_sizes, paired_inputs


def gather_rows(
    x: Tensor,
    y: Tensor,
    sizes: Sizes,
    group: Any,
    rank_sizes: Sequence[Sequence[int]] | None,
    keep: Tensor | None = None,
) -> tuple[Tensor, Tensor, list[int] | None, Tensor | None]:
    """Gather each problem's rows from all ranks, in rank order. A rank may have any number of rows, or none.

    `keep`, (problems, rows), is given on every rank or on none.
    """
    x, y = paired_inputs(x, y)
    own = checked_sizes(sizes, x, 0) or [x.shape[-2]]
    if rank_sizes is None:
        exchanged: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(exchanged, own, group)
        rank_sizes = exchanged
    table = [list(size) for size in rank_sizes]
    if len(table) != dist.get_world_size(group) or table[dist.get_rank(group)] != own:
        raise ValueError(f"rank_sizes: expected a list for each rank, with {own} for this one, but got {table}")
    if any(len(rank_sizes) != len(own) for rank_sizes in table):
        raise ValueError(f"sizes: expected the same number of problems on every rank, but got {table}")
    totals = None if sizes is None else [sum(column) for column in zip(*table, strict=True)]
    keep = None if keep is None else _gather(keep.byte(), 1, table, group).bool()
    return _gather(x, x.ndim - 2, table, group), _gather(y, x.ndim - 2, table, group), totals, keep


def _gather(rows: Tensor, dim: int, table: list[list[int]], group: Any) -> Tensor:
    rows = rows.movedim(dim, 0)
    padded = rows.new_zeros((max(map(sum, table)), *rows.shape[1:]))
    padded[: len(rows)] = rows.detach()
    gathered = [torch.empty_like(padded) for _ in table]
    dist.all_gather(gathered, padded, group)
    if rows.requires_grad:
        # Each rank has the whole loss but only its own rows' gradient, and DDP averages where the sum is needed.
        gathered[dist.get_rank(group)] = rows.detach() + len(table) * (rows - rows.detach())
    pieces = [rank_rows[: sum(sizes)].split(sizes) for rank_rows, sizes in zip(gathered, table, strict=True)]
    return torch.cat([piece for problem in zip(*pieces, strict=True) for piece in problem]).movedim(0, dim)
