"""`finetune-linear`: Meta-Dataset's Finetune baseline (Triantafillou et al. 2020). A new linear head for each task."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from url_models.backbones.backbone import Backbone
from url_models.methods.base import EvaluationSetting
from url_models.methods.meta import meta_dataset
from url_models.methods.meta.meta_dataset import TensorFlowAdam
from url_models.methods.meta.norms import observe, with_norms
from url_models.methods.scorers import Linear
from url_models.methods.task import Lesson, widened
from url_models.progress import progress


def first_directions(classes: int, width: int) -> Tensor:
    """Return a head's first directions: the same for every task, so that a result depends on the task alone."""
    return 0.05 * torch.randn(classes, width, generator=torch.Generator().manual_seed(0), device="cpu")


class NormalisedHead(nn.Module):
    """A linear head with weight normalisation: g_c · (V_c / ‖V_c‖) · x + b_c."""

    def __init__(self, directions: Tensor) -> None:
        super().__init__()
        self.directions = nn.Parameter(directions)
        self.gains = nn.Parameter(directions.new_ones(len(directions)))
        self.bias = nn.Parameter(directions.new_zeros(len(directions)))

    def linear(self) -> Linear:
        return Linear(self.gains[:, None] * functional.normalize(self.directions), self.bias.clone())


class FinetuneLinear(meta_dataset.MetaDatasetLearner):
    name = "finetune-linear"
    draws = "batches"
    _tests_with_state = False  # its head over all the training classes serves only in training
    training: ClassVar = {**meta_dataset.SMALL_DATA, "tasks": 0, "batch_size": 32, "val_episodes": 3}
    steps: int = 25
    lr: float = 0.03
    backbone_lr: float = 3e-4
    query_moments: Literal["support", "own"] = "support"  # with their own, a query's label depends on the others

    @property
    def sees_queries_together(self) -> bool:  # type: ignore[override]
        return self.query_moments == "own"

    def tune(self, backbone: Backbone, images: Tensor, labels: Tensor, classes: int) -> tuple[Backbone, Linear]:
        with torch.no_grad():
            features = widened(backbone(images[:2].clone()))
        head = NormalisedHead(first_directions(classes, features.shape[1]).to(features))
        groups: list[Any] = [
            {"params": list(head.parameters())},
            {"params": list(backbone.parameters()), "lr": self.backbone_lr},
        ]
        optimiser = TensorFlowAdam(groups, self.lr)
        with torch.enable_grad():
            learning = with_norms(backbone.requires_grad_(), moments="own")
            for _ in progress(range(self.steps), "adapting", leave=False):
                logits = head.linear()(widened(learning(images.clone())))
                functional.cross_entropy(logits, labels, reduction="sum").backward()
                optimiser.step()
                optimiser.zero_grad()
        tuned = self.blank_tuned(backbone.requires_grad_(False))
        if self.query_moments == "support":
            observe(tuned, images)
        return tuned, head.requires_grad_(False).linear()

    def blank_tuned(self, backbone: Backbone) -> Backbone:
        return with_norms(
            backbone.copy().requires_grad_(False), moments="own" if self.query_moments == "own" else "kept"
        )

    def new_state(self, backbones: Sequence[Backbone]) -> nn.Module:
        return NormalisedHead(0.05 * torch.randn(sum(self.domains.values()), backbones[0].width()))

    @torch.no_grad()
    def begin(self, backbone: Backbone, first: Lesson) -> None:
        """Standardise the first batch's logits."""
        logits = self.state.linear()(backbone(first.support.clone()).float())
        self.state.gains.copy_((logits.var(0, correction=0) + 1e-10).rsqrt())
        self.state.bias.copy_(-logits.mean(0) * self.state.gains)

    def episode_loss(self, backbone: Backbone, episode: Lesson) -> Tensor:
        first_class = [0, *accumulate(self.domains.values())][episode.domain]
        logits = self.state.linear()(widened(backbone(episode.support)))
        return functional.cross_entropy(logits, first_class + episode.labels)

    def decays(self, weight: Tensor) -> bool:
        return super().decays(weight) and weight is not self.state.directions

    def paper_options(self, setting: EvaluationSetting | None = None) -> dict[str, Any]:
        return {"steps": 200, "lr": 0.01, "backbone_lr": 0.01, "query_moments": "own"}

    def paper_training(self, domains: Sequence[str]) -> dict[str, Any]:
        own = {"backbone": "wide-resnet", "image_size": 84, "batch_size": 256, "options": self.paper_options()}
        return meta_dataset.paper_training(domains, 2.7e-3, 1, 1, 2.27e-5) | own
