"""A run's settings: the defaults, then a preset, then a TOML file, then the arguments given."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_type_hints

from url_models.errors import UserError
from url_models.limits import require_at_least
from url_models.options import ConfigLike, checked, read_config
from url_models.presets import training_preset

LossName = Literal["cka+kl", "cka", "kl", "l2", "cosine", "l2+kl", "cosine+kl"]
_DISTILLATION_ONLY = ("loss", "adaptor_lr", "adaptor_weight_decay", "feature_weight", "kl_weight", "anneal")


@dataclass(frozen=True)
class DomainSettings:
    batch_size: int = 64  # over all processes
    feature_weight: float = 1.0  # λᶠ
    kl_weight: float = 1.0  # λᵖ
    anneal: float = 1.0  # k: restart periods over which the teacher's weight falls to 0


@dataclass(frozen=True)
class Settings:
    backbone: str = "resnet18"
    image_size: int = 84
    resize: Literal["antialias", "paper"] = "antialias"
    classifier: Literal["linear", "cosine"] = "linear"
    objective: Literal["classification", "protonet"] = "classification"
    steps: int = 2000
    restart: int = 0  # the cosine schedule's period; 0 stands for all the steps
    lr: float = 0.1
    momentum: float = 0.9
    weight_decay: float = 7e-4
    augment: bool = True
    amp: bool = False
    freeze_batch_norm: bool = False
    validate_every: int = 0  # 0 stands for each restart, or a quarter of the steps if there is none
    val_episodes: int = 100
    seed: int = 0
    ways: int | None = None  # these three shape protonet's episodes
    shots: int | None = None
    queries: int | None = None
    loss: LossName = "cka+kl"
    adaptor_lr: float = 0.01
    adaptor_weight_decay: float = 5e-4
    domains: dict[str, DomainSettings] = field(default_factory=dict)


def resolve(
    names: list[str],
    distilling: bool,
    defaults: Mapping[str, Any],
    preset: str | None,
    config: ConfigLike,
    given: Mapping[str, Any],
) -> Settings:
    """A domain's setting at the top level applies to every domain. Arguments of None count as not given."""
    owner = "distill" if distilling else "train"
    of_domain, of_run = (
        {name: kind for name, kind in get_type_hints(each).items() if distilling or name not in _DISTILLATION_ONLY}
        for each in (DomainSettings, Settings)
    )
    del of_run["domains"]
    run: dict[str, Any] = dict(defaults)
    domains: dict[str, dict[str, Any]] = {name: {} for name in names}
    if preset is not None:
        general, domains = training_preset(preset, names, distilling)
        run |= general
    for layer in (config, {name: value for name, value in given.items() if value is not None}):
        general, tables = read_config(layer, names)
        general = checked(general, of_run | of_domain, owner)
        run |= {key: value for key, value in general.items() if key in of_run}
        for name in names:
            domains[name] |= {key: value for key, value in general.items() if key in of_domain}
            domains[name] |= checked(tables[name], of_domain, f"domains.{name}")
    settings = Settings(**run, domains={name: DomainSettings(**domains[name]) for name in names})
    require_at_least(1, steps=settings.steps, val_episodes=settings.val_episodes)
    require_at_least(8, image_size=settings.image_size)
    require_at_least(2, batch_size=min(each.batch_size for each in settings.domains.values()))
    if distilling and settings.objective != "classification":
        raise UserError("distill trains classifiers, so its objective is classification. Use train for protonet.")
    validate_every = settings.validate_every or settings.restart or -(-settings.steps // 4)
    return replace(settings, restart=settings.restart or settings.steps, validate_every=validate_every)
