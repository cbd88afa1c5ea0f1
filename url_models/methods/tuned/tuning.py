"""Gradient steps on a copy of the backbone, with its batch norm frozen.

A network may change its input in place, so each pass gets a copy of the images.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from url_models.backbones.backbone import Backbone
from url_models.backbones.checks import no_gradient
from url_models.errors import UserError
from url_models.methods.scorers import Centroids
from url_models.methods.task import Task, widened
from url_models.methods.tuned.descent import InPieces, descend

SupportLoss = Callable[[Task], Tensor]
_VALUES_AT_ONCE = 3 << 21  # of the input to a pass with no gradient


def adaptable_convolutions(network: nn.Module, method: str = "tsa") -> dict[str, nn.Conv2d]:
    """The 3×3 convolutions after the first layer that are centred on their input, as a residual block's are."""
    convolutions = [(name, module) for name, module in network.named_modules() if isinstance(module, nn.Conv2d)][1:]
    found = {
        name: convolution
        for name, convolution in convolutions
        # A weight that is computed from others, as under weight_norm, could not keep its adapter.
        if convolution.kernel_size == (3, 3)
        and convolution.padding in (convolution.dilation, "same")
        and "weight" in convolution._parameters
    }
    if not found:
        raise UserError(f"{method} adapts 3×3 convolutions, and this backbone has none. Use finetune or auto instead.")
    return found


def centroid_loss(task: Task) -> Tensor:
    return functional.cross_entropy(Centroids(task.means())(task.features), task.labels)


@torch.no_grad()
def identity_for(backbone: Backbone, images: Tensor) -> Tensor:
    """Return the identity matrix on the backbone's features."""
    features = widened(backbone(images[:1].clone()))
    return torch.eye(features.shape[1], dtype=features.dtype, device=features.device)


def train_adapters(
    tuned: Backbone,
    convolutions: dict[str, nn.Conv2d],
    optimiser_of: Callable[[list[Tensor]], torch.optim.Optimizer],
    support: tuple[Tensor, Tensor, int],
    steps: int,
    head: Callable[[Tensor], Tensor] = lambda features: features,
    loss: SupportLoss = centroid_loss,
) -> Tensor | None:
    """Train a 1×1 convolution beside each of these 3×3 ones, and add it to their weights. Returns each step's loss."""
    adapters = {name: _near_zero_adapter(convolution) for name, convolution in convolutions.items()}
    # A 1×1 convolution is a 3×3 one's centre. Beside a plain convolution it is cheaper to train apart. Any other kind
    # may do more with its weight, such as standardise it, so there the adapter joins the weight from the start.
    apart = {
        convolution: adapters[name] for name, convolution in convolutions.items() if type(convolution) is nn.Conv2d
    }

    def add_adapter(convolution: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        stride, groups = convolution.stride, convolution.groups
        return output + functional.conv2d(inputs[0], apart[convolution], stride=stride, groups=groups)

    def joined(name: str) -> Tensor:
        return convolutions[name].weight + functional.pad(adapters[name], (1, 1, 1, 1))

    def embed(batch: Tensor) -> Tensor:
        weights = {
            f"{name}.weight": joined(name) for name, convolution in convolutions.items() if convolution not in apart
        }
        features = torch.func.functional_call(tuned, weights, (batch.clone(),))
        if torch.is_grad_enabled() and not features.requires_grad:
            raise no_gradient("tsa")
        return head(widened(features))

    hooks = [convolution.register_forward_hook(add_adapter, prepend=True) for convolution in apart]
    images, labels, classes = support
    features = InPieces(embed, images)
    losses = descend(lambda: loss(Task(features(images), labels, classes)), optimiser_of([*adapters.values()]), steps)
    for hook in hooks:
        hook.remove()
    for name, convolution in convolutions.items():
        convolution.weight.copy_(joined(name).detach())
    return losses


def _near_zero_adapter(convolution: nn.Conv2d) -> Tensor:
    identity = nn.init.dirac_(convolution.weight.new_empty((*convolution.weight.shape[:2], 1, 1)), convolution.groups)
    return (1e-4 * identity).requires_grad_()


@torch.no_grad()
def features_of(network: nn.Module, inputs: Tensor) -> Tensor:
    at_once = max(1, _VALUES_AT_ONCE // inputs[0].numel())
    return torch.cat([widened(network(part.clone())) for part in inputs.split(at_once)])


def class_means(tuned: Backbone, images: Tensor, labels: Tensor, classes: int) -> Tensor:
    return Task(features_of(tuned, images), labels, classes).means()
