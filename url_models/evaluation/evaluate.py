"""Few-shot accuracy of several methods on the same episodes."""

import hashlib
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn

from url_models.adaptation.head import require_finite
from url_models.adaptation.method import Method, Trial
from url_models.adaptation.methods import METHODS, MethodLike, as_method
from url_models.adaptation.scoring import Exam, Scores, score
from url_models.backbones.backbone import Backbone
from url_models.backbones.loading import BackboneLike, Transform, as_backbones, listed
from url_models.data.domain import Domain
from url_models.data.episodes import PROTOCOLS, Episode, sample_episodes
from url_models.data.loading import DomainLike, files_of, load_domains
from url_models.devices import DeviceLike, process_group, rank
from url_models.errors import UserError, require_choice, some_of, warn
from url_models.evaluation import results as stored
from url_models.evaluation.diagnostics import Diagnostics
from url_models.evaluation.summary import summarise
from url_models.evaluation.unfinished import Unfinished, describe_backbone, key_of
from url_models.files import PathLike, with_checksum
from url_models.limits import require_at_least
from url_models.options import ConfigLike, config_files, read_config
from url_models.outputs import claim, write_json
from url_models.presets import require_known
from url_models.progress import note

MethodsLike = MethodLike | Iterable[MethodLike] | Mapping[str, MethodLike]
Methods = dict[str, Method]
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

    `methods` are names with options, `Method`s, scikit-learn estimators, or functions of (features, labels) that
    return anything with a `predict`. A method with learned state finds it in `backbone`.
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
    sources = listed(backbone)
    backbones = as_backbones(sources, transform, device)
    inputs = [*files_of(domains), *config_files(config), *(file for each in backbones for file in each.files)]
    out = None if out is None else claim(out, "results", inputs)
    unfinished = Unfinished(out, inputs)
    fixed = {"ways": ways, "shots": shots, "queries": queries}
    shape: dict[str, Any] = {"protocol": protocol} | {name: each and int(each) for name, each in fixed.items()}
    plans = []
    for domain in domains:
        part, seen = split or domain.evaluation_split(), any(domain.name in each.trained_on for each in backbones)
        trial = Trial(domain.name, seen, shots or PROTOCOLS[protocol][1]) if preset else None
        if preset:
            require_known(preset, domain.name)
        resolved = _resolved(chosen, trial, [general, by_domain[domain.name]], curves)
        for method in resolved.values():
            method.ready_for(backbones)  # only to refuse it now: a copy of a state for each domain would add up
        drawn = [one for each in seeds for one in sample_episodes(domain, episodes, split=part, seed=each, **shape)]
        plans.append(_Plan(domain, part, seen, drawn, resolved))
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


def _run(
    plan: _Plan, task: dict[str, Any], backbones: list[Backbone], batch_size: int, seeds: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    domain, exam = plan.domain, Exam.of(plan.domain, plan.episodes)
    which = "all its classes" if plan.split == "all" else f"the {plan.split} split"
    capped = f", capped at {domain.max_per_class} per class" if domain.max_per_class else ""
    sizes = f"{task['classes']} classes, {len(exam.numbers)} images{capped}"
    note(f"{domain.name}: {len(exam.episodes)} episodes on {which} ({sizes})")
    methods = {name: each.ready_for(backbones) for name, each in plan.methods.items()}
    exam = exam.embedded(backbones, list(methods.values()), batch_size)
    for each in exam.features:
        require_finite(each, f"The features of {domain.name}")
    scores = {}
    for name, method in methods.items():
        started = time.perf_counter()
        found, extra = _score(method, backbones, exam, f"{domain.name} {name}")
        if (spoiled := np.isnan(found.accuracies).any(1)).any():
            raise method.diverged(f" on episode {spoiled.argmax()} of {domain.name}")
        scores[name] = stored.score_entry(found.accuracies, seeds) | extra
        if found.without_steps:
            scores[name]["without_steps"] = found.without_steps
        task["seconds_per_episode"][name] = (time.perf_counter() - started) / len(exam.episodes)
        scores[name]["options"] = method.options
        if exam.features and "diagnostics" not in task:
            first = exam.support(exam.episodes[0], backbones[0].device)
            if arrays := method.diagnostics(method.task_of(first), _DIAGNOSTIC_ROWS):
                task["diagnostics"] = Diagnostics(**arrays).as_json()
    return scores, task


def _score(method: Method, backbones: list[Backbone], exam: Exam, title: str) -> tuple[Scores, dict[str, Any]]:
    if method.teachers != "best" or not exam.features:
        return score(method, backbones, exam, title), {}
    # Chosen with hindsight on these very episodes, as in URL's tables.
    alone = zip(backbones, exam.features, strict=True)
    tables = [score(method, [backbone], replace(exam, features=[rows]), title) for backbone, rows in alone]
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
