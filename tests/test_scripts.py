"""The scripts behind the manual's tables load, and those that train networks run to the end on made-up images."""

import importlib
import sys
from pathlib import Path

import pytest

from tests.models.helpers import write_classes
from url_models.methods.registry import METHODS

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.mark.needs("transformers")
@pytest.mark.parametrize("name", sorted({path.stem for path in SCRIPTS.glob("*.py")} - {"site_hooks"}))
def test_all_that_a_script_imports_exists(name, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)  # as when it is run
    assert importlib.import_module(f"scripts.{name}").__doc__


@pytest.fixture
def run_script(tmp_path, monkeypatch, capsys):
    splits = {"train": 10, "val": 5, "test": 10}
    counts = {f"{split}/{split}{number}": 8 for split, count in splits.items() for number in range(count)}
    for seed, name in enumerate(("omniglot", "quickdraw", "fruits360", "fashion_mnist")):
        write_classes(tmp_path / "data" / name, counts, seed)

    def run(name):
        folders = [str(tmp_path / "data"), str(tmp_path / "out")]
        monkeypatch.setattr(sys, "argv", [name, *folders, "--steps", "1", "--episodes", "1"])
        script = importlib.import_module(f"scripts.{name}")
        script.main()
        return script, capsys.readouterr().out

    return run


@pytest.mark.slow
def test_the_table_of_methods_has_a_row_for_each(run_script):
    script, printed = run_script("methods")
    rows = {line.split("|")[1].strip() for line in printed.splitlines() if line.startswith("|")}
    assert set(METHODS) - set(script.LEFT_OUT) <= rows


@pytest.mark.slow
def test_the_study_has_a_column_for_each_loss(run_script):
    script, printed = run_script("study")
    header = next(line for line in printed.splitlines() if line.startswith("| Domain"))
    assert {"MDL", "Best teacher", *script.LOSSES} <= {cell.strip() for cell in header.split("|")}
