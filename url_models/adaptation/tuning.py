"""Methods that adapt a copy of the backbone: tsa and finetune. Batch norm stays frozen in both."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from url_models.adaptation.projection import Centroids
from url_models.adaptation.task import Task
from url_models.backbones.backbone import Backbone
from url_models.errors import UserError
from url_models.progress import progress

_PIXELS_AT_ONCE = 1 << 21  # beyond this, activations are recomputed part by part in the backward pass


def adaptable_convolutions(network: nn.Module) -> list[nn.Conv2d]:
    """The 3×3 convolutions after the first layer that are centred on their input, as a residual block's are."""
    convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d)][1:]
    found = [each for each in convolutions if each.kernel_size == (3, 3) and each.padding in (each.dilation, "same")]
    if not found:
        raise UserError("tsa adapts 3×3 convolutions, and this backbone has none. Use finetune or auto instead.")
    return found


@torch.inference_mode(False)
def tsa(
    backbone: Backbone,
    images: Tensor,
    labels: Tensor,
    classes: int,
    *,
    lr: float = 1.0,
    adapter_lr: float = 0.5,
    steps: int = 40,
) -> tuple[Backbone, Centroids]:
    """Task-specific adapters (Li, Liu and Bilen, CVPR 2022): a 1×1 convolution beside each 3×3 one, and W."""
    tuned = copy.deepcopy(backbone).eval().requires_grad_(False)
    adapters = {each: _near_zero_adapter(each) for each in adaptable_convolutions(tuned.network)}

    def add_adapter(convolution: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        stride, groups = convolution.stride, convolution.groups
        return output + functional.conv2d(inputs[0], adapters[convolution], stride=stride, groups=groups)

    with torch.no_grad():
        weight = torch.eye(tuned(images[:1]).shape[1], device=images.device, requires_grad=True)
    hooks = [convolution.register_forward_hook(add_adapter) for convolution in adapters]
    groups = [{"params": list(adapters.values()), "lr": adapter_lr}, {"params": [weight], "lr": lr}]
    _descend(
        lambda batch: tuned(batch).float() @ weight.T, torch.optim.Adadelta(groups), images, labels, classes, steps
    )
    for hook, (convolution, adapter) in zip(hooks, adapters.items(), strict=True):
        hook.remove()
        convolution.weight[:, :, 1:2, 1:2] += adapter.detach()  # a 1×1 convolution is a 3×3 one's centre
    return tuned, _centroids(tuned, images, labels, classes, weight.detach())


@torch.inference_mode(False)
def finetune(
    backbone: Backbone, images: Tensor, labels: Tensor, classes: int, *, lr: float = 3e-5, steps: int = 40
) -> tuple[Backbone, Centroids]:
    """Adam on every weight, with the loss of pa."""
    if next(backbone.parameters(), None) is None:
        raise UserError("finetune needs a backbone with weights, and this one has none. Use auto instead.")
    tuned = copy.deepcopy(backbone).eval().float().requires_grad_()
    _descend(tuned, torch.optim.Adam(tuned.parameters(), lr), images, labels, classes, steps)
    tuned.requires_grad_(False).zero_grad()
    return tuned, _centroids(tuned, images, labels, classes, None)


def _near_zero_adapter(convolution: nn.Conv2d) -> Tensor:
    identity = nn.init.dirac_(convolution.weight.new_empty((*convolution.weight.shape[:2], 1, 1)), convolution.groups)
    return (1e-4 * identity).requires_grad_()


def _parts(images: Tensor) -> tuple[Tensor, ...]:
    return images.split(max(1, _PIXELS_AT_ONCE // images[0, 0].numel()))


@torch.enable_grad()
def _descend(
    embed: Callable[[Tensor], Tensor],
    optimiser: torch.optim.Optimizer,
    images: Tensor,
    labels: Tensor,
    classes: int,
    steps: int,
) -> None:
    *earlier, last = _parts(images.clone())
    labels = labels.clone()
    for _ in progress(range(steps), "adapting", leave=False):
        features = torch.cat([*(checkpoint(embed, part, use_reentrant=False) for part in earlier), embed(last)])
        logits = Centroids(Task(features, labels, classes).means())(features)
        optimiser.zero_grad()
        functional.cross_entropy(logits, labels).backward()
        optimiser.step()


@torch.no_grad()
def _centroids(tuned: Backbone, images: Tensor, labels: Tensor, classes: int, weight: Tensor | None) -> Centroids:
    features = torch.cat([tuned(part).float() for part in _parts(images)])
    return Centroids(Task(features, labels, classes).means(), weight)
