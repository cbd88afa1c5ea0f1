"""results.json: its entries, reading it back, and several runs as one table."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from url_models.files import Format, PathLike, user_path
from url_models.schema import number, or_none, whole

_PERCENT, _MATRIX = number(0, 100), [[number()]]
RESULTS = Format(
    "results",
    1,
    {
        "settings?": dict,
        "domains": {
            str: {
                str: {
                    "mean": _PERCENT,
                    "ci95": number(0),
                    "episodes": [_PERCENT],
                    "curve?": [_PERCENT],
                    "without_steps?": whole(),
                    "transductive?": bool,
                }
            }
        },
        "tasks?": {
            str: {
                "seen?": bool,
                "max_per_class?": or_none(whole(1)),
                "fingerprint?": str,
                "ways?": [whole(1)],
                "support?": [whole(1)],
                "diagnostics?": {"before": _MATRIX, "after": _MATRIX, "scales": [number(0)], "power": [number()]},
            }
        },
    },
    "Copy it again, or run evaluate again.",
)
Results = dict[str, Any]
ResultsLike = PathLike | Results


def interval(values: Any) -> dict[str, float]:
    """The mean, and the half-width of its 95% interval."""
    return {"mean": float(np.mean(values)), "ci95": float(1.96 * np.std(values) / len(values) ** 0.5)}


def score_entry(table: np.ndarray, seeds: int) -> dict[str, Any]:
    """From accuracies (episodes, steps), the seeds' episodes one after another."""
    final = table[:, -1]
    entry: dict[str, Any] = {**interval(final), "episodes": final.tolist()}
    if seeds > 1:
        entry["seed_means"] = final.reshape(seeds, -1).mean(1).tolist()
    if table.shape[1] > 1:
        entry["curve"] = table.mean(0).tolist()
    return entry


def load_results(source: ResultsLike) -> Results:
    if isinstance(source, dict):
        return source
    content = RESULTS.read_json(user_path(source))
    if not content["domains"] or not all(content["domains"].values()):
        raise RESULTS.damaged(source, "it holds no accuracies")
    for domain, task in content.get("tasks", {}).items():
        lengths = {len(entry["episodes"]) for entry in content["domains"].get(domain, {}).values()}
        if "support" in task and len(lengths | {len(task.get(key, ())) for key in ("ways", "support")}) > 1:
            raise RESULTS.damaged(source, f"its lists of the episodes of {domain} differ in length")
    return content


def merged(runs: Mapping[str, Results]) -> Results:
    """One table with a column for each run's methods. An entry's `task` describes its own episodes."""
    domains: dict[str, Any] = {}
    for run, results in runs.items():
        for domain, methods in results["domains"].items():
            task = results.get("tasks", {}).get(domain) or {"fingerprint": f"{run} alone"}
            for method, entry in methods.items():
                domains.setdefault(domain, {})[f"{run}: {method}" if len(runs) > 1 else method] = {"task": task} | entry
    return {"format": RESULTS.newest, "domains": domains}
