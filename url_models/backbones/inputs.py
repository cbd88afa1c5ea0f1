"""Any backbone's preprocessing as a resize and a change of colours, which training can do to a batch on its device."""

from contextlib import suppress

import numpy as np
import torch

from url_models.data.framing import Framing
from url_models.data.preprocessing import PillowTransform, Preprocess, Preprocessing

# Black and the primaries fix an affine map, and the last colour checks it.
_COLOURS = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255], [70, 130, 200]], np.uint8)


def as_preprocessing(preprocess: Preprocess) -> Preprocessing | None:
    """Return the size and colours of a preprocessing, without any crop: the whole image is squeezed into the square.

    A timm model declares them. A caller's transform doesn't, and a Hugging Face processor's `image_mean` and
    `image_std` leave out what some also do to the colours. So those are measured on plain colours.

    The result is None unless it makes a square RGB image whose colours are an affine function of the input's.
    """
    if isinstance(preprocess, Preprocessing):
        return preprocess
    if isinstance(preprocess, PillowTransform) and preprocess.declared:
        return preprocess.declared
    with suppress(Exception):  # a caller's transform may take only images of its own size
        batch = preprocess([np.tile(colour, (96, 128, 1)) for colour in _COLOURS]).double()
        count, channels, height, width = batch.shape
        outputs = batch[:, :, height // 2, width // 2]
        inputs = torch.cat([Preprocessing.normalise(torch.from_numpy(_COLOURS).double()), torch.ones(count, 1)], 1)
        colours = torch.linalg.solve(inputs[:4], outputs[:4])  # (4, 3)
        error = (batch - (inputs @ colours)[:, :, None, None]).abs().max()
        if channels == 3 and height == width and error <= 0.01 * batch.abs().max():
            return Preprocessing(width, "antialias", tuple(map(tuple, colours.T.round(decimals=6).tolist())))
    return None


def as_framing(preprocess: Preprocess, frame: str, size: int | None = None) -> Framing | None:
    """Return a preprocessing with the same colours and another way into the square.

    A crop keeps as much as `preprocess` does.
    """
    found = as_preprocessing(preprocess)
    if found is None:
        return None
    kept = _thousandths_kept(preprocess, found) if frame == "crop" else 1000
    return Framing(size or found.size, found.resize, found.colours, frame, kept)


def _thousandths_kept(preprocess: Preprocess, whole: Preprocessing) -> int:
    """Measure how much of a square's side a crop keeps, from how much of a ramp's slope is left."""
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None], (256, 256, 3)).copy()
    slopes = [prepare([ramp])[0].double().mean((0, 1)) for prepare in (preprocess, whole)]
    cropped, entire = (slope[len(slope) // 2 :].mean() - slope[: len(slope) // 2].mean() for slope in slopes)
    return round(1000 * float((cropped / entire).nan_to_num(1).clamp(0.1, 1)))
