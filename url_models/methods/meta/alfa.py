"""`alfa`: Proto-MAML whose inner rates and decays are generated at each step (Baik et al. 2020).

The release has no code for that pairing. Here the head's two tensors are among those that the rule updates.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from url_models.backbones.backbone import Backbone
from url_models.methods.meta import meta_dataset
from url_models.methods.meta.proto_maml import InnerSteps, ProtoMaml, Weights
from url_models.methods.scorers import Linear

_NORMS = nn.modules.batchnorm._BatchNorm | nn.LayerNorm | nn.GroupNorm


class Rule(nn.Module):
    """θ ← (1 − b·B)·θ − a·A·gradient, with a and b generated from the means of all the tensors and their gradients."""

    def __init__(self, tensors: int, steps: int, lr: float) -> None:
        super().__init__()
        self.generator = nn.Sequential(
            nn.Linear(2 * tensors, 2 * tensors), nn.ReLU(), nn.Linear(2 * tensors, 2 * tensors)
        )
        self.rates = nn.Parameter(torch.full((tensors, steps), lr))  # A
        self.decays = nn.Parameter(torch.full((tensors, steps), 5e-6))  # B

    def forward(self, weights: Weights, gradients: Weights, step: int) -> Weights:
        means = [*(weight.mean() for weight in weights), *(gradient.detach().mean() for gradient in gradients)]
        a, b = self.generator(torch.stack(means)).chunk(2)
        parts = zip(weights, gradients, a * self.rates[:, step], b * self.decays[:, step], strict=True)
        return [(1 - decay) * weight - rate * gradient for weight, gradient, rate, decay in parts]


class Alfa(InnerSteps):
    name = "alfa"
    fixed_by_training = ("steps", "lr")
    training: ClassVar = meta_dataset.SMALL_DATA
    steps: int = 2
    second_order: bool = False

    def adapted_weights(self, backbone: Backbone) -> Weights:
        of_norms = {
            weight for module in backbone.modules() if isinstance(module, _NORMS) for weight in module.parameters()
        }
        return [weight for weight in backbone.parameters() if weight not in of_norms]

    def new_state(self, backbones: Sequence[Backbone]) -> nn.Module:
        return Rule(len(self.adapted_weights(backbones[0])) + 2, self.steps, self.lr)

    def update(self, weights: Weights, gradients: Weights, step: int) -> Weights:
        return self.state(weights, gradients, step)  # type: ignore[no-any-return]

    def tune(self, backbone: Backbone, images: Tensor, labels: Tensor, classes: int) -> tuple[Backbone, Linear]:
        return self.after_steps(backbone, images, labels, classes, self.steps, self.second_order)

    def decays(self, weight: Tensor) -> bool:
        return super().decays(weight) and all(weight is not own for own in self.state.parameters())

    def paper_training(self, domains: Sequence[str]) -> dict[str, Any]:
        """Proto-MAML's, with as many inner steps in training as at test."""
        settings = ProtoMaml().paper_training(domains)
        return settings | {"options": {"lr": settings["options"]["lr"], "steps": 6}}
