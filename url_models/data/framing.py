"""How an image of any shape goes into a network's square: squashed, padded or cropped."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from url_models.data.domain import Pixels
from url_models.data.preprocessing import Preprocessing, resized_to

_GREY = 127.5


class Windows(NamedTuple):
    """Which part of the image goes to which part of the square. Each field is (2,): along the height and the width."""

    start: Tensor
    length: Tensor
    target_start: Tensor
    target_length: Tensor


@dataclass(frozen=True)
class Framing(Preprocessing):
    frame: str = "squash"
    kept: int = 1000  # thousandths of the shorter side that a crop keeps

    def windows(self, sides: Tensor) -> Windows:
        """Find the windows by integer tensor operations, so that an exported graph finds the very same pixels."""
        length, target_length = sides, torch.full_like(sides, self.size)
        if self.frame == "crop":
            length = ((sides.min() * self.kept + 500) // 1000).clamp_min(1).expand(2)
        if self.frame == "pad":
            target_length = ((sides * self.size + sides.max() // 2) // sides.max()).clamp_min(1)
        return Windows((sides - length) // 2, length, (self.size - target_length) // 2, target_length)

    def resized(self, images: Iterable[Pixels]) -> Tensor:
        return torch.cat([self._framed(image) for image in images])

    def _framed(self, image: Pixels) -> Tensor:
        windows = self.windows(torch.tensor(image.shape[:2], device="cpu"))
        (top, left), (height, width), (above, before), (rows, columns) = (window.tolist() for window in windows)
        batch = torch.tensor(image[None, top : top + height, left : left + width]).permute(0, 3, 1, 2).float()
        batch = resized_to(batch, (rows, columns), self.resize)
        margins = (before, self.size - columns - before, above, self.size - rows - above)
        return functional.pad(batch, margins, value=_GREY)

    def as_graph(self, pixels: Tensor) -> Tensor:
        """Preprocess (n, h, w, 3) uint8 by two matrix products, which export for any h and w."""
        rows, columns = (torch.arange(side, device=pixels.device) for side in pixels.shape[1:3])
        windows = self.windows(torch.stack([rows[-1], columns[-1]]) + 1)
        down, across = (
            self._weights(places.float(), Windows(*(window[axis].float() for window in windows)))
            for axis, places in enumerate((rows, columns))
        )
        return self.recoloured(down @ self.normalise(pixels.permute(0, 3, 1, 2).float()) @ across.T)

    def _weights(self, places: Tensor, window: Windows) -> Tensor:
        """Return the triangle filter along one axis, as (size, places). A row of zeros gives the padding's grey."""
        sources = places - window.start
        targets = torch.arange(self.size, device=places.device)[:, None] - window.target_start
        if self.resize == "paper":
            offsets = sources - targets * ((window.length - 1) / (window.target_length - 1).clamp_min(1))
        else:
            scale = window.length / window.target_length
            offsets = (sources + 0.5 - (targets + 0.5) * scale) / scale.clamp_min(1)
        inside = (sources >= 0) & (sources < window.length) & (targets >= 0) & (targets < window.target_length)
        weights = (1 - offsets.abs()).clamp_min(0) * inside
        return weights / weights.sum(1, keepdim=True).clamp_min(1e-6)
