"""Every setting of a run, with its default. Nothing here imports torch, as the command's help shows them."""

from dataclasses import dataclass, field
from typing import Literal

from url_models.limits import MAX_QUERIES, MAX_SUPPORT, MAX_WAYS

LossName = Literal["cka+kl", "cka", "kl", "l2", "cosine", "l2+kl", "cosine+kl"]


@dataclass(frozen=True)
class DomainSettings:
    batch_size: int = 64  # over all processes
    feature_weight: float = 1.0  # λᶠ
    kl_weight: float = 1.0  # λᵖ
    anneal: float = 1.0  # k: restart periods over which the teacher's weight falls to 0
    share: float = 1.0  # of the tasks, relative to the other domains. With 0, it is only validated on
    validate: bool = True


@dataclass(frozen=True)
class Settings:
    """A new setting's default is what runs did before it existed, so that they still resume."""

    backbone: str = "resnet18"
    pretrained: bool = False
    image_size: int = 84
    resize: Literal["antialias", "paper"] = "antialias"
    classifier: Literal["linear", "cosine"] = "linear"
    method: str = "classification"
    steps: int = 2000
    tasks: int = 0  # in each step, from domains drawn by their shares; 0 stands for one from every domain
    optimiser: Literal["sgd", "adam", "adamw", "tensorflow-adam"] = "sgd"
    schedule: Literal["cosine", "constant"] = "cosine"
    restart: int = 0  # the cosine schedule's first period; 0 stands for all the steps
    restart_growth: int = 1  # each period over the one before
    decay: float = 1.0  # multiplies the rate after every `decay_every` steps
    decay_every: int = 1
    lr: float = 0.1
    momentum: float = 0.9
    weight_decay: float = 7e-4
    augment: bool = True
    amp: bool = False
    freeze_batch_norm: bool = False
    validate_every: int = 0  # 0 stands for each restart, or a quarter of the steps if there is none
    val_episodes: int = 100
    keep: Literal["best", "majority", "last"] = "best"
    seed: int = 0
    ways: int | None = None  # these three fix the shape of training episodes, and the next three cap it
    shots: int | None = None
    queries: int | None = None
    max_ways: int = MAX_WAYS
    max_support: int = MAX_SUPPORT
    max_queries: int = MAX_QUERIES
    loss: LossName = "cka+kl"
    adaptor_lr: float = 0.01
    adaptor_weight_decay: float = 5e-4
    domains: dict[str, DomainSettings] = field(default_factory=dict)

    @property
    def trained_domains(self) -> list[str]:
        return [name for name, each in self.domains.items() if each.share]
