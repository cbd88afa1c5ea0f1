"""Few-shot accuracy of several methods on the same episodes."""

import hashlib
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from url_models.adaptation.head import require_combinable, require_finite
from url_models.adaptation.methods import Method, checked_options
from url_models.adaptation.teachers import combined
from url_models.adaptation.tuning import adaptable_convolutions
from url_models.backbones.backbone import Backbone
from url_models.backbones.embedding import embed_shared, sampled_images
from url_models.backbones.loading import BackboneLike, Transform, as_backbone
from url_models.data.domain import Domain
from url_models.data.episodes import PROTOCOLS, Episode, sample_episodes
from url_models.data.loading import DomainLike, files_of, load_domains
from url_models.devices import DeviceLike, process_group, rank
from url_models.errors import UserError, require_choice, some_of, warn
from url_models.evaluation import results as stored
from url_models.evaluation.diagnostics import diagnose_task
from url_models.evaluation.scoring import OwnHead, Scores, episode_task, score_features, score_tuning
from url_models.evaluation.summary import summarise
from url_models.evaluation.unfinished import Unfinished, describe_backbone, key_of
from url_models.files import PathLike, with_checksum
from url_models.limits import require_at_least
from url_models.options import ConfigLike, config_files, read_config
from url_models.outputs import claim, write_json
from url_models.presets import adaptation_preset
from url_models.progress import note

MethodsLike = str | Iterable[str | OwnHead] | Mapping[str, str | OwnHead]
Methods = dict[str, Method | OwnHead]
_DIAGNOSTIC_ROWS = 48


@dataclass(frozen=True)
class _Plan:
    domain: Domain
    split: str
    seen: bool
    episodes: list[Episode]
    methods: Methods


def evaluate(
    backbone: BackboneLike | Sequence[BackboneLike],
    data: DomainLike | Iterable[DomainLike],
    methods: MethodsLike = "ncc,pa,mokd",
    *,
    episodes: int = 600,
    protocol: str = "standard",
    split: str | None = None,
    seed: int | Sequence[int] = 0,
    ways: int | None = None,
    shots: int | None = None,
    queries: int | None = None,
    preset: str | None = None,
    config: ConfigLike = None,
    curves: bool = False,
    transform: Transform | None = None,
    batch_size: int = 64,
    device: DeviceLike = None,
    skip_unreadable: bool = False,
    bit_depth: int | None = None,
    out: PathLike | None = None,
) -> dict[str, Any]:
    """The content of results.json, which is also written to `out` if that is given.

    `methods` are names with options, or functions of (features, labels) that return anything with a `predict`.
    Several seeds pool `episodes` episodes of each. `curves` adds the accuracy after each step. With `out`, the same
    call after an interruption carries on from the domains that were finished.
    """
    chosen = _named_methods(methods)
    seeds = [int(each) for each in np.atleast_1d(seed)]
    if not seeds or len(set(seeds)) < len(seeds):
        raise UserError(f"Give at least one seed, and each once, but got {seeds}.")
    require_at_least(1, batch_size=batch_size)
    require_choice("protocol", protocol, PROTOCOLS)
    domains = load_domains(data, skip_unreadable=skip_unreadable, bit_depth=bit_depth)
    general, by_domain = read_config(config, [domain.name for domain in domains])
    sources = [backbone] if isinstance(backbone, str | os.PathLike | nn.Module) else list(backbone)
    backbones = [as_backbone(source, transform, device) for source in sources]
    inputs = [*files_of(domains), *config_files(config), *(file for each in backbones for file in each.files)]
    out = None if out is None else claim(out, "results", inputs)
    unfinished = Unfinished(out, inputs)
    _require_suitable(chosen, backbones)
    fixed = {"ways": ways, "shots": shots, "queries": queries}
    shape: dict[str, Any] = {"protocol": protocol} | {name: each and int(each) for name, each in fixed.items()}
    plans = []
    for domain in domains:
        part, seen = split or domain.evaluation_split(), any(domain.name in each.trained_on for each in backbones)
        layers = [adaptation_preset(preset, domain.name, seen, shots or PROTOCOLS[protocol][1])] if preset else []
        for table in (general, by_domain[domain.name]):
            layers.append({name: checked_options(name, options) for name, options in table.items()})
        drawn = [one for each in seeds for one in sample_episodes(domain, episodes, split=part, seed=each, **shape)]
        plans.append(_Plan(domain, part, seen, drawn, _resolved(chosen, layers, curves)))
        _warn_of_overlap(domain, part, backbones)
    names = [type(source).__name__ if isinstance(source, nn.Module) else os.fspath(source) for source in sources]
    settings = {"backbone": names, "episodes": int(episodes), "seeds": seeds, "split": split, "preset": preset, **shape}
    results: dict[str, Any] = {"format": stored.RESULTS.newest, "settings": settings, "domains": {}, "tasks": {}}
    described = [describe_backbone(each) for each in backbones if unfinished.path]
    with process_group(backbones[0].device):
        for plan in plans:
            name, task = plan.domain.name, _describe(plan)
            key = key_of(described, plan.methods, plan.domain.files, task, seeds, bit_depth) if unfinished.path else ""
            if found := unfinished.finished(name, key):
                note(f"{name}: finished already, in {unfinished.path}")
            results["domains"][name], results["tasks"][name] = found or _run(
                plan, task, backbones, batch_size, len(seeds)
            )
            unfinished.add(results, name, key)
        results = with_checksum(results | {"summary": summarise(results)})
        if out is not None and rank() == 0:
            write_json(out, results)
        unfinished.remove()
    return results


