"""Every function on tensors works after `pip install --no-deps`, with torch and none of our other packages."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import doctest, importlib.metadata as metadata, re, sys

def needed_by(name):
    plain = [text for text in metadata.requires(name) or [] if "extra ==" not in text]
    return {re.split(r"[^\\w.-]", text)[0].lower().replace("_", "-") for text in plain}

allowed = {"torch", "fastkernels", "mpmath", "markupsafe", "optree"} | needed_by("torch")  # torch imports those three
for module, owners in metadata.packages_distributions().items():
    if module not in sys.modules and not {name.lower().replace("_", "-") for name in owners} & allowed:
        sys.modules[module] = None  # as if it were not installed
assert sys.modules["numpy"] is sys.modules["tqdm"] is sys.modules["narwhals"] is sys.modules["scipy"] is None

import torch, fastkernels as fk
from fastkernels.__main__ import main

runner, x = doctest.DocTestRunner(), torch.randn(40, 3)
for name in fk.__all__:
    for example in doctest.DocTestFinder().find(getattr(fk, name), name) if callable(getattr(fk, name)) else ():
        runner.run(example)
for options in ({"method": "gamma"}, {"method": "bootstrap"}, {"given": x[:, 2]}):
    assert fk.independence_test(x[:, 0], x[:, 0] + 0.1 * x[:, 1], **options).pvalue < 0.01
assert runner.tries > 60 and not runner.failures
sys.exit(main())
"""


@pytest.mark.slow
def test_the_docstrings_examples_and_the_self_check():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_inputs_know_nothing_of_what_computes_them():
    for file in (Path(__file__).parents[2] / "fastkernels/_inputs").glob("*.py"):
        imported = re.findall(r"^\s*(?:from|import) (fastkernels\S*)", file.read_text(), re.MULTILINE)
        assert all(name.startswith("fastkernels._inputs") for name in imported), file
