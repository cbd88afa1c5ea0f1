"""Results as rows of text, for the terminal and the report alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from url_models.errors import UserError, printable, some_of
from url_models.evaluation import published as papers
from url_models.evaluation.results import Results, merged
from url_models.evaluation.runs import RunsLike, named_results
from url_models.evaluation.summary import columns, spread_of, summarise, task_of

MISSING = "–"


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


def _domain_label(results: Results, domain: str) -> str:
    tasks = [task_of(results, domain, method) for method in results["domains"][domain]]
    caps = sorted({task["max_per_class"] for task in tasks if task.get("max_per_class")})
    notes = ["seen"] * all(task.get("seen") for task in tasks) + [f"at most {cap} per class" for cap in caps]
    return f"{domain} ({', '.join(notes)})" if notes else domain


def accuracy_table(results: Results, published: bool = False) -> Table:
    names, summary = columns(results), summarise(results)
    labelled = [(_domain_label(results, domain), entries) for domain, entries in results["domains"].items()]
    count, means = len(labelled), summary["means"]
    groups = [] if count == 1 else list(means) if len(means) == 3 else list(means)[-1:]
    labelled += [(f"Mean, {group}", means[group]) for group in groups]
    rows = [[label, *(_cell(entries.get(name)) for name in names)] for label, entries in labelled]
    scores = [{name: round(entry["mean"], 1) for name, entry in entries.items()} for _, entries in labelled]
    if len(names) > 1 and summary["ranks"]:
        rows.append(["Average rank", *(f"{summary['ranks'][name]:.2f}" for name in names)])
        scores.append({name: -round(rank, 2) for name, rank in summary["ranks"].items()})
    best = frozenset(
        (row, 1 + names.index(name))
        for row, found in enumerate(scores)
        for name, score in found.items()
        if len(found) > 1 and score == max(found.values())
    )
    table = Table(
        "Accuracy in percent, with 95% intervals", ["Domain", *names], rows[:count], rows[count:], _notes(results), best
    )
    return _beside_published(table, results) if published else table


def _notes(results: Results) -> tuple[str, ...]:
    entries = [(domain, *pair) for domain, methods in results["domains"].items() for pair in methods.items()]
    notes = [
        f"On {domain}, {name} took no step, and so is ncc, in {idle} of {len(entry['episodes'])} episodes."
        for domain, name, entry in entries
        if (idle := entry.get("without_steps"))
    ]
    for name in dict.fromkeys(name for _, name, entry in entries if entry.get("transductive")):
        notes.append(f"{name} is transductive: it learned from each episode's queries, without their labels.")
    if counts := sorted({len(entry["training_means"]) for *_, entry in entries if "training_means" in entry}):
        notes.append(f"sd is the standard deviation over {' or '.join(map(str, counts))} training seeds.")
    return tuple(notes)


def published_figures(results: Results) -> dict[str, dict[str, float]]:
    figures = {domain: papers.FIGURES[domain] for domain in results["domains"] if domain in papers.FIGURES}
    if not figures:
        raise UserError(
            f"There are published figures for {', '.join(papers.FIGURES)}, and none for {some_of(results['domains'])}. "
            "Name a domain with evaluate's --data name=path."
        )
    return figures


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


def format_results(results: RunsLike, *, published: bool = False) -> str:
    """The accuracies and the paired differences from the first method, as Markdown tables.

    Args:
        results: What `evaluate` returned or wrote, or several, as `report` takes them.
        published: Adds the papers' figures for those of Meta-Dataset's domains that are there.

    Examples:
        >>> entry = {"mean": 50.0, "ci95": 1.0, "episodes": [49.0, 51.0]}
        >>> format_results({"format": 1, "domains": {"birds": {"ncc": entry}}}).splitlines()[-1]
        '| birds  | 50.0 ± 1.0 |'
    """
    table = merged(named_results(results))
    return "\n\n".join(shown.markdown() for shown in (accuracy_table(table, published), *difference_tables(table)[:1]))
