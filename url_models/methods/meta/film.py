"""What the CNAPS family shares: a frozen backbone whose norms get FiLM, γ∘x + β, generated from the support set."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from url_models.backbones.backbone import Backbone
from url_models.methods.base import Method
from url_models.methods.meta.norms import batch_norms, with_norms
from url_models.methods.meta.set_encoder import WIDTH, SetEncoder
from url_models.methods.task import Lesson, Scorer, Task, widened

Generator = Literal["plain", "autoregressive"]
_PAPER_TASKS = 16  # in a step. The loss is divided by it however many there are
_RHO_PENALTY = 0.001


class Stage(NamedTuple):
    """Norms of one width, whose FiLM comes from one generator. Modules are named as in the backbone."""

    entry: str  # the module whose input an autoregressive generator sees
    inputs: int  # that input's channels
    norms: list[str]
    width: int


def stages_of(backbone: Backbone, method: str) -> list[Stage]:
    """A ResNet's layers, without the stem and the shortcuts. In another network, each norm is a stage."""
    norms, stages = batch_norms(backbone, method, needed=True), []
    for entry, layer in backbone.named_modules():
        if re.search(r"\.layer\d$", entry):
            own = [name for name in norms if name.startswith(f"{entry}.") and ".downsample." not in name]
            inputs = next(module.in_channels for module in layer.modules() if isinstance(module, nn.Conv2d))
            for width in dict.fromkeys(norms[name].num_features for name in own):
                stages.append(Stage(entry, inputs, [name for name in own if norms[name].num_features == width], width))
    return stages or [Stage(name, norm.num_features, [name], norm.num_features) for name, norm in norms.items()]


