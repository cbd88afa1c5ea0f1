"""results.json: its entries, reading it back, and several files as one."""

from collections import Counter
from collections.abc import Mapping, Sequence, ValuesView
from pathlib import Path
from typing import Any

import numpy as np

from url_models.errors import UserError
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
    for domain, task in (content.get("tasks") or {}).items():
        lengths = {len(entry["episodes"]) for entry in content["domains"].get(domain, {}).values()}
        if "support" in task and len(lengths | {len(task.get(key) or ()) for key in ("ways", "support")}) > 1:
            raise RESULTS.damaged(source, f"its lists of the episodes of {domain} differ in length")
    return content


def results_files(sources: Any) -> list[PathLike]:
    """The paths among whatever `named_results` takes."""
    listed = sources.values() if isinstance(sources, Mapping) and "format" not in sources else sources
    listed = listed if isinstance(listed, list | tuple | ValuesView) else [listed]
    return [user_path(each) for each in listed if not isinstance(each, dict)]


def named_results(sources: ResultsLike | Sequence[ResultsLike] | Mapping[str, ResultsLike]) -> dict[str, Results]:
    """Each file under the shortest of its stem, its folder and its path that tells them all apart."""
    if isinstance(sources, Mapping) and "format" not in sources:
        return {name: load_results(source) for name, source in sources.items()}
    listed: list[Any] = list(sources) if isinstance(sources, list | tuple) else [sources]
    if not listed:
        raise UserError("No results were given.")
    paths = [Path(f"run {place}" if isinstance(each, dict) else each) for place, each in enumerate(listed, 1)]
    for names in ([path.stem for path in paths], [path.parent.name for path in paths], list(map(str, paths))):
        if len(set(names)) == len(names):
            return dict(zip(names, map(load_results, listed), strict=True))
    raise UserError(f"{Counter(paths).most_common(1)[0][0]} was given twice.")


def merged(runs: Mapping[str, Results]) -> Results:
    """One table with a column for each run's methods. An entry's `task` describes its own episodes."""
    domains: dict[str, Any] = {}
    for run, results in runs.items():
        for domain, methods in results["domains"].items():
            task = results.get("tasks", {}).get(domain) or {"fingerprint": f"{run} alone"}
            for method, entry in methods.items():
                domains.setdefault(domain, {})[f"{run}: {method}" if len(runs) > 1 else method] = entry | {"task": task}
    return {"format": RESULTS.newest, "domains": domains}
