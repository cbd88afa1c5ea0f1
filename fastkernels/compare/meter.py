"""CKA over a stream of mini-batches (Nguyen, Raghu and Kornblith, ICLR 2021)."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastkernels import reference
from fastkernels._inputs.arguments import KERNELS, Number, require_choice
from fastkernels._inputs.arrays import is_classes, paired_tensors
from fastkernels._inputs.distributed import HasGroup
from fastkernels._inputs.sequences import (
    MASKS_DIFFER,
    Layers,
    Masks,
    Pool,
    checked_mask,
    checked_outliers,
    mask_pair,
    require_pool,
)
from fastkernels._native.paths import centred_kernel
from fastkernels.compare.layer_kernels import LEAST_ROWS, LayerKernels, Tokens
from fastkernels.compare.shuffling import Variation
from fastkernels.compare.similarity import hsic_table

_GROUPS = 32  # of batches, whose sums are kept apart for an interval


class CKA(HasGroup):
    """CKA over a stream of batches: unbiased HSIC, summed and then normalised.

    Memory does not grow with the data. Nothing is differentiable.

    Args:
        kernel: Its name, as in `cka`.
        sigma: The bandwidth, with s = scale · sigma². By default sigma² is the median squared distance.
        scale: Multiplies sigma².
        pool: How (samples, tokens, width) becomes rows. `"tokens"` makes each real token a row. `"mean"`, `"first"`,
            `"last"`, or a function of the tokens and the mask, make one for each sample. By default, that is the mean
            where there is a mask, and otherwise each sample is flattened.
        outliers: A massive token is left out of both layers of a pair, or counts as zeros where a sample is flattened.
            Its norm is over this many times the median in its sample, and lies mostly in a few coordinates that the
            samples share. None keeps every token.
        group: A process group. `compute` then covers every rank's batches, and every rank must call it.
        within_batches: Accept batches that differ systematically, as sorted ones do, which are otherwise refused. The
            result then leaves out how they differ.

    Attributes:
        tokens_left_out: (len(x), len(y)): how many each pair of layers has lost to `outliers`, on this rank.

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
        outliers: float | None = 3.0,
        group: Any = None,
        within_batches: bool = False,
    ) -> None:
        require_choice("kernel", kernel, KERNELS)
        require_pool(pool)
        self.kernel, self.sigma, self.scale, self.pool, self.group = kernel, sigma, scale, pool, group
        self.outliers, self.within_batches = checked_outliers(outliers, pool), within_batches
        self.reset()

    def reset(self) -> None:
        """Forget every batch."""
        # For each group of batches, (3, x's layers, y's layers): HSIC of x with y, x with x and y with y.
        self.sums: list[Tensor] = []
        self.tokens_left_out = torch.zeros((), dtype=torch.int64, device="cpu")
        self.batches, self._is_matrix = 0, False
        self._variation: Variation | None = None

    def update(self, x: Layers, y: Layers, mask: Masks = None) -> None:
        """Add a batch. One of under four rows is passed over.

        Args:
            x: (samples, ...), or a list of such layers.
            y: The same for the other side. Either may be (samples,) classes, as in `cka`.
            mask: (samples, tokens), true or 1 at real tokens, or a pair for x and y.
        """
        masks = [None if side_mask is None else checked_mask(side_mask) for side_mask in mask_pair(mask)]
        is_matrix = isinstance(x, tuple | list) or isinstance(y, tuple | list)
        xs, ys = (list(side) if isinstance(side, tuple | list) else [side] for side in (x, y))
        layers = paired_tensors(xs, ys)
        if not (xs and ys and all(isinstance(layer, Tensor) and layer.ndim for layer in layers)):
            raise ValueError("x and y: expected a (samples, ...) tensor each, or a list of at least one")
        own_masks = [masks[0]] * len(xs) + [masks[1]] * len(ys)
        if self.pool == "tokens":
            layers, own_masks = _spread_over_tokens(layers, own_masks)
        found = [
            self.layer(layer, own, self._has_tokens(layer, own)) for layer, own in zip(layers, own_masks, strict=True)
        ]
        self.add(found[: len(xs)], found[len(xs) :])
        self._is_matrix = is_matrix

    def compute(self) -> Tensor:
        """CKA so far, on the CPU: a scalar, or (len(x), len(y)) for lists of layers."""
        found = [(sum(self.sums, torch.zeros(())).cpu(), self._is_matrix, self._variation and self._variation.cpu())]
        if self.group is not None:
            own, found = found[0], found * dist.get_world_size(self.group)
            dist.all_gather_object(found, own, self.group)
        if not (totals := [total for total, _, _ in found if total.ndim]):
            raise ValueError(f"expected a batch of at least {LEAST_ROWS} rows, but got none")
        if not self.within_batches:
            reduce(Variation.joined, [variation for _, _, variation in found if variation]).require_shuffled()
        matrix = cka_of_sums(torch.stack(totals).sum(0)).float()
        return matrix if any(is_matrix for _, is_matrix, _ in found) else matrix[0, 0]

    def layer(self, values: Tensor, mask: Tensor | None, has_tokens: bool) -> LayerKernels:
        """Take one layer's part of a batch."""
        kernel_of = partial(centred_kernel, kernel=self.kernel, sigma=self.sigma, scale=self.scale, unbiased=True)
        return LayerKernels(values, mask, has_tokens, self.pool, self.outliers, kernel_of)

    def add(self, xs: Sequence[LayerKernels], ys: Sequence[LayerKernels]) -> None:
        """A batch."""
        if len(samples := {features.samples for features in (*xs, *ys)}) > 1:
            raise ValueError(f"expected layers that all have the same rows, but got {sorted(samples)} rows")
        if self.pool == "tokens" and not all(features.tokens.line_up_with(xs[0].tokens) for features in (*xs, *ys)):
            raise ValueError(MASKS_DIFFER)
        if self.sums and self.sums[0].shape[1:] != (len(xs), len(ys)):
            raise ValueError(f"expected the same layers in every batch, but got {len(xs)} and {len(ys)} in this one")
        table, left_out = None, torch.zeros(len(xs), len(ys), dtype=torch.int64, device="cpu")
        for (x_tokens, rows), (y_tokens, columns) in product(_by_tokens(xs), _by_tokens(ys)):
            block = torch.tensor(rows, device="cpu")[:, None], torch.tensor(columns, device="cpu")
            both = x_tokens.massive, y_tokens.massive
            left_out[block] = len(both[0] | both[1]) if x_tokens.line_up_with(y_tokens) else sum(map(len, both))
            x_parts = zip(*(xs[row].beside(y_tokens) for row in rows), strict=True)
            y_parts = zip(*(ys[column].beside(x_tokens) for column in columns), strict=True)
            for x_kernels, y_kernels in zip(x_parts, y_parts, strict=True):
                cross, x_self, y_self = hsic_table(x_kernels, y_kernels)
                table = cross.new_zeros(3, len(xs), len(ys)) if table is None else table
                table[:, *block] += torch.stack(torch.broadcast_tensors(cross, x_self[:, None], y_self)).to(table)
        if table is None:
            return
        if len(self.sums) < _GROUPS:
            self.sums.append(table)
        else:
            self.sums[self.batches % _GROUPS] = self.sums[self.batches % _GROUPS] + table
        self.batches, self._is_matrix = self.batches + 1, True
        variation = Variation.of_batch([layer.glimpse for layer in (*xs, *ys)])
        self._variation = self._variation.joined(variation) if self._variation else variation
        self.tokens_left_out = self.tokens_left_out + left_out

    def keep_layers(self, rows: list[int], columns: list[int]) -> None:
        """Forget all the layers but these."""
        if self._variation:
            self._variation = self._variation.of_layers([*rows, *(self.sums[0].shape[1] + at for at in columns)])
            self.sums = [group[:, rows][:, :, columns] for group in self.sums]
            self.tokens_left_out = self.tokens_left_out[rows][:, columns]

    def _has_tokens(self, layer: Tensor, mask: Tensor | None) -> bool:
        if is_classes(layer):
            return layer.ndim == 2 and self.pool == "tokens"
        return layer.ndim == 3 or (layer.ndim > 3 and (mask is not None or self.pool is not None))


def _spread_over_tokens(layers: list[Tensor], masks: list[Any]) -> tuple[list[Tensor], list[Any]]:
    """An attribute of each sample goes to each of its tokens, and a side without a mask takes the other's."""
    shape = next((layer.shape[:2] for layer in layers if layer.ndim > 2), None)
    if shape is None:
        return layers, masks

    def spread(layer: Tensor) -> Tensor:
        if is_classes(layer):
            return layer[:, None].expand(-1, shape[1]) if layer.ndim == 1 else layer
        return layer.reshape(len(layer), 1, -1).expand(-1, shape[1], -1) if layer.ndim < 3 else layer

    given = next((mask for mask in masks if mask is not None), None)
    return [spread(layer) for layer in layers], [given if mask is None else mask for mask in masks]


def _by_tokens(layers: Sequence[LayerKernels]) -> list[tuple[Tokens, list[int]]]:
    """The layers' places, in groups that have the same massive tokens."""
    groups = defaultdict(list)
    for place, layer in enumerate(layers):
        groups[layer.tokens].append(place)
    return list(groups.items())


def cka_of_sums(sums: Tensor) -> Tensor:
    return reference.normalised(*sums).clamp(-1, 1)  # which only rounding can pass
