"""From pixels to a network's input."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from url_models.data.domain import Pixels
from url_models.devices import to_device
from url_models.errors import UserError, some_of

Job = TypeVar("Job")
Loaded = TypeVar("Loaded")
Preprocess = Callable[[Iterable[Pixels]], Tensor]  # images to a (n, 3, h, w) batch

RESIZE_METHODS = {"paper": {"align_corners": True}, "antialias": {"antialias": True}}
_PIXELS_AT_ONCE = 1 << 22
_MOST_ASPECT = 32  # of the sides of an image that a cropping transform is given


def resized_to(batch: Tensor, shape: tuple[int, int], method: str) -> Tensor:
    if shape[1] == 1 < shape[0]:  # torch's antialiased resize gives every row of a single column the first one's value
        return resized_to(batch.mT, (1, shape[0]), method).mT
    return functional.interpolate(batch, shape, None, "bilinear", **RESIZE_METHODS[method])  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Preprocessing:
    """Bilinear resize to a square, then [-1, 1]. `paper` aligns corners and doesn't antialias, as Meta-Dataset."""

    size: int = 84
    resize: str = "paper"
    # For a network that expects other values: (3, 4), each channel's weights for red, green and blue, and its offset.
    colours: tuple[tuple[float, ...], ...] | None = None

    def __call__(self, images: Iterable[Pixels]) -> Tensor:
        return self.recoloured(self.normalise(self.resized(images)))

    def recoloured(self, batch: Tensor) -> Tensor:
        """Map a batch from [-1, 1] to what the network expects."""
        if self.colours is None:
            return batch
        if torch.compiler.is_compiling():  # a constant of the graph, since a CUDA graph can't copy from the host
            table = torch.tensor(self.colours, dtype=batch.dtype, device=batch.device)
        else:
            table = to_device(torch.tensor(self.colours, dtype=batch.dtype), batch.device)
        # As a 1 × 1 convolution, this would take a tenth as long as all of ResNet-18 on a CPU.
        mixed = (table[:, :3] @ batch.flatten(2) + table[:, 3:]).view_as(batch)
        return torch.empty_like(batch).copy_(mixed)  # in the batch's own memory layout

    def resized(self, images: Iterable[Pixels]) -> Tensor:
        """Resize to (n, 3, size, size), on the 0..255 scale.

        Small images of one shape go together, and large ones singly.
        """
        parts = []
        for shape, run in groupby(images, np.shape):
            for group in batched(run, max(1, _PIXELS_AT_ONCE // (shape[0] * shape[1]))):
                batch = torch.from_numpy(np.stack(group)).permute(0, 3, 1, 2).float()
                if shape[:2] != (self.size, self.size):
                    batch = resized_to(batch, (self.size, self.size), self.resize)
                parts.append(batch)
        return torch.cat(parts)

    @staticmethod
    def normalise(batch: Tensor) -> Tensor:
        return batch / 127.5 - 1


@dataclass(frozen=True)
class PillowTransform:
    """A torchvision-style transform of one Pillow image, applied to each."""

    transform: Callable[[Image.Image], Tensor]
    declared: Preprocessing | None = None  # its size and colours, where its makers state them

    def __call__(self, images: Iterable[Pixels]) -> Tensor:
        results = [self.transform(Image.fromarray(self._trimmed(image))) for image in images]
        if odd := [type(result).__name__ for result in results if not isinstance(result, Tensor)]:
            raise UserError(f"The transform must return a tensor, but returned {odd[0]}. End it with ToTensor().")
        if len(shapes := {tuple(result.shape) for result in results}) > 1:
            raise UserError(f"The transform gave tensors of several shapes: {some_of(shapes, 2)}. Make it resize them.")
        return torch.stack(results)

    def _trimmed(self, image: Pixels) -> Pixels:
        """A transform that keeps only a thin image's middle would first enlarge all of it, to gigabytes."""
        short, long = sorted(image.shape[:2])
        cut = (long - _MOST_ASPECT * short) // 2
        if cut <= 0 or not self._keeps_only_the_middle():
            return image
        return image[cut:-cut] if len(image) == long else image[:, cut:-cut]

    def _keeps_only_the_middle(self) -> bool:
        plain = np.zeros((8, 8 * _MOST_ASPECT, 3), np.uint8)
        marked = np.full_like(plain, 255)
        marked[:, 2 * _MOST_ASPECT : 6 * _MOST_ASPECT] = 0
        return torch.equal(*(self.transform(Image.fromarray(image)) for image in (plain, marked)))


def batched(items: Iterable[Job], size: int) -> Iterator[list[Job]]:
    remaining = iter(items)
    for first in remaining:
        yield list(chain([first], islice(remaining, size - 1)))


def prefetched(load: Callable[[Job], Loaded], jobs: Iterable[Job], device: torch.device) -> Iterator[Loaded]:
    """Yield `map(load, jobs)`. Threads keep a few batches ahead of a GPU; on the CPU they would only take its cores."""
    if device.type == "cpu":
        yield from map(load, jobs)
        return
    ahead = min(8, max(2, torch.get_num_threads()))
    with ThreadPoolExecutor(ahead) as pool:
        pending: deque[Future[Loaded]] = deque()
        for job in jobs:
            pending.append(pool.submit(load, job))
            if len(pending) > ahead:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
