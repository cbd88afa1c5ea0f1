"""Copies of a network whose batch norms a method can set for one task. They share its weights, and so its gradients."""

import copy
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from url_models.backbones.backbone import Backbone
from url_models.errors import UserError

Network = TypeVar("Network", bound=nn.Module)
_MOMENTUM = 0.1  # of a batch norm's running moments, as torch has it


def substituted(network: Network, replacements: Mapping[Any, Any]) -> Network:
    """Copy a network, with other modules or tensors in the places of some. All its other tensors are shared."""
    parts = {id(tensor): tensor for tensor in chain(network.parameters(), network.buffers())}
    parts |= {id(old): new for old, new in replacements.items()}
    return network.copy(parts) if isinstance(network, Backbone) else copy.deepcopy(network, parts)  # type: ignore[return-value]


def batch_norms(network: nn.Module, method: str = "", needed: bool = False) -> dict[str, Any]:
    """Return a network's batch norms by name.

    A subclass may do more than normalise, so a network with one is refused.
    """
    found = {
        name: module for name, module in network.named_modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)
    }
    odd = [type(norm).__name__ for norm in found.values() if type(norm) is not nn.BatchNorm2d or not norm.affine]
    if odd or (needed and not found):
        raise UserError(
            f"{method} works on plain BatchNorm2d layers, and this backbone has {odd[0] if odd else 'none'}. "
            "Give a ResNet or conv4, or use a method on features, such as auto."
        )
    return found


class Norm(nn.Module):
    """A batch norm whose scale, shift and moments are plain tensors. Its state dict is laid out as the original's."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    # "kept" uses the two above, and "own" the batch's. "observed" uses the batch's, and keeps them.
    moments: Literal["kept", "own", "observed"] = "kept"

    def __init__(self, original: nn.BatchNorm2d) -> None:
        super().__init__()
        self.eps = original.eps
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            value = getattr(original, name)
            self.register_buffer(name, value.view_as(value) if isinstance(value, nn.Parameter) else value)

    def forward(self, x: Tensor) -> Tensor:
        if self.moments == "own":
            return torch.batch_norm(x, self.weight, self.bias, None, None, True, 0.0, self.eps, True)
        if self.moments == "observed":
            self.running_mean, self.running_var = moments_of(x, (0, 2, 3))
        return self.normalised(x, self.running_mean, self.running_var)

    def normalised(self, x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """The moments are (channels,), or (n, channels)."""
        scale = self.weight * (variance + self.eps).rsqrt()
        return torch.addcmul((self.bias - mean * scale)[..., None, None], x, scale[..., None, None])


def moments_of(x: Tensor, dimensions: tuple[int, ...], unbiased: bool = False) -> tuple[Tensor, Tensor]:
    """Mean and variance. The variance of one value is 0, even unbiased."""
    x = x.float() if x.element_size() < 4 else x
    mean = x.mean(dimensions, keepdim=True)
    count = x.numel() // mean.numel()
    return mean.squeeze(dimensions), (x - mean).square().sum(dimensions) / max(1, count - unbiased)


def with_norms(network: Network, kind: Callable[[Any], Norm] = Norm, moments: Any = "kept") -> Network:
    """Return a copy with each batch norm replaced by a `kind` of it."""
    changed = substituted(network, {norm: kind(norm) for norm in batch_norms(network).values()})
    use_moments(changed, moments)
    return changed


def norms_of(network: nn.Module) -> list[Norm]:
    return [module for module in network.modules() if isinstance(module, Norm)]


def use_moments(network: nn.Module, moments: Any) -> None:
    for norm in norms_of(network):
        norm.moments = moments


def observe(network: nn.Module, images: Tensor) -> Tensor:
    """The images' features. From then on, the network normalises by their moments."""
    use_moments(network, "observed")
    features: Tensor = network(images.clone())
    use_moments(network, "kept")
    return features


@torch.no_grad()
def follow_moments(backbone: Backbone, observed: Backbone) -> None:
    """Keep the running moments of a backbone in training up to date, so that the heads on features can use it too."""
    for original, norm in zip(batch_norms(backbone).values(), norms_of(observed), strict=True):
        if original.training and original.track_running_stats:
            original.running_mean.lerp_(norm.running_mean, _MOMENTUM)
            original.running_var.lerp_(norm.running_var, _MOMENTUM)
