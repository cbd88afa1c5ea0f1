"""The demo's domains: glyphs and textures made on the spot, and scikit-learn's handwritten digits."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from url_models.data.domain import Domain, ImageClass, splits_by_name

SIZE, PER_CLASS = 24, 24
_CANVAS = 2 * SIZE
# No digits, since those are the unseen domain, and no two letters that look alike.
_LETTERS = "ABCDEFGHJKLMNPQRSTUVWXYZabdefghijkmnqrtyαβγδεζηθλμξπσφψωΓΔΘΛΞΠΣΦΨΩБДЖИЛЦЧШЪЫЭЮЯ&?!%@#£¥§"
_LETTER_FONTS = [f"DejaVu{family}{style}" for family in ("Sans", "SansMono", "Serif") for style in ("", "-Bold")]
_SYMBOLS = "".join(map(chr, [*range(0x2600, 0x2614), *range(0x2618, 0x2630), *range(0x2638, 0x2668)]))


def _in_memory(name: str, classes: Mapping[str, Sequence[np.ndarray]], unseen: bool = False) -> Domain:
    splits = splits_by_name(classes)
    pixels = np.concatenate(list(classes.values()))
    entries = [ImageClass(key, "test" if unseen else splits[key], len(images)) for key, images in classes.items()]
    return Domain(name, entries, lambda numbers: (pixels[number] for number in numbers))


@cache
def _font(name: str) -> Any:
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf", f"{name}.ttf"), 34)


def _glyph(rng: np.random.Generator, character: str, fonts: Sequence[str], coloured: bool) -> np.ndarray:
    paper, ink = (rng.integers(150, 256, 3), rng.integers(0, 130, 3)) if coloured else ([0] * 3, [255] * 3)
    canvas = Image.new("L", (_CANVAS, _CANVAS))
    font, draw = _font(rng.choice(fonts)), ImageDraw.Draw(canvas)
    left, top, right, bottom = draw.textbbox((0, 0), character, font)
    draw.text(((_CANVAS - left - right) / 2, (_CANVAS - top - bottom) / 2), character, 255, font)
    corners = np.array([[0, 0], [0, 1], [1, 1], [1, 0]]) * _CANVAS + rng.normal(0, 5.5, (4, 2))
    warped = canvas.transform(canvas.size, Image.Transform.QUAD, corners.ravel().tolist(), Image.Resampling.BILINEAR)
    cover = np.asarray(warped.reduce(2))[..., None] / 255
    return _noisy(rng, cover * ink + (1 - cover) * paper)


def _texture(rng: np.random.Generator, waves: np.ndarray) -> np.ndarray:
    """A class is a few plane waves. An image has its own phases, colours and small changes of frequency."""
    places = np.indices((SIZE, SIZE)).transpose(1, 2, 0)
    phases = places @ (waves + rng.normal(0, 0.12, waves.shape)) + rng.uniform(0, 2 * np.pi, waves.shape[1])
    cover = (1 + np.tanh(np.sin(phases).sum(2, keepdims=True))) / 2
    return _noisy(rng, cover * rng.integers(120, 256, 3) + (1 - cover) * rng.integers(0, 120, 3))


def _noisy(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    return (image + rng.normal(0, 14, image.shape)).clip(0, 255).astype(np.uint8)


def made_domains(seed: int = 0) -> list[Domain]:
    rng, samples = np.random.default_rng(seed), range(PER_CLASS)
    letters = {key: [_glyph(rng, key, _LETTER_FONTS, False) for _ in samples] for key in _LETTERS}
    symbols = {key: [_glyph(rng, key, _LETTER_FONTS[:2], True) for _ in samples] for key in _SYMBOLS}
    waves = rng.uniform(-1.3, 1.3, (90, 2, 2))
    textures = {f"texture {number}": [_texture(rng, wave) for _ in samples] for number, wave in enumerate(waves)}
    return [_in_memory("letters", letters), _in_memory("symbols", symbols), _in_memory("textures", textures)]


def digits() -> Domain:
    """Load the 8×8 digits collected by Alpaydin and Kaynak (1998), as scikit-learn ships them.

    All classes are for testing.
    """
    from sklearn.datasets import load_digits

    data = load_digits()
    images = np.round(data.images * 255 / 16).astype(np.uint8)[..., None].repeat(3, 3)
    return _in_memory("digits", {str(digit): images[data.target == digit] for digit in range(10)}, unseen=True)
