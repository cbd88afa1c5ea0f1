"""CKA over a stream of mini-batches (Nguyen, Raghu and Kornblith, ICLR 2021)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastkernels import reference
from fastkernels._inputs.arguments import KERNELS, Number, require_choice
from fastkernels._inputs.sequences import (
    MASKS_DIFFER,
    Layers,
    Masks,
    Pool,
    checked_mask,
    mask_pair,
    pooled,
    require_pool,
)
from fastkernels.analysis.similarity import CentredKernel, centred_kernel, cka_from_table, hsic_table

LEAST_ROWS = 4  # for an unbiased estimate
_MOST_TOKENS = 1024  # in one kernel. A batch with more counts as several
_GROUPS = 32  # of batches, whose sums are kept apart for an interval


class CKA:
    """CKA over a stream of batches: unbiased HSIC, summed and then normalised.

    Memory does not grow with the data. Nothing is differentiable.

    Args:
        kernel: With D the squared distance, `"rbf"` is exp(−D / 2s) and `"imq"` is 1 / √(1 + D/s). `"linear"` has no
            bandwidth.
        sigma: The bandwidth, with s = scale · sigma². By default sigma² is the median of D.
        scale: Multiplies sigma².
        pool: How (samples, tokens, width) becomes rows. `"tokens"` makes each real token a row. `"mean"`, `"first"`,
            `"last"`, or a function of the tokens and the mask, make one for each sample. By default, that is the mean
            where there is a mask, and otherwise each sample is flattened.
        group: A process group. `compute` then covers every rank's batches, and every rank must call it.

    Examples:
        >>> import torch, fastkernels as fk
        >>> meter = fk.CKA()
        >>> for x in torch.randn(5, 16, 8):
        ...     meter.update(x, 2 * x + 1)
        >>> round(meter.compute().item(), 4)
        1.0
    """

    def __init__(
        self,
        *,
        kernel: str = "rbf",
        sigma: Number | None = None,
        scale: Number = 1.0,
        pool: Pool | None = None,
        group: Any = None,
    ) -> None:
        require_choice("kernel", kernel, KERNELS)
        require_pool(pool)
        self.kernel, self.sigma, self.scale, self.pool, self.group = kernel, sigma, scale, pool, group
        self.reset()

    def reset(self) -> None:
        """Forget every batch."""
        # For each group of batches, (x's layers + 1, y's layers + 1). Each layer's HSIC with itself comes last.
        self.sums: list[Tensor] = []
        self.batches, self._is_matrix = 0, False

    def update(self, x: Layers, y: Layers, mask: Masks = None) -> None:
        """Add a batch. One of under four rows is passed over.

        Args:
            x: (samples, ...), or a list of such layers.
            y: The same for the other side.
            mask: (samples, tokens), true or 1 at real tokens, or a pair for x and y.
        """
        masks = [None if each is None else checked_mask(each) for each in mask_pair(mask)]
        self.require_same_rows(masks)
        self._is_matrix = not (isinstance(x, Tensor) and isinstance(y, Tensor))
        sides = ([each] if isinstance(each, Tensor) else each for each in (x, y))
        xs, ys = ([self.kernels(each, own) for each in layers] for layers, own in zip(sides, masks, strict=True))
        self.add(xs, ys)

    def compute(self) -> Tensor:
        """CKA so far, on the CPU: a scalar, or (len(x), len(y)) for lists of layers."""
        found = [(sum(self.sums, torch.zeros(())).cpu(), self._is_matrix)]
        if self.group is not None:
            own, found = found[0], found * dist.get_world_size(self.group)
            dist.all_gather_object(found, own, self.group)
        if not (totals := [total for total, _ in found if total.ndim]):
            raise ValueError(f"expected a batch of at least {LEAST_ROWS} rows, but got none")
        matrix = cka_of_sums(torch.stack(totals).sum(0)).float()
        return matrix if any(is_matrix for _, is_matrix in found) else matrix[0, 0]

    def require_same_rows(self, masks: Sequence[Tensor | None]) -> None:
        first, second = masks
        if self.pool == "tokens" and first is not None and second is not None and not first.cpu().equal(second.cpu()):
            raise ValueError(MASKS_DIFFER)

    def kernels(self, layer: Tensor, mask: Tensor | None) -> list[CentredKernel]:
        """One layer's part of a batch: a kernel, several for many tokens, or none for too few rows."""
        pool = self.pool or (None if mask is None else "mean")
        rows = layer.detach() if layer.is_floating_point() else layer.float()
        rows = pooled(rows, mask, pool) if pool and rows.ndim > 2 else rows
        if len(rows) < LEAST_ROWS:
            return []
        parts = -(-len(rows) // _MOST_TOKENS) if pool == "tokens" else 1
        flat = rows.reshape(len(rows), -1)
        return [centred_kernel(flat[part::parts], self.kernel, self.sigma, self.scale, True) for part in range(parts)]

    def add(self, xs: Sequence[list[CentredKernel]], ys: Sequence[list[CentredKernel]]) -> None:
        """A batch, as each layer's `kernels`."""
        if len(rows := {sum(len(each.matrix) for each in layer) for layer in (*xs, *ys)}) > 1 or not (xs and ys):
            raise ValueError(f"expected layers on both sides, all with the same rows, but got {sorted(rows)} rows")
        if not xs[0]:
            return
        table = reference.widened(xs[0][0].matrix.new_zeros(len(xs) + 1, len(ys) + 1))
        for part in range(len(xs[0])):
            cross, x_self, y_self = hsic_table([each[part] for each in xs], [each[part] for each in ys])
            table[:-1, :-1] += cross
            table[:-1, -1] += x_self
            table[-1, :-1] += y_self
        if self.sums and table.shape != self.sums[0].shape:
            raise ValueError(f"expected the same layers in every batch, but got {len(xs)} and {len(ys)} in this one")
        if len(self.sums) < _GROUPS:
            self.sums.append(table)
        else:
            self.sums[self.batches % _GROUPS] = self.sums[self.batches % _GROUPS] + table
        self.batches += 1


def cka_of_sums(sums: Tensor) -> Tensor:
    return cka_from_table(sums[:-1, :-1], sums[:-1, -1], sums[-1, :-1])
