"""Random views of a preprocessed support set, on its device. There are no flips, which would change some classes."""

import torch
from torch import Tensor
from torch.nn import functional

from url_models.backbones.inputs import as_preprocessing
from url_models.data.preprocessing import Preprocess
from url_models.devices import to_device

# The most by which each may change. A side, and the range of a colour, are both 2.
_SCALE, _SHIFT = 0.25, 0.5
_SATURATION, _CONTRAST, _BRIGHTNESS = 0.8, 0.4, 0.4


class Distortions:
    """Each call gives a new view of each image. The views are the same on every device, and in every run.

    Colours change only where the preprocessing's own change of them can be undone. Input that is not a batch of
    pictures, such as SigLIP 2's patches, stays as it is.
    """

    def __init__(self, preprocess: Preprocess, images: Tensor) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.preprocessing = as_preprocessing(preprocess) if images.shape[1:2] == (3,) else None
        self.images = images
        if self.preprocessing and self.preprocessing.colours:
            table = torch.tensor(self.preprocessing.colours, device="cpu")
            undo, offset = (to_device(part, images.device) for part in (table[:, :3].pinverse(), table[:, 3:]))
            self.images = (undo @ (images.flatten(2).float() - offset)).view(images.shape)  # in [−1, 1]

    def __call__(self) -> Tensor:
        if self.images.ndim != 4:
            return self.images
        draws = 2 * torch.rand(6, len(self.images), generator=self.generator, device="cpu") - 1
        draws = to_device(draws, self.images.device)
        views = _moved(self.images.float(), *draws[:3])
        if self.preprocessing is None:
            return views
        return self.preprocessing.recoloured(_jittered(views, *draws[3:, :, None, None, None]))


def _moved(images: Tensor, scale: Tensor, across: Tensor, down: Tensor) -> Tensor:
    gain, zero = 1 + _SCALE * scale, torch.zeros_like(scale)
    maps = torch.stack([gain, zero, _SHIFT * across, zero, gain, _SHIFT * down], 1).view(-1, 2, 3)
    grid = functional.affine_grid(maps, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _jittered(images: Tensor, saturation: Tensor, contrast: Tensor, brightness: Tensor) -> Tensor:
    images = images.mean(1, keepdim=True).lerp(images, 1 + _SATURATION * saturation)
    images = images.mean((1, 2, 3), keepdim=True).lerp(images, 1 + _CONTRAST * contrast)
    return images.add_(_BRIGHTNESS * brightness).clamp_(-1, 1)
