"""Images as a classifier keeps them: embedded, with a name and a thumbnail each."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from url_models.adaptation.head import require_finite
from url_models.backbones.backbone import Backbone, embed_each
from url_models.backbones.checks import require_input_size
from url_models.backbones.inputs import as_framing
from url_models.backbones.stages import Viewing, gathered
from url_models.classifier.duplicates import NEAR_IN_PIXELS, originals
from url_models.data.domain import Pixels
from url_models.data.images import read_image
from url_models.data.preprocessing import batched
from url_models.errors import UserError
from url_models.progress import progress

_THUMBNAIL = 64
SCHEMA = {"features": [Tensor], "views": [Tensor], "names": [str], "thumbnails": Tensor, "aspects": [float]}


@dataclass
class Examples:
    features: list[Tensor]  # (n, d) for each backbone
    views: list[Tensor]
    names: list[str]
    thumbnails: Tensor  # (n, 64, 64, 3) uint8, squashed, on the CPU
    aspects: list[float]  # width over height

    def __len__(self) -> int:
        return len(self.names)

    @staticmethod
    def joined(parts: Sequence["Examples"]) -> "Examples":
        return Examples(
            features=list(map(torch.cat, zip(*(each.features for each in parts), strict=True))),
            views=list(map(torch.cat, zip(*(each.views for each in parts), strict=True))),
            names=[name for each in parts for name in each.names],
            thumbnails=torch.cat([each.thumbnails for each in parts]),
            aspects=[aspect for each in parts for aspect in each.aspects],
        )

    def originals(self, labels: Tensor) -> Tensor:
        """As `duplicates.originals`, by coarse pixels. Saving an image again can move its features a long way."""
        coarse = functional.avg_pool2d(self.thumbnails.permute(0, 3, 1, 2).float(), 4).flatten(1)
        return originals(coarse.to(labels.device), labels, NEAR_IN_PIXELS)

    def thumbnail(self, row: int) -> Image.Image:
        """In the image's own shape."""
        aspect = self.aspects[row]
        size = [max(1, round(_THUMBNAIL * min(1, each))) for each in (aspect, 1 / aspect)]
        return Image.fromarray(self.thumbnails[row].numpy()).resize((size[0], size[1]))


def framed(backbone: Backbone, resize: str | None, image_size: int | None) -> Backbone:
    """The same network, seeing images as asked. By default it sees the whole image, wherever that can be arranged."""
    if resize == "backbone":
        return backbone
    framing = as_framing(backbone.preprocess, resize or "squash", image_size)
    if framing is None:
        if resize or image_size:
            raise UserError("This backbone's input is not a plain square image. Leave out resize and image_size.")
        return backbone
    changed = Backbone(backbone.network, framing, **backbone.history())
    if image_size:
        require_input_size(changed, image_size)
    return changed


def embed(
    viewers: Sequence[Viewing], images: Iterable[Any], bit_depth: int | None
) -> tuple[list[Tensor], list[Tensor]]:
    """One batch's final features and views."""
    parts = embed_each(viewers, images, bit_depth)
    for each in parts:
        require_finite(each, "The images' features")
    return gathered([viewer.split(rows) for viewer, rows in zip(viewers, parts, strict=True)])


def embed_examples(
    viewers: Sequence[Viewing], images: Sequence[Any], batch_size: int, bit_depth: int | None, first: int = 0
) -> Examples:
    """Images that have no path are named by their number, from `first`."""
    thumbnails, aspects = [], []

    def decoded(group: list[Any]) -> Iterator[Pixels]:
        for image in group:
            pixels = read_image(image, bit_depth)
            thumbnails.append(np.array(Image.fromarray(pixels).resize((_THUMBNAIL, _THUMBNAIL), reducing_gap=3)))
            aspects.append(pixels.shape[1] / pixels.shape[0])
            yield pixels

    groups = [
        embed(viewers, decoded(group), bit_depth) for group in progress(list(batched(images, batch_size)), "embedding")
    ]
    features, views = (list(map(torch.cat, zip(*kind, strict=True))) for kind in zip(*groups, strict=True))
    names = [
        os.fspath(each) if isinstance(each, str | os.PathLike) else f"image {number}"
        for number, each in enumerate(images, first)
    ]
    return Examples(features, views, names, torch.from_numpy(np.stack(thumbnails)), aspects)
