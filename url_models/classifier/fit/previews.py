"""The examples' names and thumbnails, for reviews. They are private, so they have a file of their own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from url_models.storage.formats import Record

SIDE, _GREY = 64, 200


class Preview(NamedTuple):
    name: str
    path: str
    thumbnail: np.ndarray
    aspect: float
    keys: list[int]  # the numbers under which a classifier may hold it, with today's first


class Previews(Record):
    names: list[str]  # an image's path as it was given, or a text itself. Empty for an example whose preview is lost
    paths: list[str]  # absolute, or empty for an example that was no file
    thumbnails: Tensor  # (n, 64, 64, 3) uint8, squashed, on the CPU. A text's has no pixels
    aspects: list[float]  # width over height

    @staticmethod
    def of(previews: Sequence[Preview]) -> "Previews":
        names, paths, thumbnails, aspects, _ = map(list, zip(*previews, strict=True))
        return Previews(names=names, paths=paths, thumbnails=torch.from_numpy(np.stack(thumbnails)), aspects=aspects)

    @staticmethod
    def lost(count: int, side: int) -> "Previews":
        thumbnails = torch.tensor(_GREY, dtype=torch.uint8).expand(count, side, side, 3)
        return Previews(names=[""] * count, paths=[""] * count, thumbnails=thumbnails, aspects=[1.0] * count)

    def chosen(self, rows: list[int]) -> "Previews":
        return Previews(
            names=[self.names[row] for row in rows],
            paths=[self.paths[row] for row in rows],
            thumbnails=self.thumbnails[rows],
            aspects=[self.aspects[row] for row in rows],
        )

    def followed_by(self, other: "Previews") -> "Previews":
        return Previews(
            names=self.names + other.names,
            paths=self.paths + other.paths,
            thumbnails=torch.cat([self.thumbnails, other.thumbnails]),
            aspects=self.aspects + other.aspects,
        )

    def thumbnail(self, row: int) -> Image.Image | None:
        """Return an image's thumbnail in its own shape."""
        if not self.thumbnails.shape[1]:
            return None
        aspect = self.aspects[row]
        width, height = (max(1, round(SIDE * min(1, ratio))) for ratio in (aspect, 1 / aspect))
        return Image.fromarray(self.thumbnails[row].numpy()).resize((width, height))
