"""`flute`: shared kernels, norms for each domain, and a blend of those for each task (Triantafillou et al. 2021).

The paper trains the Blender after the template. They share no weight, so here it learns from the run's first steps.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from url_models.backbones.backbone import Backbone
from url_models.methods.base import Scheduled
from url_models.methods.meta import meta_dataset
from url_models.methods.meta.meta_dataset import TensorFlowAdam
from url_models.methods.meta.norms import batch_norms, norms_of, observe, substituted, with_norms
from url_models.methods.meta.set_encoder import WIDTH, SetEncoder
from url_models.methods.task import Lesson, Scorer, Task, widened
from url_models.presets import half_from_imagenet

_BLENDER_RATE, _BLENDER_DECAY = 1e-3, 7e-4


@dataclass
class Cosines(Scorer, kind="cosines"):
    """The cosine to each class's mean, with no temperature."""

    means: Tensor

    def __call__(self, query: Tensor) -> Tensor:
        return functional.normalize(query) @ functional.normalize(self.means).T


class _Template(nn.Module):
    def __init__(self, backbone: Backbone, classes: Sequence[int]) -> None:
        super().__init__()
        norms, width = batch_norms(backbone).values(), backbone.width()
        # For each norm, (domains, channels).
        self.scales = nn.ParameterList(norm.weight.detach().repeat(len(classes), 1) for norm in norms)
        self.shifts = nn.ParameterList(norm.bias.detach().repeat(len(classes), 1) for norm in norms)
        self.blender = nn.Sequential(SetEncoder(bias=False, rounds_up=True), nn.Linear(WIDTH, len(classes)))
        self.directions = nn.ParameterList(0.1 * torch.randn(count, width) for count in classes)
        self.sharpness = nn.Parameter(torch.tensor(10.0))


def _distance_from_identity(scales: Sequence[Tensor], shifts: Sequence[Tensor]) -> Any:
    return sum((scale - 1).square().sum() for scale in scales) + sum(shift.square().sum() for shift in shifts)


class Flute(meta_dataset.MetaDatasetLearner):
    name = "flute"
    draws = "batches"
    training: ClassVar = {"steps": 1000, "weight_decay": 1.4e-3, "batch_size": 32, "val_episodes": 10}
    steps: int = 6
    lr: float = 0.005
    norm_decay: float = 1e-4
    blender_steps: int = 300
    _own_domain: int | None = None  # in validation, the one whose norms are used as they are

    def require_suitable(self, backbones: Sequence[Backbone]) -> None:
        super().require_suitable(backbones)
        batch_norms(backbones[0], self.name, needed=True)

    def new_state(self, backbones: Sequence[Backbone]) -> nn.Module:
        return _Template(backbones[0], list(self.domains.values()))

    def tune(self, backbone: Backbone, images: Tensor, labels: Tensor, classes: int) -> tuple[Backbone, Cosines]:
        tuned, learned = with_norms(backbone, moments="own"), []
        blend = self.state.blender(images).softmax(0)
        if self._own_domain is not None:
            blend = torch.eye(len(blend)).to(blend)[self._own_domain]
        for norm, scales, shifts in zip(norms_of(tuned), self.state.scales, self.state.shifts, strict=True):
            norm.weight, norm.bias = ((blend @ table).detach().requires_grad_() for table in (scales, shifts))
            learned += [norm.weight, norm.bias]
        optimiser = TensorFlowAdam(learned, self.lr)
        for _ in range(self.steps if self._own_domain is None else 0):
            with torch.enable_grad():
                task = Task(widened(tuned(images.clone())), labels, classes)
                functional.cross_entropy(Cosines(task.means())(task.features), labels, reduction="sum").backward()
            optimiser.step()
            optimiser.zero_grad()
        for tensor in learned:
            tensor.requires_grad_(False)
        return tuned, Cosines(Task(widened(observe(tuned, images)), labels, classes).means())

    def validated_as(self, domain: int | None) -> "Flute":
        method = copy.copy(self)
        method._own_domain = domain
        return method

    def episode_loss(self, backbone: Backbone, episode: Lesson) -> Tensor:
        state, own = self.state, dict[Tensor, Tensor]()
        for norm, scales, shifts in zip(batch_norms(backbone).values(), state.scales, state.shifts, strict=True):
            own |= {norm.weight: scales[episode.domain], norm.bias: shifts[episode.domain]}
            with torch.no_grad():  # the backbone alone has the mean of them, for the heads on features
                norm.weight.copy_(scales.mean(0))
                norm.bias.copy_(shifts.mean(0))
        features = widened(substituted(backbone, own)(episode.support.clone()))
        logits = state.sharpness * Cosines(state.directions[episode.domain])(features)
        loss = functional.cross_entropy(logits, episode.labels)
        loss = loss + self.norm_decay * _distance_from_identity(state.scales, state.shifts)
        return loss + self._blender_loss(episode) if episode.step < self.blender_steps else loss  # type: ignore[no-any-return]

    def _blender_loss(self, episode: Lesson) -> Tensor:
        """Return the Blender's loss, weighted as if the domains were drawn uniformly."""
        blender = self.state.blender
        entropy = -blender(episode.support).log_softmax(0)[episode.domain] / (len(self.domains) * episode.chance)
        norms = batch_norms(blender).values()
        penalty = _distance_from_identity([norm.weight for norm in norms], [norm.bias for norm in norms])
        penalty = penalty + sum(weight.square().sum() for weight in blender.parameters() if weight.ndim > 1)
        return entropy + _BLENDER_DECAY * penalty  # type: ignore[no-any-return]

    def own_optimisers(self, steps: int) -> list[Scheduled]:
        period = max(1, min(steps, self.blender_steps))

        def rate(step: int) -> float:
            return _BLENDER_RATE * (1 + math.cos(math.pi * min(1, step / period))) / 2

        return [Scheduled(TensorFlowAdam(self.state.blender.parameters()), rate)]

    def decays(self, weight: Tensor) -> bool:
        return super().decays(weight) and all(weight is not own for own in (*self.state.scales, *self.state.shifts))

    def paper_training(self, domains: Sequence[str]) -> dict[str, Any]:
        return {
            "backbone": "meta-dataset-resnet18",
            "image_size": 84,
            "resize": "paper",
            "batch_size": 16,
            "tasks": 8,
            "steps": 640_000,
            "lr": 0.01,
            "restart": 5_000,
            "restart_growth": 2,
            "weight_decay": 2 * 7e-4,
            "val_episodes": 600,
            "options": {"blender_steps": 3_000},
            "domains": half_from_imagenet(domains, evenly_among_others=False),
        }
