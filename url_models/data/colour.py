"""Images in sRGB, which backbones were trained on. Phones save Display P3, and cameras often Adobe RGB."""

import io
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms

_LEVELS = np.linspace(0, 255, 6).astype(np.uint8)
# Code points of ITU-T H.273, as a HEIC's nclx box has them. 2 is "unspecified".
_ORDINARY_CURVES, _SRGB_PRIMARIES = {1, 2, 6, 13, 14, 15}, {1, 2}
_COLOURS = ("red", "green", "blue", "white")
_SRGB = np.array([[0.64, 0.33], [0.30, 0.60], [0.15, 0.06], [0.3127, 0.3290]])  # their x and y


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


def from_code_points(image: Image.Image, nclx: dict[str, Any]) -> Image.Image:
    """Return an RGB or RGBA image in sRGB. HDR is refused, since how it should look depends on the display."""
    if nclx["transfer_characteristics"] not in _ORDINARY_CURVES:
        raise ValueError("it is HDR, or has another unusual tone curve. Export it in sRGB")
    if nclx["color_primaries"] in _SRGB_PRIMARIES:
        return image
    primaries = np.array([[nclx[f"color_primary_{colour}_{axis}"] for axis in "xy"] for colour in _COLOURS])
    matrix, pixels = np.linalg.solve(_to_xyz(_SRGB), _to_xyz(primaries)).astype(np.float32), np.array(image)
    levels = np.linspace(0, 1, 256, dtype=np.float32)
    linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    for rows in np.array_split(pixels[..., :3], 1 + len(pixels) // 256):
        rows[:] = np.searchsorted((linear[1:] + linear[:-1]) / 2, linear[rows] @ matrix.T)
    return Image.fromarray(pixels)


def _to_xyz(chromaticities: np.ndarray) -> np.ndarray:
    """Return the matrix from linear RGB, given the x and y of its red, green, blue and white."""
    colours = np.vstack([chromaticities.T, 1 - chromaticities.sum(1)])
    return colours[:, :3] * np.linalg.solve(colours[:, :3], colours[:, 3] / colours[1, 3])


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
