"""`urt`: a learned attention layer that mixes frozen teachers for each task (Liu et al. 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from url_models.backbones.backbone import Backbone
from url_models.errors import UserError
from url_models.limits import require_within
from url_models.methods.base import Method
from url_models.methods.task import Lesson, Scorer, Task
from url_models.presets import half_from_imagenet

_DIVERSITY_WEIGHT = 0.1  # of ‖MᵀM − I‖², which sends the heads to different teachers


@dataclass
class Mixture(Scorer, kind="mixture"):
    means: Tensor  # (classes, teachers · d)
    mixture: Tensor  # M, (teachers, heads)
    scale: Tensor

    def __call__(self, query: Tensor) -> Tensor:
        return self.scale * self._mixed(query) @ self._mixed(self.means).T

    def _mixed(self, rows: Tensor) -> Tensor:
        return functional.normalize((self.mixture.T @ rows.unflatten(1, (len(self.mixture), -1))).flatten(1))


class _Attention(nn.Module):
    def __init__(self, teachers: int, width: int, heads: int, keys: int) -> None:
        super().__init__()
        self.queries = nn.ModuleList(nn.Linear(teachers * width, keys) for _ in range(heads))
        self.keys = nn.ModuleList(nn.Linear(width, keys) for _ in range(heads))
        for layer in (*self.queries, *self.keys):
            nn.init.normal_(layer.get_parameter("weight"), std=0.001)
        self.scale = nn.Parameter(torch.tensor(10.0))

    def forward(self, means: Tensor) -> Tensor:
        """Map (classes, teachers, d) means to the mixture M."""
        heads = zip(self.queries, self.keys, strict=True)
        scores = torch.cat([key(means) @ query(means.flatten(1))[..., None] for query, key in heads], 2)
        return (scores / means.shape[2] ** 0.5).softmax(1).mean(0)  # type: ignore[no-any-return]


class Urt(Method):
    name = "urt"
    needs_teachers = True
    fixed_by_training = ("heads", "keys")
    training: ClassVar = {"optimiser": "adam", "lr": 0.01, "weight_decay": 1e-5, "tasks": 1, "keep": "last"}
    heads: int = 2
    keys: int = 1024  # the width of its queries and keys

    def _require_widths(self, widths: Sequence[int]) -> None:
        super()._require_widths(widths)
        require_within("The urt option heads", self.heads, 1, 64)
        require_within("The urt option keys", self.keys, 1, 16_384)
        if len(set(widths)) > 1:
            raise UserError(f"urt needs teachers of one width, but they have {tuple(widths)}. Use sur, or ncc.")

    def new_state(self, backbones: Sequence[Backbone]) -> nn.Module:
        return _Attention(len(backbones), backbones[0].width(), self.heads, self.keys)

    def fit(self, task: Task) -> Mixture:
        means = task.means()
        return Mixture(means, self.state(means.unflatten(1, (len(task.widths), -1))), self.state.scale.clone())

    def episode_loss(self, backbone: Backbone, episode: Lesson) -> Tensor:
        scorer = self.fit(episode.task())
        overlap = scorer.mixture.T @ scorer.mixture - torch.eye(self.heads, device=scorer.mixture.device)
        entropy = functional.cross_entropy(scorer(episode.query), episode.query_labels)
        return entropy + _DIVERSITY_WEIGHT * overlap.square().sum()

    def paper_training(self, domains: Sequence[str]) -> dict[str, Any]:
        return {"steps": 10_000, "domains": half_from_imagenet(domains, evenly_among_others=True)}
