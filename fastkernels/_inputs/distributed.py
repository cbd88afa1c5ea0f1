"""Every rank's rows as one batch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastkernels._inputs.arguments import LayerRows, Sizes, checked_sizes, paired_inputs, with_gradient_gain
from fastkernels._inputs.arrays import is_classes, one_hot, paired_tensors
from fastkernels._inputs.columns import Table, is_array

RankSizes = Sequence[Sequence[int]] | None


class Ranks:
    """A process group, which a copy of its owner shares. The default one can be saved too."""

    def __init__(self, group: Any = None) -> None:
        self._group = None if group is dist.group.WORLD else group

    @property
    def group(self) -> Any:
        """It is None where the default group is meant, but this process has none."""
        return dist.group.WORLD if self._group is None else self._group

    def __deepcopy__(self, _: Any) -> "Ranks":
        return self


class HasGroup:
    """Gives a class the attribute `group`, with which it can still be copied and saved."""

    _ranks: Ranks | None = None

    @property
    def group(self) -> Any:
        return None if self._ranks is None else self._ranks.group

    @group.setter
    def group(self, group: Any) -> None:
        self._ranks = None if group is None else Ranks(group)


def with_shared_classes(x: Any, y: Any, group: Any) -> tuple[Tensor, Tensor]:
    """Do as `paired_inputs` does, but give each class the same number, or the same one-hot column, on every rank."""
    if group is None:
        return paired_inputs(x, y)
    is_batch = getattr(x, "ndim", 0) == 3

    def every_ranks(values: Any) -> tuple[list[Any], slice]:
        found: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(found, values, group)
        return found, slice(dist.get_rank(group))

    def among(table: Table) -> tuple[Table, Any]:
        import numpy as np

        found, earlier = every_ranks(table.columns)
        axis = int(is_batch and table.columns[0].values.ndim > 1)
        start = sum(columns[0].values.shape[axis] for columns in found[earlier])
        own = slice(start, start + table.columns[0].values.shape[axis])
        whole = []
        for parts in zip(*found, strict=True):
            filled = [part for part in parts if part.values.size] or list(parts)  # an empty one has no type to speak of
            whole.append(filled[0]._replace(values=np.concatenate([part.values for part in filled], axis)))
        return table._replace(columns=whole), (slice(None), own) if axis else own

    if is_array(x) or is_array(y):
        x, y = paired_tensors([x], [y], among=among)
    if is_classes(x) and x.ndim == 1:
        found, earlier = every_ranks(x.cpu())
        x = one_hot("x", torch.cat(found))[sum(map(len, found[earlier])) :][: len(x)].to(x.device)
    return paired_inputs(x, y)


def gather_rows(x: Tensor, y: Tensor, sizes: Sizes, group: Any, rank_sizes: RankSizes) -> tuple[Tensor, Tensor, Sizes]:
    """Gather each problem's rows from all ranks, in rank order. A rank may have any number of rows, or none."""
    x, y = with_shared_classes(x, y, group)
    table = _size_table(checked_sizes(sizes, x, 0) or [x.shape[-2]], group, rank_sizes)
    totals = None if sizes is None else [sum(column) for column in zip(*table, strict=True)]
    return _gather(x, x.ndim - 2, table, group), _gather(y, x.ndim - 2, table, group), totals


def gather_layers(rows: LayerRows, group: Any, rank_sizes: RankSizes) -> LayerRows:
    """Do the same for pairs of layers. A side's travel together, and `keep` is given on every rank or on none."""
    table = _size_table([rows.row_count()], group, rank_sizes)

    def gathered(layers: list[Tensor]) -> list[Tensor]:
        if not layers[0].is_floating_point():
            return list(_gather(torch.stack(layers), 1, table, group))
        return list(_gather(torch.cat(layers, 1), 0, table, group).split([layer.shape[1] for layer in layers], 1))

    xs, ys, keep = rows.flattened()
    with torch.autocast(xs[0].device.type, enabled=False):
        return LayerRows(
            gathered(xs), gathered(ys), None if keep is None else _gather(keep.byte(), 1, table, group).bool()
        )


def _size_table(own: list[int], group: Any, rank_sizes: RankSizes) -> list[list[int]]:
    if rank_sizes is None:
        exchanged: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(exchanged, own, group)
        rank_sizes = exchanged
    table = [list(size) for size in rank_sizes]
    if len(table) != dist.get_world_size(group) or table[dist.get_rank(group)] != own:
        raise ValueError(f"rank_sizes: expected a list for each rank, with {own} for this one, but got {table}")
    if any(len(rank_sizes) != len(own) for rank_sizes in table):
        raise ValueError(f"sizes: expected the same number of problems on every rank, but got {table}")
    return table


def _gather(rows: Tensor, dim: int, table: list[list[int]], group: Any) -> Tensor:
    rows = rows.movedim(dim, 0)
    padded = rows.new_zeros((max(map(sum, table)), *rows.shape[1:]))
    padded[: len(rows)] = rows.detach()
    gathered = [torch.empty_like(padded) for _ in table]
    dist.all_gather(gathered, padded, group)
    if rows.requires_grad:
        # Each rank has the whole loss but only its own rows' gradient, and DDP averages where the sum is needed.
        gathered[dist.get_rank(group)] = with_gradient_gain(rows, len(table))
    pieces = [rank_rows[: sum(sizes)].split(sizes) for rank_rows, sizes in zip(gathered, table, strict=True)]
    return torch.cat([piece for problem in zip(*pieces, strict=True) for piece in problem]).movedim(0, dim)
