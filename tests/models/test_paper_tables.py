"""Tables as LaTeX, Markdown and CSV, with training seeds pooled and published figures beside them."""

import csv
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

import url_models as um
from url_models.evaluation import published
from url_models.evaluation.results import score_entry

ODD = r"=[a]_b & 100% $x^2$ {\input{y}} <b>*c*|~#"
ACCURACIES = np.random.default_rng(0).uniform(40, 60, (3, 2, 2, 30)) + np.array([0, 9])[:, None]  # seed, domain, method


def results(seed, fingerprint="same"):
    domains = {
        domain: {
            method: score_entry(episodes[:, None], 1) for method, episodes in zip(("ncc", ODD), table, strict=True)
        }
        for domain, table in zip(("dtd", ODD), ACCURACIES[seed], strict=True)
    }
    return {"format": 1, "domains": domains, "tasks": {domain: {"fingerprint": fingerprint} for domain in domains}}


@pytest.fixture
def seeds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(3):
        Path(f"{seed}.json").write_text(json.dumps(results(seed)))
    return [f"url={seed}.json" for seed in range(3)]


def test_csv_has_the_mean_and_spread_over_seeds(seeds, command):
    command("report", *seeds, "--published", "--out", "t.csv")
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    by_seed = ACCURACIES[:, 0, 0]
    expected = by_seed.mean(), 1.96 * by_seed.mean(0).std() / 30**0.5, 3, by_seed.mean(1).std(ddof=1)
    assert [float(rows[0][key]) for key in ("mean", "ci95", "training_seeds", "seed_sd")] == pytest.approx(expected)
    assert (rows[2]["method"], rows[2]["mean"], rows[2]["source"]) == ("URL + pa (published)", "76.2", published.SOURCE)
    assert (len(rows), rows[-1]["domain"], rows[-1]["method"]) == (8, f"'{ODD}", f"'{ODD}")


def test_latex_has_the_best_in_bold(seeds):
    text = um.report(seeds, "t.tex", published=True).read_text()
    rows = [line.split(" & ") for line in text.splitlines() if line.endswith(r"\\")]
    assert [[cell.startswith(r"\textbf") for cell in row] for row in rows[1:]] == [
        [False, False, True, *[False] * 4]
    ] * 4
    assert rows[0][2].startswith(r"={[}a{]}\_b \& 100\% \$x\textasciicircum{}2\$ \{\textbackslash{}input\{y\}\}")
    if shutil.which("pdflatex"):
        document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{t}\end{document}"
        subprocess.run(["pdflatex", "-halt-on-error", document], check=True, capture_output=True)


def test_markdown_shows_names_as_they_are(seeds):
    tokens = MarkdownIt("commonmark").enable("table").parse(um.report(seeds[0], "t.md").read_text())
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in cells for child in children} == {"text", "strong_open", "strong_close"}
    assert [children[0].content for children in cells[1:4]] == ["Domain", "ncc", ODD]


def test_pooled_and_single_runs_are_paired(seeds):
    text = um.format_results({"url": [results(0), results(1)], "mdl": results(2)})
    assert text == um.format_results([*seeds[:2], "mdl=2.json"])
    assert f"{ACCURACIES[2, 0, 0].mean() - ACCURACIES[:2, 0, 0].mean():+.1f} ±" in text.split("Paired")[1]
    assert f"(sd {ACCURACIES[:2, :, 0].mean((1, 2)).std(ddof=1):.1f})" in text.split("Mean, all")[1].split("|")[1]
    assert "over 2 training seeds" in um.report(seeds[:2], "t.html").read_text()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: um.format_results({"url": [results(0), results(1, "other")]}), "can't be pooled"),
        (lambda: um.format_results(["a=0.json", "a=./0.json"]), "given twice"),
        (
            lambda: um.format_results({"format": 1, "domains": {"x": results(0)["domains"]["dtd"]}}, published=True),
            "none for x",
        ),
    ],
)
def test_refusals(seeds, call, message):
    with pytest.raises(um.UserError, match=message):
        call()


def test_published_figures_have_the_papers_means():
    means = np.mean([list(figure.values()) for figure in published.FIGURES.values()], 0)
    assert means.round(1).tolist() == [
        75.8,
        76.3,
        65.8,
        67.3,
    ]  # the third is printed as 65.9, though its row gives this
