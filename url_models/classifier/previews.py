"""The examples' names and thumbnails, for reviews. They are private, so they have a file of their own."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import ValidationError
from torch import Tensor

from url_models.classifier.duplicates import key_of
from url_models.data.domain import Pixels
from url_models.data.images import ImageReader
from url_models.errors import UserError
from url_models.storage.formats import PreviewsFile, Record

_SIDE, _GREY = 64, 200


class Previews(Record):
    names: list[str]  # empty for an example whose preview is lost
    thumbnails: Tensor  # (n, 64, 64, 3) uint8, squashed, on the CPU
    aspects: list[float]  # width over height

    @staticmethod
    def lost(count: int) -> "Previews":
        thumbnails = torch.tensor(_GREY, dtype=torch.uint8).expand(count, _SIDE, _SIDE, 3)
        return Previews(names=[""] * count, thumbnails=thumbnails, aspects=[1.0] * count)

    def followed_by(self, other: "Previews", kept: list[int]) -> "Previews":
        """Return the `kept` ones of these, and then the others."""
        return Previews(
            names=[self.names[row] for row in kept] + other.names,
            thumbnails=torch.cat([self.thumbnails[kept], other.thumbnails]),
            aspects=[self.aspects[row] for row in kept] + other.aspects,
        )

    def thumbnail(self, row: int) -> Image.Image:
        """Return a thumbnail in its image's own shape."""
        aspect = self.aspects[row]
        width, height = (max(1, round(_SIDE * min(1, ratio))) for ratio in (aspect, 1 / aspect))
        return Image.fromarray(self.thumbnails[row].numpy()).resize((width, height))


class Previewer:
    """Reads images, and keeps their previews and keys. Those that have no path are named by number, from `first`."""

    def __init__(self, reader: ImageReader, first: int = 0) -> None:
        self.reader, self.first = reader, first
        self.names: list[str] = []
        self.thumbnails: list[np.ndarray] = []
        self.aspects: list[float] = []
        self.keys: list[int] = []

    def __call__(self, image: Any) -> Pixels:
        pixels, number = self.reader(image), self.first + len(self.names)
        self.names.append(os.fspath(image) if isinstance(image, str | os.PathLike) else f"image {number}")
        self.thumbnails.append(np.array(Image.fromarray(pixels).resize((_SIDE, _SIDE), reducing_gap=3)))
        self.aspects.append(pixels.shape[1] / pixels.shape[0])
        self.keys.append(key_of(pixels))
        return pixels

    def previews(self) -> Previews:
        return Previews(names=self.names, thumbnails=torch.from_numpy(np.stack(self.thumbnails)), aspects=self.aspects)

    def among(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Say which of the images read are among these examples, and which of the examples are among them."""
        own = torch.tensor([self.keys, list(map(key_of, self.thumbnails))])  # format 4 has only thumbnails to go by
        return torch.isin(own, keys.cpu()).any(0), torch.isin(keys.cpu(), own)


def private_path(classifier: Path) -> Path:
    return classifier.with_name(f"{classifier.name[:200]}.private")


def read_previews(classifier: Path, keys: Tensor) -> Previews | None:
    """Return the previews that lie beside a classifier's file, if they are sound and are of its examples."""
    with suppress(UserError, OSError, ValidationError):
        file = PreviewsFile.read(private_path(classifier))
        previews = Previews.model_validate(file.previews)
        if torch.equal(file.keys, keys.cpu()) and {len(part) for _, part in previews} == {len(keys)}:
            return previews
    return None
