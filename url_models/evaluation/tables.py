"""Results as rows of text, for the terminal and the report alike."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from url_models.errors import UserError, printable, some_of
from url_models.evaluation import caveats
from url_models.evaluation import published as papers
from url_models.evaluation.results import Results, merged
from url_models.evaluation.runs import Runs, RunsLike, named_results
from url_models.evaluation.summary import (
    STANDARD,
    Entry,
    are_alike,
    columns,
    is_comparable,
    protocol_of,
    spread_of,
    summarise,
    tasks_by_domain,
)
from url_models.evaluation.winners import LEVEL, win_on

MISSING = "–"
_RANKS = (
    "Ranks follow Meta-Dataset's unpaired rule, which compares each column's own interval. "
    "So columns can share a rank though one wins clearly, episode by episode."
)
_SIGNIFICANCE = (
    f"Significant means that the best beat every other column at the {LEVEL:.0%} level, by a t-test that is paired "
    "where they ran the same episodes. It covers the draw of episodes, and not that of a training run."
)


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    footer: list[list[str]]
    notes: tuple[str, ...] = ()
    best: frozenset[tuple[int, int]] = frozenset()  # (row, column), with the footer's rows after the others

    def markdown(self) -> str:
        lines = [
            [printable(cell).replace("|", r"\|") for cell in row] for row in (self.header, *self.rows, *self.footer)
        ]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        padded = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in lines]
        padded.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
        table = "\n".join(f"| {' | '.join(row)} |" for row in padded)
        return "\n\n".join([printable(self.title), table, *map(printable, self.notes)])


def _cell(entry: Mapping[str, Any] | None, sign: str = "") -> str:
    if not entry:
        return MISSING
    spread = spread_of(entry)
    return f"{entry['mean']:{sign}.1f} ± {entry['ci95']:.1f}" + ("" if spread is None else f" (sd {spread:.1f})")


def _marked(rows: Sequence[Mapping[str, float]], names: Sequence[str]) -> frozenset[tuple[int, int]]:
    """Return the places of each row's greatest scores, unless all are equal."""
    return frozenset(
        (row, 1 + names.index(name))
        for row, found in enumerate(rows)
        for name, score in found.items()
        if min(found.values()) < score == max(found.values())
    )


def accuracy_table(results: Results, published: bool = False) -> Table:
    names, summary, tasks = columns(results), summarise(results), tasks_by_domain(results)
    labelled = [(caveats.label(domain, tasks[domain]), entries) for domain, entries in results["domains"].items()]
    count, means = len(labelled), summary["means"]
    groups = [] if count == 1 else list(means) if len(means) == 3 else list(means)[-1:]
    labelled += [(f"Mean, {group}", means[group]) for group in groups]
    rows = [[label, *(_cell(entries.get(name)) for name in names)] for label, entries in labelled]
    is_contest = [is_comparable(results, domain) for domain in results["domains"]]
    is_contest += [all(is_contest)] * len(groups)
    scores = [
        {name: round(entry["mean"], 1) for name, entry in entries.items() if is_fair}
        for (_, entries), is_fair in zip(labelled, is_contest, strict=True)
    ]
    notes = [*caveats.of_protocols(tasks), *caveats.of_images(tasks), *caveats.of_methods(results)]
    if len(names) > 1 and summary["ranks"]:
        rows.append(["Average rank", *(f"{summary['ranks'][name]:.2f}" for name in names)])
        scores.append({name: -round(rank, 2) for name, rank in summary["ranks"].items()})
        notes.append(_RANKS)
    title = "Accuracy in percent, with 95% intervals"
    table = Table(title, ["Domain", *names], rows[:count], rows[count:], tuple(notes), _marked(scores, names))
    return _beside_published(table, results) if published else table


def winner_tables(results: Results) -> list[Table]:
    """Make the table of each domain's best column, if any domain has several."""
    rows = []
    for domain in results["domains"]:
        if win := win_on(results, domain):
            p_value = "p < 0.001" if win.p_value < 0.001 else f"p = {win.p_value:.3f}"
            verdict = f"{'yes' if win.p_value < LEVEL else 'no'}, {p_value}"
            best = win.best if win.lead["mean"] else f"{win.best} (tied)"
            rows.append([domain, best, win.runner_up, _cell(win.lead, "+"), verdict])
    header = ["Domain", "Best", "Runner-up", "Lead in points", "Significant"]
    return [Table("The best on each domain", header, rows, [], (_SIGNIFICANCE,))] * bool(rows)


