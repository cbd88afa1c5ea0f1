"""Whatever names one or more results, as runs by name."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from url_models.data.loading import name_and_path
from url_models.errors import UserError
from url_models.evaluation.results import Results, ResultsLike, load_results
from url_models.evaluation.seeds import pooled, pooled_recalls
from url_models.storage.formats import RetrievalFile

RunsLike = ResultsLike | Sequence[ResultsLike] | Mapping[str, ResultsLike | Sequence[ResultsLike]]


class Runs(NamedTuple):
    """Results by their runs' names."""

    accuracies: dict[str, Results]
    recalls: dict[str, Results]


def named_results(sources: RunsLike) -> Runs:
    """Load results by name. Those of a kind that share a name are training seeds of one run, and are pooled."""
    runs = Runs({}, {})
    for name, group in _grouped(sources).items():
        loaded = list(map(load_results, group))
        if accuracies := [own for own in loaded if own.get("kind") != RetrievalFile.KIND]:
            runs.accuracies[name] = pooled(name, accuracies)
        if recalls := [own for own in loaded if own.get("kind") == RetrievalFile.KIND]:
            runs.recalls[name] = pooled_recalls(name, recalls)
    return runs


def results_files(sources: RunsLike) -> list[Any]:
    return [source for group in _grouped(sources).values() for source in group if not isinstance(source, dict)]


def _listed(sources: Any) -> list[Any]:
    listed = list(sources) if isinstance(sources, list | tuple) else [sources]
    if not listed:
        raise UserError("No results were given.")
    return listed


def _grouped(sources: RunsLike) -> dict[str, list[Any]]:
    """Group results by a dict's keys, by `name=path`, or by the shortest part of their paths that differs."""
    if isinstance(sources, Mapping) and "format" not in sources and "domains" not in sources:
        return {name: _listed(group) for name, group in sources.items()}
    pairs = [(None, source) if isinstance(source, dict) else name_and_path(source) for source in _listed(sources)]
    paths = [Path(f"run {place}") if isinstance(source, dict) else source for place, (_, source) in enumerate(pairs, 1)]
    if (commonest := Counter(map(os.path.realpath, paths)).most_common(1)[0])[1] > 1:
        raise UserError(f"{commonest[0]} was given twice.")
    given = {name for name, _ in pairs}
    for shorten in (lambda path: path.stem, lambda path: path.parent.name, os.fspath, os.path.abspath):
        made = [shorten(path) for path, (name, _) in zip(paths, pairs, strict=True) if name is None]
        if len(set(made) - given) == len(made):
            break
    groups = defaultdict(list)
    for name, source in pairs:
        groups[made.pop(0) if name is None else name].append(source)
    return groups
