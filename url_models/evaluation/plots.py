"""The report's plots. Names are drawn as they are written, never as mathematics."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from url_models.errors import printable
from url_models.evaluation.results import Results, interval
from url_models.evaluation.summary import columns, task_of

_SHOT_BINS = np.array([1, 1.5, 3, 6, 12, 24, 48, np.inf])
_MARKERS = "osD^vP*X"


def _style(results: Results, method: str) -> dict[str, Any]:
    number = columns(results).index(method)
    return {"color": colormaps["tab10"](number % 10), "marker": _MARKERS[number % len(_MARKERS)], "markersize": 4}


def _finish(figure: Figure, results: Results, names: list[str], labels: Mapping[str, str] | None = None) -> Figure:
    handles = [figure.axes[0].plot([], [], **_style(results, name))[0] for name in names]
    legend = figure.legend(handles, ["name"] * len(names), loc="outside right upper", frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):  # a leading underscore would hide an entry
        text.set(text=printable(labels[name] if labels else name), parse_math=False)
    return figure


def by_domain(results: Results) -> Figure:
    names, domains = columns(results), results["domains"]
    figure = Figure(figsize=(10, 1.2 + len(domains) * (0.25 + 0.1 * len(names))), layout="constrained")
    axes = figure.subplots()
    for row, entries in enumerate(domains.values()):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95" if row % 2 else "white", zorder=0)
        for name, entry in entries.items():
            place = row + 0.8 * ((names.index(name) + 0.5) / len(names) - 0.5)
            axes.errorbar(entry["mean"], place, xerr=entry["ci95"], capsize=2, **_style(results, name))
    axes.set_yticks(range(len(domains)), list(map(printable, domains)), parse_math=False)
    axes.set(xlabel="Accuracy (%), with 95% intervals", ylim=(len(domains) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.4)
    return _finish(figure, results, names)


def _panels(
    results: Results,
    has: Callable[[str, str], bool],
    draw: Callable[[Any, str, str], None],
    label: str,
    labels: Mapping[str, str] | None = None,
) -> Figure | None:
    """Draw one panel for each domain with a method that `has` something to draw."""
    found = {domain: [name for name in entries if has(domain, name)] for domain, entries in results["domains"].items()}
    found = {domain: names for domain, names in found.items() if names}
    if not found:
        return None
    across = 2 if len(found) == 4 else min(3, len(found))
    down = -(-len(found) // across)
    figure = Figure(figsize=(10, 2.9 * down), layout="constrained")
    for place, (domain, names) in enumerate(found.items(), 1):
        axes = figure.add_subplot(down, across, place)
        for name in names:
            draw(axes, domain, name)
        axes.set_title(printable(domain), parse_math=False)
        axes.set(xlabel=label, ylabel="Accuracy (%)")
        axes.grid(alpha=0.4)
    return _finish(figure, results, list(dict.fromkeys(name for names in found.values() for name in names)), labels)


def by_shots(results: Results) -> Figure | None:
    def draw(axes: Any, domain: str, name: str) -> None:
        task, accuracies = task_of(results, domain, name), np.array(results["domains"][domain][name]["episodes"])
        shots = np.divide(task["support"], task["ways"])
        bins = np.digitize(shots, _SHOT_BINS)
        points = [
            (shots[bins == band].mean(), *interval(accuracies[bins == band]).values()) for band in np.unique(bins)
        ]
        axes.errorbar(*zip(*points, strict=True), capsize=2, linewidth=1, **_style(results, name))
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")

    return _panels(results, lambda *key: bool(task_of(results, *key).get("support")), draw, "Mean shots per class")


def by_step(results: Results) -> Figure | None:
    def draw(axes: Any, domain: str, name: str) -> None:
        axes.plot(results["domains"][domain][name]["curve"], markevery=0.2, **_style(results, name))

    return _panels(results, lambda domain, name: bool(results["domains"][domain][name].get("curve")), draw, "Step")


def by_gamma(results: Results) -> Figure | None:
    """Draw a line through the columns of `mokd` that differ only in γ."""
    sweeps = {domain: _gamma_sweeps(results, domain) for domain in results["domains"]}

    def draw(axes: Any, domain: str, name: str) -> None:
        points = sorted((entry["options"]["gamma"], entry["mean"], entry["ci95"]) for entry in sweeps[domain][name])
        axes.errorbar(*zip(*points, strict=True), capsize=2, linewidth=1, **_style(results, name))

    labels = {name: re.sub(r":gamma=[^:]*", "", name) for name in columns(results)}
    return _panels(results, lambda domain, name: name in sweeps[domain], draw, "γ", labels)


def _gamma_sweeps(results: Results, domain: str) -> dict[str, list[Any]]:
    """Return each sweep's entries, under the name of its first column."""
    groups = defaultdict(list)
    for name, entry in results["domains"][domain].items():
        options, task = dict(entry.get("options", {})), task_of(results, domain, name)
        if "search" in options and isinstance(options.pop("gamma", None), int | float):  # which ssl-hsic lacks
            rest = task.get("settings", {}).get("backbone"), task.get("input_sizes"), task.get("fingerprint"), options
            groups[repr(rest)].append((name, entry))
    return {
        group[0][0]: [entry for _, entry in group]
        for group in groups.values()
        if len({entry["options"]["gamma"] for _, entry in group}) > 1
    }
