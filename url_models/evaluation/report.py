"""One self-contained HTML page from one or more results, or their tables for a paper."""

import base64
import io
from pathlib import Path
from typing import Any

from url_models.errors import UserError
from url_models.evaluation import exports
from url_models.evaluation.diagnostics import Diagnostics
from url_models.evaluation.results import Results, merged
from url_models.evaluation.runs import RunsLike, named_results, results_files
from url_models.evaluation.tables import accuracy_table, difference_tables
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
        results: What `evaluate` returned or wrote, a list of those, or a dict that names them. A list under one name,
            or one name given twice as `name=path`, holds training seeds, which are pooled into one column.
        out: A name that ends in `.tex`, `.csv` or `.md` gets the tables alone. Any other gets an HTML page.
        published: Adds the papers' figures for those of Meta-Dataset's domains that are there.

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
    write_text(path, export(merged(runs), published) if export else _page(runs, published))
    return path


def _page(runs: dict[str, Results], published: bool) -> str:
    from url_models.evaluation import plots

    table = merged(runs)
    figures = {
        "Accuracy by domain": plots.by_domain(table),
        "Accuracy by shots": plots.by_shots(table),
        "Accuracy after each step": plots.by_step(table),
    }
    diagnostics = {
        f"{run}: {domain}" if len(runs) > 1 else domain: _embedded(Diagnostics(**task["diagnostics"]).plot())
        for run, run_results in runs.items()
        for domain, task in run_results.get("tasks", {}).items()
        if task.get("diagnostics")
    }
    return rendered(
        "evaluation/report.html",
        runs=runs,
        accuracy=accuracy_table(table, published),
        differences=difference_tables(table),
        figures={title: _embedded(figure) for title, figure in figures.items() if figure},
        diagnostics=diagnostics,
    )
