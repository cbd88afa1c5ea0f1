"""results.json: its entries, reading it back, and several runs as one table."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from url_models.storage.formats import ResultsFile, RetrievalFile
from url_models.storage.reader import PathLike, user_path
from url_models.storage.writer import file_kind

Results = dict[str, Any]
ResultsLike = PathLike | Results


def interval(values: Any) -> dict[str, float]:
    """The mean, and the half-width of its 95% interval."""
    return {"mean": float(np.mean(values)), "ci95": float(1.96 * np.std(values) / len(values) ** 0.5)}


def score_entry(table: np.ndarray, seeds: int) -> dict[str, Any]:
    """Build a method's entry from its (episodes, steps) accuracies, with the seeds' episodes one after another."""
    final = table[:, -1]
    entry: dict[str, Any] = {**interval(final), "episodes": final.tolist()}
    if seeds > 1:
        entry["seed_means"] = final.reshape(seeds, -1).mean(1).tolist()
    if table.shape[1] > 1:
        entry["curve"] = table.mean(0).tolist()
    return entry


def load_results(source: ResultsLike) -> Results:
    """Read what `evaluate` or `retrieve` wrote."""
    if isinstance(source, dict):
        return source
    if file_kind(path := user_path(source)) == RetrievalFile.KIND:
        return RetrievalFile.checked_json(path)
    content = ResultsFile.checked_json(path)
    if not content["domains"] or not all(content["domains"].values()):
        raise ResultsFile.damaged(source, "it holds no accuracies")
    for domain, task in content.get("tasks", {}).items():
        lengths = {len(entry["episodes"]) for entry in content["domains"].get(domain, {}).values()}
        if "support" in task and len(lengths | {len(task.get(key, ())) for key in ("ways", "support")}) > 1:
            raise ResultsFile.damaged(source, f"its lists of the episodes of {domain} differ in length")
    return content


def merged(runs: Mapping[str, Results]) -> Results:
    """Make one table with a column for each run's methods. An entry's `task` describes its own episodes and run."""
    domains: dict[str, Any] = {}
    for run, results in runs.items():
        for domain, methods in results["domains"].items():
            task = results.get("tasks", {}).get(domain) or {"fingerprint": f"{run} alone"}
            task = task | {"settings": results.get("settings", {})}
            for method, entry in methods.items():
                domains.setdefault(domain, {})[f"{run}: {method}" if len(runs) > 1 else method] = {"task": task} | entry
    return {"format": ResultsFile.NEWEST, "domains": domains}
