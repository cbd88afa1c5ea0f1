"""The tables as files for a paper: LaTeX, Markdown and CSV. Names stay text in each."""

import csv
import io
import re

from url_models.errors import printable
from url_models.evaluation import caveats
from url_models.evaluation import published as papers
from url_models.evaluation.results import merged
from url_models.evaluation.runs import Runs
from url_models.evaluation.summary import spread_of
from url_models.evaluation.tables import Table, difference_tables, main_tables, published_figures, winner_tables
from url_models.storage.writer import as_text

_LATEX = {
    **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
    **{symbol: f"{{{symbol}}}" for symbol in "[]*"},  # which would be read as options of the last row's end
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "–": "--",
}


def _in_latex(text: str) -> str:
    return printable(text).translate(str.maketrans(_LATEX))


def as_latex(runs: Runs, published: bool) -> str:
    """Write the accuracies and the recalls, for a document that uses the package booktabs. Each row's best is bold."""
    return "\n".join(map(_latex_table, main_tables(runs, published)))


def _latex_table(table: Table) -> str:
    lines = []
    for number, row in enumerate([*table.rows, *table.footer]):
        cells = [
            rf"\textbf{{{_in_latex(cell)}}}" if (number, column) in table.best else _in_latex(cell)
            for column, cell in enumerate(row)
        ]
        lines += [r"\midrule"] * (number in (0, len(table.rows))) + [" & ".join(cells) + r" \\"]
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_in_latex(' '.join([f'{table.title}.', *table.notes]))}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
            r"\toprule",
            " & ".join(map(_in_latex, table.header)) + r" \\",
            *lines,
            r"\bottomrule",
            r"\end{tabular}",
            "\\end{table}\n",
        ]
    )


def _in_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)  # an underscore within a word is safe


def as_markdown(runs: Runs, published: bool) -> str:
    """Write every table. Each row's best is bold."""
    texts, results = [], merged(runs.accuracies)
    for table in (*main_tables(runs, published), *winner_tables(results), *difference_tables(results)):
        header, *rows = ([_in_markdown(cell) for cell in row] for row in (table.header, *table.rows, *table.footer))
        for row, column in table.best:
            rows[row][column] = f"**{rows[row][column]}**"
        texts.append(
            Table(_in_markdown(table.title), header, rows, [], tuple(map(_in_markdown, table.notes))).markdown()
        )
    return "\n\n".join(texts) + "\n"


def as_csv(runs: Runs, published: bool) -> str:
    """Write one line for each domain and method, or k, with unrounded numbers."""
    writer, results = csv.writer(text := io.StringIO(), lineterminator="\n"), merged(runs.accuracies)
    writer.writerow(["domain", "method", "mean", "ci95", "training_seeds", "seed_sd", "source", "caveats"])
    figures = published_figures(results) if published else {}
    for domain, entries in results["domains"].items():
        for name, entry in entries.items():
            numbers = entry["mean"], entry["ci95"], len(entry.get("training_means", [0])), spread_of(entry)
            writer.writerow([as_text(domain), as_text(name), *numbers, "measured", caveats.of_one(entry["task"])])
        for name, mean in figures.get(domain, {}).items():
            writer.writerow([domain, name, mean, None, None, None, papers.SOURCE, None])
    for run, recalls in runs.recalls.items():
        for domain, entry in recalls["domains"].items():
            for k, recall in entry["recall"].items():
                numbers = recall, None, entry.get("training_seeds", 1), None
                writer.writerow(
                    [as_text(domain), as_text(f"{run}: Recall@{k}"), *numbers, "measured", caveats.of_one(entry)]
                )
    return text.getvalue()


BY_SUFFIX = {".tex": as_latex, ".md": as_markdown, ".csv": as_csv}
