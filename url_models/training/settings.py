"""A run's settings: the defaults, then its method's, then a preset, then a TOML file, then the arguments given."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_type_hints

from url_models.adaptation.method import Method
from url_models.adaptation.methods import as_trainable
from url_models.errors import UserError, require_choice
from url_models.limits import require_at_least
from url_models.options import ConfigLike, checked, read_config
from url_models.presets import PRESETS, require_known, url_training
from url_models.training.defaults import DomainSettings, Settings

_DISTILLATION_ONLY = ("loss", "adaptor_lr", "adaptor_weight_decay", "feature_weight", "kl_weight", "anneal")
_TRAINING_ONLY = ("tasks", "share")
_METHOD_KEYS = ("method", "objective")  # two names for one setting
# The defaults that follow from the optimiser. A pretrained start takes a tenth of the rate.
_BY_OPTIMISER = {
    "sgd": {"lr": 0.1},
    "adam": {"lr": 1e-3, "weight_decay": 0.0},
    "tensorflow-adam": {"lr": 1e-3, "weight_decay": 0.0},
    "adamw": {"lr": 1e-3, "weight_decay": 0.01},
}


def chosen_method(names: list[str], preset: str | None, config: ConfigLike, given: Mapping[str, Any]) -> Method:
    """With the options that its training defaults and the preset give it."""
    for layer in (given, read_config(config, names)[0], {"method": Settings.method}):
        if found := [layer[key] for key in _METHOD_KEYS if layer.get(key) is not None]:
            break
    if len(found) > 1:
        raise UserError("objective is another name for method. Give one of them.")
    method = as_trainable(found[0])
    layers = [method.training or {}, {} if preset is None else _of_preset(preset, method, names, False)]
    return method.resolved(*(each.get("options", {}) for each in layers))


def resolve(
    names: list[str],
    distilling: bool,
    defaults: Mapping[str, Any],
    preset: str | None,
    config: ConfigLike,
    given: Mapping[str, Any],
) -> Settings:
    """A domain's setting at the top level applies to every domain. Arguments of None count as not given."""
    owner, method = "distill" if distilling else "train", chosen_method(names, preset, config, given)
    left_out = (*(_TRAINING_ONLY if distilling else _DISTILLATION_ONLY), "domains")
    of_domain, of_run = (
        {name: kind for name, kind in get_type_hints(each).items() if name not in left_out}
        for each in (DomainSettings, Settings)
    )
    run: dict[str, Any] = {}
    domains: dict[str, dict[str, Any]] = {name: {} for name in names}
    paper = {} if preset is None else _of_preset(preset, method, names, distilling)
    paper = {key: value for key, value in paper.items() if key in of_run | of_domain or key == "domains"}
    own = {key: value for key, value in (method.training or {}).items() if key != "options"}
    paper["domains"] = {
        name: {key: value for key, value in table.items() if key in of_domain}
        for name, table in paper.get("domains", {}).items()
    }
    for layer in (
        own,
        defaults,
        paper,
        config,
        {key: each for key, each in given.items() if each is not None},
    ):
        general, tables = read_config(layer, names)
        general = checked(
            {key: each for key, each in general.items() if key not in _METHOD_KEYS}, of_run | of_domain, owner
        )
        run |= {key: value for key, value in general.items() if key in of_run}
        for name in names:
            domains[name] |= {key: value for key, value in general.items() if key in of_domain}
            domains[name] |= checked(tables[name], of_domain, f"domains.{name}")
    run = _implied_defaults(run) | run | {"method": method.name}
    settings = Settings(**run, domains={name: DomainSettings(**domains[name]) for name in names})
    _require_consistent(settings, method, distilling)
    validate_every = settings.validate_every or settings.restart or -(-settings.steps // 4)
    return replace(settings, restart=settings.restart or settings.steps, validate_every=validate_every)


def _of_preset(preset: str, method: Method, names: list[str], distilling: bool) -> dict[str, Any]:
    require_choice("preset", preset, PRESETS)
    found = url_training(names, distilling=True) if distilling else method.paper_training(names)
    for name in names:
        require_known(preset, name)
    return found


def _implied_defaults(run: Mapping[str, Any]) -> dict[str, Any]:
    if not run.get("pretrained"):
        return _BY_OPTIMISER[run.get("optimiser", Settings.optimiser)]
    found = _BY_OPTIMISER[run.get("optimiser", "adamw")]
    # New moments alone move a pretrained network's features further than a short run can bring them back.
    return {**found, "optimiser": "adamw", "lr": found["lr"] / 10, "freeze_batch_norm": True}


def _require_consistent(settings: Settings, method: Method, distilling: bool) -> None:
    at_least_one = ("steps", "val_episodes", "restart_growth", "decay_every", "max_support", "max_queries")
    require_at_least(1, **{name: getattr(settings, name) for name in at_least_one})
    require_at_least(8, image_size=settings.image_size)
    require_at_least(
        2, max_ways=settings.max_ways, batch_size=min(each.batch_size for each in settings.domains.values())
    )
    if settings.decay > 1:
        raise UserError(f"decay multiplies the rate, so it must be at most 1, but is {settings.decay}.")
    if distilling and not (method.shares_rows and method.draws == "batches"):
        raise UserError(f"distill trains classifiers, so its objective is classification. Use train for {method.name}.")
    if settings.tasks and method.shares_rows:
        raise UserError(f"{method.name} takes every domain in each step, so leave out tasks.")
    if not settings.trained_domains:
        raise UserError("Every domain has a share of 0, so there is nothing to train on.")
