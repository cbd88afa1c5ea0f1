"""Means over domains, average ranks and paired differences."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from url_models.data.episodes import PROTOCOLS
from url_models.evaluation.results import Results, interval

Entry = Mapping[str, Any]
STANDARD = "standard"


def columns(results: Results) -> list[str]:
    return list(dict.fromkeys(method for methods in results["domains"].values() for method in methods))


def task_of(results: Results, domain: str, method: str) -> Entry:
    task: Entry = results["domains"][domain][method].get("task") or results.get("tasks", {}).get(domain, {})
    return task


def tasks_by_domain(results: Results) -> dict[str, dict[str, Entry]]:
    return {
        domain: {name: task_of(results, domain, name) for name in entries}
        for domain, entries in results["domains"].items()
    }


def is_enlarged(task: Entry) -> bool:
    return bool(task.get("shrunk_to") and max(task.get("input_sizes") or [0]) > task["shrunk_to"])


def protocol_of(task: Entry) -> str:
    """Describe a merged task's episodes, as in "5-way 1-shot", or return "" if its results don't say."""
    settings = task.get("settings", {})
    if (protocol := settings.get("protocol")) is None:
        return ""
    ways, shots = PROTOCOLS.get(str(protocol), (None, None))
    ways, shots, queries = settings.get("ways") or ways, settings.get("shots") or shots, settings.get("queries")
    if not (ways or shots or queries):
        return STANDARD
    return f"{ways or 'varying'}-way {shots or 'varying'}-shot" + (f" {queries}-query" if queries else "")


def are_alike(tasks: Sequence[Entry]) -> bool:
    """Say whether these tasks are equally hard, as far as their results say: the same protocol on the same classes."""
    facts = [(protocol_of(task), task.get("split"), task.get("classes"), task.get("images")) for task in tasks]
    caps = {task.get("max_per_class") for task in tasks if "split" in task}
    return len(caps) < 2 and all(len(set(filter(None, values))) < 2 for values in zip(*facts, strict=True))


def is_comparable(results: Results, domain: str) -> bool:
    return are_alike([task_of(results, domain, name) for name in results["domains"][domain]])


def are_paired(results: Results, domain: str, *names: str) -> bool:
    """Say whether these columns ran the very same episodes."""
    entries = results["domains"][domain]
    if not all(name in entries and entries[name]["episodes"] for name in names):
        return False
    return (
        len({(task_of(results, domain, name).get("fingerprint"), len(entries[name]["episodes"])) for name in names})
        == 1
    )


def mean_of(entries: Sequence[Entry]) -> dict[str, float]:
    """Domains' episodes are independent, so their intervals add in quadrature."""
    mean = sum(entry["mean"] for entry in entries) / len(entries)
    found: dict[str, Any] = {"mean": mean, "ci95": math.hypot(*(entry["ci95"] for entry in entries)) / len(entries)}
    if all("training_means" in entry for entry in entries):
        found["training_means"] = np.mean([entry["training_means"] for entry in entries], 0).tolist()
    return found


def spread_of(entry: Entry) -> float | None:
    """The standard deviation of the training seeds' means, where several were pooled."""
    return float(np.std(entry["training_means"], ddof=1)) if "training_means" in entry else None


def ranks(entries: Mapping[str, Entry]) -> dict[str, float]:
    """Rank as Meta-Dataset does: the best left, and all that don't differ from it at 95%, share their mean rank."""
    left, found = dict(entries), dict[str, float]()
    while left:
        best = max(left.values(), key=lambda entry: entry["mean"])
        tied = [
            name
            for name, entry in left.items()
            if best["mean"] - entry["mean"] <= math.hypot(best["ci95"], entry["ci95"])
        ]
        found |= dict.fromkeys(tied, len(found) + (len(tied) + 1) / 2)
        left = {name: entry for name, entry in left.items() if name not in found}
    return found


def paired_difference(results: Results, method: str, baseline: str) -> dict[str, Any] | None:
    """Return `method` minus `baseline`, on each domain where both ran the same episodes, and the mean over those."""
    found = {}
    for domain, entries in results["domains"].items():
        if are_paired(results, domain, method, baseline):
            found[domain] = interval(np.subtract(entries[method]["episodes"], entries[baseline]["episodes"]))
    if not found:
        return None
    return {"method": method, "baseline": baseline, "domains": found, **mean_of(list(found.values()))}


def summarise(results: Results) -> dict[str, Any]:
    """Means and ranks cover the domains that every column has. Seen and unseen need the columns to agree."""
    names = columns(results)
    shared = {domain: entries for domain, entries in results["domains"].items() if len(entries) == len(names)}
    seen = {domain: {task_of(results, domain, name).get("seen") for name in names} for domain in shared}
    groups = {
        "seen": [domain for domain in shared if seen[domain] == {True}],
        "unseen": [domain for domain in shared if seen[domain] == {False}],
        "all": list(shared),
    }
    if len(groups["seen"]) + len(groups["unseen"]) < len(shared):
        groups = {"all": groups["all"]}
    by_domain = [ranks(entries) for domain, entries in shared.items() if is_comparable(results, domain)]
    differences = (paired_difference(results, later, earlier) for earlier, later in combinations(names, 2))
    return {
        "means": {
            group: {name: mean_of([shared[domain][name] for domain in members]) for name in names}
            for group, members in groups.items()
            if members
        },
        "ranks": {name: float(np.mean([ranking[name] for ranking in by_domain])) for name in names if by_domain},
        "differences": [difference for difference in differences if difference],
    }
