"""Images of any depth as 8 bits a channel, where Pillow's own conversion would clip them or lose their transparency."""

import re

import numpy as np
from PIL import ExifTags, Image

from url_models.errors import warn

_DARK = 2**14  # a 16-bit image whose levels are all below this may come from a sensor of fewer bits
_WHITE_IS_ZERO = 0  # a TIFF's photometric interpretation


def eight_bit(image: Image.Image, bit_depth: int | None) -> Image.Image:
    """Load the image, with 8 bits a channel. `bit_depth` says how many bits of a 16-bit file are in use."""
    layout = str([tile[3] for tile in getattr(image, "tile", ())])  # such as RGB;16B. Loading forgets it
    image.load()
    if image.mode.startswith(("I", "F")):
        return _from_deep_grey(image, bit_depth)
    if (packed := re.search("'L;([24])'", layout)) and "transparency" in image.info:
        image = image.copy()  # Pillow stretches these levels to 255, but not the transparent one
        image.info["transparency"] *= 255 // (2 ** int(packed[1]) - 1)
    if ";16" in layout and image.format in ("PNG", "TIFF"):  # Pillow has kept the top byte of each channel
        if bit_depth not in (None, 16):
            raise ValueError("Pillow reads only the top 8 of the 16 bits of a colour image, so --bit-depth can't apply")
        _warn_if_dark(256 * int(np.asarray(image)[..., :3].max()) + 255, bit_depth)
    return image


def _from_deep_grey(image: Image.Image, bit_depth: int | None) -> Image.Image:
    levels, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode == "F" or levels.min() < 0 or levels.max() > 65535:
        raise ValueError("its pixels are neither 8-bit nor 16-bit, so their range is unclear")
    if tags.get(ExifTags.Base.BitsPerSample) == (12,):
        bit_depth = 12
    white = 2 ** (bit_depth or 16) - 1
    if levels.max() > white:
        raise ValueError(f"it has levels up to {levels.max()}, which is more than {bit_depth} bits hold")
    _warn_if_dark(levels.max(), bit_depth)
    grey = np.round(levels * (255 / white)).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _warn_if_dark(brightest: int, bit_depth: int | None) -> None:
    if bit_depth is None and 0 < brightest < _DARK:
        warn(  # with no file's name, so that Python shows it once
            "Some 16-bit images use under a quarter of their range, and will look nearly black. If they hold 10, 12 or "
            "14 bits, say so with --bit-depth (bit_depth= in Python). If they are just dark, give 16."
        )
