"""Results as rows of text, for the terminal and the report alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from url_models.errors import printable
from url_models.evaluation.results import Results
from url_models.evaluation.summary import columns, summarise, task_of

MISSING = "–"


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    footer: list[list[str]]
    notes: tuple[str, ...] = ()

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
    return f"{entry['mean']:{sign}.1f} ± {entry['ci95']:.1f}" if entry else MISSING


def _domain_label(results: Results, domain: str) -> str:
    tasks = [task_of(results, domain, method) for method in results["domains"][domain]]
    caps = sorted({task["max_per_class"] for task in tasks if task.get("max_per_class")})
    notes = ["seen"] * all(task.get("seen") for task in tasks) + [f"at most {cap} per class" for cap in caps]
    return f"{domain} ({', '.join(notes)})" if notes else domain


def accuracy_table(results: Results) -> Table:
    names, summary = columns(results), summarise(results)
    rows = [
        [_domain_label(results, domain), *(_cell(entries.get(name)) for name in names)]
        for domain, entries in results["domains"].items()
    ]
    means = summary["means"]
    groups = [] if len(rows) == 1 else list(means) if len(means) == 3 else list(means)[-1:]
    footer = [[f"Mean, {group}", *(_cell(means[group][name]) for name in names)] for group in groups]
    if len(names) > 1 and summary["ranks"]:
        footer.append(["Average rank", *(f"{summary['ranks'][name]:.2f}" for name in names)])
    notes = tuple(
        f"On {domain}, {name} took no step, and so is ncc, in {idle} of {len(entry['episodes'])} episodes."
        for domain, entries in results["domains"].items()
        for name, entry in entries.items()
        if (idle := entry.get("without_steps"))
    )
    return Table("Accuracy in percent, with 95% intervals", ["Domain", *names], rows, footer, notes)


def difference_tables(results: Results) -> list[Table]:
    """One for each baseline: the later columns minus it."""
    by_baseline: dict[str, list[Any]] = {}
    for each in summarise(results)["differences"]:
        by_baseline.setdefault(each["baseline"], []).append(each)
    return [
        Table(
            f"Paired difference from {baseline}, in points",
            ["Domain", *(each["method"] for each in found)],
            [[name, *(_cell(each["domains"].get(name), "+") for each in found)] for name in results["domains"]],
            [["Mean", *(_cell(each, "+") for each in found)]] * (len(results["domains"]) > 1),
        )
        for baseline, found in by_baseline.items()
    ]


def format_results(results: Results) -> str:
    """The accuracies and the paired differences from the first method, as Markdown tables."""
    return "\n\n".join(table.markdown() for table in (accuracy_table(results), *difference_tables(results)[:1]))
