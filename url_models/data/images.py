"""Images in any form as uint8 RGB pixels."""

import io
import os
import struct
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import ExifTags, Image

from url_models.data.colour import from_code_points, in_srgb
from url_models.data.depth import eight_bit
from url_models.data.domain import Pixels
from url_models.errors import UserError, first_line, some_of, warn
from url_models.limits import require_at_least
from url_models.progress import progress

with suppress(ImportError):  # an extra, since its wheels are under the GPL
    import pillow_heif

    pillow_heif.register_heif_opener()

MAX_PIXELS = 80_000_000
IMAGE_SUFFIXES = frozenset(
    f".{suffix}" for suffix in "jpg jpeg jpe jfif png bmp ppm pgm pbm pnm tif tiff webp gif avif heic heif hif".split()
)
ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray | torch.Tensor | bytes | IO[bytes]
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImageError(UserError):
    def __init__(self, name: object, cause: object) -> None:
        self.fault = f"Can't read the image {name}: {cause}."
        super().__init__(f"{self.fault} Convert or remove it, or pass --skip-unreadable.")


@dataclass(frozen=True)
class ImageReader:
    """Reads images with the options that a user gave."""

    bit_depth: int | None = None  # how many bits of 16-bit files are in use
    skip_unreadable: bool = False

    def __post_init__(self) -> None:
        require_at_least(8, bit_depth=self.bit_depth)

    def __call__(self, image: ImageLike) -> Pixels:
        return read_image(image, self.bit_depth)

    def usable(self, paths: Sequence[Path]) -> set[Path]:
        """Return the files to use: all of them or, with `skip_unreadable`, those that decode."""
        skipped = []
        for path in progress(paths, "checking images") if self.skip_unreadable else ():
            try:
                self(path)
            except UnreadableImageError:
                skipped.append(path)
        if skipped:
            warn(f"Skipped {len(skipped)} unreadable image(s): {some_of(skipped)}.")
        return set(paths) - set(skipped)


def read_image(image: ImageLike, bit_depth: int | None = None) -> Pixels:
    """An image as upright sRGB over white.

    It is a path, bytes, an open file, a Pillow image, a (h, w[, channels]) array or a ([channels,] h, w) tensor.
    `bit_depth` says how many bits of a 16-bit file are in use.
    """
    if isinstance(image, np.ndarray) and _is_decoded(image):
        return np.array(image, order="C")  # a copy, since the caller may refill its buffer before the batch is whole
    if isinstance(image, np.ndarray | torch.Tensor):
        image = _from_array(image)
    if not isinstance(image, str | os.PathLike | Image.Image) and not is_encoded(image):
        raise UserError(
            "An image is a path, bytes, an open file, a Pillow image, an array or a tensor, "
            f"but got {type(image).__name__}."
        )
    name = getattr(image, "name", "given as bytes") if is_encoded(image) else image
    try:
        if isinstance(image, Image.Image):
            return _to_rgb(image, bit_depth)
        # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles it if it lies on its side.
        with _as_file(image) as file, Image.open(file) as opened:
            return _to_rgb(opened, bit_depth)
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(name, f"it is over the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        if "HEIF" not in Image.OPEN and str(name).lower().endswith((".heic", ".heif", ".hif")):
            raise UserError(f"Reading {name!s} needs an extra. In the checkout: pip install '.[heic]'") from error
        extra = "" if "HEIF" in Image.OPEN else " (HEIC needs the heic extra)"
        raise UnreadableImageError(name, f"it is in no format that Pillow knows{extra}") from error
    except (MemoryError, Warning):
        raise
    except Exception as error:  # a damaged file can raise nearly anything
        raise UnreadableImageError(name, first_line(error)) from error


def is_encoded(image: object) -> bool:
    """Say whether the image is bytes, or an open file."""
    return isinstance(image, bytes | bytearray | memoryview) or hasattr(image, "read")


def _as_file(image: Any) -> AbstractContextManager[IO[bytes]]:
    if isinstance(image, str | os.PathLike):
        return open(image, "rb")
    return nullcontext(image) if hasattr(image, "read") else io.BytesIO(image)  # the caller's file stays open


def _is_decoded(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and array.shape[2:] == (3,) and 0 < array.size <= 3 * MAX_PIXELS


def _to_rgb(image: Image.Image, bit_depth: int | None) -> Pixels:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}×{image.height} is over the limit of {MAX_PIXELS:,} pixels")
    if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
        raise ValueError("it is a multi-page TIFF, so which page to use is unclear")
    reduced = eight_bit(image, bit_depth)
    if (turn := _turn_upright(image)) is not None:
        reduced = reduced.transpose(turn)
    profile, code_points = image.info.get("icc_profile"), image.info.get("nclx_profile")
    image = in_srgb(reduced, profile)
    if code_points and not profile:
        image = from_code_points(image, code_points)
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return np.array(image)


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    """Return the turn that a loaded image's EXIF tag asks for.

    `ImageOps.exif_transpose` would also write every other tag anew, and fail on an odd one.
    """
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # a viewer, too, shows an image whose tags can't be read as it is
        return None


def _from_array(image: np.ndarray | torch.Tensor) -> Image.Image:
    if isinstance(image, torch.Tensor):
        image = image.float() if image.dtype == torch.bfloat16 else image  # which NumPy lacks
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