def _named_methods(methods: MethodsLike) -> Methods:
    pairs: list[tuple[str, Any]] = list(methods.items()) if isinstance(methods, Mapping) else []
    for each in [] if isinstance(methods, Mapping) else [methods] if isinstance(methods, str) else methods:
        texts = [text.strip() for text in each.split(",") if text.strip()] if isinstance(each, str) else None
        pairs += [(getattr(each, "__name__", "head"), each)] if texts is None else zip(texts, texts, strict=True)
    if not pairs or len(dict(pairs)) < len(pairs):
        raise UserError(f"Give at least one method, and each once, but got {[name for name, _ in pairs]}.")
    return {str(name): Method.parse(each) if isinstance(each, str) else each for name, each in pairs}


def _resolved(methods: Methods, layers: list[dict[str, Any]], curves: bool) -> Methods:
    return {
        name: each.resolved({"history": curves}, *(layer.get(each.name, {}) for layer in layers))
        if isinstance(each, Method)
        else each
        for name, each in methods.items()
    }


def _require_suitable(methods: Methods, backbones: list[Backbone]) -> None:
    if not backbones:
        raise UserError("No backbone was given.")
    widths = [backbone.width() for backbone in backbones] if len(backbones) > 1 else [0]
    for method in methods.values():
        if isinstance(method, Method):
            require_combinable(method, widths)
            if method.name == "tsa":
                adaptable_convolutions(backbones[0].network)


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


def _run(
    plan: _Plan, task: dict[str, Any], backbones: list[Backbone], batch_size: int, seeds: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    domain = plan.domain
    shuffled = list(map(_with_shuffled_queries, plan.episodes))
    numbers, episodes = sampled_images(shuffled)
    which = "all its classes" if plan.split == "all" else f"the {plan.split} split"
    capped = f", capped at {domain.max_per_class} per class" if domain.max_per_class else ""
    note(
        f"{domain.name}: {len(episodes)} episodes on {which} ({task['classes']} classes, {len(numbers)} images{capped})"
    )
    features = []
    if not all(isinstance(each, Method) and each.tunes_backbone for each in plan.methods.values()):
        features = [embed_shared(backbone, domain, numbers, batch_size) for backbone in backbones]
    for each in features:
        require_finite(each, f"The features of {domain.name}")
    scores = {}
    for name, method in plan.methods.items():
        started, title = time.perf_counter(), f"{domain.name} {name}"
        if isinstance(method, Method) and method.tunes_backbone:
            found, extra = score_tuning(method, backbones[0], domain, shuffled, title), dict[str, Any]()
        else:
            found, extra = _score_frozen(method, features, episodes, title)
        if isinstance(method, Method) and (spoiled := np.isnan(found.accuracies).any(1)).any():
            raise method.diverged(f" on episode {spoiled.argmax()} of {domain.name}")
        scores[name] = stored.score_entry(found.accuracies, seeds) | extra
        if found.without_steps:
            scores[name]["without_steps"] = found.without_steps
        task["seconds_per_episode"][name] = (time.perf_counter() - started) / len(episodes)
        if isinstance(method, Method):
            scores[name]["options"] = dict(method.options)
            if method.name == "mokd" and "diagnostics" not in task:
                first = episode_task(combined(features), episodes[0])
                task["diagnostics"] = diagnose_task(first, method, _DIAGNOSTIC_ROWS).as_json()
    return scores, task


def _with_shuffled_queries(episode: Episode) -> Episode:
    """They are drawn class by class, and their order alone would give their labels away."""
    order = np.random.default_rng([*episode.support, *episode.query]).permutation(len(episode.query))
    return replace(episode, query=episode.query[order], query_labels=episode.query_labels[order])


def _score_frozen(
    method: Method | OwnHead, features: list[Tensor], episodes: list[Episode], title: str
) -> tuple[Scores, dict[str, Any]]:
    how, widths = method.teachers if isinstance(method, Method) else "concat", tuple(each.shape[1] for each in features)
    if how != "best":
        return score_features(method, combined(features, how), widths, episodes, title), {}
    # Chosen with hindsight on these very episodes, as in URL's tables.
    tables = [score_features(method, each, (), episodes, title) for each in features]
    means = [float(table.accuracies[:, -1].mean()) for table in tables]
    best = int(np.argmax(means))  # a NaN comes first, and is reported
    return tables[best], {"teacher": best, "teacher_means": means}


def _describe(plan: _Plan) -> dict[str, Any]:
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
