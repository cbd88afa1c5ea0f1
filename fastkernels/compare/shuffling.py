"""Whether batches are random samples of the data, by an analysis of variance of a few of each layer's columns.

A sum over batches sees only the pairs of samples within each. If batches are sorted, as by class, it misses how they
differ.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastkernels import reference
from fastkernels._inputs.arrays import is_classes

_COLUMNS = 128
_LEAST_SHARE = 0.02  # of a layer's variance that lies between the batches, beyond what chance puts there
_LEAST_SCORE = 4.75  # chance passes it once in a million, if all of a layer's columns move as one, and otherwise less


class Glimpse(NamedTuple):
    rows: Tensor  # (samples, _COLUMNS)
    width: int  # of the layer


def glimpse(values: Tensor, mask: Tensor | None, has_tokens: bool) -> Glimpse:
    """Take evenly spaced columns of each sample, or of the mean of its tokens. Classes give zeros."""
    if is_classes(values) or not values.numel():
        return Glimpse(values.new_zeros(len(values), _COLUMNS, dtype=torch.float32), 0)
    columns = values.reshape(*values.shape[: 1 + has_tokens], -1)
    width = columns.shape[-1]
    places = torch.arange(_COLUMNS, device=values.device) * width // _COLUMNS
    rows = columns.gather(-1, places.expand(*columns.shape[:-1], -1))  # several times as fast as indexing
    if has_tokens:
        rows = rows.mean(1) if mask is None else reference.token_means(rows, mask.to(rows.device))
    return Glimpse(rows, width)


class Variation(NamedTuple):
    """Each layer's sums of squares between batches and within them."""

    batches: int
    samples: int
    widths: list[int]  # 0 for a layer whose width has changed, so that its columns don't match
    means: Tensor  # (layers, _COLUMNS)
    between: Tensor  # (layers,)
    within: Tensor  # (layers,)

    @staticmethod
    def of_batch(layers: Sequence[Glimpse]) -> "Variation":
        rows = reference.widened(torch.stack([layer.rows.to(layers[0].rows.device) for layer in layers]))
        means = rows.mean(1)
        within = (rows - means[:, None]).square().sum((1, 2))
        return Variation(1, rows.shape[1], [layer.width for layer in layers], means, torch.zeros_like(within), within)

    def joined(self, other: "Variation") -> "Variation":
        samples, gaps = self.samples + other.samples, other.means - self.means
        return Variation(
            self.batches + other.batches,
            samples,
            [width * (width == others) for width, others in zip(self.widths, other.widths, strict=True)],
            self.means + gaps * (other.samples / samples),
            self.between + other.between + gaps.square().sum(1) * (self.samples * other.samples / samples),
            self.within + other.within,
        )

    def of_layers(self, places: list[int]) -> "Variation":
        means, between, within = (values[places] for values in (self.means, self.between, self.within))
        return Variation(self.batches, self.samples, [self.widths[place] for place in places], means, between, within)

    def cpu(self) -> "Variation":
        return self._replace(means=self.means.cpu(), between=self.between.cpu(), within=self.within.cpu())

    def require_shuffled(self) -> None:
        freedoms = self.batches - 1, self.samples - self.batches
        if min(freedoms) < 1:
            return
        by_chance = self.within * (freedoms[0] / freedoms[1])
        rounding = 1e-10 * self.samples * self.means.square().sum(1)
        shares = (self.between - by_chance) / (self.between + self.within)
        # Paulson's normal score of the F ratio.
        roots, (first, second) = (self.between / (by_chance + rounding)) ** (1 / 3), (2 / (9 * own) for own in freedoms)
        is_sorted = (1 - second) * roots - (1 - first) > _LEAST_SCORE * (second * roots.square() + first).sqrt()
        is_sorted &= torch.tensor(self.widths, device=shares.device) > 0
        if (share := float(shares.where(is_sorted, 0).max())) > _LEAST_SHARE:
            raise ValueError(
                f"the batches are not random samples of the data: {share:.0%} of a layer's variance lies between them, "
                "as when they are sorted by class, and a sum over batches would miss that. Shuffle the loader, or give "
                "within_batches=True for the similarity within each batch alone"
            )