class _Residual(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _three_residuals(width: int) -> list[nn.Module]:
    return [_Residual(width, width), nn.ReLU(), _Residual(width, width), nn.ReLU(), _Residual(width, width)]


class PlainGenerator(nn.Module):
    """A stage's outputs v, as (vectors, width): γ and then β for each norm."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.shared = nn.Sequential(nn.Linear(WIDTH, stage.width), nn.ReLU())
        self.vectors = nn.ModuleList(nn.Sequential(*_three_residuals(stage.width)) for _ in 2 * stage.norms)

    def forward(self, z: Tensor, stage_input: Tensor) -> Tensor:
        shared = self.shared(z)
        return torch.stack([vector(shared) for vector in self.vectors])


class AutoregressiveGenerator(nn.Module):
    """Generates a stage's FiLM as `PlainGenerator` does, from the support set's input to the stage too."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        width = stage.width
        self.of_image = nn.Sequential(nn.Linear(stage.inputs, width), nn.ReLU(), *_three_residuals(width))
        self.shared = nn.Sequential(nn.Linear(width, width), nn.ReLU())
        self.vectors = nn.ModuleList(
            nn.Sequential(nn.Linear(width + WIDTH, width), nn.ReLU(), *_three_residuals(width)) for _ in 2 * stage.norms
        )

    def forward(self, z: Tensor, stage_input: Tensor) -> Tensor:
        shared = torch.cat([self.shared(self.of_image(stage_input.mean((2, 3))).mean(0)), z])
        return torch.stack([vector(shared) for vector in self.vectors])


GENERATORS = {"plain": PlainGenerator, "autoregressive": AutoregressiveGenerator}


class FilmState(nn.Module):
    def __init__(self, stages: list[Stage], generator: Callable[[Stage], nn.Module], equal_in_block: bool) -> None:
        super().__init__()
        self.stages, self.encoder = stages, SetEncoder()
        self.generators = nn.ModuleList(map(generator, stages))
        self.rhos = nn.ParameterList()  # for each stage, (vectors, width)
        for stage in stages:
            rho = 0.001 * torch.randn(2 * len(stage.norms), stage.width)
            self.rhos.append(nn.Parameter(rho[torch.arange(len(rho)) // 4 * 4] if equal_in_block else rho))


class FilmMethod(Method):
    """A subclass writes `new_state`, which gives a `FilmState`, and `head`."""

    needs_images = _sums_tasks = True
    training: ClassVar = {
        "optimiser": "adam",
        "lr": 2e-3,
        "steps": 500,
        "tasks": 2,
        "max_ways": 15,
        "max_support": 60,
        "max_queries": 4,
        "augment": False,
        "validate_every": 500,
        "val_episodes": 10,
    }

    def require_suitable(self, backbones: Sequence[Backbone]) -> None:
        super().require_suitable(backbones)
        stages_of(backbones[0], self.name)

    def head(self, task: Task) -> Scorer:
        raise NotImplementedError

    def encode(self, images: Tensor) -> Any:
        """Encode the support set for the generators."""
        return self.state.encoder(images)

    def tune(self, backbone: Backbone, images: Tensor, labels: Tensor, classes: int) -> tuple[Backbone, Scorer]:
        return self.tune_from(self.encode(images), backbone, images, labels, classes)

    def tune_from(
        self, code: Any, backbone: Backbone, images: Tensor, labels: Tensor, classes: int
    ) -> tuple[Backbone, Scorer]:
        """Each stage's FiLM is generated as the support set reaches it, and folded into its norms."""
        tuned, hooks = self.with_settable_norms(backbone, len(images)), []
        for stage, generator, rho in zip(self.state.stages, self.state.generators, self.state.rhos, strict=True):
            norms = [tuned.get_submodule(name) for name in stage.norms]
            set_film = partial(_set_film, norms, partial(generator, code), rho)
            hooks.append(tuned.get_submodule(stage.entry).register_forward_pre_hook(set_film))
        features = self.support_features(tuned, images)
        for hook in hooks:
            hook.remove()
        with torch.autocast(images.device.type, enabled=False):
            return tuned, self.head(Task(widened(features), labels, classes))

    def with_settable_norms(self, backbone: Backbone, support_size: int) -> Backbone:
        return with_norms(backbone)

    def support_features(self, tuned: Backbone, images: Tensor) -> Tensor:
        return tuned(images.clone())  # type: ignore[no-any-return]

    def episode_loss(self, backbone: Backbone, episode: Lesson) -> Tensor:
        return self.loss_from(self.encode(episode.support), backbone, episode)

    def loss_from(self, code: Any, backbone: Backbone, episode: Lesson) -> Tensor:
        tuned, scorer = self.tune_from(code, backbone, episode.support, episode.labels, episode.classes)
        query = widened(tuned(episode.query))
        with torch.autocast(query.device.type, enabled=False):
            entropy = functional.cross_entropy(scorer(query), episode.query_labels, reduction="sum")
        return entropy / _PAPER_TASKS + _RHO_PENALTY * sum(rho.square().sum() for rho in self.state.rhos)


def _set_film(norms: list[Any], generate: Any, rho: Tensor, entry: nn.Module, inputs: tuple[Tensor]) -> None:
    offsets = rho * generate(inputs[0])
    for norm, gamma, beta in zip(norms, 1 + offsets[0::2], offsets[1::2], strict=True):
        norm.weight, norm.bias = gamma * norm.weight, gamma * norm.bias + beta


def paper_training(domains: Sequence[str], tasks: int, lr: float) -> dict[str, Any]:
    """Return the CNAPS family's settings.

    `tasks` are those of the whole run. MSCOCO, if it is given, is only validated on.
    """
    return {
        "optimiser": "adam",
        "schedule": "constant",
        "lr": lr,
        "weight_decay": 0.0,
        "steps": tasks // _PAPER_TASKS,
        "tasks": _PAPER_TASKS,
        "max_ways": 40,
        "max_support": 400,
        "max_queries": 10,
        "validate_every": 10_000 // _PAPER_TASKS,
        "val_episodes": 200,
        "keep": "majority",
        "domains": {name: {"share": 0} for name in domains if name == "mscoco"},
    }
