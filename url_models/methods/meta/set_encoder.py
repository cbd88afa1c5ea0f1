"""One vector for a whole support set, as CNAPS and FLUTE make it."""

from torch import Tensor, nn
from torch.nn import functional

WIDTH = 64


class _Pool(nn.Module):
    def __init__(self, rounds_up: bool) -> None:
        super().__init__()
        self.rounds_up = rounds_up

    def forward(self, x: Tensor) -> Tensor:
        """An image of under 32 pixels is down to one position before the last of these, and stays so."""
        return functional.max_pool2d(x, 2, ceil_mode=self.rounds_up or min(x.shape[-2:]) < 2)


class SetEncoder(nn.Sequential):
    """Maps (n, 3, h, w) images to one (64,) vector. Its norms always use the set's own moments."""

    def __init__(self, bias: bool = True, rounds_up: bool = False) -> None:
        super().__init__()
        for inputs in (3, WIDTH, WIDTH, WIDTH, WIDTH):
            self.append(nn.Conv2d(inputs, WIDTH, 3, padding=1, bias=bias))
            self.append(nn.BatchNorm2d(WIDTH, track_running_stats=False))
            self.extend([_Pool(rounds_up), nn.ReLU()])  # the same as the other way round, on a quarter of the values

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images).mean((0, 2, 3))  # type: ignore[no-any-return,no-untyped-call]
