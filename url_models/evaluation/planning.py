"""What `evaluate` will do on each domain, settled before any image is embedded, so that mistakes are refused early."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from url_models.backbones.backbone import Backbone
from url_models.data.domain import Domain
from url_models.data.episodes import PROTOCOLS, Episode, sample_episodes
from url_models.errors import UserError, require_choice, some_of, warn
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
    seen, setting = any(domain.name in backbone.trained_on for backbone in backbones), None
    if request.preset:
        require_known(request.preset, domain.name)
        setting = EvaluationSetting(domain.name, seen, request.shots or PROTOCOLS[request.protocol][1])
    resolved = _resolved(methods, setting, configs, curves)
    for method in resolved.values():
        ready_for(method, backbones)  # only to refuse it now: a copy of a state for each domain would add up
    episodes = request.drawn(domain, split)
    _warn_of_overlap(domain, split, backbones)
    return Plan(domain, split, seen, episodes, resolved)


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


def _warn_of_overlap(domain: Domain, split: str, backbones: list[Backbone]) -> None:
    everything = set(domain.class_names("all"))
    held_out = {
        image_class.name
        for image_class in domain.classes
        if image_class.split != "train" and split in (image_class.split, "all")
    }
    shared = held_out & set(domain.class_names("train"))
    for backbone in backbones:
        for name, classes in backbone.trained_on.items():
            if name == domain.name or set(classes) <= everything:  # the second finds a renamed domain
                shared |= set(classes) & set(domain.class_names(split))
    if shared:
        message = f"{domain.name}: {len(shared)} evaluated classes are also training classes, which inflates accuracy"
        warn(f"{message}: {some_of(sorted(shared))}.")


def describe(plan: Plan) -> dict[str, Any]:
    """Return a plan's entry under `tasks` in results.json."""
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
