import json
import re
import subprocess
import sys
import tomllib
from dataclasses import fields
from pathlib import Path

import pytest

import fastkernels
import url_models as um
from url_models.cli import VERSION
from url_models.data import synthetic
from url_models.methods.registry import METHODS, TRAINABLE, method_class
from url_models.training.settings import DomainSettings, Settings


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
    assert message in command(*(part.format(**values) for part in arguments.split()), fails=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_training_leaves_tensorflow_alone(folders, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")  # installed or not
    script = "import sys, url_models as um; um.train(*sys.argv[1:], backbone='conv4', image_size=8, steps=1)"
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {script}"
    subprocess.run([sys.executable, "-c", script, folders[0], tmp_path / "run"], check=True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--help", "--install-completion"),
        ("--version", fastkernels.__version__),
        ("train --help", "conv4"),
        ("fit --nonsense", "No such option"),
        ("fit support", "Missing option"),
        ("evaluate --episodes many", "Invalid value"),
    ],
)
def test_help_and_mistakes_do_not_wait_for_torch(arguments, expected):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "url_models", *arguments.split()], capture_output=True, text=True
    )
    assert expected in done.stdout + done.stderr and "<bool>" not in done.stdout
    assert not re.search(r"\| +(torch|numpy|PIL)$", done.stderr, re.MULTILINE)


def test_the_helps_names_are_the_real_ones():
    classes = {name: method_class(name) for name in METHODS | TRAINABLE}
    assert all(
        name == kind.name and (kind.training is not None) == (name in TRAINABLE) for name, kind in classes.items()
    )
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert VERSION == fastkernels.__version__ == project["version"]


def test_every_setting_is_an_option_and_in_the_manual(command):
    helps = command("train", "--help") + command("distill", "--help")
    manual = (Path(__file__).parents[2] / "docs/training.md").read_text(encoding="utf-8")
    for name in {field.name for kind in (Settings, DomainSettings) for field in fields(kind)} - {"domains"}:
        assert f"--{name.replace('_', '-')} " in helps and f"`{name}`" in manual


def test_demo(tmp_path, command, monkeypatch):
    monkeypatch.setattr(synthetic, "PER_CLASS", 4)
    printed = command("demo", "--steps", 1, "--episodes", 2, "--out", tmp_path)
    assert "synthetic" in printed and "| digits " in printed and "letters (seen)" in printed
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["domains"]["letters"]["mokd:gamma=1"]["options"]["gamma"] == 1
    shown = results["tasks"]["digits"]["diagnostics"]
    assert shown["before"] != shown["after"] and max(shown["power"]) > 0
