"""The networks that `train` and `distill` build, and the classifiers on top of them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from url_models.backbones import ARCHITECTURES, meta_dataset
from url_models.backbones.checks import takes_size
from url_models.errors import UserError, first_line, warn


def resnet18() -> nn.Module:
    """The papers' ResNet-18: a 5×5 first convolution, and no max-pool, for 84-pixel images."""
    from torchvision import models

    network: nn.Module = models.resnet18()
    first = nn.Conv2d(3, 64, 5, stride=2, padding=1, bias=False)
    nn.init.kaiming_normal_(first.weight, mode="fan_out", nonlinearity="relu")
    network.conv1, network.maxpool, network.fc = first, nn.Identity(), nn.Identity()
    return network


def conv4() -> nn.Module:
    """Four 3×3 blocks with 128 features at any image size. Pooling precedes the ReLU, which saves work."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 32), (32, 64), (64, 64), (64, 128)):
        pool = nn.MaxPool2d(2, ceil_mode=True) if outputs < 128 else nn.Identity()
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), pool, nn.BatchNorm2d(outputs), nn.ReLU(True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


_BUILDERS = dict(zip(ARCHITECTURES, (resnet18, conv4, meta_dataset.resnet18, meta_dataset.wide_resnet), strict=True))


def build_network(architecture: str, image_size: int | None = None) -> nn.Module:
    """Build an untrained network.

    Args:
        architecture: `"resnet18"` as in the papers, `"conv4"`, `"meta-dataset-resnet18"`, `"wide-resnet"`, or
            `"timm/NAME"`.
        image_size: The input's side, for a network that takes one size only, as a ViT does. By default, the size that
            it was published with.

    Returns:
        A module from (n, 3, h, w) to (n, d).

    Examples:
        >>> import torch, url_models as um
        >>> um.build_network("conv4")(torch.zeros(2, 3, 28, 28)).shape
        torch.Size([2, 128])
    """
    if architecture in ARCHITECTURES:
        return _BUILDERS[architecture]()
    if architecture.startswith("timm/"):
        import timm

        if timm.is_model(name := architecture.removeprefix("timm/")):
            return _from_timm(name, image_size)
    raise UserError(f"Unknown backbone {architecture!r}. Choose {', '.join(ARCHITECTURES)} or timm/NAME.")


def _from_timm(name: str, image_size: int | None) -> nn.Module:
    """Build a timm network as published, wherever that takes the size, since stored checkpoints were built so."""
    import timm

    try:
        network: Any = timm.create_model(name, num_classes=0)
        if image_size and network.pretrained_cfg.get("fixed_input_size") and not takes_size(network, image_size):
            network = timm.create_model(name, num_classes=0, img_size=image_size)
    except (AssertionError, RuntimeError, TypeError, ValueError, ZeroDivisionError) as error:
        sized = f" for images of {image_size} pixels" if image_size else ""
        raise UserError(f"timm can't build {name}{sized}: {first_line(error)}.") from error
    return network  # type: ignore[no-any-return]


def with_synchronised_batch_norm(network: nn.Module) -> nn.Module:
    """Synchronise the batch norms across processes.

    Torch's own conversion would drop whatever a subclass adds, such as the activation in timm's.
    """
    from timm import layers

    if not isinstance(network, nn.modules.batchnorm._BatchNorm):
        for name, child in network.named_children():
            network.add_module(name, with_synchronised_batch_norm(child))
    elif type(network).forward in (nn.BatchNorm2d.forward, layers.BatchNormAct2d.forward):
        return layers.convert_sync_batchnorm(network)  # type: ignore[no-any-return]
    elif not isinstance(network, nn.SyncBatchNorm):
        warn(f"{type(network).__name__} has its own forward, so each process keeps its own batch statistics there.")
    return network


class CosineClassifier(nn.Module):
    """Scaled cosine to one learned direction per class, laid out as in the authors' checkpoints."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, classes) * (2 / classes) ** 0.5)
        self.scale = nn.Parameter(torch.tensor(10.0))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * functional.normalize(features, dim=1) @ functional.normalize(self.weight, dim=0)


CLASSIFIERS = {"linear": nn.Linear, "cosine": CosineClassifier}


def classifier_from(state: dict[str, Tensor]) -> nn.Module:
    """The classifier, of either kind, that has these weights."""
    shape = state["weight"].shape
    classifier = CosineClassifier(shape[0], shape[1]) if "scale" in state else nn.Linear(shape[1], shape[0])
    classifier.load_state_dict(state)
    return classifier
