"""What Meta-Dataset's learners share (Triantafillou et al. 2020): their optimiser and their training."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from url_models.backbones.backbone import Backbone
from url_models.methods.base import Method
from url_models.methods.meta.norms import batch_norms
from url_models.presets import IMAGENET

SMALL_DATA = {
    "optimiser": "adam",
    "lr": 3e-3,
    "steps": 1000,
    "tasks": 1,
    "max_ways": 20,
    "max_support": 60,
    "max_queries": 3,
    "validate_every": 500,
    "val_episodes": 10,
}


class TensorFlowAdam(torch.optim.Adam):
    """Adam that adds ε to √v before the bias correction. Torch adds it after, so it needs ε over that correction."""

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            group["steps_taken"] = group.get("steps_taken", 0) + 1
            group["eps"] = 1e-8 / (1 - group["betas"][1] ** group["steps_taken"]) ** 0.5
        return super().step(closure)


class MetaDatasetLearner(Method):
    trains_backbone = needs_images = True

    def require_suitable(self, backbones: Sequence[Backbone]) -> None:
        super().require_suitable(backbones)
        if self.needs_images:
            batch_norms(backbones[0], self.name)

    def decays(self, weight: Tensor) -> bool:
        """Decay only convolution kernels and linear weights."""
        return weight.ndim > 1


def paper_training(domains: Sequence[str], lr: float, decay: float, decay_every: int, w: float) -> dict[str, Any]:
    """Return Meta-Dataset's settings.

    Their decay adds w·Σθ² to the loss, which is torch's 2w. They validate on ImageNet alone, if it is there.
    """
    return {
        "backbone": "meta-dataset-resnet18",
        "image_size": 126,
        "resize": "paper",
        "augment": False,
        "optimiser": "tensorflow-adam",
        "schedule": "constant",
        "lr": lr,
        "decay": decay,
        "decay_every": decay_every,
        "weight_decay": 2 * w,
        "steps": 75_000,
        "tasks": 1,
        "max_ways": 50,
        "max_support": 500,
        "max_queries": 10,
        "validate_every": 500,
        "val_episodes": 600,
        "domains": {name: {"validate": name == IMAGENET or IMAGENET not in domains} for name in domains},
    }
