"""`tri-m`: Simple CNAPS, with FiLM drawn from tables that have a column for each training domain (Liu et al. 2021)."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from url_models.backbones.backbone import Backbone
from url_models.methods.meta import film
from url_models.methods.meta.set_encoder import WIDTH
from url_models.methods.meta.simple_cnaps import Ellipsoids, OneShot, ellipsoids
from url_models.methods.task import Lesson, Task

_HEAD_WIDTH, _MOST_EMBEDDING = 32, 96
_GATE_WEIGHT = 0.1


class _Attention(nn.Module):
    def __init__(self, query_width: int, key_width: int, width: int) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(query_width, width), nn.Linear(key_width, width)
        self.value, self.output = nn.Linear(key_width, width), nn.Linear(width, width)
        self.heads, self.scale = 1 if width % _HEAD_WIDTH else width // _HEAD_WIDTH, width**-0.5

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        query = self.query(x)
        q, k, v = (rows.unflatten(1, (self.heads, -1)).transpose(0, 1) for rows in (query, self.key(y), self.value(y)))
        mixed = query + ((q @ k.mT * self.scale).softmax(2) @ v).transpose(0, 1).flatten(1)
        return mixed + self.output(mixed).relu()  # type: ignore[no-any-return]


class _Vector(nn.Module):
    """Gives one γ or β: the part that all domains shape together, and the part that is each domain's own."""

    def __init__(self, width: int, domains: int, deviation: float) -> None:
        super().__init__()
        embedding = min(_MOST_EMBEDDING, width)
        self.cooperative = nn.Parameter(deviation * torch.randn(width, domains))
        self.specific = nn.Parameter(0.01 * torch.randn(width, domains))
        self.among_domains, self.for_task = _Attention(width, width, embedding), _Attention(embedding, embedding, width)

    def forward(self, task: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
        domains = self.among_domains(self.cooperative.T, self.cooperative.T)
        return self.for_task(task[None], domains)[0], self.specific @ gate


class _Generator(nn.Module):
    def __init__(self, domains: int, stage: film.Stage) -> None:
        super().__init__()
        self.balance, self.task = nn.Linear(WIDTH, stage.width), nn.Linear(WIDTH, min(_MOST_EMBEDDING, stage.width))
        deviations = [0.1 if number % 2 else 0.2 for number in range(len(stage.norms)) for _ in ("γ", "β")]
        self.vectors = nn.ModuleList(_Vector(stage.width, domains, deviation) for deviation in deviations)

    def forward(self, code: tuple[Tensor, Tensor], stage_input: Tensor) -> Tensor:
        z, domain_logits = code
        balance, task, gate = self.balance(z).sigmoid(), self.task(z).relu(), domain_logits.softmax(0)
        parts = (vector(task, gate) for vector in self.vectors)
        return torch.stack([balance * cooperative + (1 - balance) * specific for cooperative, specific in parts])


class TriM(film.FilmMethod):
    name = "tri-m"
    one_shot: OneShot = "released"

    def new_state(self, backbones: Sequence[Backbone]) -> nn.Module:
        state = film.FilmState(film.stages_of(backbones[0], self.name), partial(_Generator, len(self.domains)), True)
        state.gate = nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, len(self.domains)))
        return state

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        z = super().encode(images)
        return z, self.state.gate(z)

    def head(self, task: Task) -> Ellipsoids:
        return ellipsoids(task, self.one_shot)

    def episode_loss(self, backbone: Backbone, episode: Lesson) -> Tensor:
        code = self.encode(episode.support)
        return self.loss_from(code, backbone, episode) - _GATE_WEIGHT * code[1].log_softmax(0)[episode.domain]

    def paper_training(self, domains: Sequence[str]) -> dict[str, Any]:
        return film.paper_training(domains, 150_000, 2e-3)
