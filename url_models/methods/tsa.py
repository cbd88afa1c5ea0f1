"""`tsa`: task-specific adapters (Li, Liu and Bilen, CVPR 2022). A 1×1 convolution beside each 3×3 one, and W."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from url_models.adaptation import tuning
from url_models.adaptation.method import Method, Trial
from url_models.adaptation.projection import Centroids
from url_models.backbones.backbone import Backbone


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
        return tuning.tsa(backbone, images, labels, classes, self.lr, self.adapter_lr, self.steps)

    def paper_options(self, trial: Trial) -> dict[str, Any]:
        return {"lr": 0.1, "adapter_lr": 0.05} if trial.seen else {"lr": 1.0, "adapter_lr": 0.5}
