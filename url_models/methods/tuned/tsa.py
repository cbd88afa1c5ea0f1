"""`tsa`: task-specific adapters (Li, Liu and Bilen, CVPR 2022). A 1×1 convolution beside each 3×3 one, and W."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from url_models.backbones.backbone import Backbone
from url_models.methods.base import EvaluationSetting, Method
from url_models.methods.scorers import Centroids
from url_models.methods.tuned import tuning


class Tsa(Method):
    name = "tsa"
    needs_images = True
    lr: float = 1.0
    adapter_lr: float = 0.5
    steps: int = 40

    def require_suitable(self, backbones: Sequence[Backbone]) -> None:
        super().require_suitable(backbones)
        tuning.adaptable_convolutions(backbones[0].network)

    def tune(self, backbone: Backbone, images: Tensor, labels: Tensor, classes: int) -> tuple[Backbone, Centroids]:
        """Train the adapters and a matrix W, by Adadelta on the loss of pa."""
        weight, support = tuning.identity_for(backbone, images).requires_grad_(), (images, labels, classes)

        def optimiser(adapters: list[Tensor]) -> torch.optim.Optimizer:
            groups = [{"params": adapters, "lr": self.adapter_lr}, {"params": [weight], "lr": self.lr}]
            return torch.optim.Adadelta(groups)

        convolutions = tuning.adaptable_convolutions(backbone)
        losses = tuning.train_adapters(backbone, convolutions, optimiser, support, self.steps, lambda x: x @ weight.T)
        return backbone, Centroids(tuning.class_means(backbone, *support), weight.detach(), losses)

    def paper_options(self, setting: EvaluationSetting) -> dict[str, Any]:
        return {"lr": 0.1, "adapter_lr": 0.05} if setting.seen else {"lr": 1.0, "adapter_lr": 0.5}
