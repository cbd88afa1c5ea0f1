"""`cnaps`: generated FiLM and a generated linear head (Requeima et al. 2019), with TaskNorm (Bronskill et al. 2020)."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from url_models.backbones.backbone import Backbone
from url_models.methods.meta import film
from url_models.methods.meta.norms import Norm, batch_norms, moments_of, norms_of, observe, with_norms
from url_models.methods.scorers import Linear
from url_models.methods.task import Task


class TaskNorm(Norm):
    """Mixes the support set's moments, by `share`, with those of the image that is being normalised."""

    share: Tensor

    def __init__(self, original: nn.BatchNorm2d) -> None:
        super().__init__(original)
        self.register_buffer("share", self.weight.new_ones(()))

    def forward(self, x: Tensor) -> Tensor:
        if self.moments == "observed":
            self.running_mean, self.running_var = moments_of(x, (0, 2, 3), unbiased=True)
        own_mean, own_variance = moments_of(x, (2, 3), unbiased=True)
        share, gap = self.share, self.running_mean - own_mean
        variance = share * self.running_var + (1 - share) * own_variance + share * (1 - share) * gap.square()
        return self.normalised(x, own_mean + share * gap, variance)


def _with_task_norms(network: Any, slopes_and_offsets: Tensor, support_size: int) -> Any:
    changed = with_norms(network, TaskNorm)
    for norm, (slope, offset) in zip(norms_of(changed), slopes_and_offsets, strict=True):
        norm.share = (slope * support_size + offset).sigmoid()
    return changed


def _head_network(width: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(width, outputs), nn.ELU(), nn.Linear(outputs, outputs), nn.ELU(), nn.Linear(outputs, outputs)
    )


class Cnaps(film.FilmMethod):
    name = "cnaps"
    fixed_by_training = ("generator", "norm")
    training: ClassVar = {**film.FilmMethod.training, "lr": 5e-3}
    generator: film.Generator = "plain"
    norm: Literal["batch", "task"] = "batch"

    def new_state(self, backbones: Sequence[Backbone]) -> nn.Module:
        state = film.FilmState(film.stages_of(backbones[0], self.name), film.GENERATORS[self.generator], False)
        width = backbones[0].width()
        state.head_weights, state.head_bias = _head_network(width, width), _head_network(width, 1)
        if self.norm == "task":  # each norm's a and b
            state.encoder_shares = nn.Parameter(torch.zeros(len(batch_norms(state.encoder)), 2))
            state.backbone_shares = nn.Parameter(torch.zeros(len(batch_norms(backbones[0])), 2))
        return state

    def encode(self, images: Tensor) -> Any:
        if self.norm == "batch":
            return super().encode(images)
        return observe(_with_task_norms(self.state.encoder, self.state.encoder_shares, len(images)), images)

    def with_settable_norms(self, backbone: Backbone, support_size: int) -> Any:
        if self.norm == "batch":
            return super().with_settable_norms(backbone, support_size)
        return _with_task_norms(backbone, self.state.backbone_shares, support_size)

    def support_features(self, tuned: Backbone, images: Tensor) -> Tensor:
        return super().support_features(tuned, images) if self.norm == "batch" else observe(tuned, images)

    def blank_tuned(self, backbone: Backbone) -> Any:
        return self.with_settable_norms(backbone.copy().requires_grad_(False), 0)

    def head(self, task: Task) -> Linear:
        means = task.means()
        return Linear(means + self.state.head_weights(means), self.state.head_bias(means)[:, 0])

    def paper_training(self, domains: Sequence[str]) -> dict[str, Any]:
        return film.paper_training(domains, *((40_000, 1e-3) if self.norm == "task" else (110_000, 5e-4)))
