"""results.json: its entries, reading it back, and several files as one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from url_models.errors import UserError
from url_models.files import PathLike, read_json, require_format

FORMAT = 1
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
    content: Results = read_json(source)
    require_format(content, source, "results", FORMAT)
    try:
        entries = [entry for methods in content["domains"].values() for entry in methods.values()]
        finite = all(np.isfinite([entry["mean"], entry["ci95"], *entry["episodes"]]).all() for entry in entries)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{source} is not a whole results file: missing or unexpected entry {error}.") from error
    if not entries or not finite:
        raise UserError(f"{source} holds no accuracies, or some that are not finite. Run evaluate again.")
    return content


def named_results(sources: ResultsLike | Sequence[ResultsLike] | Mapping[str, ResultsLike]) -> dict[str, Results]:
    """Each file under the shortest of its stem, its folder and its path that tells them all apart."""
    if isinstance(sources, Mapping) and "format" not in sources:
        return {name: load_results(source) for name, source in sources.items()}
    listed: list[Any] = list(sources) if isinstance(sources, list | tuple) else [sources]
    if not listed:
        raise UserError("No results were given.")
    paths = [Path(f"run {number}" if isinstance(each, dict) else each) for number, each in enumerate(listed, 1)]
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
    return {"format": FORMAT, "domains": domains}
