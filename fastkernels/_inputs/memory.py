"""The rows of a loss's earlier calls, which join each batch.

Activation checkpointing repeats a call during backward, and the repeat must see what the call saw. So every remembered
row carries a fingerprint of its call, and twice the wanted rows are kept. A batch that is already there is joined by
the rows that came before it, and is not added again. All of it has fixed shapes, and reads nothing from the device.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastkernels._inputs import columns
from fastkernels._inputs.arguments import LayerRows, result_dtype, with_gradient_gain
from fastkernels._inputs.arrays import is_classes
from fastkernels._inputs.columns import Data, is_array

_FINGERPRINT = 8  # numbers for each side


class _History(NamedTuple):
    """The newest rows come last."""

    layers: list[Tensor]  # each x and then each y, as (rows, width) or (rows,) labels
    keep: Tensor  # (rows, pairs)
    fingerprints: Tensor  # (rows, 2 · _FINGERPRINT), infinite where there is no row yet


class Memory:
    def __init__(self, size: int) -> None:
        self.size = size
        self.histories: dict[str, _History] = {}  # by device, since the replicas of DataParallel share this object

    def joined(self, rows: LayerRows, is_repeat: bool) -> LayerRows:
        """Return the remembered rows followed by these, and remember these. `is_repeat` says that they are there."""
        xs, ys, keep = rows.flattened()
        layers, count = [*xs, *ys], rows.row_count()
        keep = xs[0].new_ones(len(xs), count, dtype=torch.bool) if keep is None else keep
        history = self._history_for(layers)
        with torch.no_grad(), torch.autocast(keep.device.type, enabled=False):
            fingerprint = torch.cat([_fingerprint(side, keep) for side in (xs, ys)])
            distance, first = (history.fingerprints - fingerprint).abs().amax(1).min(0)
            is_known = distance < torch.inf if is_repeat else distance == 0
            places = torch.where(is_known, first, 2 * self.size) + torch.arange(-self.size, 0, device=keep.device)
            earlier = [remembered[places.clamp_min(0)] for remembered in history.layers]
            all_keep = torch.cat([history.keep[places.clamp_min(0)].T & (places >= 0), keep], 1)
            # One step's overflow must not spoil those after it.
            self._add(history, layers, keep, fingerprint, ~is_known & fingerprint.isfinite().all())
            # A row's gradient shrinks with all the rows, where that of a batch alone would shrink with its own.
            gains = (all_keep.sum(1) / keep.sum(1).clamp_min(1).to(result_dtype(xs[0]))).repeat(2)
        with torch.autocast(keep.device.type, enabled=False):
            joined = [
                torch.cat([old.to(new.dtype), with_gradient_gain(new, gain)])
                for old, new, gain in zip(earlier, layers, gains, strict=True)
            ]
        return LayerRows(joined[: len(xs)], joined[len(xs) :], all_keep)

    def _history_for(self, layers: list[Tensor]) -> _History:
        """Return the history on these layers' device, which its first call makes."""
        room, first, device = 2 * self.size, layers[0], str(layers[0].device)
        if device not in self.histories:
            self.histories[device] = _History(
                [layer.new_zeros(room, *layer.shape[1:], dtype=_stored_dtype(layer)) for layer in layers],
                first.new_zeros(room, len(layers) // 2, dtype=torch.bool),
                first.new_full((room, 2 * _FINGERPRINT), torch.inf, dtype=torch.float32),
            )
        history = self.histories[device]
        shapes, expected = ([tuple(layer.shape[1:]) for layer in side] for side in (layers, history.layers))
        if shapes != expected:
            raise ValueError(
                f"memory: expected rows of the shapes {expected}, as in earlier calls, but got {shapes}; give each "
                "use its own loss, or call reset_memory()"
            )
        return history

    def _add(self, history: _History, layers: list[Tensor], keep: Tensor, fingerprint: Tensor, adds: Tensor) -> None:
        is_added = keep.any(0) & adds
        is_added = is_added & (is_added.sum() - is_added.cumsum(0) < self.size)  # its last rows alone
        present = torch.cat([is_added.new_ones(2 * self.size), is_added])
        order = present.byte().argsort(stable=True)[-2 * self.size :]
        old = [*history.layers, history.keep, history.fingerprints]
        new = [*layers, keep.T, fingerprint.expand(len(is_added), -1)]
        for remembered, rows in zip(old, new, strict=True):
            remembered.copy_(torch.cat([remembered, rows.to(remembered.dtype)])[order])


def require_lasting_classes(x: Data, y: Data) -> None:
    """Refuse classes that each call would number for itself, since earlier calls' numbers would mean other classes."""
    for name, side in (("x", x), ("y", y)):
        has_classes = is_array(side) and any(column.is_classes for column in columns.read(name, side).columns)
        if has_classes or (name == "x" and is_classes(side)):
            raise ValueError(
                f"{name}: with a memory, a class needs the same number in every batch; give classes as y, in an "
                "integer tensor"
            )


def _stored_dtype(layer: Tensor) -> torch.dtype:
    """Halves are kept in float32, which also serves a later call without autocast."""
    return result_dtype(layer) if layer.is_floating_point() else layer.dtype


def _fingerprint(layers: list[Tensor], keep: Tensor) -> Tensor:
    """Return a few sums over all of a side's kept numbers, with weights that differ from column to column."""
    sums = torch.cat(
        [
            (layer if layer.ndim == 2 else layer[:, None]).where(kept[:, None], 0).sum(0, dtype=torch.float32)
            for layer, kept in zip(layers, keep, strict=True)
        ]
    )
    places, rates = (torch.arange(count, device=sums.device) for count in (len(sums), _FINGERPRINT))
    return ((places * rates[:, None]).cos() * sums).sum(1)
