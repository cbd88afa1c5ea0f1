import json
import subprocess
import sys

import pytest

import url_models as um
from url_models.data import synthetic


def test_from_folders_to_a_report(folders, teachers, tmp_path, command):
    data = [part for folder in folders for part in ("--data", folder)]
    given = [part for teacher in teachers for part in ("--teachers", teacher)]
    distill = ("distill", *data, *given, "--steps", 4, "--batch-size", 8, "--out", tmp_path / "url")
    command(*distill)
    assert "finished already" in command(*distill)
    assert um.load_backbone(tmp_path / "url").origin["architecture"] == "conv4"
    results = tmp_path / "results.json"
    table = command("evaluate", "--backbone", tmp_path / "url/best.pt", *data, "--episodes", 3, "--out", results)
    assert f"{json.loads(results.read_text())['domains']['beta']['mokd']['mean']:.1f} ±" in table
    assert "Recall@8" in command("retrieve", "--backbone", tmp_path / "url", *data)
    command("report", results, "--out", tmp_path / "report.html")
    assert "Average rank" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --data {out}/missing --out {out}", "missing does not exist"),
        ("train --data {data} --data {data} --out {out}", "2 domains are named 'alpha'"),
        ("train --data {data} --backbone conv5 --out {out}", "'conv5'"),
        ("train --data {data} --steps 0 --out {out}", "steps must be at least 1"),
        ("train --data {data} --config {out}.toml --out {out}", "No such file or directory"),
        ("train --data {data} --device cuda:99 --out {out}", "'cuda:99'"),
        ("evaluate --backbone {teacher} --data {data} --methods ncc,nope --out {out}", "'nope'"),
        ("evaluate --backbone {teacher} --data {data} --ways 9 --out {out}", "7 usable classes"),
        ("evaluate --backbone {out}.pt --data {data} --out {out}", "no checkpoint"),
        ("predict {teacher} {data} --out {out}", "not a url-models classifier"),
        ("report {teacher} --out {out}", "not valid JSON"),
    ],
)
def test_a_mistake_gives_one_message_and_writes_nothing(folders, teachers, tmp_path, command, arguments, message):
    values = {"data": folders[0], "teacher": teachers[0], "out": tmp_path / "out"}
    assert message in command(*(each.format(**values) for each in arguments.split()), fails=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_training_leaves_tensorflow_alone(folders, tmp_path):
    script = "import sys, url_models as um; um.train(*sys.argv[1:], backbone='conv4', image_size=8, steps=1)"
    subprocess.run(
        [sys.executable, "-c", f"{script}; assert 'tensorflow' not in sys.modules", folders[0], tmp_path], check=True
    )


def test_demo(tmp_path, command, monkeypatch):
    monkeypatch.setattr(synthetic, "PER_CLASS", 4)
    printed = command("demo", "--steps", 1, "--episodes", 2, "--out", tmp_path)
    assert "synthetic" in printed and "| digits " in printed and "letters (seen)" in printed
