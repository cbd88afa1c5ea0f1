"""What `evaluate` will do on each domain, settled before any image is embedded, so that mistakes are refused early."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from url_models.adaptation.method import Method, Trial
from url_models.adaptation.methods import METHODS, MethodLike, as_method
from url_models.backbones.backbone import Backbone
from url_models.data.domain import Domain
from url_models.data.episodes import PROTOCOLS, Episode, sample_episodes
from url_models.errors import UserError, require_choice, some_of, warn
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
    domain: Domain
    split: str
    seen: bool
    episodes: list[Episode]
    methods: Methods


def plan_for(
    domain: Domain,
    backbones: list[Backbone],
    methods: Methods,
    request: Request,
    configs: list[dict[str, Any]],
    curves: bool,
) -> Plan:
    split = request.split or domain.evaluation_split()
    seen, trial = any(domain.name in each.trained_on for each in backbones), None
    if request.preset:
        require_known(request.preset, domain.name)
        trial = Trial(domain.name, seen, request.shots or PROTOCOLS[request.protocol][1])
    resolved = _resolved(methods, trial, configs, curves)
    for method in resolved.values():
        method.ready_for(backbones)  # only to refuse it now: a copy of a state for each domain would add up
    episodes = request.drawn(domain, split)
    _warn_of_overlap(domain, split, backbones)
    return Plan(domain, split, seen, episodes, resolved)


def named_methods(methods: MethodsLike) -> Methods:
    """By the text that gave each, or by its own name."""
    pairs: list[tuple[str, Method]] = []
    if isinstance(methods, Mapping):
        pairs, methods = [(str(name), as_method(each)) for name, each in methods.items()], []
    is_one = isinstance(methods, str) or hasattr(methods, "fit") or not isinstance(methods, Iterable)
    given: Any = [methods] if is_one else methods
    for each in given:
        if isinstance(each, str):
            pairs += [(text, as_method(text)) for text in map(str.strip, each.split(",")) if text]
        else:
            method = as_method(each)
            pairs.append((repr(each) if isinstance(each, Method) else method.name, method))
    if not pairs or len(dict(pairs)) < len(pairs):
        raise UserError(f"Give at least one method, and each once, but got {[name for name, _ in pairs]}.")
    return dict(pairs)


def _resolved(methods: Methods, trial: Trial | None, configs: list[dict[str, Any]], curves: bool) -> Methods:
    """An option comes from the method's own text, the last config that has it, or the paper's settings for `trial`."""
    known = {name: kind() for name, kind in METHODS.items()} | {each.name: each for each in methods.values()}
    for name, options in (pair for config in configs for pair in config.items()):
        require_choice("method", name, known)
        known[name].checked_options(options)
    return {
        name: each.resolved(
            {"history": curves} if "history" in each.options else {},
            each.paper_options(trial) if trial else {},
            *(config.get(each.name, {}) for config in configs),
        )
        for name, each in methods.items()
    }


def _warn_of_overlap(domain: Domain, split: str, backbones: list[Backbone]) -> None:
    everything = set(domain.class_names("all"))
    held_out = {each.name for each in domain.classes if each.split != "train" and split in (each.split, "all")}
    shared = held_out & set(domain.class_names("train"))
    for backbone in backbones:
        for name, classes in backbone.trained_on.items():
            if name == domain.name or set(classes) <= everything:  # the second finds a renamed domain
                shared |= set(classes) & set(domain.class_names(split))
    if shared:
        message = f"{domain.name}: {len(shared)} evaluated classes are also training classes, which inflates accuracy"
        warn(f"{message}: {some_of(sorted(shared))}.")


def describe(plan: Plan) -> dict[str, Any]:
    """Its entry under `tasks` in results.json."""
    digest = hashlib.sha256()
    for episode in plan.episodes:  # image numbers are counted from each class's first, so a store equals its folder
        digest.update(repr((episode.classes, episode.support_labels.tolist(), len(episode.query))).encode())
        for numbers in (episode.support, episode.query):
            starts = plan.domain.starts
            digest.update(repr((numbers - starts[starts.searchsorted(numbers, "right") - 1]).tolist()).encode())
    return {
        "split": plan.split,
        "classes": len(plan.domain.class_names(plan.split)),
        "seen": plan.seen,
        "max_per_class": plan.domain.max_per_class,
        "fingerprint": digest.hexdigest()[:16],
        "ways": [len(episode.classes) for episode in plan.episodes],
        "support": [len(episode.support) for episode in plan.episodes],
        "seconds_per_episode": {},
    }
