"""Methods that adapt a copy of the backbone: tsa and finetune. Batch norm stays frozen in both.

A network may change its input in place, so each pass gets a copy of the images.
"""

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
from url_models.backbones.checks import no_gradient, require_gradient
from url_models.errors import UserError
from url_models.progress import progress

_PIXELS_AT_ONCE = 1 << 21  # beyond this, activations are recomputed part by part in the backward pass


def adaptable_convolutions(network: nn.Module) -> dict[str, nn.Conv2d]:
    """The 3×3 convolutions after the first layer that are centred on their input, as a residual block's are."""
    convolutions = [(name, each) for name, each in network.named_modules() if isinstance(each, nn.Conv2d)][1:]
    found = {
        name: each
        for name, each in convolutions
        # A weight that is computed from others, as under weight_norm, could not keep its adapter.
        if each.kernel_size == (3, 3) and each.padding in (each.dilation, "same") and "weight" in each._parameters
    }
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
    convolutions = adaptable_convolutions(tuned)
    adapters = {name: _near_zero_adapter(each) for name, each in convolutions.items()}
    # A 1×1 convolution is a 3×3 one's centre. Beside a plain convolution it is cheaper to train apart. Any other kind
    # may do more with its weight, such as standardise it, so there the adapter joins the weight from the start.
    apart = {each: adapters[name] for name, each in convolutions.items() if type(each) is nn.Conv2d}

    def add_adapter(convolution: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        stride, groups = convolution.stride, convolution.groups
        return output + functional.conv2d(inputs[0], apart[convolution], stride=stride, groups=groups)

    def joined(name: str) -> Tensor:
        return convolutions[name].weight + functional.pad(adapters[name], (1, 1, 1, 1))

    def embed(batch: Tensor) -> Tensor:
        weights = {f"{name}.weight": joined(name) for name, each in convolutions.items() if each not in apart}
        features = torch.func.functional_call(tuned, weights, (batch.clone(),))
        if torch.is_grad_enabled() and not features.requires_grad:
            raise no_gradient("tsa")
        return features.float() @ weight.T  # type: ignore[no-any-return]

    with torch.no_grad():
        weight = torch.eye(tuned(images[:1].clone()).shape[1], device=images.device, requires_grad=True)
    hooks = [convolution.register_forward_hook(add_adapter, prepend=True) for convolution in apart]
    groups = [{"params": list(adapters.values()), "lr": adapter_lr}, {"params": [weight], "lr": lr}]
    losses = _descend(embed, torch.optim.Adadelta(groups), images, labels, classes, steps)
    for hook in hooks:
        hook.remove()
    for name, convolution in convolutions.items():
        convolution.weight.copy_(joined(name).detach())
    return tuned, Centroids(_means(tuned, images, labels, classes), weight.detach(), losses)


@torch.inference_mode(False)
def finetune(
    backbone: Backbone, images: Tensor, labels: Tensor, classes: int, *, lr: float = 3e-5, steps: int = 40
) -> tuple[Backbone, Centroids]:
    """Adam on every weight, with the loss of pa."""
    if next(backbone.parameters(), None) is None:
        raise UserError("finetune needs a backbone with weights, and this one has none. Use auto instead.")
    tuned = copy.deepcopy(backbone).eval().float().requires_grad_()
    require_gradient(tuned, images[:1], "finetune")
    optimiser = torch.optim.Adam(tuned.parameters(), lr)
    losses = _descend(lambda batch: tuned(batch.clone()), optimiser, images, labels, classes, steps)
    tuned.requires_grad_(False).zero_grad()
    return tuned, Centroids(_means(tuned, images, labels, classes), None, losses)


def _near_zero_adapter(convolution: nn.Conv2d) -> Tensor:
    identity = nn.init.dirac_(convolution.weight.new_empty((*convolution.weight.shape[:2], 1, 1)), convolution.groups)
    return (1e-4 * identity).requires_grad_()


def _parts(images: Tensor) -> tuple[Tensor, ...]:
    return images.split(max(1, _PIXELS_AT_ONCE // (images[0].numel() // 3)))


@torch.enable_grad()
def _descend(
    embed: Callable[[Tensor], Tensor],
    optimiser: torch.optim.Optimizer,
    images: Tensor,
    labels: Tensor,
    classes: int,
    steps: int,
) -> Tensor | None:
    """The loss before each step."""
    *earlier, last = _parts(images.clone())
    labels = labels.clone()
    losses = []
    for _ in progress(range(steps), "adapting", leave=False):
        features = torch.cat([*(checkpoint(embed, part, use_reentrant=False) for part in earlier), embed(last)])
        logits = Centroids(Task(features, labels, classes).means())(features)
        optimiser.zero_grad()
        (loss := functional.cross_entropy(logits, labels)).backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses) if losses else None


@torch.no_grad()
def _means(tuned: Backbone, images: Tensor, labels: Tensor, classes: int) -> Tensor:
    features = torch.cat([tuned(part.clone()).float() for part in _parts(images)])
    return Task(features, labels, classes).means()
