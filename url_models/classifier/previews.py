"""What a classifier keeps of its images beside their features: a name and a thumbnail, for reviews and for copies."""

import os
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from url_models.classifier.duplicates import NEAR_IN_PIXELS, originals
from url_models.data.domain import Pixels
from url_models.data.images import ImageReader
from url_models.storage.formats import Record

_SIDE = 64


class Previews(Record):
    names: list[str]
    thumbnails: Tensor  # (n, 64, 64, 3) uint8, squashed, on the CPU
    aspects: list[float]  # width over height

    def __add__(self, other: "Previews") -> "Previews":
        thumbnails = torch.cat([self.thumbnails, other.thumbnails])
        return Previews(names=self.names + other.names, thumbnails=thumbnails, aspects=self.aspects + other.aspects)

    def originals(self, labels: Tensor) -> Tensor:
        """Return the image that each is a copy of, by coarse pixels. Saving again can move features a long way."""
        coarse = functional.avg_pool2d(self.thumbnails.permute(0, 3, 1, 2).float(), 4).flatten(1)
        return originals(coarse.to(labels.device), labels, NEAR_IN_PIXELS)

    def thumbnail(self, row: int) -> Image.Image:
        """Return a thumbnail in its image's own shape."""
        aspect = self.aspects[row]
        width, height = (max(1, round(_SIDE * min(1, ratio))) for ratio in (aspect, 1 / aspect))
        return Image.fromarray(self.thumbnails[row].numpy()).resize((width, height))


class Previewer:
    """Reads images, and keeps their previews. Those that have no path are named by their number, from `first`."""

    def __init__(self, reader: ImageReader, first: int = 0) -> None:
        self.reader, self.first = reader, first
        self.names: list[str] = []
        self.thumbnails: list[np.ndarray] = []
        self.aspects: list[float] = []

    def __call__(self, image: Any) -> Pixels:
        pixels, number = self.reader(image), self.first + len(self.names)
        self.names.append(os.fspath(image) if isinstance(image, str | os.PathLike) else f"image {number}")
        self.thumbnails.append(np.array(Image.fromarray(pixels).resize((_SIDE, _SIDE), reducing_gap=3)))
        self.aspects.append(pixels.shape[1] / pixels.shape[0])
        return pixels

    def previews(self) -> Previews:
        return Previews(names=self.names, thumbnails=torch.from_numpy(np.stack(self.thumbnails)), aspects=self.aspects)