def recall_tables(runs: Mapping[str, Results]) -> list[Table]:
    """Make one table with a column for each k or, of several runs, a table for each k with a column for each run."""
    tasks: caveats.Tasks = {}
    for run, results in runs.items():
        for domain, entry in results["domains"].items():
            tasks.setdefault(domain, {})[run] = entry
    ks = sorted({k for entries in tasks.values() for entry in entries.values() for k in entry["recall"]}, key=int)
    layouts = {f"Recall@{k} in percent": {run: (run, k) for run in runs} for k in ks}
    if len(runs) == 1:
        layouts = {"Recall in percent": {f"Recall@{k}": (run, k) for run in runs for k in ks}}
    tables = []
    for title, layout in layouts.items():
        rows, scores = [], []
        for domain, entries in tasks.items():
            found = {name: entries.get(run, {}).get("recall", {}).get(k) for name, (run, k) in layout.items()}
            cells = [MISSING if recall is None else f"{recall:.1f}" for recall in found.values()]
            rows.append([caveats.label(domain, entries), *cells])
            is_fair = len(runs) > 1 and are_alike(list(entries.values()))
            scores.append({name: round(recall, 1) for name, recall in found.items() if is_fair and recall is not None})
        notes = tuple(caveats.of_images(tasks))
        tables.append(Table(title, ["Domain", *layout], rows, [], notes, _marked(scores, list(layout))))
    return tables


def published_figures(results: Results) -> dict[str, dict[str, float]]:
    figures = {domain: papers.FIGURES[domain] for domain in results["domains"] if domain in papers.FIGURES}
    if not figures:
        raise UserError(
            f"There are published figures for {', '.join(papers.FIGURES)}, and none for {some_of(results['domains'])}. "
            "Name a domain with evaluate's --data name=path."
        )
    tasks = tasks_by_domain(results)
    faults = {domain: _unlike_published(tasks[domain].values()) for domain in figures}
    if all(faults.values()):
        domain, fault = next(iter(faults.items()))
        raise UserError(
            f"The published figures are for standard episodes of the test classes, but {domain} was evaluated on "
            f"{fault}. Leave out --published."
        )
    return {domain: own for domain, own in figures.items() if not faults[domain]}


def _unlike_published(tasks: Iterable[Entry]) -> str:
    for task in tasks:
        if protocol_of(task) not in ("", STANDARD):
            return f"{protocol_of(task)} episodes"
        if task.get("split", "test") != "test":
            return f"its {task['split']} classes".replace("its all", "all its")
    return ""


def _beside_published(table: Table, results: Results) -> Table:
    """Add the papers' figures.

    They come from other episodes and weights, so they take no part in the means, ranks or bold type.
    """
    figures, blank = published_figures(results), [MISSING] * len(papers.COLUMNS)
    added = [
        [f"{figure:.1f}" for figure in figures[name].values()] if name in figures else blank
        for name in results["domains"]
    ]
    return table._replace(
        header=[*table.header, *papers.COLUMNS],
        rows=[row + more for row, more in zip(table.rows, added, strict=True)],
        footer=[row + blank for row in table.footer],
        notes=(*table.notes, papers.SOURCE),
    )


def difference_tables(results: Results) -> list[Table]:
    """Make a table for each baseline, of the later columns minus it."""
    by_baseline: dict[str, list[Any]] = {}
    for difference in summarise(results)["differences"]:
        by_baseline.setdefault(difference["baseline"], []).append(difference)
    return [
        Table(
            f"Paired difference from {baseline}, in points",
            ["Domain", *(difference["method"] for difference in found)],
            [
                [name, *(_cell(difference["domains"].get(name), "+") for difference in found)]
                for name in results["domains"]
            ],
            [["Mean", *(_cell(difference, "+") for difference in found)]] * (len(results["domains"]) > 1),
        )
        for baseline, found in by_baseline.items()
    ]


def main_tables(runs: Runs, published: bool) -> list[Table]:
    """Return the accuracies and the recalls, of those that there are."""
    if published and not runs.accuracies:
        raise UserError("There are no published recalls here. Leave out --published.")
    accuracies = [accuracy_table(merged(runs.accuracies), published)] if runs.accuracies else []
    return accuracies + recall_tables(runs.recalls)


def format_results(results: RunsLike, *, published: bool = False) -> str:
    """The accuracies, each domain's best method and the paired differences from the first, as Markdown tables.

    Args:
        results: What `evaluate` or `retrieve` returned or wrote, or several, as `report` takes them.
        published: Adds the papers' figures for those of Meta-Dataset's domains that are there.

    Examples:
        >>> entry = {"mean": 50.0, "ci95": 1.0, "episodes": [49.0, 51.0]}
        >>> format_results({"format": 1, "domains": {"birds": {"ncc": entry}}}).splitlines()[-1]
        '| birds  | 50.0 ± 1.0 |'
    """
    table = merged((runs := named_results(results)).accuracies)
    tables = [*main_tables(runs, published), *winner_tables(table), *difference_tables(table)[:1]]
    return "\n\n".join(shown.markdown() for shown in tables)
