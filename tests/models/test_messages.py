"""Any value of any option ends in a result or in one plain line, and any name is shown as harmless text."""

import os
import re
import shutil
from pathlib import Path
from typing import get_type_hints

import pytest
import torch
import typer
from hypothesis import given, settings
from hypothesis import strategies as st

import url_models as um
from tests.models.helpers import logged
from url_models.cli import app, main

TRAINING = "--data alpha=data --backbone conv4 --image-size 12 --steps 1 --batch-size 4 --config quick.toml --out new"
QUICK = {
    "prepare": "store --out new",
    "train": TRAINING,
    "distill": f"{TRAINING} --teachers run",
    "evaluate": "--backbone run --data store --episodes 1 --methods ncc --out new",
    "retrieve": "--backbone run --data store",
    "fit": "data/val --backbone run --out new",
    "predict": "model.pt data/val --out new",
    "review": "model.pt --out new",
    "add": "model.pt data/val --out new",
    "score": "model.pt data/val",
    "export": "model.pt --out new.pt2",
    "report": "results.txt --out new",
    "demo": "--steps 1 --episodes 1",
}
NUMBERS = ["-1", "0", "1", "3", str(2**31), str(2**63), str(10**30), "1e-320", "1e300", "nan", "inf", "9" * 5000]
TEXTS = [
    "",
    " ",
    "\x1b[2J",
    "a\nb",
    "\udce9",
    "~nobody-has-this/x",
    "x" * 5000,
    "loop",
    "data",
    "run/best.pt",
    "model.pt",
]
TEXTS += ["meta", "hpu", "cuda:-1", "=", "a=", ":", ",", "timm/", "results.txt/x", "[", "store/index.npy"]
CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def run(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    shown = "".join(capsys.readouterr())
    assert isinstance(stop.value.code, int) or (stop.value.code.startswith("Error: ") and "\n" not in stop.value.code)
    assert not CONTROL.search(shown + str(stop.value.code))
    return stop.value.code or shown


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_any_value_of_any_option(work, capsys, monkeypatch, name):
    monkeypatch.setattr("url_models.data.synthetic.PER_CLASS", 2)
    hints = get_type_hints(
        next(command.callback for command in app.registered_commands if command.callback.__name__ == name)
    )
    values = {
        param.opts[0]: NUMBERS if re.search(r"\b(int|float)\b", str(hints[param.name])) else TEXTS
        for param in typer.main.get_command(app).commands[name].params
        if param.opts[0].startswith("--") and not param.is_flag
    }
    Path("quick.toml").write_text("val_episodes = 1"), os.symlink("loop", "loop")
    assert not run([name, *QUICK[name].split()], capsys).startswith("Error")  # or every value would be refused alike

    @settings(max_examples=min(60, 4 * len(values)))
    @given(st.sampled_from([(option, value) for option in values for value in values[option]]))
    def check(pair):
        shutil.rmtree("new") if Path("new").is_dir() else Path("new").unlink(missing_ok=True)
        run([name, *QUICK[name].split(), *pair], capsys)

    check()


def test_any_value_of_a_methods_option(work, capsys):
    options = ["mokd:lr", "mokd:gamma", "pa:steps", "pa:weight_decay", "ssl-hsic:gamma", "logistic:steps", "tsa:steps"]
    for text in (f"{option}={number}" for option in options for number in NUMBERS):
        printed = run(["evaluate", *QUICK["evaluate"].split(), "--methods", text], capsys)
        assert not (text.endswith("=1") and printed.startswith("Error"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"train {TRAINING} --image-size 100000", "image_size must be at most 4,096"),
        (f"train {TRAINING} --seed {2**64}", "seed must be at most 18,446,744,073,709,551,615"),
        (f"train {TRAINING} --lr 1e300", "lr must be at most 1,000,000,000"),
        (f"train {TRAINING} --device meta", "Can't use the device 'meta'"),
        ("fit data --backbone run --out new --method mokd:steps=3000000000", "steps must be at most 1,000,000,"),
        ("evaluate --backbone run --data data --methods pa:steps=1000000 --curves", "at most 61,034 steps"),
        ("evaluate --backbone run --data data --episodes 2000000", "episodes must be at most 1,000,000"),
    ],
)
def test_limits_are_stated(work, capsys, arguments, message):
    Path("quick.toml").touch()
    assert message in run(arguments.split(), capsys)


def test_running_out_of_memory_is_one_line(work, capsys, monkeypatch):
    monkeypatch.setattr(um, "report", lambda *_, **__: torch.empty(1 << 50))
    assert "Out of memory" in run(["report", "results.txt"], capsys)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shown"), [("caf\udce9", r"caf\xe9"), ("a\x1b[2J\nb", r"a\x1b[2J\nb")], ids=["latin-1", "escape"]
)
def test_odd_names_work_and_are_shown_escaped(work, capsys, name, shown):
    os.rename("data", name), os.rename(f"{name}/val/alpha-val0", f"{name}/val/{name}")
    Path(name, "val", name, f"{name}.png").write_text("not an image")
    skip = "--skip-unreadable"
    for line in (
        f"prepare NAME --out NAME.store {skip}",
        "train --data NAME.store --backbone conv4 --image-size 12 --steps 1 --out NAME.run",
        "evaluate --backbone NAME.run --data NAME.store --episodes 1 --curves --out NAME.json",
        "report NAME.json --out NAME.html",
        "retrieve --backbone NAME.run --data NAME.store --picture NAME.png",
        f"fit NAME/val --backbone NAME.run --out NAME.pt {skip}",
        f"predict NAME.pt NAME/val --out NAME.csv {skip}",
    ):
        printed = run([part.replace("NAME", name) for part in line.split()], capsys)
        assert shown in printed and not printed.startswith("Error")
    assert f"{shown}.png" in run(["predict", f"{name}.pt", name], capsys)
    assert shown in Path(f"{name}.html").read_text() and name in um.FewShotClassifier.load(f"{name}.pt").classes_
    assert logged(shutil.copytree(f"{name}.run", "plain"), f"validation/{shown}")
    assert run(["report", "results.txt", "--" + name], capsys) == 2
