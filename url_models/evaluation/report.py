"""One self-contained HTML page from one or more results, or their tables for a paper."""

import base64
import io
from importlib import resources
from pathlib import Path
from typing import Any

from url_models.errors import UserError, printable
from url_models.evaluation import exports
from url_models.evaluation.diagnostics import Diagnostics
from url_models.evaluation.results import Results, merged
from url_models.evaluation.runs import RunsLike, named_results, results_files
from url_models.evaluation.tables import accuracy_table, difference_tables
from url_models.files import PathLike
from url_models.outputs import claim, write_text


def _embedded(figure: Any) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _shown(value: Any) -> Any:
    return printable(value) if type(value) is str else value  # a macro's own markup is a subclass


def report(results: RunsLike, out: PathLike, *, published: bool = False) -> Path:
    """Write tables, ranks, paired differences and plots, and return the file's path.

    Args:
        results: What `evaluate` returned or wrote, a list of those, or a dict that names them. A list under one name,
            or one name given twice as `name=path`, holds training seeds, which are pooled into one column.
        out: A name that ends in `.tex`, `.csv` or `.md` gets the tables alone. Any other gets an HTML page.
        published: Adds the papers' figures for those of Meta-Dataset's domains that are there.

    Example:
        >>> report({"URL": ["seed0.json", "seed1.json"], "MDL": "mdl.json"}, "table.tex")  # doctest: +SKIP
    """
    runs = named_results(results)
    path = claim(out, "report", results_files(results))
    if path.suffix.lower() == ".json":
        raise UserError(f"{path} names results. Give an --out that ends in .html, .tex, .csv or .md.")
    export = exports.BY_SUFFIX.get(path.suffix.lower())
    write_text(path, export(merged(runs), published) if export else _page(runs, published))
    return path


def _page(runs: dict[str, Results], published: bool) -> str:
    import jinja2

    from url_models.evaluation import plots

    table = merged(runs)
    figures = {
        "Accuracy by domain": plots.by_domain(table),
        "Accuracy by shots": plots.by_shots(table),
        "Accuracy after each step": plots.by_step(table),
    }
    diagnostics = {
        f"{run}: {domain}" if len(runs) > 1 else domain: _embedded(Diagnostics(**task["diagnostics"]).plot())
        for run, each in runs.items()
        for domain, task in each.get("tasks", {}).items()
        if "diagnostics" in task
    }
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True, finalize=_shown).render(
        runs=runs,
        accuracy=accuracy_table(table, published),
        differences=difference_tables(table),
        figures={title: _embedded(figure) for title, figure in figures.items() if figure},
        diagnostics=diagnostics,
    )
