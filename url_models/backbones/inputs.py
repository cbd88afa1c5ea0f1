"""Any backbone's preprocessing as a resize and a change of colours, which training can do to a batch on its device."""

from contextlib import suppress

import numpy as np
import torch

from url_models.data.preprocessing import Preprocess, Preprocessing

# Black and the primaries fix an affine map, and the last colour checks it.
_COLOURS = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255], [70, 130, 200]], np.uint8)


def as_preprocessing(preprocess: Preprocess) -> Preprocessing | None:
    """Found from what it makes of plain colours. A crop is left out: the whole image is squeezed into the square.

    None if its result is not a square RGB image whose colours are an affine function of the input's.
    """
    if isinstance(preprocess, Preprocessing):
        return preprocess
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
