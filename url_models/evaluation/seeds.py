"""The results of several training seeds of one run, as one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from url_models.errors import UserError
from url_models.evaluation.results import Results, interval
from url_models.evaluation.summary import is_enlarged


def pooled(name: str, runs: Sequence[Results]) -> Results:
    """Pool training seeds. Each episode's accuracy is its mean over the seeds, so that columns can still be paired."""
    if len(runs) == 1:
        return runs[0]
    if len({repr(_what_was_run(run)) for run in runs}) > 1:
        raise UserError(
            f"The results named {name!r} differ in their domains, methods or episodes, so they can't be pooled. "
            "Evaluate each training seed with the same options and the same --seed."
        )
    domains = {
        domain: {method: _pooled_entry([run["domains"][domain][method] for run in runs]) for method in methods}
        for domain, methods in runs[0]["domains"].items()
    }
    tasks = {
        domain: _pooled_task([run.get("tasks", {}).get(domain, {}) for run in runs])
        for domain in runs[0].get("tasks", {})
    }
    return {"format": runs[0]["format"], "settings": _pooled_settings(runs), "domains": domains, "tasks": tasks}


def pooled_recalls(name: str, runs: Sequence[Results]) -> Results:
    """Pool training seeds' recalls, by their mean."""
    if len(runs) == 1:
        return runs[0]
    searches = [{key: (own["images"], list(own["recall"])) for key, own in run["domains"].items()} for run in runs]
    if any(search != searches[0] for search in searches):
        raise UserError(f"The recalls named {name!r} differ in their domains, images or k, so they can't be pooled.")
    domains = {}
    for domain in runs[0]["domains"]:
        entries = [run["domains"][domain] for run in runs]
        recall = {k: float(np.mean([entry["recall"][k] for entry in entries])) for k in entries[0]["recall"]}
        domains[domain] = _pooled_task(entries) | {"recall": recall, "training_seeds": len(runs)}
    return runs[0] | {"settings": _pooled_settings(runs), "domains": domains}


def _pooled_settings(runs: Sequence[Results]) -> dict[str, Any]:
    backbones = [backbone for run in runs for backbone in run.get("settings", {}).get("backbone", [])]
    return {**runs[0].get("settings", {}), "backbone": backbones}


def _pooled_task(tasks: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One seed that was tested on its training classes, or on enlarged images, marks them all."""
    return max(tasks, key=lambda task: (task.get("training_classes", 0), is_enlarged(task)))


def _what_was_run(results: Results) -> list[Any]:
    return [
        (
            domain,
            results.get("tasks", {}).get(domain, {}).get("fingerprint"),
            method,
            entry.get("options"),
            len(entry["episodes"]),
        )
        for domain, methods in sorted(results["domains"].items())
        for method, entry in sorted(methods.items())
    ]


def _pooled_entry(entries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    episodes = np.mean([entry["episodes"] for entry in entries], 0)
    found = {**entries[0], **interval(episodes), "episodes": episodes.tolist()}
    if all("curve" in entry for entry in entries):
        found["curve"] = np.mean([entry["curve"] for entry in entries], 0).tolist()
    return found | {"training_means": [entry["mean"] for entry in entries]}
