"""What `evaluate` will do on each domain, settled before any image is embedded, so that mistakes are refused early."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from url_models.backbones.backbone import Backbone
from url_models.data.domain import Domain
from url_models.data.episodes import MIN_WAYS, PROTOCOLS, Episode, sample_episodes
from url_models.errors import UserError, require_choice
from url_models.evaluation.classes import Tested, tested_classes
from url_models.methods.base import EvaluationSetting, Method
from url_models.methods.learned_state import ready_for
from url_models.methods.parsing import MethodLike, as_method
from url_models.methods.registry import METHODS
from url_models.options import as_table
from url_models.presets import require_known

MethodsLike = MethodLike | Iterable[MethodLike] | Mapping[str, MethodLike]
Methods = dict[str, Method]


@dataclass(frozen=True)
class Request:
    """The settings that all the domains share, under the names that results.json gives them."""

    episodes: int
    seeds: list[int]
    split: str | None
    preset: str | None
    protocol: str
    ways: int | None
    shots: int | None
    queries: int | None

    def __post_init__(self) -> None:
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise UserError(f"Give at least one seed, and each once, but got {self.seeds}.")
        require_choice("protocol", self.protocol, PROTOCOLS)

    def drawn(self, domain: Domain, split: str) -> list[Episode]:
        shape: dict[str, Any] = {
            "protocol": self.protocol,
            "ways": self.ways,
            "shots": self.shots,
            "queries": self.queries,
        }
        return [
            episode
            for seed in self.seeds
            for episode in sample_episodes(domain, self.episodes, split=split, seed=seed, **shape)
        ]


@dataclass(frozen=True)
class Plan:
    tested: Tested
    episodes: list[Episode]
    methods: Methods

    @property
    def domain(self) -> Domain:
        return self.tested.domain


def plan_for(
    domain: Domain,
    backbones: list[Backbone],
    declared_seen: list[str],
    methods: Methods,
    request: Request,
    configs: list[dict[str, Any]],
    curves: bool,
) -> Plan:
    tested, setting = tested_classes(domain, request.split, backbones, declared_seen, request.ways or MIN_WAYS), None
    if request.preset:
        require_known(request.preset, domain.name)
        setting = EvaluationSetting(domain.name, tested.seen, request.shots or PROTOCOLS[request.protocol][1])
    resolved = _resolved(methods, setting, configs, curves)
    for method in resolved.values():
        ready_for(method, backbones)  # only to refuse it now: a copy of a state for each domain would add up
    return Plan(tested, request.drawn(tested.domain, tested.split), resolved)


def named_methods(methods: MethodsLike) -> Methods:
    """Name each method by the text that gave it, or by its own name."""
    pairs: list[tuple[str, Method]] = []
    if isinstance(methods, Mapping):
        pairs, methods = [(str(name), as_method(method)) for name, method in methods.items()], []
    is_one = isinstance(methods, str) or hasattr(methods, "fit") or not isinstance(methods, Iterable)
    given: Any = [methods] if is_one else methods
    for source in given:
        if isinstance(source, str):
            pairs += [(text, as_method(text)) for text in map(str.strip, source.split(",")) if text]
        else:
            method = as_method(source)
            pairs.append((repr(source) if isinstance(source, Method) else method.name, method))
    if not pairs or len(dict(pairs)) < len(pairs):
        raise UserError(f"Give at least one method, and each once, but got {[name for name, _ in pairs]}.")
    return dict(pairs)


def _resolved(
    methods: Methods, setting: EvaluationSetting | None, configs: list[dict[str, Any]], curves: bool
) -> Methods:
    """Settle each option: from the method's own text, else the last config that has it, else the paper."""
    known = {method.name: method for method in methods.values()}
    for name, options in (pair for config in configs for pair in config.items()):
        require_choice("method", name, METHODS | known)
        as_method(known.get(name, name), **as_table(options, name))
    return {
        name: method.with_defaults(
            {"history": curves} if "history" in method.options else {},
            method.paper_options(setting) if setting else {},
            *(config.get(method.name, {}) for config in configs),
        )
        for name, method in methods.items()
    }


def describe(plan: Plan) -> dict[str, Any]:
    """Return a plan's entry under `tasks` in results.json."""
    digest = hashlib.sha256()
    for episode in plan.episodes:  # image numbers are counted from each class's first, so a store equals its folder
        digest.update(repr((episode.classes, episode.support_labels.tolist(), len(episode.query))).encode())
        for numbers in (episode.support, episode.query):
            starts = plan.domain.starts
            digest.update(repr((numbers - starts[starts.searchsorted(numbers, "right") - 1]).tolist()).encode())
    return {
        **plan.tested.entries(),
        "fingerprint": digest.hexdigest()[:16],
        "ways": [len(episode.classes) for episode in plan.episodes],
        "support": [len(episode.support) for episode in plan.episodes],
        "seconds_per_episode": {},
    }
