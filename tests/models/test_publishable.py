"""No wrong number reaches a table, and the table says who won."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.neighbors import NearestNeighbors
from torch.nn import functional

import url_models as um
from tests.models.helpers import SMALL, smooth_network, write_classes
from url_models.data.preprocessing import Preprocessing
from url_models.evaluation import plots
from url_models.evaluation.results import interval, load_results, merged
from url_models.evaluation.winners import win_on

FEW = {"methods": "ncc", "episodes": 2}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made_up(settings=None, task=None, **episodes):
    entries = {name: {**interval(own), "episodes": list(own)} for name, own in episodes.items()}
    task = {"split": "test", "fingerprint": "same"} | (task or {})
    settings = {"protocol": "standard"} | (settings or {})
    return {"format": 1, "settings": settings, "domains": {"dtd": entries}, "tasks": {"dtd": task}}


def in_every_table(results, text):
    return all(text in um.report(results, f"table.{suffix}").read_text() for suffix in ("tex", "md", "csv", "html"))


# Stores that have shrunk their images.


@pytest.mark.parametrize("is_older", [False, True])
def test_a_store_is_not_enlarged_unasked(folders, teachers, is_older):
    (store,) = um.prepare(folders[0], "store", image_size=9)
    if is_older:
        manifest = json.loads((store / "manifest.json").read_text())
        (store / "manifest.json").write_text(
            json.dumps({key: manifest[key] for key in manifest.keys() - {"shrunk_to", "checksum"}})
        )
    (again,) = um.prepare(store, "again", image_size=50)
    for data in (store, again):
        for call in (um.evaluate, um.retrieve, lambda _, data: um.train(data, "run", **SMALL)):
            with pytest.raises(um.UserError, match=r"to 9 pixels, and the backbone takes 12\. .*--enlarge"):
                call(teachers[0], data)
    assert "enlarged" not in um.format_results(um.evaluate(teachers[0], store, image_size=9, **FEW))
    results = um.evaluate(teachers[0], store, enlarge=True, **FEW)
    assert [results["tasks"]["alpha"][key] for key in ("source_size", "shrunk_to", "input_sizes")] == [[9, 9], 9, [12]]
    assert in_every_table(results, "enlarged from 9 px")
    assert in_every_table(um.retrieve(teachers[0], store, enlarge=True), "enlarged from 9 px")


def test_images_that_were_small_already_may_be_enlarged(folders, teachers):
    (store,) = um.prepare(folders[0], "store", image_size=12)
    for data in (store, folders[0]):
        task = um.evaluate(teachers[0], data, image_size=24, **FEW)["tasks"]["alpha"]
        assert (task["source_size"], task["shrunk_to"], task["input_sizes"]) == ([12, 12], None, [24])


# Training classes.


@pytest.mark.parametrize("given", ["run", "renamed", "module", "declared"])
def test_no_training_or_validation_class_is_tested_by_default(given, monkeypatch):
    write_classes(Path("flat"), {f"c{number}": 4 for number in range(20)})
    network, read = smooth_network(), []
    trained = um.train("flat", "run", **SMALL | {"steps": 1} | ({"backbone": network} if given == "module" else {}))
    backbone = {"module": network, "declared": um.Backbone(trained.network, Preprocessing(12))}.get(given, "run")
    options = {"seen": "flat"} if given == "declared" else {"image_size": 12}
    data = "other=flat" if given == "renamed" else "flat"
    monkeypatch.setattr(
        "url_models.data.images.read_image", lambda path, _: read.append(path) or np.ones((12, 12, 3), np.uint8)
    )
    with pytest.raises(um.UserError, match=r"validated on all but 3 of \w+'s 20 classes.*--ways 3"):
        um.evaluate(backbone, data, **FEW, **options)
    results, recalls = um.evaluate(backbone, data, ways=3, **FEW, **options), um.retrieve(backbone, data, **options)
    used = {*trained.trained_on["flat"], *um.load_domain("flat").class_names("val")}
    assert {Path(path).parent.name for path in read} == {f"c{number}" for number in range(20)} - used
    assert in_every_table(results, "held-out classes") and in_every_table(recalls, "held-out classes")
    with pytest.warns(UserWarning, match="14 evaluated classes are also training classes"):
        assert in_every_table(um.evaluate(backbone, data, split="all", **FEW, **options), "tested on training classes")


def test_a_test_folder_of_the_training_classes_is_refused(folders, teachers):
    for split in ("train", "test"):
        shutil.copytree(folders[0] / "train", f"alpha/{split}")
    with pytest.raises(um.UserError, match=r"all but 0 of alpha's 8 test classes.*--split test"):
        um.evaluate(teachers[0], "alpha", **FEW)


def test_older_results_own_up_too():
    assert in_every_table(made_up(task={"split": "all", "seen": True}, ncc=[50, 60]), "tested on training classes")


def test_seen_domains_are_declared(folders, teachers, command):
    arguments = "evaluate", "--backbone", teachers[0], "--data", f"dtd={folders[1]}", "--episodes", 1, "--methods", "pa"
    assert "dtd (seen)" in command(*arguments, "--seen", "dtd", "--seen", "ilsvrc_2012", "--preset", "paper")
    assert load_results("results.json")["domains"]["dtd"]["pa"]["options"]["lr"] == 0.1
    assert "Did you mean 'dtd'" in command(*arguments, "--seen", "dtdd", fails=True)


# Files, and the published figures.


@pytest.mark.parametrize("verb", ["evaluate", "retrieve"])
def test_another_runs_results_are_kept(folders, teachers, command, verb):
    options = ["--episodes", 2, "--methods", "ncc"] if verb == "evaluate" else ["--out", "results.json"]
    contents = []
    for teacher in (teachers[0], teachers[0], teachers[1], teachers[0]):
        said = command(verb, "--backbone", teacher, "--data", folders[0], *options)
        contents.append(Path("results.json").read_text())
    assert "now in results.2.json" in said
    assert [path.read_text() for path in sorted(Path().iterdir())] == contents[1:]


@pytest.mark.parametrize(
    ("settings", "task", "message"),
    [
        ({"protocol": "1shot"}, {}, "5-way 1-shot episodes"),
        ({"protocol": "5shot"}, {}, "varying-way 5-shot episodes"),
        ({"ways": 10}, {}, "10-way varying-shot episodes"),
        ({}, {"split": "all"}, "all its classes"),
    ],
)
def test_published_figures_go_only_beside_their_own_protocol(settings, task, message):
    standard, other = made_up(ncc=[50, 60]), made_up(settings, task, ncc=[70, 80])
    assert "76.2" in um.format_results(standard, published=True)
    for results in (other, {"a": standard, "b": other}):
        with pytest.raises(um.UserError, match=message):
            um.report(results, "table.tex", published=True)
    text = um.report({"a": standard, "b": other}, "table.md").read_text()
    assert "not ranked or compared" in text and not re.search(r"\*\*|Average rank|Runner-up", text)


# Who won.


def test_the_winner_is_judged_as_scipy_does():
    draws = np.random.default_rng(0)
    for _ in range(20):
        base = draws.uniform(30, 80, draws.integers(2, 30))
        columns = {
            name: base + draws.normal(draws.uniform(0, 3), spread, len(base))
            for name, spread in zip("abc", (1, 1, 4), strict=True)
        }
        best, second, third = sorted(columns, key=lambda name: -columns[name].mean())
        win = win_on(merged({"run": made_up(**columns)}), "dtd")
        assert (win.best, win.runner_up) == (best, second)
        assert win.lead == pytest.approx(interval(columns[best] - columns[second]))
        expected = max(stats.ttest_rel(columns[best], columns[other]).pvalue for other in (second, third))
        assert win.p_value == pytest.approx(expected)
        apart = merged({name: made_up(task={"fingerprint": name}, ncc=columns[name]) for name in (best, second)})
        assert (
            win_on(apart, "dtd").p_value
            >= stats.ttest_ind(columns[best], columns[second], equal_var=False).pvalue - 1e-12
        )


def test_a_clear_paired_win_is_shown_beside_a_shared_rank():
    base = np.linspace(40, 90, 20)
    results = made_up(ncc=base, auto=base + [4, 6] * 10)
    assert re.search(r"dtd +\| +auto \| +ncc \| +\+5\.0 ± 0\.4 \| yes, p < 0\.001", um.format_results(results))
    page = um.report(results, "report.html").read_text()
    assert "<strong>70.0 ± " in page and "<strong>65.0" not in page and "unpaired rule" in page
    assert re.search(r"\(tied\).*no, p = 1", um.format_results(made_up(ncc=base, pa=base)))
    assert "no, p = 1" in um.format_results(made_up(ncc=[10], pa=[90]))


def test_the_pictures_name_their_episode_and_follow_gamma(folders, teachers):
    methods = "ncc,ssl-hsic,ssl-hsic:gamma=1,mokd,mokd:gamma=0,mokd:gamma=1,mokd:gamma=2:kernel=imq"
    results = um.evaluate(teachers[0], folders[1], methods, episodes=4, config={"mokd": {"steps": 5}})
    number = results["tasks"]["beta"]["diagnostics"]["episode"]
    episode, page = um.sample_episodes(folders[1], 4)[number], um.report(results, "report.html").read_text()
    assert (
        f"beta, episode {number} (counting from 0): {len(episode.classes)} classes, {len(episode.support)} support"
        in page
    )
    assert "accuracy against γ" in page
    (line,) = plots.by_gamma(merged({"run": results})).axes[0].containers
    means = [results["domains"]["beta"][name]["mean"] for name in ("mokd:gamma=0", "mokd:gamma=1", "mokd")]
    assert [list(values) for values in line[0].get_data()] == [[0, 1, 3], means]


# Retrieval.


@pytest.mark.parametrize("how", ["concat", "sum"])
def test_several_teachers_retrieve_as_scikit_learn_does(folders, teachers, command, how):
    files = sorted((folders[0] / "test").rglob("*.png"))
    torch.manual_seed(0)
    backbones = [um.Backbone(torch.nn.Conv2d(3, 1, 1, 6), Preprocessing(12)) for _ in range(2)]
    first, second = (functional.normalize(backbone.embed(files)) for backbone in backbones)
    rows, labels = first + second if how == "sum" else torch.cat([first, second], 1), np.arange(70) // 10
    nearest = NearestNeighbors(n_neighbors=2, metric="cosine").fit(rows).kneighbors()[1]
    expected = {str(k): 100 * (labels[nearest[:, :k]] == labels[:, None]).any(1).mean() for k in (1, 2)}
    found = um.retrieve(backbones, folders[0], ks=[1, 2], teachers=how)["domains"]["alpha"]["recall"]
    assert (
        found == pytest.approx(expected)
        and found != um.retrieve(backbones[1], folders[0], ks=[1, 2])["domains"]["alpha"]["recall"]
    )
    assert "missing" in command(
        "retrieve", "--data", folders[0], "--backbone", "missing", "--backbone", teachers[0], fails=True
    )
    with pytest.raises(um.UserError, match="need one width"):
        um.retrieve([backbones[0], teachers[0]], folders[0], teachers="sum")


def test_a_report_takes_recalls(folders, teachers, command):
    def recalls(name, *figures):
        entry = {"split": "test", "images": 9, "recall": dict(zip("12", figures, strict=True))}
        Path(name).write_text(json.dumps({"format": 1, "kind": "retrieval", "domains": {"dtd": entry}}))

    recalls("url0.json", 50, 70), recalls("url1.json", 60, 80), recalls("sum.json", 40, 90)
    Path("url.json").write_text(json.dumps(made_up(ncc=[50, 60])))
    files = "URL=url0.json", "URL=url1.json", "URL=url.json", "Sum=sum.json"
    for suffix in ("tex", "csv", "html"):
        command("report", *files, "--out", f"table.{suffix}")
    table = Path("table.tex").read_text()
    assert r"dtd & \textbf{55.0} & 40.0" in table and r"dtd & 75.0 & \textbf{90.0}" in table and "Accuracy" in table
    rows = [row[1:3] for row in csv.reader(Path("table.csv").read_text().splitlines()[1:4])]
    assert rows == [["ncc", "55.0"], ["URL: Recall@1", "55.0"], ["URL: Recall@2", "75.0"]]
    assert "Recall@2 in percent" in um.report("sum.json url0.json".split(), "alone.html").read_text()
    recalls("sum.json", 40, "many")
    assert "sum.json is damaged" in command("report", "sum.json", fails=True)
