"""Images in sRGB, which backbones were trained on. Phones save Display P3, and cameras often Adobe RGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_LEVELS = np.linspace(0, 255, 6).astype(np.uint8)


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return the image as RGB or, if it has transparency, RGBA, with any colour profile applied."""
    plain = image.convert("RGBA" if image.has_transparency_data else "RGB")
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not profile or (transform := _transform(profile, mode)) is None:
        return plain
    converted = transform.apply((image if mode == "CMYK" else plain).convert(mode))
    if plain.mode == "RGBA":
        converted.putalpha(plain.getchannel("A"))
    return converted


@lru_cache(16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for a profile that is sRGB already. So too for one that is damaged, which viewers also ignore."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    colours = np.stack(np.meshgrid(_LEVELS, _LEVELS, _LEVELS), -1).reshape(1, -1, 3)
    if mode == "RGB" and np.abs(np.asarray(transform.apply(Image.fromarray(colours)), int) - colours).max() <= 1:
        return None
    return transform
