"""The networks of Meta-Dataset's learners (Triantafillou et al. 2020), with its initial weights."""

from collections import OrderedDict

from torch import Tensor, nn
from torch.nn import functional


class _ToOddSide(nn.Module):
    """Resizes a side s to 32·⌈s/32⌉ + 1, at which TensorFlow's padding is the same on both sides of every layer."""

    def forward(self, images: Tensor) -> Tensor:
        sides = [32 * -(-side // 32) + 1 for side in images.shape[-2:]]
        return functional.interpolate(images, sides, mode="bilinear", align_corners=True)


def resnet18() -> nn.Module:
    """Build torchvision's ResNet-18, with a convolution and a norm on the first block's shortcut too."""
    from torchvision import models

    body = models.resnet18()
    body.layer1[0].downsample = nn.Sequential(nn.Conv2d(64, 64, 1, bias=False), nn.BatchNorm2d(64))
    body.fc = nn.Identity()
    return _initialised(nn.Sequential(OrderedDict(resize=_ToOddSide(), body=body)))


class _WideBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), nn.Conv2d(inputs, width, 3, stride, bias=False)
        self.bn2, self.conv2 = nn.BatchNorm2d(width), nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.shortcut = nn.Conv2d(inputs, width, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(x).relu()
        # At stride 2, TensorFlow pads an even side at its end only.
        top, left = (int(self.conv1.stride[0] == 1 or side % 2 == 1) for side in x.shape[-2:])
        main = self.conv2(self.bn2(self.conv1(functional.pad(x, (left, 1, top, 1)))).relu())
        return main + self.shortcut(x)  # type: ignore[no-any-return]


def wide_resnet() -> nn.Module:
    """Build Meta-Dataset's wide ResNet, which has 128 features."""
    layers: list[nn.Module] = [nn.Conv2d(3, 16, 3, padding=1, bias=False)]
    for inputs, width, stride in ((16, 32, 1), (32, 64, 2), (64, 128, 2)):
        layers += [_WideBlock(inputs, width, stride), _WideBlock(width, width, 1)]
    return _initialised(nn.Sequential(*layers, nn.BatchNorm2d(128), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()))


def _initialised(network: nn.Module) -> nn.Module:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.trunc_normal_(layer.weight, std=0.1, a=-0.2, b=0.2)
    return network
