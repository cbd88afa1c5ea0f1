"""One self-contained HTML page from one or more results, or their tables for a paper."""

import base64
import io
from dataclasses import fields
from pathlib import Path
from typing import Any

from url_models.errors import UserError, printable
from url_models.evaluation import exports
from url_models.evaluation.diagnostics import Diagnostics
from url_models.evaluation.results import merged
from url_models.evaluation.runs import Runs, RunsLike, named_results, results_files
from url_models.evaluation.tables import difference_tables, main_tables, winner_tables
from url_models.storage.pages import rendered
from url_models.storage.reader import PathLike
from url_models.storage.writer import claim, write_text


def _embedded(figure: Any) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def report(results: RunsLike, out: PathLike, *, published: bool = False) -> Path:
    """Write tables, ranks, paired differences and plots, and return the file's path.

    Args:
        results: What `evaluate` or `retrieve` returned or wrote, a list of those, or a dict that names them. A list
            under one name, or one name given twice as `name=path`, holds training seeds, which are pooled into one
            column.
        out: A name that ends in `.tex`, `.csv` or `.md` gets the tables alone. Any other gets an HTML page.
        published: Adds the papers' figures beside standard episodes of Meta-Dataset's domains.

    Examples:
        >>> import url_models as um
        >>> results = um.evaluate("runs/alpha", "data/beta", "ncc", episodes=3)
        >>> um.report({"Teacher": results}, "table.tex").name
        'table.tex'
    """
    runs = named_results(results)
    path = claim(out, "report", results_files(results))
    if path.suffix.lower() == ".json":
        raise UserError(f"{path} names results. Give an --out that ends in .html, .tex, .csv or .md.")
    export = exports.BY_SUFFIX.get(path.suffix.lower())
    write_text(path, export(runs, published) if export else _page(runs, published))
    return path


def _page(runs: Runs, published: bool) -> str:
    from url_models.evaluation import plots

    tables, results = main_tables(runs, published), merged(runs.accuracies)
    drawings = {
        "Accuracy by domain": plots.by_domain,
        "Accuracy by shots": plots.by_shots,
        "Accuracy after each step": plots.by_step,
        "MOKD's accuracy against γ": plots.by_gamma,
    }
    figures = {title: draw(results) for title, draw in drawings.items() if runs.accuracies}
    diagnostics = dict(
        _diagnosed(f"{run}: {domain}" if len(runs.accuracies) > 1 else domain, task)
        for run, own in runs.accuracies.items()
        for domain, task in own.get("tasks", {}).items()
        if task.get("diagnostics")
    )
    return rendered(
        "evaluation/report.html",
        runs=[*runs.accuracies.items(), *runs.recalls.items()],
        tables=[*winner_tables(results), *tables],
        differences=difference_tables(results),
        figures={title: _embedded(figure) for title, figure in figures.items() if figure},
        diagnostics=diagnostics,
    )


def _diagnosed(name: str, task: dict[str, Any]) -> tuple[str, str]:
    """Return the title and the picture of MOKD's diagnostics. Older results don't say which episode they show."""
    matrices = {field.name: task["diagnostics"][field.name] for field in fields(Diagnostics)}
    title, number = f"{name}, one episode", task["diagnostics"].get("episode")
    if number is not None and number < len(task.get("support", ())):
        shown, support = len(matrices["before"]), task["support"][number]
        images = f"{support} support images" if shown == support else f"{shown} of its {support} support images"
        title = f"{name}, episode {number} (counting from 0): {task['ways'][number]} classes, {images}"
    figure = Diagnostics(**matrices).plot()
    figure.suptitle(printable(title), parse_math=False)
    return title, _embedded(figure)
