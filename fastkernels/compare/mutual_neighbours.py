"""How far two representations agree on each row's nearest others (Huh et al. 2024)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastkernels._inputs.arguments import paired_inputs
from fastkernels._inputs.arrays import is_classes, one_hot
from fastkernels._inputs.columns import Data
from fastkernels._inputs.samples import checked_neighbours, require_finite, unit_rows
from fastkernels._inputs.sequences import MASKS_DIFFER
from fastkernels._native import reductions
from fastkernels.compare.layer_kernels import LayerKernels

_MOST_KEPT_BYTES = 8 << 30


def mutual_knn(x: Data, y: Data, k: int = 10) -> Tensor:
    """The mean share of a row's k nearest others, by cosine, that are the same in x and in y.

    It looks at neighbourhoods, so it can be high where CKA is low, and the reverse. Chance is k / (n − 1).

    Args:
        x: (n, d) rows, as a tensor, an array or a frame.
        y: The same rows with a width of its own.
        k: How many neighbours. Ties are broken in another order on each side, so equal rows agree only by chance.

    Returns:
        A scalar from 0 to 1, with no gradient.

    Examples:
        >>> import torch, fastkernels as fk
        >>> x = torch.randn(50, 8)
        >>> fk.mutual_knn(x, 3 * x.flip(1)).item()
        1.0
    """
    x, y = paired_inputs(x, y)
    if x.ndim != 2:
        raise ValueError(f"x: expected (n, d), but got {tuple(x.shape)}; use x.flatten(1) for one row per sample")
    return _shared(_nearest("x", x, k, False), _nearest("y", one_hot("y", y) if is_classes(y) else y, k, True))


def _nearest(name: str, rows: Tensor, k: int, shuffles: bool) -> Tensor:
    """Return each row's k nearest others, as (n, k) row numbers in ascending order."""
    require_finite(**{name: rows})
    order = torch.arange(len(rows), device="cpu")
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu") if shuffles else order
    order = order.to(rows.device)
    found, _ = reductions.neighbours(unit_rows(rows.detach()[order]), checked_neighbours(k, len(rows)))
    return order[found][order.argsort()].sort(1).values


def _shared(ours: Tensor, theirs: Tensor) -> Tensor:
    places = torch.searchsorted(ours, theirs).clamp_max(ours.shape[1] - 1)
    return (ours.gather(1, places) == theirs).sum() / ours.numel()


class NeighbourMeter:
    """Measures mutual neighbours for `compare_models`.

    They are sought among all the samples, so every layer's rows are kept, on the CPU.
    """

    def __init__(self, k: int, has_token_rows: bool) -> None:
        self.k, self._has_token_rows = k, has_token_rows
        self.tokens_left_out = torch.zeros((), dtype=torch.int64, device="cpu")
        self._rows: list[list[list[Tensor]]] = []  # by side, layer and batch

    def add(self, xs: Sequence[LayerKernels], ys: Sequence[LayerKernels]) -> None:
        """Keep one batch's rows.

        Each layer has one set of rows, so it leaves out the massive tokens of all that have its tokens.
        """
        tokens = {features.tokens for features in (*xs, *ys)}
        if self._has_token_rows and not all(token.line_up_with(xs[0].tokens) for token in tokens):
            raise ValueError(MASKS_DIFFER)
        left_out = {own: frozenset[int]().union(*(own.left_out_beside(token) for token in tokens)) for own in tokens}
        self._rows = self._rows or [[[] for _ in side] for side in (xs, ys)]
        self._device = xs[0].device
        for kept, side in zip(self._rows, (xs, ys), strict=True):
            for batches, layer in zip(kept, side, strict=True):
                rows = layer.rows(left_out[layer.tokens]).cpu()
                batches.append(rows if rows.ndim == 1 and is_classes(rows) else rows.reshape(len(rows), -1))
                if batches[-1].shape[1:] != batches[0].shape[1:]:
                    raise ValueError("measure: mutual_knn needs rows of one width in every batch; give a pool")
        counts = [
            [len(left_out[x.tokens]) + (not x.tokens.line_up_with(y.tokens)) * len(left_out[y.tokens]) for y in ys]
            for x in xs
        ]
        self.tokens_left_out = self.tokens_left_out + torch.tensor(counts, device="cpu")
        if sum(chunk.nbytes for side in self._rows for layer in side for chunk in layer) > _MOST_KEPT_BYTES:
            raise ValueError(
                "measure: mutual_knn keeps every row, and these pass 8 GB; use fewer layers or samples, or a pool"
            )

    def keep_layers(self, rows: list[int], columns: list[int]) -> None:
        if self._rows:
            self._rows = [[side[at] for at in kept] for side, kept in zip(self._rows, (rows, columns), strict=True)]
            self.tokens_left_out = self.tokens_left_out[rows][:, columns]

    def compute(self) -> Tensor:
        def nearest(batches: list[Tensor], side: int) -> Tensor:
            rows = torch.cat(batches).to(self._device)
            return _nearest("layer", one_hot("layer", rows) if is_classes(rows) else rows, self.k, side == 1).cpu()

        xs, ys = ([nearest(layer, side) for layer in layers] for side, layers in enumerate(self._rows))
        return torch.stack([torch.stack([_shared(x, y) for y in ys]) for x in xs])
