"""`copa-tsa`: CoPA's two matrices and loss, with `tsa`'s adapters (Tian et al. 2024)."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import fastkernels as fk
from url_models.backbones.backbone import Backbone
from url_models.methods.base import EvaluationSetting, Method
from url_models.methods.heads.copa import TwoProjections
from url_models.methods.task import Task
from url_models.methods.tuned import tuning


class CopaTsa(Method):
    name = "copa-tsa"
    needs_images = True
    lr: float = 1e-3
    adapter_lr: float = 1e-4
    weight_decay: float = 0.1
    steps: int = 40

    def _convolutions(self, backbone: Backbone) -> dict[str, nn.Conv2d]:
        """Return the convolutions of a ResNet's two middle stages, or all of another network's."""
        found = tuning.adaptable_convolutions(backbone, self.name)
        return {name: convolution for name, convolution in found.items() if re.search(r"\.layer[23]\.", name)} or found

    def require_suitable(self, backbones: Sequence[Backbone]) -> None:
        super().require_suitable(backbones)
        self._convolutions(backbones[0])

    @torch.enable_grad()
    def tune(self, backbone: Backbone, images: Tensor, labels: Tensor, classes: int) -> tuple[Backbone, TwoProjections]:
        weights = tuning.identity_for(backbone, images).repeat(2, 1, 1).requires_grad_()

        def optimiser(adapters: list[Tensor]) -> torch.optim.Optimizer:
            groups = [{"params": adapters, "lr": self.adapter_lr}, {"params": [weights], "lr": self.lr}]
            return torch.optim.Adam(groups, weight_decay=self.weight_decay)

        def loss(task: Task) -> Tensor:
            return fk.copa_loss(task.features, task.labels, weights)

        support = images, labels, classes
        losses = tuning.train_adapters(
            backbone, self._convolutions(backbone), optimiser, support, self.steps, loss=loss
        )
        return backbone, TwoProjections(tuning.class_means(backbone, *support), weights.detach(), losses)

    def paper_options(self, setting: EvaluationSetting) -> dict[str, Any]:
        is_far = setting.domain in ("traffic_sign", "mnist", "cifar10", "cifar100")
        lr, adapter_lr = (5e-3, 2.5e-3) if is_far else (1e-3, 1e-4)
        slower = 10 if setting.shots == 1 else 1
        decay = 0.0 if setting.domain in ("traffic_sign", "mnist") else 0.1
        return {"lr": lr / slower, "adapter_lr": adapter_lr / slower, "weight_decay": decay}
