"""A run's settings: the defaults, then its method's, then a preset, then a TOML file, then the arguments given."""

import math
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from url_models.errors import UserError, require_choice
from url_models.methods.base import Method
from url_models.methods.meta.objectives import Classification, Objective
from url_models.methods.parsing import as_trainable
from url_models.options import ConfigLike, checked, read_config
from url_models.presets import PRESETS, require_known, url_training
from url_models.training.settings import DomainSettings, Settings, setting_types

# The defaults that follow from the optimiser. A pretrained start takes a tenth of the rate.
_BY_OPTIMISER = {
    "sgd": {"lr": 0.1},
    "adam": {"lr": 1e-3, "weight_decay": 0.0},
    "tensorflow-adam": {"lr": 1e-3, "weight_decay": 0.0},
    "adamw": {"lr": 1e-3, "weight_decay": 0.01},
}


class Choices:
    """What the caller chose for a run on the domains `names`. Arguments of None count as not given."""

    def __init__(
        self, names: list[str], distilling: bool, preset: str | None, config: ConfigLike, given: Mapping[str, Any]
    ) -> None:
        self.names, self.distilling = names, distilling
        self._of_run, self._of_domain = setting_types(Settings, distilling), setting_types(DomainSettings, distilling)
        general, tables = read_config(config, names)
        given = {key: value for key, value in given.items() if value is not None}
        method = as_trainable((general | given).get("method", Settings.method))
        paper = {} if preset is None else self._of_preset(preset, method)
        self.method = method.with_defaults((method.training or {}).get("options", {}), paper.pop("options", {}))
        self._layers = [paper, general | {"domains": tables}, given]

    def _of_preset(self, preset: str, method: Method) -> dict[str, Any]:
        require_choice("preset", preset, PRESETS)
        paper = url_training(self.names, distilling=True) if self.distilling else method.paper_training(self.names)
        for name in self.names:
            require_known(preset, name)
        known = {*self._of_run, *self._of_domain, "options"}
        tables = {name: _only(table, known) for name, table in paper.get("domains", {}).items()}
        return _only(paper, known) | {"domains": tables}

    def merged(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Lay the choices over the method's defaults and these. A domain's setting at the top applies to them all."""
        run: dict[str, Any] = {}
        domains: dict[str, dict[str, Any]] = {name: {} for name in self.names}
        own = {key: value for key, value in (self.method.training or {}).items() if key != "options"}
        for layer in (own, defaults, *self._layers):
            general, tables = read_config(layer, self.names)
            general.pop("method", None)
            general = checked(general, self._of_run | self._of_domain, "distill" if self.distilling else "train")
            run |= _only(general, self._of_run)
            for name, table in tables.items():
                domains[name] |= _only(general, self._of_domain) | checked(table, self._of_domain, f"domains.{name}")
        return run | {"method": self.method.name, "domains": domains}

    def resolve(self, defaults: Mapping[str, Any] | None = None) -> Settings:
        run = self.merged(defaults or {})
        try:
            settings = Settings(**_implied_defaults(run) | run)
        except ValidationError as error:
            fault = error.errors()[0]
            raise UserError(
                f"{fault['loc'][-1]} must be at least {fault['ctx']['ge']}, but is {fault['input']}."
            ) from error
        _require_consistent(settings, self.method, self.distilling)
        validate_every = settings.validate_every or settings.restart or math.ceil(settings.steps / 4)
        return replace(settings, restart=settings.restart or settings.steps, validate_every=validate_every)


def _only(table: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key in keys}


def _implied_defaults(run: Mapping[str, Any]) -> dict[str, Any]:
    if not run.get("pretrained"):
        return _BY_OPTIMISER[run.get("optimiser", Settings.optimiser)]
    found = _BY_OPTIMISER[run.get("optimiser", "adamw")]
    # New moments alone move a pretrained network's features further than a short run can bring them back.
    return {**found, "optimiser": "adamw", "lr": found["lr"] / 10, "freeze_batch_norm": True}


def _require_consistent(settings: Settings, method: Method, distilling: bool) -> None:
    if settings.decay > 1:
        raise UserError(f"decay multiplies the rate, so it must be at most 1, but is {settings.decay}.")
    if distilling and not isinstance(method, Classification):
        raise UserError(f"distill trains classifiers, so its objective is classification. Use train for {method.name}.")
    if settings.tasks and isinstance(method, Objective):
        raise UserError(f"{method.name} takes every domain in each step, so leave out tasks.")
    if not settings.trained_domains:
        raise UserError("Every domain has a share of 0, so there is nothing to train on.")
