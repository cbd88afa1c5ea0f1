"""`finetune`: Adam on every weight of the backbone, with the loss of pa."""

from collections.abc import Sequence

import torch
from torch import Tensor

from url_models.backbones.backbone import Backbone
from url_models.backbones.checks import require_gradient
from url_models.errors import UserError
from url_models.methods.base import Method
from url_models.methods.scorers import Centroids
from url_models.methods.tuned import tuning


class Finetune(Method):
    name = "finetune"
    needs_images = True
    lr: float = 3e-5
    steps: int = 40

    def require_suitable(self, backbones: Sequence[Backbone]) -> None:
        super().require_suitable(backbones)
        if next(backbones[0].parameters(), None) is None:
            raise UserError("finetune needs a backbone with weights, and this one has none. Use auto instead.")

    def tune(self, backbone: Backbone, images: Tensor, labels: Tensor, classes: int) -> tuple[Backbone, Centroids]:
        tuned, support = backbone.float().requires_grad_(), (images, labels, classes)
        require_gradient(tuned, images[:1], self.name)
        losses = tuning.train_weights(tuned, torch.optim.Adam(tuned.parameters(), self.lr), support, self.steps)
        tuned.requires_grad_(False).zero_grad()
        return tuned, Centroids(tuning.class_means(tuned, *support), None, losses)
