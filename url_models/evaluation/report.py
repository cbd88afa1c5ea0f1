"""One self-contained HTML page from one or more results."""

import base64
import io
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from url_models.errors import UserError, printable
from url_models.evaluation.diagnostics import Diagnostics
from url_models.evaluation.results import ResultsLike, merged, named_results, results_files
from url_models.evaluation.tables import accuracy_table, difference_tables
from url_models.files import PathLike
from url_models.outputs import claim, write_text


def _embedded(figure: Any) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _shown(value: Any) -> Any:
    return printable(value) if type(value) is str else value  # a macro's own markup is a subclass


def report(results: ResultsLike | Sequence[ResultsLike] | Mapping[str, ResultsLike], out: PathLike) -> Path:
    """Write tables, ranks, paired differences and plots. A dict of results gives each run its name."""
    import jinja2

    from url_models.evaluation import plots

    runs = named_results(results)
    path = claim(out, "report", results_files(results))
    if path.suffix.lower() == ".json":
        raise UserError(f"The report is an HTML page, and {path} names results. Give an --out that ends in .html.")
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
    page = jinja2.Template(template, autoescape=True, trim_blocks=True, finalize=_shown).render(
        runs=runs,
        accuracy=accuracy_table(table),
        differences=difference_tables(table),
        figures={title: _embedded(figure) for title, figure in figures.items() if figure},
        diagnostics=diagnostics,
    )
    write_text(path, page)
    return path
