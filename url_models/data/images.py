"""Images in any form as uint8 RGB pixels."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from url_models.data.domain import Pixels
from url_models.errors import UserError, some_of
from url_models.progress import progress

MAX_PIXELS = 80_000_000
# HEIC is listed so that a phone's photographs are refused by name, not passed over.
IMAGE_SUFFIXES = frozenset(
    f".{suffix}" for suffix in "jpg jpeg jpe jfif png bmp ppm pgm pbm pnm tif tiff webp gif avif heic heif".split()
)
ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray | torch.Tensor


class UnreadableImageError(UserError):
    def __init__(self, name: object, cause: object) -> None:
        super().__init__(f"Can't read the image {name}: {cause}. Convert or remove it, or pass --skip-unreadable.")


def read_image(image: ImageLike) -> Pixels:
    """A path, Pillow image, (h, w[, channels]) array or ([channels,] h, w) tensor as upright RGB over white."""
    if isinstance(image, np.ndarray) and _is_decoded(image):
        return np.array(image, order="C")  # a copy, since the caller may refill its buffer before the batch is whole
    if isinstance(image, np.ndarray | torch.Tensor):
        image = _from_array(image)
    if not isinstance(image, str | os.PathLike | Image.Image):
        raise UserError(f"An image is a path, a Pillow image, an array or a tensor, but got {type(image).__name__}.")
    try:
        if isinstance(image, Image.Image):
            return _to_rgb(image)
        with Image.open(image) as opened:
            return _to_rgb(opened)
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(image, f"it is over the limit of {MAX_PIXELS:,} pixels") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadableImageError(image, error) from error


def readable_only(paths: Iterable[Path]) -> set[Path]:
    """The files that decode, with one warning that counts the rest."""
    readable, skipped = set(), []
    for path in progress(paths, "checking images"):
        try:
            read_image(path)
            readable.add(path)
        except UnreadableImageError:
            skipped.append(path)
    warn_of_skipped(skipped)
    return readable


def warn_of_skipped(skipped: list[Any]) -> None:
    if skipped:
        warnings.warn(f"Skipped {len(skipped)} unreadable image(s): {some_of(skipped)}.", stacklevel=2)


def _is_decoded(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and array.shape[2:] == (3,) and 0 < array.size <= 3 * MAX_PIXELS


def _to_rgb(image: Image.Image) -> Pixels:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}×{image.height} is over the limit of {MAX_PIXELS:,} pixels")
    if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
        raise ValueError("it is a multi-page TIFF, so which page to use is unclear")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to 255
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() > 65535:
            raise ValueError("its pixels are neither 8-bit nor 16-bit, so their range is unclear")
        image = Image.fromarray(np.round(levels / 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def _from_array(image: np.ndarray | torch.Tensor) -> Image.Image:
    if isinstance(image, torch.Tensor):
        image = (image.movedim(0, -1) if image.ndim == 3 else image).numpy(force=True)
    if image.ndim == 3 and image.shape[-1] == 1:
        image = image[..., 0]
    if image.dtype.kind in "fb" and image.size and 0 <= image.min() <= image.max() <= 1:
        image = np.round(image * 255.0).astype(np.uint8)
    if image.dtype != np.uint8 or not image.size or image.ndim < 2 or image.shape[2:] not in ((), (3,), (4,)):
        raise UserError(
            "An image array is uint8, or floating from 0 to 1, with 1, 3 or 4 channels (last in an array, first in a "
            f"tensor), but got {image.dtype} with (height, width, channels) = {image.shape}."
        )
    return Image.fromarray(image)
