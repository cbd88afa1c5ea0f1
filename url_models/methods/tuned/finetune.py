"""`finetune`: Adam on every weight of the backbone, with the loss of pa."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from url_models.backbones.backbone import Backbone
from url_models.backbones.checks import require_gradient
from url_models.errors import UserError
from url_models.methods.base import Method
from url_models.methods.scorers import Centroids
from url_models.methods.task import Task
from url_models.methods.tuned import tuning
from url_models.methods.tuned.descent import InPieces, descend
from url_models.methods.tuned.distortions import Distortions


class Finetune(Method):
    name = "finetune"
    needs_images = True
    lr: float = 3e-5
    steps: int = 40
    views: bool = False  # classify `lora`'s views by the plain images' centroids, as PMF does (Hu et al. 2022)

    def require_suitable(self, backbones: Sequence[Backbone]) -> None:
        super().require_suitable(backbones)
        if next(backbones[0].parameters(), None) is None:
            raise UserError("finetune needs a backbone with weights, and this one has none. Use auto instead.")

    def tune(self, backbone: Backbone, images: Tensor, labels: Tensor, classes: int) -> tuple[Backbone, Centroids]:
        tuned = backbone.float().requires_grad_()
        require_gradient(tuned, images[:1], self.name)
        features = InPieces(lambda batch: tuned(batch.clone()), images)
        new_views = Distortions(tuned.preprocess, images) if self.views else None

        def loss() -> Tensor:
            if new_views is None:
                return tuning.centroid_loss(Task(features(images), labels, classes))
            plain, distorted = features(torch.cat([images, new_views()])).chunk(2)
            return functional.cross_entropy(Centroids(Task(plain, labels, classes).means())(distorted), labels)

        losses = descend(loss, torch.optim.Adam(tuned.parameters(), self.lr), self.steps)
        tuned.requires_grad_(False).zero_grad()
        return tuned, Centroids(tuning.class_means(tuned, images, labels, classes), None, losses)
