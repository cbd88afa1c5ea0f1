"""Meta-Dataset's training augmentation, on a whole batch on its device."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from url_models.data.preprocessing import Preprocessing

SHIFT = 8 / 84  # of the image's side
CONTRAST = SATURATION = 0.2
HUE = 0.03
BRIGHTNESS = 0.125  # on the 0..255 scale, as in the released code


def draw_parameters(rng: np.random.Generator, count: int) -> np.ndarray:
    """Draw (count, 6) values in [−1, 1): the shifts down and across, brightness, contrast, hue and saturation."""
    return 2 * rng.random((count, 6), np.float32) - 1


def as_input(pixels: Tensor, parameters: Tensor | None) -> Tensor:
    """Turn uint8 (n, 3, size, size) into a network's batch in [−1, 1], augmented if there are parameters."""
    images = pixels.float() if parameters is None else augment(pixels.float(), parameters)
    return Preprocessing.normalise(images).contiguous(memory_format=torch.channels_last)


def augment(images: Tensor, parameters: Tensor) -> Tensor:
    """Shift and recolour a floating (n, 3, size, size) batch on the 0..255 scale."""
    images = shifted(images, parameters[:, :2])
    brightness, contrast, hue, saturation = parameters[:, 2:].T[..., None, None, None]
    gain = 1 + CONTRAST * contrast
    offset = (1 - gain) * images.mean((2, 3), keepdim=True) + BRIGHTNESS * brightness
    return recoloured(images.mul_(gain).add_(offset).clamp_(0, 255), HUE * hue, 1 + SATURATION * saturation)


def shifted(images: Tensor, shifts: Tensor) -> Tensor:
    size = images.shape[-1]
    margin = round(SHIFT * size)
    starts = ((shifts + 1) * (margin + 0.5)).long().clamp_max(2 * margin)
    windows = functional.pad(images, [margin] * 4, "reflect").unfold(2, size, 1).unfold(3, size, 1)
    return windows[torch.arange(len(images), device=images.device), :, starts[:, 0], starts[:, 1]].contiguous()


def recoloured(images: Tensor, turn: Tensor, saturation: Tensor) -> Tensor:
    """Add `turn` to the hue and scale the saturation in HSV, with no branch and no remainder."""
    red, green, blue = images.split(1, 1)
    value, least = images.amax(1, keepdim=True), images.amin(1, keepdim=True)
    chroma = value - least
    # In sixths of a turn, the hue's distance from red is 1 + (g + b − r − least) / chroma. Its sign is that of g − b.
    hue = (green + blue).sub_(red).sub_(least).div_(chroma.clamp_min(1e-6)).add_(1).copysign_(green - blue)
    hue.add_(6 * turn)
    # A channel is full within one sixth of its own hue, and empty within one sixth of the opposite.
    own = torch.arange(3, device=images.device).view(3, 1, 1)
    from_opposite = (hue - 2 * ((own + 1) % 3 - 1)).abs_().sub_(3).abs_()
    return from_opposite.sub_(2).clamp_(-1, 0).mul_(torch.minimum(chroma.mul_(saturation), value)).add_(value)
