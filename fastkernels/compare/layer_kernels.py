"""One layer's part of a batch, as centred kernels.

A pair of layers leaves out the massive tokens of both, so a layer may need a kernel for each of its partners' masks.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fastkernels._inputs.arguments import as_rows
from fastkernels._inputs.arrays import is_classes, one_hot
from fastkernels._inputs.sequences import Pool, require_fit
from fastkernels._native.paths import CentredKernel
from fastkernels._native.tokens import massive_tokens, pooled_rows
from fastkernels.compare.shuffling import glimpse

LEAST_ROWS = 4  # for an unbiased estimate
_MOST_TOKENS = 1024  # in one kernel. A batch with more counts as several


class Tokens(NamedTuple):
    """A layer's tokens, as places among its samples · tokens. Layers that agree in these can share their partners."""

    shape: tuple[int, ...] = ()  # (samples, tokens), or empty if it has none
    padding: frozenset[int] = frozenset()
    massive: frozenset[int] = frozenset()

    def line_up_with(self, other: "Tokens") -> bool:
        return (self.shape, self.padding) == (other.shape, other.padding)

    def left_out_beside(self, other: "Tokens") -> frozenset[int]:
        return self.massive | other.massive if self.line_up_with(other) else self.massive


class LayerKernels:
    """One layer's output for one batch.

    `values` is (samples, ...), or classes. With `has_tokens`, its second dimension is of tokens.
    """

    def __init__(
        self,
        values: Tensor,
        mask: Tensor | None,
        has_tokens: bool,
        pool: Pool | None,
        outliers: float | None,
        kernel_of: Callable[[Tensor], CentredKernel],
    ) -> None:
        self.samples, self.device, self.tokens = len(values), values.device, Tokens()
        self._values: Tensor | None = values.detach()
        self._pool, self._kernel_of = pool or (None if mask is None else "mean"), kernel_of
        self._found: dict[frozenset[int], list[CentredKernel]] = {}
        if has_tokens:
            is_searched = outliers is not None and values.is_floating_point() and values.numel()
            massive = _places(massive_tokens(values, mask, outliers or 0)) if is_searched else frozenset()
            require_fit(mask, values)
            self.tokens = Tokens(tuple(values.shape[:2]), frozenset() if mask is None else _places(~mask), massive)
        self.glimpse = glimpse(self._values, mask, has_tokens)

    def beside(self, partner: Tokens) -> list[CentredKernel]:
        """A kernel, several for many tokens, or none for too few rows."""
        left_out = self.tokens.left_out_beside(partner)
        if left_out in self._found:
            return self._found[left_out]
        rows = self.rows(left_out)
        parts = 0 if len(rows) < LEAST_ROWS else -(-len(rows) // _MOST_TOKENS) if self._pool == "tokens" else 1
        kernels = [self._kernel_of(_as_measurements(rows[part::parts])) for part in range(parts)]
        if (
            self._pool != "tokens" or left_out == self.tokens.massive
        ):  # kernels of tokens are too large to keep them all
            self._found[left_out] = kernels
        return kernels

    def settle(self, partners: Iterable[Tokens], copies: bool = False) -> "LayerKernels":
        """Lets go of the values, which the model may overwrite. Tokens are copied, as their kernels are no smaller."""
        assert self._values is not None
        if copies or self._pool == "tokens":
            self._values = self._values.clone()
        else:
            for partner in {Tokens(), *partners}:
                self.beside(partner)
            self._values = None
        return self

    def serves(self, partners: Iterable[Tokens]) -> bool:
        return self._values is not None or all(
            self.tokens.left_out_beside(partner) in self._found for partner in partners
        )

    def adopt(self, again: "LayerKernels", partners: Iterable[Tokens]) -> None:
        """The kernels of a second pass, which may have had other massive tokens if the model draws random numbers."""
        for partner in partners:
            self._found.setdefault(self.tokens.left_out_beside(partner), again.beside(partner))

    def rows(self, left_out: frozenset[int]) -> Tensor:
        assert self._values is not None
        values = self._values
        if not self.tokens.shape or not (self._pool or left_out):
            return values
        real = torch.ones(self.tokens.shape, dtype=torch.bool, device="cpu")
        real.view(-1)[list(self.tokens.padding | left_out)] = False
        real = real.to(values.device)
        if not self._pool:
            return values.where(real[..., None], 0)
        return values[real] if values.ndim == 2 else pooled_rows(values, real, self._pool)


def _places(flags: Tensor) -> frozenset[int]:
    return frozenset(flags.flatten().nonzero()[:, 0].tolist())


def _as_measurements(rows: Tensor) -> Tensor:
    if is_classes(rows) and rows.ndim == 1:
        return one_hot("classes", rows)
    return as_rows("layer", rows.reshape(len(rows), -1))
